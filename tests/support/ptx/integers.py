"""The instructions on integers, bits and predicates."""

import numpy as np

from .opcodes import FLOAT, INTEGER, TYPES, Operation, defines

BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mul.hi": lambda a, b: high_product(a, b),
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # toward zero
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
UNARY = {"not": np.invert, "neg": np.negative, "abs": np.abs}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def bits_in(type):
    return 8 * TYPES[type].itemsize


def joined(parts):
    """One word of these unsigned parts, the first in its lowest bits."""
    width = 8 * parts[0].itemsize
    return sum(part.astype(np.uint64) << width * i for i, part in enumerate(parts))


def high_product(a, b):
    if a.itemsize < 8:
        return (a.astype(f"{a.dtype.kind}8") * b >> 8 * a.itemsize).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = ((v >> 32, v & 0xFFFFFFFF) for v in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32 & 0xFFFFFFFF)
    return a_high * b_high + (middle >> 32) + ((middle & 0xFFFFFFFF) + a_low * b_high >> 32)


@defines(rf"({'|'.join(BINARY)})\.({INTEGER}|pred)")
def binary(name, type):
    return Operation(BINARY[name], [type], [type, type])


@defines(rf"(not|neg|abs)\.({INTEGER}|pred)")
def unary(name, type):
    return Operation(UNARY[name], [type], [type])


@defines(rf"mad\.(lo|hi)\.({INTEGER})")
def multiply_add(half, type):
    return Operation(lambda a, b, c: BINARY[f"mul.{half}"](a, b) + c, [type], [type] * 3)


@defines(r"(mul|mad)\.wide\.([su](?:16|32))")
def wide_product(name, type):
    wide = f"{type[0]}{2 * bits_in(type)}"
    sources = [type, type, wide] if name == "mad" else [type, type]
    return Operation(lambda a, b, c=0: a.astype(TYPES[wide]) * b + c, [wide], sources)


@defines(r"(add|sub|mad)(c?)(?:\.(lo|hi))?(\.cc)?\.[su](32|64)\.carry")
def with_carry(name, takes, half, gives, width):
    """The parser marks these, and adds the carry flag as a last result or source."""
    type = f"u{width}"

    def compute(*terms):
        *terms, carry = terms if takes else (*terms, False)
        a, b = (BINARY[f"mul.{half}"](*terms[:2]), terms[2]) if half else terms
        if name == "sub":
            total, carries = a - b - carry, (a < b) | (a == b) & carry
        else:
            total = a + b + carry
            carries = (total < a) | (total == a) & carry
        return (total, carries) if gives else total

    sources = [type] * (3 if half else 2) + ["pred"] * bool(takes)
    return Operation(compute, [type] + ["pred"] * bool(gives), sources)


@defines(rf"setp\.(eq|ne|lt|le|gt|ge)\.({INTEGER})")
def compare(name, type):
    return Operation(COMPARISONS[name], ["pred"], [type, type])


def select(a, b, condition):
    return np.where(condition, a, b)


@defines(rf"selp\.({INTEGER}|{FLOAT})")
def selection(type):
    return Operation(select, [type], [type, type, "pred"])


@defines(rf"mov\.({INTEGER}|{FLOAT}|pred)")
def move(type):
    return Operation(lambda a: a, [type], [type])


@defines(r"mov\.(b16|b32|b64)\.(join|split)(2|4)")
def move_parts(type, direction, count):
    """The parser marks a `mov` from or to a vector."""
    width = bits_in(type) // int(count)
    parts = [f"b{width}"] * int(count)
    if direction == "join":
        return Operation(lambda *values: joined(values), [type], parts, packs=True)
    return Operation(lambda a: tuple(a >> width * i for i in range(len(parts))), parts, [type])


@defines(rf"cvt(\.sat)?\.({INTEGER})\.({INTEGER})")
def resize(saturates, to, type):
    ours, theirs = np.iinfo(TYPES[type]), np.iinfo(TYPES[to])
    limits = max(ours.min, theirs.min), min(ours.max, theirs.max)
    return Operation(lambda a: a.clip(*limits) if saturates else a, [to], [type])


@defines(rf"(shl|shr)\.({INTEGER})")
def shift(name, type):
    """As in PTX, NumPy shifts out all bits if the amount is the width or more."""
    function = np.left_shift if name == "shl" else np.right_shift
    return Operation(
        lambda a, by: function(a, np.minimum(by, 64).astype(a.dtype)), [type], [type, "u32"]
    )


@defines(r"shf\.([lr])\.(wrap|clamp)\.b32")
def funnel_shift(direction, mode):
    def compute(low, high, by):
        by = by & 31 if mode == "wrap" else np.minimum(by, 32)
        return joined([low, high]) >> (32 - by if direction == "l" else by)

    return Operation(compute, ["b32"], ["b32"] * 3)


@defines(r"prmt\.b32")
def permute_bytes():
    def compute(low, high, selectors):
        def chosen(selector):
            byte = (joined([low, high]) >> 8 * (selector & 7)).astype(np.uint8)
            return np.where(selector & 8, (byte >> 7) * 255, byte)  # or its sign, repeated

        return joined([chosen(selectors >> 4 * i) for i in range(4)])

    return Operation(compute, ["b32"], ["b32"] * 3, packs=True)


@defines(r"lop3\.b32")
def truth_table():
    def compute(a, b, c, table):
        rows = [row for row in range(8) if table[0] >> row & 1]
        terms = ((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)
        return sum(terms, np.zeros_like(a))  # no two rows share a bit

    return Operation(compute, ["b32"], ["b32"] * 4)


@defines(r"bfe\.([su](?:32|64))")
def extract_field(type):
    def compute(a, start, length):
        start, length = (
            np.minimum(v & 255, bits_in(type)).astype(a.dtype) for v in (start, length)
        )
        above = bits_in(type) - length
        return a >> start << above >> above

    return Operation(compute, [type], [type, "u32", "u32"])


@defines(r"bfi\.(b32|b64)")
def insert_field(type):
    def compute(field, into, start, length):
        mask = (np.ones_like(into[:1]) << (length & 255)) - 1 << (start & 255)
        return into & ~mask | field << (start & 255) & mask

    return Operation(compute, [type], [type, type, "u32", "u32"], packs=True)


@defines(r"popc\.(b32|b64)")
def count_ones(type):
    return Operation(np.bitwise_count, ["u32"], [type])


@defines(r"clz\.(b32|b64)")
def count_leading_zeros(type):
    def compute(a):
        for distance in (1, 2, 4, 8, 16, 32):
            a = a | a >> distance
        return np.bitwise_count(~a)

    return Operation(compute, ["u32"], [type])
