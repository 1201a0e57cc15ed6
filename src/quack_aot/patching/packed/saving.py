"""What makes `save_pretrained` write a model's packed weights in a public format."""

from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer

from ...nn.packed_adapters import has_packed_weights
from ...nn.packed_modules import ORDER, SCALE, packed_names, packed_weight
from ...ops.packed.repacking import published
from .configs import config_for
from .convert import is_interleaved, is_pretrained
from .parts import Splitter, key_of
from .schemes import FP8_SCHEME, read_scheme
from .stacking import save_with_scales


class Publisher(HfQuantizer):
    """A 4-bit model's `hf_quantizer`, which `save_pretrained` asks for the tensors to write.

    It holds nothing: the model's config says what the format is.
    """

    is_trainable = is_compileable = True

    def is_serializable(self, *options: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, Any]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapters are saved
            return None, {}
        config = model.config.quantization_config
        if not config or (scheme := read_scheme(config, "the model")) is None:
            raise ValueError(
                "no public format holds this mix of packed weights; save its state_dict() with "
                "torch.save, or quantise it in one way"
            )
        state, layout = model.state_dict(), scheme.layout
        splitter = Splitter(get_model_conversion_mapping(model), layout)
        for prefix, module in model.named_modules():
            for own in packed_names(module):
                name, weight = f"{prefix}.{own}", packed_weight(module, own)
                if weight.data.is_meta:
                    raise ValueError(f"{name} is offloaded, and so cannot be repacked to be saved")
                for end in "", SCALE, ORDER:
                    state.pop(name + end, None)
                for part in splitter.parts(name, weight.shape, is_interleaved(module)):
                    order = None if weight.order is None else weight.order[part.expert]
                    tensors = published(layout, part.of(weight.data), part.of(weight.scale), order)
                    state.update({key_of(part.name, x): y for x, y in tensors.items()})
        return state, {}


class InnerPublisher(Publisher):
    """That of a model within another, whose config and rules for names are not its own."""

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, Any]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        raise ValueError(
            f"this {type(model).__name__} has packed weights as a part of a larger model; call "
            "save_pretrained on that one"
        )


def prepare_saving(model: Any, config: dict[str, Any] | None = None) -> None:
    """`config` is the `quantization_config` of the 4-bit checkpoint that the model was, if any."""
    save_with_scales(model)
    config = config or config_for(model)
    model.config.quantization_config = config
    if not config or config["quant_method"] != FP8_SCHEME["quant_method"]:
        model.hf_quantizer = Publisher(None)
    elif isinstance(vars(model).get("hf_quantizer"), Publisher):
        del model.hf_quantizer
    for inner in model.modules():
        if inner is not model and is_pretrained(inner) and has_packed_weights(inner):
            inner.hf_quantizer = InnerPublisher(None)
