"""Train a small Llama on the bytes of a text, once in bf16 and once in FP8, and compare the losses.

    python examples/train_fp8.py TEXT [--steps 500] [--curves FILE.csv]

Both runs start from the same fp32 weights and see the same batches, under bf16 autocast. The
manual's curves are of the King James Bible (1611, public domain), from Debian's `bible-kjv`:

    bible -l 0 gen1:1-rev22:21 > kjv.txt
"""

import argparse
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, get_cosine_schedule_with_warmup

import quack_aot

BATCH, LENGTH, TEST_BATCHES = 32, 256, 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = LlamaConfig(
    vocab_size=256,
    hidden_size=512,
    intermediate_size=2048,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=4,
    use_cache=False,
)


def loss_on(model: LlamaForCausalLM, tokens: torch.Tensor) -> torch.Tensor:
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(input_ids=tokens, labels=tokens).loss


def train(batches: torch.Tensor, test: torch.Tensor, fp8: bool) -> tuple[list[float], float]:
    """The loss of each step, and the final loss on the test batches."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG).to(DEVICE)
    quack_aot.patch(model, fp8=fp8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    losses = []
    for tokens in batches:
        loss = loss_on(model, tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    with torch.no_grad():
        final = torch.stack([loss_on(model, tokens) for tokens in test]).mean()
    return torch.stack(losses).tolist(), final.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--curves", type=Path, help="write the loss of each step to this file")
    options = parser.parse_args()

    text, count = options.text.read_bytes(), options.steps + TEST_BATCHES
    if len(text) < count * BATCH * LENGTH:
        parser.error(f"the text has {len(text)} bytes; it needs {count * BATCH * LENGTH}")
    passages = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, LENGTH, LENGTH)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    batches = passages[order[: count * BATCH]].view(count, BATCH, LENGTH).to(DEVICE, torch.int64)
    batches, test = batches.split([options.steps, TEST_BATCHES])

    bf16_losses, bf16 = train(batches, test, fp8=False)
    fp8_losses, fp8 = train(batches, test, fp8=True)
    print(f"loss on unseen text: bf16 {bf16:.4f}, FP8 {fp8:.4f} ({fp8 / bf16 - 1:+.2%})")
    if options.curves:
        pairs = enumerate(zip(bf16_losses, fp8_losses, strict=True), 1)
        rows = "".join(f"{step},{x:.4f},{y:.4f}\n" for step, (x, y) in pairs)
        options.curves.write_text("step,bf16,fp8\n" + rows)


if __name__ == "__main__":
    main()
