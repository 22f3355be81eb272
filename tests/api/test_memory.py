"""Temporaries stay within 10% of x + 16 MiB, at sizes where one copy of x would not."""

import gc
import tracemalloc

import numpy as np
import pytest

import xnorm
from tests.support.backends import on_kernels
from tests.support.samples import Case, each, for_backward
from tests.support.traces import WHOLE_NORMS
from xnorm import post

pytestmark = [on_kernels, pytest.mark.thorough]

MIB = 2**20
TOKENS = (8, 1024, 1024)
GROUPS = {"num_groups": 32}

# Each x takes 32 MiB in float32.
CASES = {
    "rows": Case("layer_norm", TOKENS),
    "rms_rows": Case("rms_norm", TOKENS),
    "l2_rows": Case("l2_normalize", TOKENS),
    "short_rows": Case("layer_norm", (2**21, 4)),
    "wide_rows": Case("layer_norm", (128, 2**16)),
    "few_very_wide_rows": Case("layer_norm", (4, 2**21)),
    "one_row": Case("layer_norm", (1, 2**23)),
    "columns": Case("layer_norm", (8, 256, 64, 64), {"axis": 1}),
    "tall_columns": Case("layer_norm", (2**20, 8), {"axis": 0}),
    "short_columns": Case("layer_norm", (4, 2**21), {"axis": 0}),
    "groups_first": Case("group_norm", (8, 256, 64, 64), GROUPS),
    "groups_last": Case("group_norm", (8, 64, 64, 256), GROUPS | {"channel_axis": -1}),
    "small_groups_first": Case("group_norm", (4096, 512, 2, 2), GROUPS),
    "small_groups_last": Case("group_norm", (4096, 2, 2, 512), GROUPS | {"channel_axis": -1}),
    "instances": Case("instance_norm", (8, 256, 64, 64)),
}


class HostMeter:
    def array(self, shape, dtype="float32"):
        return np.full(shape, 0.5, dtype)

    def peak(self, call):
        """The call's result, and the most bytes that it held at once."""
        call()  # Compiling takes memory too, but once.
        tracemalloc.start()
        try:
            return call(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


class CudaMeter:
    def __init__(self, backend):
        self.backend = backend

    def array(self, shape, dtype="float32"):
        return self.backend.from_numpy(np.full(shape, 0.5, dtype))

    def peak(self, call):
        if self.backend.emulated:
            machine = self.backend.emulator.machine
            gc.collect()  # Garbage freed during the call would hide as many bytes.
            machine.reset()
            before = machine.allocated
            return call(), machine.peak - before
        cuda = self.backend.cupy.cuda
        pool = cuda.MemoryPool()
        with cuda.using_allocator(pool.malloc):
            return call(), pool.total_bytes()


@pytest.fixture
def meter(backend, monkeypatch):
    if backend.name == "host":
        return HostMeter()
    if backend.emulated:
        # Only the allocations matter here, and they are those of the largest GPUs.
        monkeypatch.setattr(backend.emulator.machine, "multiprocessors", 148)
        monkeypatch.setattr(backend.emulator.launch, "run", lambda *_, **__: None)
    return CudaMeter(backend)


def leaves(value):
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in leaves(part)]
    return [] if value is None else [value]


def assert_lean(meter, function, *args, **options):
    result, peak = meter.peak(lambda: getattr(xnorm, function)(*args, **options))
    given = [options.get("out"), options.get("residual_out")]
    fresh = sum(a.nbytes for a in leaves(result) if not any(a is out for out in given))
    assert 0 <= peak - fresh <= 0.1 * args[0].nbytes + 16 * MIB < args[0].nbytes


def assert_lean_both_ways(meter, case, x, dy, **options):
    names = () if case.function == "l2_normalize" else ("weight", "bias")
    options = case.slicing | {name: meter.array(case.parameter_shape) for name in names} | options
    assert_lean(meter, case.function, x, **options)
    assert_lean(meter, case.backward, dy, x, **for_backward(options))
    assert_lean(meter, case.backward, dy, x, **for_backward(options), out=dy)
    assert_lean(meter, case.function, x, **options, out=x)


FUSED = {
    name: (WHOLE_NORMS[name][0], *shapes)
    for name, shapes in {
        "softmax": [(4, 2**21)],
        "min-max": [(2**15, 256)],
        "sandwich": [TOKENS, TOKENS, (1024,), (1024,)],
        "GRN": [(448, 14, 14, 96), (96,), (96,)],
    }.items()
}
FUSED["halves"] = lambda x: x[..., :512] / x[..., 512:].std(-1, keepdims=True), TOKENS


@pytest.mark.parametrize("name", FUSED)
def test_fused_functions(meter, name):
    f, *shapes = FUSED[name]
    fused, args = xnorm.fuse(f), [meter.array(shape) for shape in shapes]
    y, forward = meter.peak(lambda: fused(*args))
    gradients, backward = meter.peak(lambda: fused.backward(y, *args))
    for result, peak in ((y, forward), (gradients, backward)):
        assert 0 <= peak - sum(a.nbytes for a in leaves(result)) <= 0.1 * args[0].nbytes + 16 * MIB


def test_the_meter_sees_a_copy(meter):
    x = meter.array(TOKENS)
    with pytest.raises(AssertionError):
        assert_lean(meter, "rms_norm", x, out=x[::-1])


@each(CASES)
def test_geometries(meter, case):
    assert_lean_both_ways(meter, case, meter.array(case.shape), meter.array(case.shape))


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("rows", (2, 1, 0)),
        ("rows", (1, 0, 2)),
        ("columns", (0, 2, 3, 1)),
        ("groups_first", (0, 2, 3, 1)),
        ("groups_last", (0, 3, 1, 2)),
        ("instances", (0, 2, 3, 1)),
    ],
    ids=str,
)
def test_other_axis_orders(meter, name, order):
    case = CASES[name]
    stored = [case.shape[axis] for axis in order]
    x, dy = (meter.array(stored).transpose(np.argsort(order).tolist()) for _ in range(2))
    assert_lean_both_ways(meter, case, x, dy)


def test_rows_sliced_from_wider_ones(meter):
    x, dy = (meter.array((8192, 3, 8, 128))[:, 1] for _ in range(2))
    assert_lean_both_ways(meter, Case("rms_norm", x.shape), x, dy)


@pytest.mark.parametrize("shape", [(8, 1, 1024), (1024, 1024)], ids=["per_sample", "per_head"])
def test_modulation(meter, shape):
    x, dy, weight, bias = map(meter.array, (TOKENS, TOKENS, shape, shape))
    assert_lean_both_ways(meter, CASES["rows"], x, dy, weight=weight, bias=bias)


@pytest.mark.parametrize("shape", [(2, 8192, 1024), (32, 32, 16384)], ids=["few", "wide"])
def test_modulation_beside_a_mask_in_another_order(meter, shape):
    batch, tokens, width = shape
    x, own = meter.array(shape, "float16"), meter.array((batch, 1, width))
    mask = meter.array((width, tokens, max(batch, 8)), "bool").T[:batch]
    options = {"where": mask, "post": post.modulate(own, own), "return_operand_grads": True}
    assert_lean(meter, "layer_norm_backward", x, x, own, own, **options)


def test_parameters_of_two_shapes(meter):
    x, dy, weight, bias = map(meter.array, (TOKENS, TOKENS, (1024,), (8, 1, 1024)))
    assert_lean(meter, "layer_norm_backward", dy, x, weight, bias)


@each(CASES, "rows", "groups_last")
def test_post(meter, case):
    x, dy, gate = (meter.array(case.shape) for _ in range(3))
    assert_lean_both_ways(meter, case, x, dy, post=["silu", post.multiply(gate)])


@each(CASES, "rows", "groups_last")
def test_given_statistics(meter, case):
    x, dy, mean, var = map(meter.array, (case.shape, case.shape, (), ()))
    assert_lean_both_ways(meter, case, x, dy, mean=mean, var=var)


def test_residual_stream(meter):
    shape = (16, 1024, 1024)
    x, residual, weight = meter.array(shape, "bfloat16"), meter.array(shape), meter.array(1024)
    assert_lean(meter, "add_rms_norm", x, residual, weight, return_stats=True)
    assert_lean(meter, "add_rms_norm", x, residual, weight, out=x, residual_out=residual)
    assert_lean(meter, "rms_norm_backward", x, residual, weight, dresidual=residual)


def test_quantized(meter):
    x = meter.array((32, 1024, 1024), "int8")
    assert_lean(meter, "layer_norm", x, post=post.multiply(20), dtype="int8")
