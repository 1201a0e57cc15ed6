"""Where a checkpoint keeps its scheme and its weights, which depends on the tool that wrote it."""

import json
from pathlib import Path
from typing import Any

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

SCHEME_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Earlier releases of AutoGPTQ and AutoAWQ wrote the scheme only there, and named no method."""
AUTO_GPTQ_WEIGHTS = "gptq_model-*.safetensors"


def take_scheme(config: Any, source: str, where: dict[str, Any]) -> Any:
    """Its `quantization_config`, which is taken out of `config`. None if it has none.

    `where` has the options that say where the files are.
    """
    found = [
        vars(x).pop(name, None)
        for name in ("quantization_config", "compression_config")
        for x in (config, config.get_text_config(decoder=True))
    ]
    if any(x is not None for x in found):
        return next(x for x in found if x is not None)
    for name, method in SCHEME_FILES.items():
        if path := cached_file(source, name, _raise_exceptions_for_missing_entries=False, **where):
            try:
                return {"quant_method": method} | json.loads(Path(path).read_bytes())
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path} is no JSON object: {error}") from None
    return None


def unusual_weights_name(folder: Path) -> str | None:
    """AutoGPTQ names its file for the bits and the group size."""
    names = [x.name for x in folder.glob(AUTO_GPTQ_WEIGHTS)]
    has_usual = any((folder / x).exists() for x in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
    return names[0] if len(names) == 1 and not has_usual else None
