"""Cases of whole decoder layers of transformers: a training pass, and a decode step.

transformers and PEFT are optional, so importing this module imports neither.
"""

import functools
import importlib
import importlib.metadata
import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...patching.decoder.families import FAMILIES
from ...patching.decoder.twin import calls_of
from ...patching.wrappers import own_class
from .. import tensors
from ..untuned.case import normal
from .case import PatchedCase, Tensors, replica

DENSE_FAMILIES = tuple(name for name, x in FAMILIES.items() if x.sparse is None)
"""A router's choice jumps where a rounding breaks a tie, so experts have an `ExpertsCase`."""
OLDEST_TRANSFORMERS = 5, 17
MIXING = "quack_aot_mixing"
"""The name under which transformers knows `mix_heads`."""


@functools.cache
def version_of(package: str) -> tuple[int, ...]:
    """Empty if it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version(package))))
    except importlib.metadata.PackageNotFoundError:
        return ()


def has_transformers() -> bool:
    return version_of("transformers") >= OLDEST_TRANSFORMERS


def has_peft() -> bool:
    return bool(version_of("peft"))


def home_of(family: str) -> Any:
    """The Python module of its model."""
    name = family.partition(".")[0]
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def mix_heads(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    """In the place of PyTorch's attention, whose backward pass does not repeat its bits."""
    groups = query.unflatten(1, (key.shape[1], -1))
    mixed = groups + (key / 2 - value).unsqueeze(2)
    return mixed.flatten(1, 2).transpose(1, 2).contiguous(), None


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    width: int
    rotated: int


@dataclass(frozen=True, kw_only=True)
class DecoderCase(PatchedCase):
    family: str
    heads: Heads
    width: int
    """The MLP's."""
    bias: bool = False
    """In the families that have the choice."""

    def layer(self, attention: str) -> Any:
        home, name = home_of(self.family), self.family.partition(".")[2]
        text_config = getattr(home, name.replace("DecoderLayer", "TextConfig"), None)
        config = (text_config or getattr(home, name.replace("DecoderLayer", "Config")))()
        config.hidden_size, config.intermediate_size = self.shape[-1], self.width
        config.num_attention_heads, config.num_key_value_heads = self.heads.queries, self.heads.keys
        config.head_dim, config._attn_implementation = self.heads.width, attention
        config.attention_bias = config.mlp_bias = self.bias
        return getattr(home, name)(config, layer_idx=0)

    def rotation(self) -> Tensors:
        shape = *self.shape[:2], self.heads.rotated // 2
        angles = torch.empty(shape, device=tensors.DEVICE).uniform_(0, math.tau).repeat(1, 1, 2)
        dtype = torch.float32 if self.autocast else tensors.TORCH_DTYPES[self.dtype]
        return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


@dataclass(frozen=True)
class Lora:
    rank: int
    targets: tuple[str, ...]
    """The names of the linear layers that get an adapter."""
    fp32: bool = False


@dataclass(frozen=True, kw_only=True)
class TrainingCase(DecoderCase):
    """Both halves, forward and backward."""

    lora: Lora | None = None

    def module(self) -> nn.Module:
        importlib.import_module("transformers").AttentionInterface.register(MIXING, mix_heads)
        layer: nn.Module = self.layer(MIXING)
        if self.lora:
            peft, rank = importlib.import_module("peft"), self.lora.rank
            targets = list(self.lora.targets)
            config = peft.LoraConfig(r=rank, lora_alpha=rank // 2, target_modules=targets)
            peft.inject_adapter_in_model(config, layer)
        return layer

    def parameter(self, name: str, shape: torch.Size) -> Tensor:
        values = super().parameter(name, shape)
        return values.float() if self.lora and self.lora.fp32 and "lora_" in name else values

    def inputs(self) -> Tensors:
        return super().inputs() | self.rotation()

    def forward(self, module: nn.Module, x: Tensor, inputs: Tensors) -> Any:
        return module(x, position_embeddings=(inputs["cos"], inputs["sin"]), attention_mask=None)


@dataclass(frozen=True, kw_only=True)
class DecodingCase(DecoderCase):
    """One new token for each sequence, on a cache of the call's own."""

    context: int
    """The tokens in the cache."""

    def module(self) -> Any:
        return self.layer("eager").eval()

    def inputs(self) -> Tensors:
        shape = self.shape[0], self.heads.keys, self.context, self.heads.width
        cached = {name: normal(shape, self.dtype) for name in ("keys", "values")}
        return {"x": self.random(*self.shape), **cached, **self.rotation()}

    def run(self, module: nn.Module, inputs: Tensors) -> Tensors:
        cache = importlib.import_module("transformers").DynamicCache()
        cache.update(inputs["keys"], inputs["values"], 0)
        keywords = {calls_of(own_class(module)).cache: cache}
        rotation = inputs["cos"], inputs["sin"]
        with torch.no_grad():
            out = replica(module)(inputs["x"], position_embeddings=rotation, **keywords)
        return {"out": out, "keys": cache.layers[0].keys, "values": cache.layers[0].values}


def patch_every_family() -> None:
    """Later, the imports could pass for a hang, and what `patch` keeps of each class for a leak."""
    lora = Lora(16, ("o_proj",)) if has_peft() else None
    sizes: dict[str, Any] = {"shape": (1, 1, 64), "heads": Heads(1, 1, 64, 64), "width": 64}
    for family, bias in itertools.product(DENSE_FAMILIES, (False, True)):
        TrainingCase(**sizes, dtype="bf16", family=family, bias=bias, lora=lora).modules()
        DecodingCase(**sizes, dtype="bf16", family=family, bias=bias, context=1).modules()
