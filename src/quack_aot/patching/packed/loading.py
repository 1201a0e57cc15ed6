"""`load_pretrained`: a quantised checkpoint of `transformers`, as it is."""

import importlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...nn.packed_modules import SCALE, freeze, packed_names
from ...ops.packed.formats import format_of
from ..forwards import HALVES
from ..patch import patch
from .schemes import read_scheme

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

    It opens safetensors files in block-scaled FP8, and in 4 bits: GPTQ, AWQ, compressed-tensors and
    MXFP4. The weights never exist in 16 bits.

    Args:
        options: Those of `from_pretrained`, such as `device_map="cuda"`. `dtype` is that of all
            that is not packed. It defaults to the config's, or to bf16 if that is not 16-bit.
    """
    transformers = importlib.import_module("transformers")
    from .folders import take_scheme, unusual_weights_name  # noqa: PLC0415
    from .quantizer import METHOD  # noqa: PLC0415  (these import transformers)
    from .saving import prepare_saving  # noqa: PLC0415

    for name in set(REFUSED).intersection(options):
        raise TypeError(f"load_pretrained takes no {name}: it opens the checkpoint whole, as it is")
    source = os.fspath(name_or_folder)
    where = {name: options[name] for name in FOR_CONFIG if name in options}
    dtype = options.pop("dtype", options.pop("torch_dtype", "auto"))
    config, options = transformers.AutoConfig.from_pretrained(
        source, return_unused_kwargs=True, **options
    )
    stored = take_scheme(config, source, where)
    read_scheme(stored, source)  # before any weights are downloaded
    if weights_name := unusual_weights_name(Path(source, where.get("subfolder") or "")):
        config.transformers_weights = weights_name
    config.quantization_config = {
        "quant_method": METHOD,
        "stored": stored,
        "source": source,
        "key_mapping": options.get("key_mapping"),
    }
    if dtype in (None, "auto"):
        dtype = config.dtype if config.dtype in HALVES else torch.bfloat16
    options = {name: x for name, x in options.items() if name != "name_or_path"} | where
    try:
        model, found = model_class(transformers, config).from_pretrained(
            source, config=config, dtype=dtype, output_loading_info=True, **options
        )
    except json.JSONDecodeError as error:  # transformers names any other file itself
        raise ValueError(f"the index of the shards of {source} is no JSON: {error}") from None
    except KeyError as error:
        if error.args not in (("weight_map",), ("metadata",)):
            raise
        raise ValueError(f"the index of the shards of {source} has no {error}") from None
    if missing := sorted(found["missing_keys"]):
        more = f", and {len(missing) - 1} more" * (len(missing) > 1)
        raise ValueError(f"{source} lacks {missing[0]}{more}")
    config_to_save = model.hf_quantizer.config_to_save
    finish(model)
    prepare_saving(model, config_to_save)
    patch(model)
    return model


def model_class(transformers: Any, config: Any) -> Any:
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    return next(filter(None, named), transformers.AutoModelForCausalLM)


def finish(model: Any) -> None:
    """Leave it as `quantize` would: its modules know how to be cast and trained over."""
    for name in "hf_quantizer", "quantization_method", "is_quantized":
        vars(model).pop(name, None)
    vars(model.config).pop("transformers_weights", None)
    for module in model.modules():
        freeze(module)
        for name, x in module.named_parameters(recurse=False):
            # Some releases cast no tensor that they rename.
            if x.dtype in HALVES and x.dtype != model.config.dtype and not name.endswith(SCALE):
                x.data = x.data.to(model.config.dtype)
        for data in map(module.get_parameter, packed_names(module)):
            format_of(data).check_device(data.device)
