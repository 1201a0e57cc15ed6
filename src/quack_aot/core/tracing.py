"""Tracing a planner: running it on symbols, to list what it does with a call's sizes.

A `Symbol` acts as its value does, and adds each operation on it to a `Trace`. Where Python needs
the value itself, as for an `if`, the trace gets a guard. The instructions then give the planner's
own result for any sizes that pass the guards. `csrc/replay.h` runs them.

Traced code is ordinary Python, with these rules:

- A symbol has no hash. Pass it to a cache or a set through `opaque`, or make it `fixed`.
- A symbol may leave only in the result's tuples, lists, dicts and partials, and not in a closure.
- `type(x)` and `is` see the symbol. `isinstance` and `is None` work.
- No guard stands for an exception, so do not catch one from a symbol and go on.
- Plans share the lists and dicts that go into `opaque` or come out of it. Do not change them.

Each outcome of a branch takes another trace. So use `minimum`, `maximum` and `opaque` where the
outcome varies from size to size.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
Instruction = tuple[int, int, int]
"""An opcode and two operands. The result of a trace's instruction i is its register i."""

# The opcodes, as in `csrc/replay.h`.
ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, AND, OR, SHIFT_LEFT, SHIFT_RIGHT = range(9)
LESS, AT_MOST, EQUAL, UNEQUAL, MINIMUM, MAXIMUM, CALL = range(9, 16)
BIT_LENGTH, UNBOX, COPY, BOX_INT, BOX_BOOL, ITEM, ATTRIBUTE = range(16, 23)
GUARD_INTEGER, GUARD_TYPE, GUARD_LENGTH, GUARD_VALUE, RETURN = range(23, 28)
INTEGER, CONSTANT, INPUT, TUPLE = range(28, 32)

MAX_LENGTH = 4096
INTEGER_LIMIT = 2**63

_open_traces: list["Trace"] = []
"""Of all threads. While there is none, no argument needs to be searched for symbols."""


class Untraceable(Exception):
    """The code did something with a symbol that a trace cannot record."""


class Constants:
    """The objects that instructions name by number. Traces that share them can be compared."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, x: Any) -> int:
        if (key := identity(x)) not in self._numbers:
            self.objects.append(x)  # first, or an interrupt would leave x another's number
            self._numbers[key] = len(self.objects) - 1
        return self._numbers[key]


def identity(x: Any) -> Any:
    """Equal for two constants only if either can stand for the other, which 1 and True cannot."""
    if isinstance(x, (tuple, list, dict)):
        return type(x), *map(identity, x.items() if isinstance(x, dict) else x)
    if isinstance(x, slice):  # it has no hash before Python 3.12
        return slice, identity((x.start, x.stop, x.step))
    try:
        hash(x)
    except TypeError:
        return id(x)
    return type(x), x


class Trace:
    def __init__(self, constants: Constants) -> None:
        self.instructions: list[Instruction] = []
        self._constants, self._has_ended = constants, False
        self._known: dict[Hashable, int] = {}
        """The register of each operation so far. All are pure, so none is repeated."""

    def record(self, function: Callable[[Any], Any], argument: Any) -> list[Instruction]:
        """The instructions that compute `function(argument)`."""
        _open_traces.append(self)
        try:
            result = function(self.symbol(self.emit(INPUT), argument))
            self.emit(RETURN, self.object_register(result))
        finally:
            _open_traces.remove(self)
            self._has_ended = True
        if len(self.instructions) > MAX_LENGTH:
            raise Untraceable(f"the trace has over {MAX_LENGTH} instructions")
        return self.instructions

    def emit(self, opcode: int, a: int = 0, b: int = 0) -> int:
        if self._has_ended:
            raise Untraceable("a symbol was used after its trace had ended")
        instruction = opcode, a, b
        register = self._known.setdefault(instruction, length := len(self.instructions))
        if register == length:
            self.instructions.append(instruction)
        return register

    def symbol(self, register: int, value: Any) -> Any:
        """For a register that holds an object. Every symbol's type is guarded."""
        if type(value) is int:
            return Integer(self, self.emit(UNBOX, register), value)
        self.emit(GUARD_TYPE, register, self._constants.number(type(value)))
        if type(value) is bool:
            return self.guard_value(register, value)
        return None if value is None else Symbol(self, register, value)

    def guard_value(self, register: int, value: T) -> T:
        self.emit(GUARD_VALUE, register, self._constants.number(value))
        return value

    def call(self, function: Any, *arguments: Any) -> Any:
        value = value_of(function)(*map(value_of, arguments))
        return self.symbol(self._call_register(function, *arguments), value)

    def attribute(self, register: int, name: str) -> int:
        return self.emit(ATTRIBUTE, register, self._constants.number(name))

    def object_register(self, x: Any) -> int:
        """A register that holds x, which is built around any symbols in it."""
        return self.emit(*self._load(x))

    def _load(self, x: Any) -> Instruction:
        if type(x) is Integer:
            return BOX_BOOL if type(x._value) is bool else BOX_INT, x._register, 0
        if type(x) is Symbol:
            return COPY, x._register, 0
        if trace_in(x) is None:
            return CONSTANT, self._constants.number(x), 0
        if type(x) is tuple:
            register = self._tuple_register(x)
        elif isinstance(x, tuple):
            register = self._call_register(tuple.__new__, type(x), tuple(x))
        elif type(x) is functools.partial and not x.keywords:
            register = self._call_register(functools.partial, x.func, *x.args)
        elif type(x) in (list, dict):
            register = self._call_register(type(x), tuple(x.items() if type(x) is dict else x))
        else:
            raise Untraceable(f"a {type(x).__name__} holds a symbol")
        return COPY, register, 0

    def _call_register(self, function: Any, *arguments: Any) -> int:
        return self.emit(CALL, self.object_register(function), self._tuple_register(arguments))

    def _tuple_register(self, items: tuple[Any, ...]) -> int:
        """`TUPLE` takes the registers just before it."""
        loads = tuple(map(self._load, items))
        if loads not in self._known:
            self.instructions += (*loads, (TUPLE, len(loads), 0))
            self._known[loads] = len(self.instructions) - 1
        return self._known[loads]


def trace_in(x: Any) -> Trace | None:
    """That of the symbols in x, if there are any."""
    kind = type(x)
    if kind is Integer or kind is Symbol:
        return x._trace
    if kind is dict:
        x = tuple(x.values())
    elif kind is functools.partial:
        x = *x.args, x.keywords
    for item in x if isinstance(x, (tuple, list)) else ():
        if trace := trace_in(item):
            return trace
    return None


def replaced(x: Any, replace: Callable[["Symbol"], Any]) -> Any:
    """x, with each symbol in it replaced."""
    if type(x) is Integer or type(x) is Symbol:
        return replace(x)
    if trace_in(x) is None:
        return x
    if isinstance(x, tuple):
        return tuple.__new__(type(x), [replaced(item, replace) for item in x])
    if type(x) is dict:
        return {name: replaced(item, replace) for name, item in x.items()}
    raise Untraceable(f"a {type(x).__name__} holds a symbol")


def value_of(x: Any) -> Any:
    return replaced(x, operator.attrgetter("_value"))


def fixed(x: T) -> T:
    """x with plain values for its symbols. The trace then holds only for those values."""
    return replaced(x, lambda symbol: symbol._fixed()) if _open_traces else x


def opaque(function: Callable[..., T], *arguments: Any) -> T:
    """Call a pure function on plain values. A trace records the call, and not what is inside."""
    if _open_traces and (trace := trace_in(arguments)):
        return trace.call(function, *arguments)
    return function(*arguments)


def minimum(*numbers: T) -> T:
    """`min`, with no guard on which is least."""
    return extreme(MINIMUM, min, numbers) if _open_traces else min(numbers)  # type: ignore[type-var]


def maximum(*numbers: T) -> T:
    return extreme(MAXIMUM, max, numbers) if _open_traces else max(numbers)  # type: ignore[type-var]


def extreme(opcode: int, function: Any, numbers: tuple[Any, ...]) -> Any:
    if any(x.__class__ is not int for x in numbers):
        return opaque(function, *numbers)
    return functools.reduce(functools.partial(on_integers, opcode, function), numbers)


def on_integers(opcode: int, function: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    """One instruction if both operands are integers, and otherwise a call of the function."""
    if type(x) is Integer and type(y) is Integer:
        trace, a, b, value = x._trace, x._register, y._register, function(x._value, y._value)
    elif type(x) is Integer and is_integer(y):
        trace, a, b = x._trace, x._register, x._trace.emit(INTEGER, y)
        value = function(x._value, y)
    elif type(y) is Integer and is_integer(x):
        trace, a, b = y._trace, y._trace.emit(INTEGER, x), y._register
        value = function(x, y._value)
    else:
        return opaque(function, x, y)
    return Integer(trace, trace.emit(opcode, a, b), value)


def is_integer(x: Any) -> bool:
    return type(x) in (int, bool) and -INTEGER_LIMIT <= x < INTEGER_LIMIT


def operators(function: Any, opcode: int | None = None) -> tuple[Any, Any]:
    """The methods for a binary operator: its own, and its reflection."""
    if opcode is None:
        return (lambda x, y: opaque(function, x, y)), (lambda y, x: opaque(function, x, y))
    return (
        lambda x, y: on_integers(opcode, function, x, y),
        lambda y, x: on_integers(opcode, function, x, y),
    )


class Symbol:
    """Any object that depends on the sizes, such as the choice of a kernel."""

    __slots__ = "_register", "_trace", "_value"

    def __init__(self, trace: Trace, register: int, value: Any) -> None:
        self._trace, self._register, self._value = trace, register, value

    def _fixed(self) -> Any:
        return self._trace.guard_value(self._register, self._value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        register = self._trace.attribute(self._trace.object_register(self), name)
        return self._trace.symbol(register, getattr(self._value, name))

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if named:
            raise Untraceable("a symbol was called with keywords")
        return self._trace.call(self, *arguments)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self._value, tuple) and type(key) is int and key >= 0:
            return self._trace.symbol(self._trace.emit(ITEM, self._register, key), self._value[key])
        return opaque(operator.getitem, self, key)

    def __len__(self) -> int:
        self._trace.emit(GUARD_LENGTH, self._register, length := len(self._value))
        return length

    def __iter__(self) -> Iterator[Any]:
        items = self if isinstance(self._value, tuple) else opaque(tuple, self)
        return map(items.__getitem__, range(len(items)))

    def __contains__(self, item: Any) -> bool:
        return opaque(operator.contains, self, item)

    def __bool__(self) -> bool:
        return len(self) > 0 if isinstance(self._value, tuple) else opaque(operator.truth, self)

    def __round__(self) -> int:
        return opaque(round, self)

    def __neg__(self) -> Any:
        return 0 - self if type(self) is Integer else opaque(operator.neg, self)

    def __index__(self) -> int:
        return operator.index(self._fixed())

    def __float__(self) -> float:
        return float(self._fixed())

    def __repr__(self) -> str:
        return repr(self._fixed())

    def __str__(self) -> str:
        return str(self._fixed())

    def __hash__(self) -> int:
        raise Untraceable("a symbol has no hash, or a cache would keep it")

    __add__, __radd__ = operators(operator.add, ADD)
    __sub__, __rsub__ = operators(operator.sub, SUBTRACT)
    __mul__, __rmul__ = operators(operator.mul, MULTIPLY)
    __floordiv__, __rfloordiv__ = operators(operator.floordiv, DIVIDE)
    __mod__, __rmod__ = operators(operator.mod, REMAINDER)
    __and__, __rand__ = operators(operator.and_, AND)
    __or__, __ror__ = operators(operator.or_, OR)
    __lshift__, __rlshift__ = operators(operator.lshift, SHIFT_LEFT)
    __rshift__, __rrshift__ = operators(operator.rshift, SHIFT_RIGHT)
    __truediv__, __rtruediv__ = operators(operator.truediv)
    __pow__, __rpow__ = operators(operator.pow)
    __lt__, __gt__ = operators(operator.lt, LESS)
    __le__, __ge__ = operators(operator.le, AT_MOST)
    __eq__, _ = operators(operator.eq, EQUAL)
    __ne__, _ = operators(operator.ne, UNEQUAL)
    del _


class Integer(Symbol):
    """An int or a bool, whose register holds it as a machine's integer."""

    __slots__ = ()

    def _fixed(self) -> Any:
        if not is_integer(self._value):
            raise Untraceable(f"{self._value} has over 64 bits")
        self._trace.emit(GUARD_INTEGER, self._register, self._value)
        return self._value

    def bit_length(self) -> Any:
        register = self._trace.emit(BIT_LENGTH, self._register)
        return Integer(self._trace, register, self._value.bit_length())

    def __bool__(self) -> bool:
        truth: Any = self if type(self._value) is bool else self != 0
        return bool(truth._fixed())
