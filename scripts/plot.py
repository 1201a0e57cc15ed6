"""Draw saved runs of `bench`: `plot.py OUTPUT.svg BENCH.csv...`.

Runs on GEMMs give a series each. Those on whole models give one plot, titled by the first's name.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

from quack_aot.bench.models.sides import COMPILED, EAGER, LIGER, OURS
from quack_aot.bench.models.workloads import WORKLOADS
from quack_aot.bench.plots import ModelTimes, save_models, save_ratios

Row = dict[str, str]

RIVAL_NAMES = {EAGER: "Eager", LIGER: "Liger", COMPILED: "torch.compile"}
LABELS = {
    "train_llama": "Llama-3.1-8B",
    "train_qwen": "Qwen3-1.7B",
    "train_lora": "Llama-3.1-8B with LoRA",
    "train_moe": "Qwen3-30B-A3B (experts)",
    "train_mixtral": "Mixtral-8x7B (experts)",
    "small_batch": "Qwen3-1.7B, 512 tokens",
    "train_bert": "BERT-base",
    "infer_bert": "BERT-base",
    "prefill_llama": "Llama-3.1-8B, the prompt",
    "decode_llama": "Llama-3.1-8B, a token",
    "decode_qwen": "Qwen3-1.7B, a token",
    "decode_moe": "Qwen3-30B-A3B, a token",
    "decode_batch": "Llama-3.1-8B, 16 sequences",
    "decode_8b": "All of Llama-3.1-8B, a token",
    "generate": "Qwen3-1.7B, in generate()",
}
"""A workload that has none is shown by its name."""


def plot_gemms(output: Path, rows: list[Row]) -> None:
    shapes: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for row in rows:
        ratios = shapes[row["regime"], "{m} x {n} x {k} {layout}".format(**row)]
        ratios["{gpu}, {dtype}".format(**row)] = float(row["cublas_us"]) / float(row["our_us"])
    save_ratios(output, "Against cuBLAS", [(*shape, x) for shape, x in shapes.items()])


def plot_models(output: Path, rows: list[Row], card: str) -> None:
    """A rival that failed or was wrong is left out. If our side did, there is no plot."""
    times: dict[str, dict[str, float]] = {row["workload"]: {} for row in rows}
    for row in rows:
        if row.get("right", "True") == "True":
            times[row["workload"]][row["side"]] = float(row["step_ms"])
    models = []
    for name, sides in times.items():
        if OURS not in sides:
            sys.exit(f"{name} has no right result of ours")
        group = "Training" if WORKLOADS[name].job.trains else "Inference"
        rivals = {RIVAL_NAMES[side]: ms for side, ms in sides.items() if side in RIVAL_NAMES}
        models.append(ModelTimes(group, LABELS.get(name, name), sides[OURS], rivals))
    title = f"patch(model) beside its rivals: {card}, bf16. Decoders are cut to fewer layers"
    save_models(output, title, models)


def main(output: str, *sources: str) -> None:
    rows = [row for x in sources for row in csv.DictReader(Path(x).read_text("utf-8").splitlines())]
    if "workload" in rows[0]:
        plot_models(Path(output), rows, Path(sources[0]).stem.upper())
    else:
        plot_gemms(Path(output), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
