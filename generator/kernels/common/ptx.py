"""Single PTX instructions on plain addresses: Int32 for shared memory, Int64 for global."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Float32, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

from .target import has_clusters

_CONSTRAINT = {Int32: "r", Int64: "l", Float32: "f"}


def asm(text: str, *inputs: Any, out: Sequence[Any] = (), pure: bool = False) -> list[Any]:
    """Inline PTX. `$0`, `$1`, ... are the outputs, then the inputs."""
    constraints = [f"=&{_CONSTRAINT[kind]}" for kind in out]
    constraints += [_CONSTRAINT[type(x)] for x in inputs]
    types = [kind.mlir_type for kind in out]
    several = len(out) > 1
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if several else types[0] if out else None,
        [x.ir_value() for x in inputs],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
    )
    if not several:
        return [kind(result) for kind in out]
    return [
        kind(llvm.extractvalue(kind.mlir_type, result, ir.DenseI64ArrayAttr.get([i])))
        for i, kind in enumerate(out)
    ]


def update(text: str, floats: Sequence[Float32], *inputs: Any) -> list[Float32]:
    """As `asm`, with outputs that start as `floats`, in the same registers."""
    places, kind = range(len(floats)), Float32.mlir_type
    constraints = ["=f"] * len(floats) + [_CONSTRAINT[type(x)] for x in inputs]
    result = llvm.inline_asm(
        llvm.StructType.get_literal([kind] * len(floats)),
        [x.ir_value() for x in (*inputs, *floats)],
        text,
        ",".join([*constraints, *map(str, places), "~{memory}"]),
        has_side_effects=True,
    )
    return [Float32(llvm.extractvalue(kind, result, ir.DenseI64ArrayAttr.get([i]))) for i in places]


def _operands(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return f"{{{names}}}" if count > 1 else names


def load(opcode: str, address: Any, kind: Any, count: int = 1, when: Any = True) -> list[Any]:
    """`count` registers from `address`, or zeros where `when` is false."""
    vector = f".v{count}" if count > 1 else ""
    space, _, width = opcode.rpartition(".")
    text = f"{space}{vector}.{width} {_operands(0, count)}, [${count}];"
    if when is True:
        return asm(text, address, out=[kind] * count)
    zeros = " ".join(f"mov.b32 ${i}, 0;" for i in range(count))
    guarded = f"{{ .reg .pred p; setp.ne.s32 p, ${count + 1}, 0; {zeros} @p {text} }}"
    return asm(guarded, address, Int32(Boolean(when)), out=[kind] * count)


def store(opcode: str, address: Any, values: Sequence[Any], when: Any = True) -> None:
    """Write (or, with a `red` opcode, add) `values` to `address` where `when` is true."""
    count = len(values)
    if count > 1 and opcode.startswith("red") and not has_clusters():  # sm_80 has no vector form
        for i, value in enumerate(values):
            store(opcode, address + 4 * i, [value], when)
        return
    vector = f".v{count}" if count > 1 else ""
    space, _, width = opcode.rpartition(".")
    text = f"{space}{vector}.{width} [$0], {_operands(1, count)};"
    if when is True:
        asm(text, address, *values)
    else:
        guarded = f"{{ .reg .pred p; setp.ne.s32 p, ${count + 1}, 0; @p {text} }}"
        asm(guarded, address, *values, Int32(Boolean(when)))


def prefetch(address: Int64, size_bytes: Int32) -> None:
    """Draw whole, aligned 16-byte units into the L2. On sm_80 it does nothing."""
    if has_clusters():
        asm("cp.async.bulk.prefetch.L2.global [$0], $1;", address, size_bytes)


def arrive_after_copies(barrier: cute.Pointer) -> None:
    """This thread's arrival, which comes once all its `cp.async` so far have landed."""
    asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", Int32(barrier.toint()))


def pack(dtype: str, low: Float32, high: Float32, movable: bool = True) -> Int32:
    """Two floats rounded to `dtype`, in one register. If `movable`, it may leave its loop."""
    kind = {"bf16": "bf16x2", "fp16": "f16x2"}[dtype]
    return asm(f"cvt.rn.{kind}.f32 $0, $1, $2;", high, low, out=[Int32], pure=movable)[0]


def widen(dtype: str, bits: Int32) -> Float32:
    """The low half of `bits`, read as `dtype`."""
    kind = {"bf16": "bf16", "fp16": "f16"}[dtype]
    text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; cvt.f32.{kind} $0, low; }}"
    return asm(text, bits, out=[Float32], pure=True)[0]


def unpack(dtype: str, word: Int32) -> list[Float32]:
    """Both halves of `word`, the low one first."""
    kind = {"bf16": "bf16", "fp16": "f16"}[dtype]
    convert = f"cvt.f32.{kind} $0, low; cvt.f32.{kind} $1, high;"
    text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {convert} }}"
    return asm(text, word, out=[Float32] * 2, pure=True)


def offset(base: Int64, index: Int32, step_bytes: Any) -> Int64:
    """base + index * step_bytes, in one instruction."""
    text = "mad.wide.s32 $0, $1, $2, $3;"
    return asm(text, index, Int32(step_bytes), base, out=[Int64], pure=True)[0]


def load_either(address: Int64, wide: Int32, is_16bit: Int32) -> Int32:
    """The bits of an fp32 or of a 16-bit element, or with neither flag 0."""
    text = (
        "{ .reg .pred wide, narrow; mov.b32 $0, 0;"
        " setp.ne.s32 wide, $2, 0; setp.ne.s32 narrow, $3, 0;"
        " @wide ld.global.b32 $0, [$1]; @narrow ld.global.u16 $0, [$1]; }"
    )
    return asm(text, address, wide, is_16bit, out=[Int32])[0]


def either_value(dtype: str, fp32: Int32, bits: Int32) -> Float32:
    return Float32(cutlass.select_(fp32 != 0, bits.bitcast(Float32), widen(dtype, bits)))


def shared(address: Int32, kind: Any = Int64) -> cute.Pointer:
    """A shared-memory address as a pointer, for the DSL's own operations."""
    return cute.make_ptr(kind, address, AddressSpace.smem, assumed_align=8)


def choose_pointer(condition: Any, if_true: Any, if_false: Any) -> Any:
    address = cutlass.select_(condition, Int64(if_true.toint()), Int64(if_false.toint()))
    return cute.make_ptr(Int64, Int64(address), AddressSpace.generic, assumed_align=64).llvm_ptr


def address_of(pointer: Any) -> Int64:
    """The address in a tensor map's pointer, or in what `choose_pointer` gives."""
    is_dsl = hasattr(pointer, "toint")
    return Int64(pointer.toint() if is_dsl else llvm.ptrtoint(Int64.mlir_type, pointer))


def shared_base() -> Int32:
    """The start of the block's dynamic shared memory."""
    return Int32(cute.arch.get_dyn_smem(Int32, alignment=1024).toint())


def in_block(address: Int32, rank: Int32) -> Int32:
    """The same shared-memory address in block `rank` of the cluster."""
    return asm("mapa.shared::cluster.u32 $0, $1, $2;", address, rank, out=[Int32], pure=True)[0]


def generic_in_block(address: Int32, rank: Int32) -> Int64:
    """As `in_block`, for loads with no state space, which share one conversion."""
    text = "{ .reg .b64 x; cvt.u64.u32 x, $1; cvta.shared.u64 x, x; mapa.u64 $0, x, $2; }"
    return asm(text, address, rank, out=[Int64], pure=True)[0]


def warp_index() -> Int32:
    return cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5) & 31


def divide(
    dividend: Int32, divisor: Int32, fast_divmod: Int64 | None = None
) -> tuple[Int32, Int32]:
    """Quotient and remainder of numbers that are not negative.

    With the planner's `fast_divmod` constants it takes two instructions, not twenty.
    """
    if fast_divmod is None:
        quotient = asm("div.u32 $0, $1, $2;", dividend, divisor, out=[Int32], pure=True)[0]
    else:
        text = (
            "{ .reg .b32 factor, shift; .reg .b64 wide; mov.b64 {factor, shift}, $2;"
            " mul.wide.u32 wide, $1, factor; shr.u64 wide, wide, shift; cvt.u32.u64 $0, wide; }"
        )
        quotient = asm(text, dividend, fast_divmod, out=[Int32], pure=True)[0]
    return quotient, dividend - quotient * divisor


def pin(value: Any) -> Any:
    """The value, computed here. The compiler would otherwise put that off until it is needed."""
    return asm(f"mov.b{type(value).width} $0, $1;", value, out=[type(value)])[0]


def keep(*params: Any) -> None:
    """Mention a kernel's parameters. The compiler would drop from its list any that are unused."""
    addresses = [Int64(x.get_ptr().toint()) for x in params if hasattr(x, "get_ptr")]
    asm("", *addresses, *(x for x in params if type(x) in _CONSTRAINT))
