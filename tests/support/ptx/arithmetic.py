"""The instructions that only compute, as functions of arrays with an element for each thread.

An array of one element is a value that all threads share. A rule takes the groups of its opcode's
pattern, and gives the function, the type of the result, and the types of the arguments.
"""

import functools
import operator
import re

import numpy as np

KINDS = {"b": "u", "u": "u", "s": "i", "f": "f"}
TYPES = {f"{x}{8 * n}": np.dtype(f"{KINDS[x]}{n}") for x in "bus" for n in (1, 2, 4, 8)}
TYPES |= {"pred": np.dtype(bool), "f32": np.dtype("f4"), "f64": np.dtype("f8")}
TYPES |= {x + pair: TYPES["b32" if pair else "b16"] for x in ("f16", "bf16") for pair in ("", "x2")}
TYPES["b128"] = np.dtype("c16")  # only ever moved
INT, BITS, ANY = r"([su](?:16|32|64))", r"(b(?:16|32|64))", r"([bsuf](?:16|32|64))"
NAN, TINY = np.uint32(0x7FFFFFFF).view("f4"), np.finfo("f4").tiny
RULES = []

PLAIN = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum}
PLAIN |= {"max": np.maximum, "neg": np.negative, "abs": np.abs, "not": np.invert}
PLAIN |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
ROUNDED = {"ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "sqrt": np.sqrt, "tanh": np.tanh}
ROUNDED |= {"rsqrt": lambda x: 1 / np.sqrt(x), "div": np.divide, "fma": lambda a, b, c: a * b + c}
COMPARISONS = {x: getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")}
COMPARISONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def rule(pattern, rules=RULES):
    def add(function):
        rules.append((re.compile(pattern), function))
        return function

    return add


@functools.cache
def lookup(opcode):
    return next((make(*x.groups()) for p, make in RULES if (x := p.fullmatch(opcode))), None)


def width(kind):
    return 8 * TYPES[kind].itemsize


def flush(x):
    small = np.abs(x) < TINY
    return x * ~small if small.any() else x


def flushing(function, ftz):
    return (lambda *xs: flush(function(*map(flush, xs)))) if ftz else function


def saturating(function, sat):
    return (lambda *xs: np.where((x := function(*xs)) > 0, x.clip(0, 1), 0)) if sat else function


def exactly(function, result):
    """On Python's integers: slow, for rare instructions."""
    ones = (1 << width(result)) - 1
    each = np.frompyfunc(lambda *xs: function(*xs) & ones, function.__code__.co_argcount, 1)
    return lambda *xs: each(*xs).astype(f"u{width(result) // 8}").view(TYPES[result])


@rule(rf"(add|sub|min|max|neg|abs)\.{INT}")
@rule(rf"(mul)\.lo\.{INT}")
@rule(r"(and|or|xor|not)\.(pred|b16|b32|b64)")
def plain(name, kind):
    return PLAIN[name], kind, [kind] * PLAIN[name].nin


@rule(r"(min|max)\.relu\.(s32)")
def rectified(name, kind):
    function, *kinds = plain(name, kind)
    return lambda a, b: np.maximum(function(a, b), 0), *kinds


@rule(rf"(mad)\.(lo|hi|wide)\.{INT}")
@rule(rf"(mul)\.(hi|wide)\.{INT}")
def multiply(name, part, kind):
    bits = width(kind)
    double = f"{kind[0]}{2 * bits}"

    def wide(a, b):
        return np.multiply(a, b, dtype=TYPES[double])

    def high(a, b):
        return (wide(a, b) >> bits).astype(a.dtype)

    if bits == 64:
        high = exactly(lambda a, b: a * b >> 64, kind)
    product = {"lo": np.multiply, "hi": high, "wide": wide}[part]
    result = double if part == "wide" else kind
    if name == "mul":
        return product, result, [kind, kind]
    return lambda a, b, c: product(a, b) + c, result, [kind, kind, result]


@rule(rf"(div|rem)\.{INT}")
def divide(name, kind):
    def quotient(a, b):
        return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)

    return quotient if name == "div" else lambda a, b: a - quotient(a, b) * b, kind, [kind] * 2


@rule(rf"(shl|shr)\.{ANY}")
def shift(name, kind):
    """numpy, like PTX, shifts everything out when the amount is the width or more."""
    function, bits = np.left_shift if name == "shl" else np.right_shift, width(kind)
    return lambda a, n: function(a, np.minimum(n, bits).astype(a.dtype)), kind, [kind, "u32"]


@rule(r"shf\.(l|r)\.(wrap|clamp)\.b32")
def funnel(direction, mode):
    def function(low, high, n):
        both, n = high.astype("u8") << 32 | low, n & 31 if mode == "wrap" else np.minimum(n, 32)
        return (both << n >> 32 if direction == "l" else both >> n).astype("u4")

    return function, "b32", ["b32"] * 3


@rule(rf"bfe\.{INT}")
def extract(kind):
    def function(a, start, length):
        length = length & 255
        field = a >> (start & 255) & (1 << length) - 1
        return field - (field >> length - 1 << length) if kind[0] == "s" and length else field

    return exactly(function, kind), kind, [kind, "u32", "u32"]


@rule(rf"bfi\.{BITS}")
def insert(kind):
    def function(a, b, start, length):
        field = (1 << (length & 255)) - 1 << (start & 255)
        return b & ~field | a << (start & 255) & field

    return exactly(function, kind), kind, [kind, kind, "u32", "u32"]


@rule(rf"(popc|clz)\.{BITS}")
def count(name, kind):
    functions = {"popc": lambda a: a.bit_count(), "clz": lambda a: width(kind) - a.bit_length()}
    return exactly(functions[name], "u32"), "u32", [kind]


@rule(r"lop3\.b32")
def truth_table():
    def function(a, b, c, table):
        rows = (i for i in range(8) if int(table[0]) >> i & 1)
        terms = ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows)
        return functools.reduce(operator.or_, terms, a & 0)

    return function, "b32", ["b32"] * 4


@rule(r"prmt\.b32")
def permute():
    def function(a, b, selectors):
        both, result = b.astype("u8") << 32 | a, 0
        for i in range(4):
            selector = selectors >> 4 * i
            byte = (both >> 8 * (selector & 7)).astype("u4") & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * i
        return result

    return function, "b32", ["b32"] * 3


@rule(rf"selp\.{ANY}")
def select(kind):
    def function(a, b, p):
        return np.where(p, a, b) if p.size > 1 else a if p[0] else b

    return function, kind, [kind, kind, "pred"]


@rule(r"setp\.(eq|ne|[lg][te]|lo|ls|hi|hs)(?:\.(and|or|xor))?()\.([bsu](?:16|32|64))")
@rule(r"setp\.((?:eq|ne|[lg][te])u?|num|nan)(?:\.(and|or|xor))?(\.ftz)?\.(f32)")
def compare(name, join, ftz, kind):
    def floats(a, b):
        unordered = np.isnan(a) | np.isnan(b)
        if name in ("num", "nan"):
            return unordered == (name == "nan")
        holds = COMPARISONS[name[:2]](*map(flush, (a, b)) if ftz else (a, b))
        return holds | unordered if name.endswith("u") else holds & ~unordered

    test = floats if kind == "f32" else COMPARISONS[name]
    if join:
        return lambda a, b, p: PLAIN[join](test(a, b), p), "pred", [kind, kind, "pred"]
    return test, "pred", [kind, kind]


@rule(r"(add|sub|mul)(?:\.rn)?(\.ftz)?(\.sat)?\.f32")
@rule(r"(neg|abs)(\.ftz)?()\.f32")
def plain_float(name, ftz, sat):
    return saturating(flushing(PLAIN[name], ftz), sat), "f32", ["f32"] * PLAIN[name].nin


@rule(r"(ex2|lg2|rcp|sqrt|rsqrt|tanh)\.approx(\.ftz)?()\.f32")
@rule(r"(rcp|sqrt|div|fma)\.rn(\.ftz)?(\.sat)?\.f32")
@rule(r"(div)\.(?:approx|full)(\.ftz)?()\.f32")
def rounded_float(name, ftz, sat):
    def function(*xs):
        return ROUNDED[name](*(x.astype("f8") for x in xs)).astype("f4")

    arity = {"div": 2, "fma": 3}.get(name, 1)
    return saturating(flushing(function, ftz), sat), "f32", ["f32"] * arity


@rule(r"(min|max)(\.ftz)?(\.NaN)?\.f32")
def extreme(name, ftz, keeps_nan):
    def function(a, b):
        result = PLAIN[name](a, b)
        if np.abs(result).min() > 0:  # neither a NaN nor a zero, whose sign would matter
            return result
        tie = PLAIN["and" if name == "max" else "or"](a.view("u4"), b.view("u4")).view("f4")
        result = np.where(a == b, tie, result)
        if not keeps_nan:
            result = np.where(np.isnan(a), b, np.where(np.isnan(b), a, result))
        return np.where(np.isnan(result), NAN, result)

    return flushing(function, ftz), "f32", ["f32"] * 2


@rule(r"copysign\.f32")
def copy_sign():
    return lambda a, b: np.copysign(b, a), "f32", ["f32"] * 2


@rule(r"cvt\.([su]\d+)\.([su]\d+)")
@rule(r"cvt\.rn\.(f32)\.([su]\d+)")
def convert(result, kind):
    return lambda a: a.astype(TYPES[result]), result, [kind]


@rule(r"cvt\.(r[nzmp]i)(\.ftz)?\.([su]32|f32)\.f32")
def to_integer(mode, ftz, result):
    def function(a):
        whole = TO_INTEGER[mode](flush(a) if ftz else a)
        if result == "f32":
            return whole
        limits = np.iinfo(TYPES[result])
        return np.nan_to_num(whole.astype("f8")).clip(limits.min, limits.max).astype(limits.dtype)

    return function, result, ["f32"]


@rule(r"cvt\.f32\.(b?f16)")
def widen(kind):
    if kind == "f16":
        return lambda a: a.view("f2").astype("f4"), "f32", [kind]
    return lambda a: (a.astype("u4") << 16).view("f4"), "f32", [kind]


@rule(r"cvt\.rn\.(b?f16)(x2)?\.f32")
def narrow(kind, pair):
    def one(a):
        bits = a.view("u4")
        if kind == "f16":
            half = a.astype("f2").view("u2")
        else:
            half = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype("u2")
        half[np.isnan(a)] = 0x7FFF
        return half

    if pair:
        return lambda high, low: one(high).astype("u4") << 16 | one(low), "b32", ["f32"] * 2
    return one, kind, ["f32"]


@functools.cache
def fp8_values(kind):
    """Of each byte, by the formats' definitions."""
    mantissa_bits, codes = int(kind[3]), np.arange(128)
    exponent, fraction = codes >> mantissa_bits, codes % (1 << mantissa_bits) / (1 << mantissa_bits)
    bias = (1 << int(kind[1]) - 1) - 1
    values = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    special = [np.nan] if kind == "e4m3" else [np.inf, np.nan, np.nan, np.nan]
    values[-len(special) :] = special
    return np.concatenate([values, -values])


@rule(r"cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32")
def to_fp8(kind):
    sizes = fp8_values(kind)[:128]
    sizes = sizes[np.isfinite(sizes)]
    middles = (sizes[1:] + sizes[:-1]) / 2

    def one(a):
        down, up = (np.searchsorted(middles, np.abs(a), x) for x in ("left", "right"))
        code = np.where(down % 2, up, down) | np.signbit(a) * 128
        return np.where(np.isnan(a), 0x7F, code).astype("u2")

    return lambda high, low: one(high) << 8 | one(low), "b16", ["f32"] * 2


@rule(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def from_fp8(kind):
    halves = fp8_values(kind).astype("f2").view("u2").astype("u4")
    return lambda a: halves[a >> 8] << 16 | halves[a & 255], "b32", ["b16"]


@rule(r"(abs|max)\.(b?f16)x2")
@rule(r"(sub|mul|fma)\.rn\.(b?f16)x2")
def on_pairs(name, kind):
    """By way of fp32, so a multiply-add may round twice."""
    function, _, kinds = lookup(f"{name}{'.rn' * (name == 'fma')}.f32")
    to_float, pack = widen(kind)[0], narrow(kind, True)[0]

    def half(words, shift):
        return function(*(to_float((x >> shift).astype("u2")) for x in words))

    return lambda *words: pack(half(words, 16), half(words, 0)), "b32", ["b32"] * len(kinds)
