"""A workload's model and inputs, and one step of it on any side.

The sides share one set of weights, the same tokens and one cache, so they compute the same thing.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from .workloads import Job, Workload

LORA_RANK = 16
SAMPLED_ELEMENTS = 4096
"""Of each gradient that is checked."""
CACHE_MULTIPLE = 64

Step = Callable[[], Tensor]
"""It returns the result by which sides are compared."""


def build_model(workload: Workload, device: torch.device) -> Any:
    """With random bf16 weights, made on the device."""
    config = getattr(transformers, f"{workload.model.family}Config")(**workload.model.config)
    kind: Any = transformers.AutoModelForCausalLM
    if not workload.model.is_causal:
        kind = transformers.AutoModelForMaskedLM if workload.job.trains else transformers.AutoModel
    torch.manual_seed(0)
    with device:
        model = kind.from_config(config, dtype=torch.bfloat16).train(workload.job.trains)
    if workload.job is not Job.LORA:
        return model
    peft = importlib.import_module("peft")
    # By default one of each pair of matrices starts as zeros, and the other gets no gradient.
    lora = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, lora)


class Steps:
    """What the sides of a workload share."""

    def __init__(self, workload: Workload, model: Any) -> None:
        self.workload, self.model = workload, model
        shape = workload.batch, workload.length
        self.tokens = torch.randint(model.config.vocab_size, shape, device=model.device)

    def step_of(self, side: Any) -> Step:
        """`side` is called as the model is."""
        return functools.partial(self.run, side)

    def run(self, side: Any) -> Tensor:
        raise NotImplementedError

    def read_bytes(self) -> int:
        """What a token must read from memory, where that bounds its time. Otherwise 0."""
        return 0


class Training(Steps):
    """The result is the start of every third weight's gradient. There is no optimizer."""

    def __init__(self, workload: Workload, model: Any) -> None:
        super().__init__(workload, model)
        self.sampled = [x for x in model.parameters() if x.requires_grad][1::3]
        self.options = {"use_cache": False} if workload.model.is_causal else {}

    def run(self, side: Any) -> Tensor:
        tokens, has_fp32_weights = self.tokens, self.workload.job is Job.LORA
        try:
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=has_fp32_weights):
                loss = side(input_ids=tokens, labels=tokens, **self.options).loss
            loss.backward()
            return torch.cat([x.grad.flatten()[:SAMPLED_ELEMENTS] for x in self.sampled])
        finally:
            self.model.zero_grad()


class Encoding(Steps):
    @torch.no_grad()
    def run(self, side: Any) -> Tensor:
        return side(input_ids=self.tokens).last_hidden_state


class Prefill(Steps):
    @torch.no_grad()
    def run(self, side: Any) -> Tensor:
        return side(input_ids=self.tokens, logits_to_keep=1).logits


class Generation(Steps):
    """The result is the first token's logits: after a near tie, the sides' texts part."""

    def run(self, side: Any) -> Tensor:
        return side.generate(
            self.tokens,
            min_new_tokens=self.workload.new_tokens,
            max_new_tokens=self.workload.new_tokens,
            do_sample=False,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits[0]


@dataclass(frozen=True)
class CapturedStep:
    graph: torch.cuda.CUDAGraph
    logits: Tensor
    side: Any
    """A graph does not keep alive the weights that it reads, such as a quantised side's."""

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.logits


class Decoding(Steps):
    """On a static cache, whose length is a device tensor that each token advances.

    Only on a GPU is a token a graph. The result is the last token's logits.
    """

    @torch.no_grad()
    def __init__(self, workload: Workload, model: Any) -> None:
        super().__init__(workload, model)
        room = workload.length + workload.new_tokens
        room += -room % CACHE_MULTIPLE
        self.cache: Any = transformers.StaticCache(model.config, max_cache_len=room)
        is_renamed = "cache" in inspect.signature(model.forward).parameters  # in newer transformers
        self.options = {"cache" if is_renamed else "past_key_values": self.cache}
        model(input_ids=self.tokens, logits_to_keep=1, **self.options)
        self.token = self.tokens[:, :1].clone()

    def read_bytes(self) -> int:
        """The weights that a token needs, and the cache at its mean length."""
        model, workload = self.model, self.workload
        unread = model.get_input_embeddings().weight
        weights = {*model.parameters()} - {unread} | {model.get_output_embeddings().weight}
        choices = workload.batch * getattr(model.config, "num_experts_per_tok", 0)
        dense = sum(x.nbytes for x in weights if x.ndim < 3)
        experts = sum(x[:choices].nbytes for x in weights if x.ndim == 3)
        length = workload.length + workload.new_tokens // 2
        return dense + experts + sum(2 * x.keys[:, :, :length].nbytes for x in self.cache.layers)

    def rewind(self) -> None:
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.workload.length)

    @torch.no_grad()
    def run(self, side: Any) -> Tensor:
        return side(input_ids=self.token, **self.options).logits

    def step_of(self, side: Any) -> Step:
        next_token = self.captured(side) if self.token.is_cuda else super().step_of(side)

        def step() -> Tensor:
            self.rewind()
            for _ in range(self.workload.new_tokens):
                logits = next_token()
            return logits

        return step

    def captured(self, side: Any) -> Step:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self.rewind()
            self.run(side)  # cuBLAS and the compiler must not start inside a capture
            self.rewind()
        with torch.cuda.graph(graph, stream=stream):
            logits = self.run(side)

        return CapturedStep(graph, logits, side)


STEPS: dict[Job, type[Steps]] = {
    Job.TRAIN: Training,
    Job.LORA: Training,
    Job.ENCODE: Encoding,
    Job.PREFILL: Prefill,
    Job.DECODE: Decoding,
    Job.GENERATE: Generation,
}
