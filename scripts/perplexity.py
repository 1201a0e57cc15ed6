"""What rounding a pretrained model's linear layers to each format costs in perplexity.

    python scripts/perplexity.py TEXT [--model NAME] [--windows 8]

Each weight is rounded as by `quantize`, and unpacked again. The model then runs in fp32, so only
the weights' rounding counts. The manual's figures are of the King James Bible, from Debian's
`bible-kjv`:

    bible -l 0 gen1:1-rev22:21 > kjv.txt
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quack_aot

LENGTH = 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMATS: list[dict[str, Any]] = [
    {"format": "int4"},
    {"format": "int4", "zero_points": True},
    {"format": "int4", "group_size": 32},
    {"format": "int4", "group_size": 32, "zero_points": True},
    {"format": "int4", "group_size": -1},
    {"format": "mxfp4"},
]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8, help=f"of {LENGTH} tokens, evenly apart")
    given = parser.parse_args()
    text, tokenizer = given.text.read_text("utf-8"), AutoTokenizer.from_pretrained(given.model)
    starts = [i * len(text) // given.windows for i in range(given.windows)]
    windows = [tokenizer(text[x : x + 16 * LENGTH]).input_ids[:LENGTH] for x in starts]
    if min(map(len, windows)) < LENGTH:
        parser.error(f"{given.text} is too short for {given.windows} windows")
    model = AutoModelForCausalLM.from_pretrained(given.model).to(DEVICE)
    layers = [x for x in model.base_model.modules() if isinstance(x, torch.nn.Linear)]
    weights = {x: x.weight.clone() for x in layers}
    model.float()

    def perplexity() -> float:
        batches = torch.tensor(windows, device=DEVICE).split(1)
        return torch.stack([model(x, labels=x).loss for x in batches]).mean().exp().item()

    print(f"{perplexity():8.2f}  as it is", flush=True)
    for options in FORMATS:
        for layer, weight in weights.items():
            layer.weight.copy_(quack_aot.pack_weight(weight, **options).dequantize(torch.float32))
        print(f"{perplexity():8.2f}  {options}", flush=True)


if __name__ == "__main__":
    main()
