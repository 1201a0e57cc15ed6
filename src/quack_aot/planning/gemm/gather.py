"""Which calls run on the gather op's kernels, and in what layout.

A layer of experts asks for them by its ops' form. Any other call gets them where the grouped and
the dense kernels would need a copy, or have none: for a fused weight in the other order, for a
gathered product along K whose result is column-major, and for row scales.
"""

from ...core.archs import ARCHS
from ...core.formats import GATHER, GATHER_TRANSPOSED
from ...core.problem import Variant
from ...dispatch.dispatcher import Dispatcher
from .call import ABSENT, GemmCall, Groups, Indices, Matrix, Request
from .operands import Operand

MAX_PITCH_BYTES = 2**31


def in_best_form(dispatcher: Dispatcher | None, call: GemmCall, request: Request) -> GemmCall:
    """A caller's config holds wherever it is baked, and first for the call as it is."""
    is_dense = call.groups is None
    if call.scales or (is_dense and (not call.is_fused or variant_of(call).has_kernels)):
        return call
    forms = along_k(call) if call.varlen == "k" else along_m(dispatcher, call, request)
    forms = [x for x in forms if variant_of(x).has_kernels]
    if request.config and dispatcher:
        kept = [call] if call.form is not GATHER and variant_of(call).has_kernels else []
        baked = [x for x in kept + forms if dispatcher.find(variant_of(x), request.config)]
        forms = baked + forms if call.groups else baked
    return forms[0] if forms else call


def variant_of(call: GemmCall) -> Variant:
    """Of a fused call, or one along K. Other calls' layouts follow from their operands."""
    layout = "tn" if call.varlen == "k" else call.fused_layout
    return Variant(call.dtype, layout, call.epilogue.name, call.form.name)


def along_k(call: GemmCall) -> list[GemmCall]:
    assert call.groups is not None
    out, gathers = call.tensor("out"), call.form is GATHER or call.groups.gather.address
    if gathers and out.is_column_major and "bias" not in call.tensors:
        return [call._replace(form=GATHER_TRANSPOSED), call]
    return [call]


def along_m(dispatcher: Dispatcher | None, call: GemmCall, request: Request) -> list[GemmCall]:
    """The weight's own order comes first."""
    if not call.is_fused:
        return [call]
    if call.groups is None:
        if not suits_one_group(dispatcher, call, request):
            return []
        call = call._replace(groups=Groups("m", Indices(), Indices(), call.m, {}), form=GATHER)
    forms = [call._replace(form=GATHER, layout="nt")]
    if weight := single_weight(call):
        by_rows = call._replace(form=GATHER, layout="nn", b=weight, b_up=ABSENT)
        is_n_major = 0 < weight.row < weight.col
        is_either = not (weight.row and weight.col)
        leads = is_n_major or (is_either and call.epilogue.layout == "nn")
        forms.insert(0 if leads else 1, by_rows)
    is_as_baked = forms[0].layout == call.epilogue.layout and variant_of(call).has_kernels
    return [call, *forms] if is_as_baked and call.form is not GATHER else forms


def suits_one_group(dispatcher: Dispatcher | None, call: GemmCall, request: Request) -> bool:
    """For a dense call that has no kernels of its own. Only Hopper's gather kernels are timed."""
    is_hopper = dispatcher is None or "persistent" in ARCHS[dispatcher.gpu.arch].families
    parts = request.split_k or getattr(request.config, "split_k", 1)
    return is_hopper and call.batch == 1 and parts == 1


def single_weight(call: GemmCall) -> Matrix | None:
    """B as one matrix of N rows. A gated one is that only if it is interleaved."""
    gate, up = call.b, call.b_up
    if not up.address:
        return gate
    step_bytes = up.address - gate.address
    is_interleaved = gate.row == 2 * step_bytes > 0
    return gate._replace(row=step_bytes) if is_interleaved else None


def as_copied(a: Operand) -> Operand:
    """A, to be repacked unless `cp.async` can take its rows in whole units."""
    is_whole = a.inner % 8 == 0 and a.pitch_bytes < MAX_PITCH_BYTES
    return a._replace(addressable=a.addressable and is_whole)
