"""The cases that test_runtime.py runs on the stand-in driver, in this order."""

import ctypes
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

import xnorm
from tests.cuda import test_tensors_and_graphs as on_a_gpu
from tests.support import emulator, stand_ins
from tests.support.bounds import judge
from tests.support.emulator import machine
from tests.support.libcuda import devices
from tests.support.samples import normal
from xnorm._core import plan
from xnorm._cuda import runtime
from xnorm._libraries import cupy as library

NOTHING = 'extern "C" __global__ void nothing(long long) {}'
LONG = 1 << 16
"""A row that takes a cluster."""

reached = set()


def trace(frame, event, _):
    if frame.f_code.co_filename != runtime.__file__:
        return None
    reached.add(frame.f_lineno)
    return trace


@pytest.fixture(autouse=True)
def traced():
    machine.reset()
    threading.settrace(trace)
    sys.settrace(trace)
    yield
    sys.settrace(None)
    threading.settrace(None)


def on_host(result):
    if isinstance(result, tuple):
        return tuple.__new__(type(result), map(on_host, result))
    return None if result is None else result.get()


def check(function, *arrays, **options):
    result = getattr(xnorm, function)(*map(cupy.asarray, arrays), **options)
    judge(on_host(result), function, *arrays, **options)


def in_new_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(f) for f in functions]]


def test_absence_says_why(monkeypatch):
    assert runtime.absence() is None
    monkeypatch.setattr(devices, "count", 0)
    assert "no CUDA device" in runtime.absence()
    monkeypatch.setattr(devices, "count", -1)
    assert "cudaErrorInsufficientDriver" in runtime.absence()


def has_context(device):
    flags, active = ctypes.c_uint(), ctypes.c_int()
    state = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
    assert not state(device, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def test_a_new_thread_s_call_on_device_1_makes_no_context_on_device_0(rng):
    """A context takes hundreds of megabytes, of a device that may be another process's."""
    x = normal(rng, (8, 768))

    def on_device_1():
        cupy.cuda.runtime.setDevice(1)
        return cupy.asarray(x), cupy.empty_like(x)

    ((there, out),) = in_new_threads(on_device_1)
    calls = [
        lambda: xnorm.layer_norm_backward(there, there, there[0]),  # its plan asks the driver
        lambda: xnorm.layer_norm(there),
        lambda: xnorm.layer_norm(there, out=out),
        lambda: xnorm.layer_norm(there, [1.0] * 768),
        lambda: xnorm.elementwise(there, "relu", out=out),
        lambda: library.copy(there),
        lambda: library.fill(out, 0),
    ]
    for number, call in enumerate(calls):
        in_new_threads(lambda: (call(), call()))  # noqa: B023 (it runs at once)
        assert (has_context(0), has_context(1)) == (False, True), number
    assert {launch.device for launch in machine.launches} == {1}


def test_a_thread_gets_its_device_back(rng):
    """Once device 0 is in use, also a new thread that has not chosen it."""

    def device_after_a_call(device):
        xnorm.layer_norm(arrays[device])
        return cupy.cuda.runtime.getDevice()

    def chosen_without_cupy_s_stack():
        cupy.cuda.runtime.setDevice(1)
        return device_after_a_call(0)

    arrays = [emulator.to_device(normal(rng, (8, 768)), device) for device in (0, 1)]
    assert in_new_threads(lambda: device_after_a_call(1)) == [0]
    assert in_new_threads(chosen_without_cupy_s_stack) == [1]


def test_a_call_runs_on_the_device_of_x(rng):
    x = normal(rng, (8, 768))
    for device in (0, 1, 0):
        with cupy.cuda.Device(device):
            there = cupy.asarray(x)
        y = xnorm.layer_norm(there)
        judge(y.get(), "layer_norm", x)
        assert (y.device.id, machine.launches[-1].device) == (device, device)
        assert cupy.cuda.runtime.getDevice() == 0


def test_a_number_too_large_for_float32_is_infinite(rng):
    y = xnorm.layer_norm(cupy.asarray(normal(rng, (8, 768))), eps=1e300)
    assert not y.get().any()


def test_cupys_stream_is_the_one_that_its_own_kernels_get():
    x, kernel = cupy.zeros((8, 768), np.float32), cupy.RawKernel(NOTHING, "nothing")
    kinds = cupy.cuda.Stream
    for stream in (cupy.cuda.get_current_stream(), kinds.null, kinds.ptds, kinds()):
        with stream:
            kernel((1,), (1,), (0,))
            xnorm.layer_norm(x)
        assert machine.streams.pop() == machine.streams.pop()


@pytest.mark.parametrize("handle", [0, 1234])
def test_a_foreign_stream_is_passed_as_it_is_and_never_entered(handle):
    with cupy.cuda.Stream() as own:
        runtime.launch(runtime.kernel(NOTHING, "nothing"), (1,), (1, 1), bytes(8), handle)
        assert cupy.cuda.get_current_stream() is own
    assert list(machine.streams) == [handle]


def test_a_new_thread_gets_a_context(rng):
    """With `out`, nothing but the launch touches CUDA."""
    x = normal(rng, (8, 768))
    there, out = cupy.asarray(x), cupy.empty_like(x)
    xnorm.layer_norm(cupy.zeros_like(x), out=out)
    in_new_threads(lambda: xnorm.layer_norm(there, out=out))
    judge(out.get(), "layer_norm", x)


def test_a_launch_within_a_launch_leaves_its_parameter_alone(rng, monkeypatch):
    """As from a signal handler, or from another thread while this one is in the driver."""
    first, second = normal(rng, (2, 8, 768))
    inner, launch = [], devices.on_launch

    def interrupted(*arguments):
        monkeypatch.undo()
        inner.append(xnorm.layer_norm(cupy.asarray(second)))
        return launch(*arguments)

    monkeypatch.setattr(devices, "on_launch", interrupted)
    check("layer_norm", first)
    judge(inner[0].get(), "layer_norm", second)


def test_a_refused_launch_raises():
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="cannot launch"):
        runtime.launch(runtime.kernel(NOTHING, "nothing"), (0,), (1, 1), bytes(8))


def test_large_shared_memory_is_asked_for_on_each_device(rng):
    dy, x = normal(rng, (2, 3, 16384), "bfloat16")
    weight, bias = normal(rng, (2, 16384), "bfloat16")
    for device in (0, 1):
        with cupy.cuda.Device(device):
            check("layer_norm_backward", dy, x, weight, bias)
    assert {each.device for each in machine.launches if each.shared_bytes > 48 << 10} == {0, 1}


def test_two_threads_that_first_load_a_kernel_both_get_shared_memory(monkeypatch):
    kernel, both_loading = runtime.kernel(f"{NOTHING} // anew", "nothing"), threading.Barrier(2)
    load, loaded = devices.on_load, len(devices.modules)

    def load_together(*arguments):
        both_loading.wait(60)
        return load(*arguments)

    def launch(shared_bytes):
        runtime.launch(kernel, (1,), (1, 1), bytes(8), None, shared_bytes)

    monkeypatch.setattr(devices, "on_load", load_together)
    in_new_threads(lambda: launch(100 << 10), lambda: launch(100 << 10))
    assert len(devices.modules) == loaded + 2
    # A launch that needs less takes nothing from one that needs more.
    for shared_bytes in (200 << 10, 1 << 10, 200 << 10, 100 << 10):
        launch(shared_bytes)
    assert len(machine.launches) == 6


def test_occupancy_counts_for_the_whole_device(monkeypatch):
    bounds = "#define MAX_THREADS 256\n#define MIN_BLOCKS 2\n"
    kernel = runtime.kernel(bounds + NOTHING, "nothing")
    assert machine.multiprocessors == 8
    assert runtime.occupancy(kernel, (64, 2), 0, 1, 1) == 32
    assert runtime.occupancy(kernel, (64, 2), 100 << 10, 1, 1) == 16
    assert runtime.occupancy(kernel, (64, 2), 100 << 10, 4, 1) == 4
    monkeypatch.setattr(machine, "largest_cluster", 2)
    assert runtime.occupancy(kernel, (64, 2), 0, 4, 1) == 0


def test_a_gpu_without_clusters_compiles_nothing_to_say_so(monkeypatch):
    monkeypatch.setattr(runtime, "limits", lambda _: runtime.Limits(108, 163 << 10, (8, 0)))
    assert runtime.occupancy(runtime.kernel("not C++", "nothing"), (64,), 0, 2, 0) == 0


@pytest.mark.parametrize(("largest", "strategy"), [(8, "cluster"), (1, "split")])
def test_a_device_that_refuses_clusters_splits_long_rows(largest, strategy, rng, monkeypatch):
    monkeypatch.setattr(machine, "largest_cluster", largest)
    plan.forget_all()
    check("rms_norm", normal(rng, (2, LONG)))
    assert all(strategy in launch.name for launch in machine.launches)


def test_cupys_own_operations_serve_copies_and_lists(rng):
    x = normal(rng, (8, 768))
    weight = normal(rng, 768).astype(np.float64)
    judge(xnorm.layer_norm(cupy.asarray(x), weight.tolist()).get(), "layer_norm", x, weight)
    np.testing.assert_array_equal(library.copy(runtime.upload(x)).get(), x)
    assert not runtime.zeros((3,), np.float32).get().any()
    cupy.asarray(x) + 1
    assert machine.launches[-1].name.startswith("cupy_add")


def test_groups_have_arrived_before_another_stream_can_be_given_them(rng):
    waits = []

    class Watched(cupy.cuda.Stream):
        def synchronize(self):
            waits.append(self)
            super().synchronize()

    x, by = cupy.asarray(normal(rng, 40)), xnorm.Groups(rng.integers(0, 3, 40))
    first, second = Watched(non_blocking=True), Watched(non_blocking=True)
    for stream in (first, second, first):
        with stream:
            xnorm.standardize(x, by=by)
        assert waits == [first]


def test_an_elementwise_kernel_on_each_device_and_stream(rng):
    x, weight = normal(rng, (8, 96), "bfloat16"), normal(rng, 96)
    for device in (0, 1):
        with cupy.cuda.Device(device):
            there, steps = cupy.asarray(x), ["gelu", xnorm.post.multiply(cupy.asarray(weight))]
            with cupy.cuda.Stream() as stream:
                y = xnorm.elementwise(there[::-1], steps)
        assert (machine.launches[-1].device, machine.streams[-1]) == (device, stream.ptr)
        judge(y.get(), "elementwise", x[::-1], [("gelu",), ("multiply", weight)])
    dx = xnorm.elementwise_backward(there, there, "silu")
    judge(dx.get(), "elementwise_backward", x, x, "silu")
    assert [(each.name, each.device) for each in machine.launches][-2:] == [
        ("xnorm_elementwise", 1),
        ("xnorm_elementwise_backward", 1),
    ]
    assert all("CIndexer" in each.source for each in machine.launches)
    assert cupy.cuda.runtime.getDevice() == 0


def test_an_elementwise_kernel_fuses_no_products(rng, monkeypatch):
    compile_and_load, seen = cupy.cuda.compiler._compile_with_cache_cuda, []

    def noting_options(source, options, *others, **keywords):
        seen.extend(options)
        return compile_and_load(source, options, *others, **keywords)

    monkeypatch.setattr(cupy.cuda.compiler, "_compile_with_cache_cuda", noting_options)
    x = normal(rng, 300)
    there, out = cupy.asarray(x), cupy.empty(300, np.int8)
    in_new_threads(lambda: xnorm.elementwise(there, xnorm.post.multiply(100), out=out))
    judge(out.get(), "elementwise", x, [("multiply", 100)], dtype="int8")
    assert "--fmad=false" in seen


def test_cupy_indexes_a_view_of_over_2_gib_with_64_bits():
    views = [runtime.viewer((2,), (stride,), "u4", 0)(1 << 40) for stride in (4, 1 << 32, -1 << 32)]
    assert [view._index_32_bits for view in views] == [True, False, False]


def test_the_gpu_check_s_graph():
    on_a_gpu.test_a_cupy_graph_is_replayed_on_new_values()
    assert len(devices.graphs.popitem()[1]) >= 4


def test_a_graph_with_groups_is_replayed_on_new_values(rng):
    first, second = normal(rng, (2, 600))
    x, by = cupy.asarray(first), xnorm.Groups(rng.integers(0, 5, 600))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        xnorm.standardize(x, by=by)
        stream.begin_capture()
        y = xnorm.standardize(x, by=by)
        graph = stream.end_capture()
        x.set(second)
        graph.launch()
        np.testing.assert_allclose(y.get(), xnorm.standardize(second, by=by), atol=1e-5)
    assert len(devices.graphs.popitem()[1]) == 2


def test_a_sparse_matrix():
    from cupyx.scipy.sparse import csr_matrix

    parts = np.float32([1, 3, 2]), np.int32([0, 2, 1]), np.int32([0, 2, 2, 3])
    x = csr_matrix.__new__(csr_matrix)  # The constructor needs cuSPARSE.
    x.data, x.indices, x.indptr, x._shape = *map(cupy.asarray, parts), (3, 3)
    x.has_canonical_format = True  # which only a kernel of CuPy's own could find
    y = xnorm.l1_normalize(x)
    assert type(y) is csr_matrix
    assert y.data.get().tolist() == [0.25, 0.75, 1]
    np.testing.assert_allclose(xnorm.l2_norm(x).get(), [10**0.5, 0, 2], rtol=1e-6)


def lines_of(code):
    own = {line for *_, line in code.co_lines() if line}
    inner = set().union(*(lines_of(c) for c in code.co_consts if inspect.iscode(c)))
    # What a module or a class runs, it ran when it was imported.
    return inner | own if code.co_flags & inspect.CO_OPTIMIZED else inner


def test_every_line_has_run():
    lines = lines_of(compile(inspect.getsource(runtime), runtime.__file__, "exec"))
    assert len(lines) > 50
    assert sorted(lines - reached) == []


def test_tensors_under_autograd_on_their_own_stream(monkeypatch):
    import torch

    x, weight = (torch.randn(shape, requires_grad=True) for shape in [(8, 768), (768,)])
    dy = torch.randn(8, 768)
    with stand_ins.cpu_tensors_as_cuda(), monkeypatch.context() as patch:
        patch.setattr("xnorm.torch._internals.current_stream", lambda device: 1234)
        y = xnorm.layer_norm(x, weight)
        # On a GPU, autograd has a thread of its own.
        (gradients,) = in_new_threads(lambda: torch.autograd.grad(y, [x, weight], dy))
    expected = torch.nn.functional.layer_norm(x, [768], weight)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, [x, weight], dy))
    assert set(machine.streams) == {1234}


def test_tensors_by_groups(rng):
    import torch

    x, dy = torch.randn(40, 8, requires_grad=True), torch.randn(40, 8)
    by = xnorm.Groups(rng.integers(0, 5, 40))

    def step():
        y = xnorm.softmax(x, axis=0, by=by)
        return y, torch.autograd.grad(y, x, dy)

    plan.forget_all()
    with stand_ins.cpu_tensors_as_cuda():
        found = step()
    plan.forget_all()
    torch.testing.assert_close(found, step())
    assert [one.name for one in machine.launches] == ["softmax_groups_columns_float32"] * 2


def test_the_gpu_check_s_tensors_and_their_graph(monkeypatch):
    """PyTorch's own capture needs a GPU, so CuPy's stands in for it."""

    from xnorm.torch._tensors import library as tensors

    stream, allocator, pool = cupy.cuda.Stream(), tensors.allocator, []

    def captured(step):
        step()
        stream.begin_capture()
        results = step()
        return results, stream.end_capture().launch

    def keeping(layout):
        """As a graph's private pool does, with all that was allocated during the capture."""
        allocate = allocator(layout)
        return lambda: pool.append(allocate()) or pool[-1]

    monkeypatch.setattr(on_a_gpu, "captured_by_torch", captured)
    monkeypatch.setattr(tensors, "allocator", keeping)
    with stand_ins.cpu_tensors_as_cuda(), monkeypatch.context() as patch:
        patch.setattr("xnorm.torch._internals.current_stream", lambda device: stream.ptr)
        on_a_gpu.test_tensors_forward_and_backward("cpu")
        on_a_gpu.test_a_pytorch_graph_is_replayed_on_new_values("cpu")
    assert len(devices.graphs.popitem()[1]) >= 3
