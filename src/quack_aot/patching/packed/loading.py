"""`load_pretrained`: a quantised checkpoint of `transformers`, as it is."""

import importlib
import os
from typing import Any

import torch
from torch import nn

from ...nn.packed_modules import freeze, packed_names
from ...ops.packed.formats import format_of
from ..forwards import HALVES
from ..patch import patch
from .checkpoint import check_scheme
from .convert import prepare_saving

FOR_CONFIG = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token", "trust_remote_code"),
)
"""The options that say where a checkpoint's files are."""
REFUSED = (
    *("config", "quantization_config", "output_loading_info", "state_dict", "gguf_file"),
    *("tp_plan", "distributed_config"),
)


def load_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> nn.Module:
    """A model of `transformers` with the checkpoint's packed weights, frozen and patched.

    It opens FP8 with a scale for each block of 128x128, in safetensors files. The weights never
    exist in 16 bits.

    Args:
        options: Those of `from_pretrained`, such as `device_map="cuda"`. `dtype` is that of all
            that is not packed. It defaults to the config's, or to bf16 if that is not 16-bit.
    """
    transformers = importlib.import_module("transformers")
    from .quantizer import METHOD  # noqa: PLC0415  (it imports transformers)

    for name in set(REFUSED).intersection(options):
        raise TypeError(f"load_pretrained takes no {name}: it opens the checkpoint whole, as it is")
    source = os.fspath(name_or_folder)
    where = {name: options[name] for name in FOR_CONFIG if name in options}
    dtype = options.pop("dtype", options.pop("torch_dtype", "auto"))
    config, options = transformers.AutoConfig.from_pretrained(
        source, return_unused_kwargs=True, **options
    )
    check_scheme(getattr(config, "quantization_config", None), source)
    config.quantization_config = {"quant_method": METHOD}
    if dtype in (None, "auto"):
        dtype = config.dtype if config.dtype in HALVES else torch.bfloat16
    options = {name: x for name, x in options.items() if name != "name_or_path"} | where
    model, found = model_class(transformers, config).from_pretrained(
        source, config=config, dtype=dtype, output_loading_info=True, **options
    )
    if missing := sorted(found["missing_keys"]):
        more = f", and {len(missing) - 1} more" * (len(missing) > 1)
        raise ValueError(f"{source} lacks {missing[0]}{more}")
    finish(model)
    patch(model)
    return model


def model_class(transformers: Any, config: Any) -> Any:
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    return next(filter(None, named), transformers.AutoModelForCausalLM)


def finish(model: Any) -> None:
    """Leave it as `quantize` would: its modules know how to be cast, trained over and saved."""
    for name in "hf_quantizer", "quantization_method", "is_quantized":
        vars(model).pop(name, None)
    prepare_saving(model)
    for module in model.modules():
        freeze(module)
        for x in module.parameters(recurse=False):  # some releases cast no tensor that they rename
            if x.dtype in HALVES and x.dtype != model.config.dtype:
                x.data = x.data.to(model.config.dtype)
        for data in map(module.get_parameter, packed_names(module)):
            format_of(data).check_device(data.device)
