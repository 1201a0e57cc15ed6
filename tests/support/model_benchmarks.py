"""Tiny workloads for `bench`, and tasks that a new process can import."""

import os
from dataclasses import replace
from pathlib import Path

from quack_aot.bench.models.workloads import WORKLOADS

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 96,
}
WHERE_PRESENT = {
    "num_key_value_heads": 1,
    "head_dim": 64,
    "moe_intermediate_size": 32,
    "num_experts": 2,  # both are always chosen, so a near tie moves no token
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
}


def tiny(name):
    workload = WORKLOADS[name]
    config = {key: WHERE_PRESENT.get(key, x) for key, x in workload.model.config.items()}
    model = replace(workload.model, config=config | SIZES)
    batch, new_tokens = min(workload.batch, 2), min(workload.new_tokens, 3)
    return replace(workload, model=model, batch=batch, length=13, new_tokens=new_tokens)


def logged_task(log: Path, name: str):
    """It notes each stage. A name such as "raises in measure" makes it fail there."""

    def reach(stage):
        with log.open("a") as file:
            file.write(f"{stage}: {name}\n")
        if name == f"raises in {stage}":
            raise MemoryError("no room\nand a second line")
        if name == f"dies in {stage}":
            os._exit(3)
        return os.getpid()

    reach("prepare")
    return lambda: reach("measure")
