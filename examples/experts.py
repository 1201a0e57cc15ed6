"""A mixture of experts that trains, checked against a plain loop over its experts.

Nothing waits for the routing, so a step can be captured in a CUDA graph.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import quack_aot

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = quack_aot.MoE(hidden=64, width=96, experts=8, top_k=2, device=device)
x = torch.randn(256, 64, device=device, requires_grad=True)
target = x.detach().roll(1, 1).relu()


def looped(x: Tensor) -> Tensor:
    scores, chosen = quack_aot.topk(model.router(x), model.top_k)
    weights, total = scores.float().softmax(-1), torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(model.weight1, model.weight2, strict=True)):
        tokens, places = torch.where(chosen == expert)
        pre = F.linear(x[tokens], gate_up)
        rows = F.linear(F.silu(pre[:, ::2]) * pre[:, 1::2], down)
        total = total.index_add(0, tokens, rows * weights[tokens, places, None])
    return total


def balance_loss(logits: Tensor) -> Tensor:
    """It is least when the router favours no expert."""
    return model.experts * logits.float().softmax(-1).mean(0).square().sum()


results = []
for function in (model, looped):
    with torch.autocast(device, torch.bfloat16):
        y = function(x).float()
    results.append([y, *torch.autograd.grad(F.mse_loss(y, target), [x, *model.parameters()])])
errors = [((ours - loop).norm() / loop.norm()).item() for ours, loop in zip(*results, strict=True)]
print(f"the result and the gradients differ from the loop's by at most {max(errors):.4f}")

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(31):
    with torch.autocast(device, torch.bfloat16):
        y, logits = model(x.detach(), return_router_logits=True)
    loss = F.mse_loss(y.float(), target)
    (loss + 0.01 * balance_loss(logits)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
