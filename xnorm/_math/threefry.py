"""Dropout's random numbers: Threefry-2x32 with 20 rounds.

It is from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011). The
key is the seed and the counter is an element's index // 4, each with its low word first.
"""

import functools
from collections.abc import Mapping, Sequence

from xnorm._math.values import Math, Value, Words

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA

FRACTION_BITS = 24
"""A float32 holds so many of a word's bits, so every dtype gets the same numbers."""


def threefry(w: Words, key: tuple[Value, Value], counter: tuple[Value, Value]) -> list[Value]:
    keys = (*key, w.xor(w.xor(*key), _PARITY))
    a, b = w.add(counter[0], keys[0]), w.add(counter[1], keys[1])
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = w.add(a, b)
            b = w.xor(w.rotated(b, bits), a)
        a, b = w.add(a, keys[group % 3]), w.add(b, w.add(keys[(group + 1) % 3], group))
    return [a, b]


def quarters(seed: int) -> tuple[float, ...]:
    """A seed as four numbers of 16 bits, which a kernel's float32 arguments hold exactly."""
    return tuple([float(seed // 2**bits % 2**16) for bits in (0, 16, 32, 48)])


def uniform(m: Math, at: Mapping[str, Value], *seed: Value) -> Value:
    """The element's number in [0, 1). The seed is one integer, or its `quarters`."""
    w = m.words
    word = w.dealt(at["index"], seed, functools.partial(_four_words, w))
    return w.upper_bits(word, FRACTION_BITS) * 2.0**-FRACTION_BITS


def _four_words(w: Words, seed: Sequence[Value], counter: tuple[Value, Value]) -> list[Value]:
    """A word for each of four neighbours, whose upper half is its own.

    Its lower half is a neighbour's, and only breaks a tie with dropout's threshold. That keeps the
    threshold as fine as a float32 allows, at a quarter of the rounds for each element.
    """
    if len(seed) == 1:
        low, high = w.halves(*seed)
    else:
        a, b, c, d = map(w.of_number, seed)
        low, high = w.xor(a, w.rotated(b, 16)), w.xor(c, w.rotated(d, 16))
    first, second = threefry(w, (low, high), counter)
    return [first, w.rotated(first, 16), second, w.rotated(second, 16)]
