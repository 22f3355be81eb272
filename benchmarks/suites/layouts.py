"""What an awkward layout, exponent or slice costs: its time over that of its plain neighbour."""

from functools import partial

import numpy as np

import xnorm
from xnorm import post

from .. import report

fortran = np.asfortranarray


def channels_last(images):
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def orders(normal, small):
    """Each pair has one array in another order than x, and then that array in x's order."""
    for shape in [(40, 24)] if small else [(2000, 768), (2048, 1024), (4096, 4096), (32, 64, 1024)]:
        x, other, out, total = (normal(shape) for _ in range(4))
        weight, size = normal(shape[-1]), "×".join(map(str, shape))
        add = partial(xnorm.add_rms_norm, x, weight=weight, out=out, residual_out=total)
        norm = partial(xnorm.rms_norm, x, weight)
        backward = partial(xnorm.layer_norm_backward, x=x, weight=weight, out=out)
        pair = fortran(other), other
        yield f"A residual in Fortran order, {size}", [partial(add, a) for a in pair]
        gated = [partial(norm, post=post.multiply(a), out=out) for a in pair]
        yield f"A gate in Fortran order, {size}", gated
        yield f"dy in Fortran order, {size}", [partial(backward, a) for a in pair]
        yield f"`out` in Fortran order, {size}", [partial(norm, out=a) for a in pair]

    x, dy = normal((2, 2, 64, 3, 3) if small else (2, 8, 128, 56, 56))
    for order, ours, theirs in [
        ("last", np.copy, channels_last),
        ("first", channels_last, np.copy),
    ]:
        backward = partial(xnorm.group_norm_backward, x=ours(x), num_groups=32, out=ours(x))
        calls = [partial(backward, laid_out(dy)) for laid_out in (theirs, ours)]
        yield f"GroupNorm backward, dy alone with channels {order}", calls


def images(rng, small):
    pixels = rng.integers(0, 256, (2, 9, 9, 3) if small else (32, 224, 224, 3), np.uint8)
    steps = [post.subtract(np.float32([124, 116, 104])), post.divide(np.float32([58, 57, 57]))]
    hwc = np.empty(pixels.shape, np.float16)
    chw = np.empty_like(hwc.transpose(0, 3, 1, 2), order="C").transpose(0, 2, 3, 1)
    calls = [partial(xnorm.elementwise, pixels, steps, out=out) for out in (chw, hwc)]
    yield "uint8 HWC to float16 CHW, over HWC", calls


def powers(normal, small):
    x = abs(normal((4 if small else 256, 1024)))
    call = partial(xnorm.elementwise, x, out=np.empty_like(x))
    for p in (0.5, -0.5, 1.5):
        steps = post.function(lambda v, p=p: v**p), post.sqrt()
        yield f"`v ** {p}`, over `sqrt`", [partial(call, step) for step in steps]


def short_slices(normal, small):
    x = normal(3 << (8 if small else 19))
    for width in (2, 3):
        for axis in (0, 1):
            calls = [partial(xnorm.summarize, x.reshape(-1, n), axis=axis) for n in (width, 64)]
            yield f"`summarize`, axis {axis} of {width} columns, over 64", calls


def rotations(normal, small):
    tokens = 16 if small else 512
    for shape, table in [
        ((32 * tokens, 128), (32 * tokens, 64)),
        ((4, tokens, 8, 128), (tokens, 1, 64)),
    ]:
        x, rotation = normal(shape), post.rotate(normal(table), normal(table))
        calls = [partial(xnorm.elementwise, a, rotation, out=a.copy("K")) for a in (fortran(x), x)]
        yield f"`rotate` in Fortran order, {'×'.join(map(str, shape))}", calls


def run(bench):
    rng = np.random.default_rng(0)
    normal = partial(rng.standard_normal, dtype=np.float32)
    groups = [group(normal, bench.small) for group in (orders, powers, short_slices, rotations)]
    for pairs in (*groups, images(rng, bench.small)):
        for case, calls in pairs:
            if bench.wants(case):
                awkward, plain = bench.times(dict(enumerate(calls))).values()
                yield {
                    "Case": case,
                    "µs": report.microseconds(awkward),
                    "Neighbour, µs": report.microseconds(plain),
                    "Cost": report.times(awkward / plain),
                }
