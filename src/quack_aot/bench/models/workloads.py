"""The models that `bench` runs, and what it does with each.

A decoder is a slice of a public model: its widths, and the same share of its layers as of its
vocabulary. So the loss weighs what it does in the whole model.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


class Job(enum.Enum):
    TRAIN = "forward, loss and backward"
    LORA = "forward, loss and backward, with LoRA under autocast"
    ENCODE = "forward"
    PREFILL = "forward, with a cache and the last token's logits"
    DECODE = "a token from a CUDA graph"
    GENERATE = "a token from generate()"

    @property
    def trains(self) -> bool:
        return self in (Job.TRAIN, Job.LORA)


@dataclass(frozen=True, kw_only=True)
class Model:
    family: str
    """Its config's class in `transformers`, without the `Config`."""
    config: Mapping[str, Any]
    is_causal: bool = True
    has_liger: bool = True

    @property
    def has_experts(self) -> bool:
        return "num_experts_per_tok" in self.config


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    model: Model
    job: Job
    batch: int = 1
    length: int
    """The tokens of a sequence, or of the prompt."""
    new_tokens: int = 1
    """A step makes so many, and its time is given for each."""
    formats: tuple[str, ...] = ()
    """For each, it has a side whose weights are packed so."""

    @property
    def packages(self) -> tuple[str, ...]:
        return ("transformers", "peft") if self.job is Job.LORA else ("transformers",)


LLAMA = Model(  # an eighth of Llama-3.1-8B
    family="Llama",
    config={
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_hidden_layers": 4,
        "vocab_size": 16032,
    },
)
WHOLE_LLAMA = Model(
    family="Llama", config={**LLAMA.config, "num_hidden_layers": 32, "vocab_size": 128256}
)
QWEN = Model(  # a seventh of Qwen3-1.7B
    family="Qwen3",
    config={
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_hidden_layers": 4,
        "vocab_size": 21704,
    },
)
DEEP_QWEN = Model(  # half of it
    family="Qwen3", config={**QWEN.config, "num_hidden_layers": 14, "vocab_size": 75968}
)
MOE = Model(  # a 24th of Qwen3-30B-A3B
    family="Qwen3Moe",
    config={
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 2,
        "vocab_size": 6336,
    },
    has_liger=False,  # its experts tune for minutes, and then lose to the compiler
)
MIXTRAL = Model(  # a 16th of Mixtral-8x7B
    family="Mixtral",
    config={
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 2,
        "vocab_size": 2000,
    },
    has_liger=False,
)
BERT = Model(  # all of BERT-base. With dropout, no two sides' results could be compared.
    family="Bert",
    config={"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    is_causal=False,
    has_liger=False,
)

WORKLOADS = {
    x.name: x
    for x in (
        Workload(name="train_llama", model=LLAMA, job=Job.TRAIN, batch=4, length=2048),
        Workload(name="train_qwen", model=QWEN, job=Job.TRAIN, batch=4, length=2048),
        Workload(name="train_moe", model=MOE, job=Job.TRAIN, batch=4, length=2048),
        Workload(name="train_mixtral", model=MIXTRAL, job=Job.TRAIN, batch=4, length=2048),
        Workload(
            name="train_lora", model=LLAMA, job=Job.LORA, batch=4, length=2048, formats=("int4",)
        ),
        Workload(name="small_batch", model=DEEP_QWEN, job=Job.TRAIN, length=512),
        Workload(name="train_bert", model=BERT, job=Job.TRAIN, batch=8, length=128),
        Workload(name="infer_bert", model=BERT, job=Job.ENCODE, batch=8, length=128),
        Workload(
            name="prefill_llama",
            model=LLAMA,
            job=Job.PREFILL,
            batch=4,
            length=2048,
            formats=("fp8", "int4"),
        ),
        Workload(
            name="decode_llama",
            model=LLAMA,
            job=Job.DECODE,
            length=512,
            new_tokens=50,
            formats=("fp8", "int4"),
        ),
        Workload(name="decode_qwen", model=QWEN, job=Job.DECODE, length=512, new_tokens=50),
        Workload(name="decode_moe", model=MOE, job=Job.DECODE, length=512, new_tokens=50),
        Workload(
            name="decode_batch", model=LLAMA, job=Job.DECODE, batch=16, length=2048, new_tokens=50
        ),
        Workload(name="decode_8b", model=WHOLE_LLAMA, job=Job.DECODE, length=512, new_tokens=50),
        Workload(name="generate", model=DEEP_QWEN, job=Job.GENERATE, length=128, new_tokens=50),
    )
}
MODEL_SUITES = ("train", "infer", *WORKLOADS)


def workloads_in(suites: Sequence[str]) -> list[Workload]:
    return [
        x
        for x in WORKLOADS.values()
        if x.name in suites or ("train" if x.job.trains else "infer") in suites
    ]
