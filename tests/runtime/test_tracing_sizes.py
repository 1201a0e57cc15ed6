"""A replayed trace gives what Python gives, or else says that it does not hold."""

import functools
import gc
import operator
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from quack_aot.core.tracing import Constants, Trace, Untraceable, fixed, maximum, minimum, opaque
from quack_aot.runtime.traces import TraceTree

NAMES = "add sub mul floordiv mod and_ or_ lshift rshift truediv lt le gt ge eq ne"
FUNCTIONS = [
    *(getattr(operator, name) for name in NAMES.split()),
    minimum,
    maximum,
    lambda x, y: (-x).bit_length(),
    lambda x, y: (x < y) & (x != 0) | (y > 5),
    lambda x, y: round(x / 2 + y * 0.25),
    lambda x, y: minimum(x, y * 1.0, 4),
]
SMALL = (-7, -3, -1, 0, 1, 2, 5, 8, 30)
NUMBERS = (*SMALL, 62, 63, 64, 2**31, 2**62, 2**63 - 1, -(2**63), 2**63)


class Pair(NamedTuple):
    first: object
    second: object


def traced(function, *arguments):
    """Its result must be a tuple. None stands for a miss."""
    tree = TraceTree()
    for argument in arguments:
        for _ in range(2):
            tree.note_miss(repr(argument), function, argument)

    def replayed(argument):
        found = tree.replay(argument)
        return None if type(found) is int else found

    return replayed


@pytest.mark.parametrize("function", FUNCTIONS)
def test_arithmetic_is_pythons(function):
    def three_ways(x):
        return function(x[0], x[1]), function(x[0], 3), function(3, x[1])

    divides = function in (operator.floordiv, operator.mod, operator.truediv)
    replayed = traced(three_ways, (6, 4), (2, 4), (6, 2 if divides else 0), (6, 1))
    is_shift = function is operator.lshift
    hits = 0
    for pair in ((x, y) for x in NUMBERS for y in NUMBERS if not (is_shift and y > 64)):
        if function is operator.truediv and pair[1] == 0:
            with pytest.raises(ZeroDivisionError):
                replayed((6, 0))
        elif (found := replayed(pair)) is not None:  # or Python raises, or needs over 64 bits
            assert repr(found) == repr(three_ways(pair)), pair
            hits += 1
    assert hits >= 5 * len(SMALL)


def steps(x):
    """It branches on sizes, on a type, on None and on a length."""
    size, *others = x
    if isinstance(size, str) or size is None:
        return (size,)
    choice = opaque(dict.get, {1: Pair(4, [1, 2]), 2: Pair(True, [3])}, size % 3)
    if choice is None:
        return (size * 2 if size > 10 else "small", len(others))
    return Pair([size + sum(choice.second)], {"first": choice.first}), ("a", "b")[size & 1]


def test_each_input_follows_its_own_branches():
    rng = random.Random(0)
    inputs = [(rng.choice([*range(40), "x", None]), *range(rng.randrange(3))) for _ in range(600)]
    tree, hits = TraceTree(), 0
    for x in inputs:
        if type(found := tree.replay(x)) is int:
            tree.note_miss(found, steps, x)
        else:
            assert repr(found) == repr(steps(x))
            hits += 1
    assert hits > 500


def test_threads_may_grow_and_replay_one_tree():
    tree = TraceTree()

    def check(size):
        if type(found := tree.replay((size,))) is int:
            tree.note_miss(found, steps, (size,))
        return type(found) is int or found == steps((size,))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(check, range(3000)))
    finally:
        sys.setswitchinterval(interval)


def test_a_fixed_value_holds_for_no_other():
    replayed = traced(lambda x: (fixed(x[0]) + x[1], f"{x[2]}"), (1, 2, 3))
    assert replayed((1, 5, 3)) == (6, "3")
    assert replayed((2, 5, 3)) is replayed((1, 5, 4)) is replayed((True, 5, 3)) is None


def test_a_partial_gets_the_new_size():
    (function,) = traced(lambda x: (functools.partial(divmod, x + 1),), 3)(16)
    assert function(5) == (3, 2)


def test_a_cache_never_gets_a_symbol():
    cached = functools.cache(lambda x: x)
    with pytest.raises(Untraceable, match="no hash"):
        Trace(Constants()).record(cached, 3)
    assert cached.cache_info().currsize == 0


def test_a_symbol_that_outlives_its_trace_cannot_be_used():
    (function,) = traced(lambda x: (lambda: range(x),), 3)(4)
    with pytest.raises(Untraceable, match="ended"):
        function()


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_what_a_signals_handler_raises_is_not_taken_for_a_miss(error):
    def interrupted(x):
        if x == 1:
            raise error
        return x

    def function(x):
        return x + 5, opaque(interrupted, x), x + 7

    with pytest.raises(error):
        traced(function, 1)
    replayed = traced(function, 0)
    assert replayed(2) == (7, 2, 9)
    for _ in range(2):
        with pytest.raises(error):
            replayed(1)
    assert replayed(2) == (7, 2, 9)


def test_code_that_refuses_a_symbol_gets_no_trace():
    assert traced(lambda x: (abs(x),), 3)(3) is traced(lambda x: ({x},), 3)(3) is None


def test_a_miss_inside_a_trace_does_not_wait_for_it():
    """As when a signal's handler, or a finalizer, runs an op."""
    tree = TraceTree()

    def function(x):
        tree.note_miss(0, function, 4)
        return (x + 1,)

    def grow():
        for _ in range(2):
            tree.note_miss(0, function, 3)

    thread = threading.Thread(target=grow, daemon=True)
    thread.start()
    thread.join(60)
    assert tree.replay(5) == (6,)


def test_a_tree_that_is_gone_keeps_no_reference():
    held = object()
    before = sys.getrefcount(held)
    replayed = traced(lambda x: (opaque(lambda _: held, x), 12 // x), 3)
    for size in range(-50, 50):  # one of them fails after the call
        replayed(size)
    del replayed
    gc.collect()
    assert sys.getrefcount(held) == before


def test_a_call_is_skipped_while_its_arguments_stay():
    calls = []
    replayed = traced(lambda x: (opaque(lambda y: calls.append(y) or y, x // 8), 12 // (x % 9)), 1)
    calls.clear()
    for size in range(1, 25):  # after a miss, what follows it is run again
        assert replayed(size) == ((size // 8, 12 // (size % 9)) if size % 9 else None)
    assert calls == [0, 1, 2, 3]


def test_a_tree_may_be_replayed_from_inside_one_of_its_calls():
    def inner(x):
        return replayed(x - 1)[0] if x else 0

    replayed = traced(lambda x: (x * 2 + opaque(inner, x) + x,), 0)
    assert replayed(4) == (3 * (4 + 3 + 2 + 1),)
