"""A mixture-of-experts MLP that trains, checked against a plain loop over its experts.

Nothing waits for the routing, so a step can be captured in a CUDA graph.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quack_aot


class Experts(nn.Module):
    def __init__(self, experts: int, hidden: int, width: int, choices: int) -> None:
        super().__init__()
        self.choices = choices
        self.router = nn.Linear(hidden, experts, bias=False)
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * width, hidden) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / width**0.5)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weights, and its experts."""
        scores, chosen = self.router(x).topk(self.choices)
        return scores.softmax(-1), chosen

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.route(x)
        experts, order = chosen.flatten().sort(stable=True)
        offsets = torch.searchsorted(experts, torch.arange(len(self.down) + 1, device=x.device))
        _, inner = quack_aot.gemm_gated(
            x,
            self.gate_up.mT,
            activation="swiglu",
            store_preact=False,
            cu_seqlens_m=offsets,
            A_idx=order // self.choices,
        )
        rows = quack_aot.gemm(inner, self.down.mT, cu_seqlens_m=offsets)
        by_token = rows[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * weights[..., None]).sum(1)

    def looped(self, x: Tensor) -> Tensor:
        (weights, chosen), total = self.route(x), torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up, self.down, strict=True)):
            tokens, places = torch.where(chosen == expert)
            pre = F.linear(x[tokens], gate_up)
            rows = F.linear(F.silu(pre[:, ::2]) * pre[:, 1::2], down)
            total = total.index_add(0, tokens, (rows * weights[tokens, places, None]).float())
        return total


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = Experts(experts=8, hidden=64, width=96, choices=2).to(device)
x = torch.randn(256, 64, device=device, requires_grad=True)
target = x.detach().roll(1, 1).relu()

results = []
for function in (model.forward, model.looped):
    with torch.autocast(device, torch.bfloat16):
        y = function(x).float()
    results.append([y, *torch.autograd.grad(F.mse_loss(y, target), [x, *model.parameters()])])
errors = [((ours - loop).norm() / loop.norm()).item() for ours, loop in zip(*results, strict=True)]
print(f"the result and the gradients differ from the loop's by at most {max(errors):.4f}")

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(31):
    with torch.autocast(device, torch.bfloat16):
        loss = F.mse_loss(model(x.detach()).float(), target)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
