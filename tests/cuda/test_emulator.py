"""The emulator runs correct kernels correctly and catches each kind of fault; NVRTC's report."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

cupy = pytest.importorskip("cupy")

from tests.support import nvrtc  # noqa: E402
from tests.support.emulator import EmulatorError, driver, machine, memory, to_device, to_host  # noqa: E402
from xnorm._cuda import runtime  # noqa: E402

ROW_SUMS = """
extern "C" __global__ void __launch_bounds__(2 * 64, 1)
row_sums(const float* __restrict__ x, float* sums, int rows) {
    __shared__ float partial[4];
    for (int row = blockIdx.x; row < rows; row += gridDim.x) {
        float4 v = reinterpret_cast<const float4*>(x)[row * blockDim.x + threadIdx.x];
        float sum = v.x + v.y + v.z + v.w;
        for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step, 32);
        if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
        __syncthreads();  // written
        if (threadIdx.x == 0) sums[row] = partial[0] + partial[1] + partial[2] + partial[3];
        __syncthreads();  // read
    }
}
"""
ROWS = np.random.default_rng(0).integers(-99, 99, (5, 512)).astype(np.float32)


@pytest.fixture(autouse=True)
def emulated():
    """Emulate even beside a GPU, since most of these kernels are faulty, and then undo it."""
    with pytest.MonkeyPatch.context() as patch, cupy.cuda.using_allocator(memory.allocate):
        for name in driver.REPLACED:
            patch.setattr(runtime, name, getattr(driver, name))
        machine.reset()
        yield


def row_sums(source=ROW_SUMS, x=ROWS, grid=(2,), block=(128,), shared_bytes=0):
    sums = cupy.empty(5, np.float32)
    args = (to_device(x), sums, np.int32(5))
    driver.run(runtime.kernel(source, "row_sums"), grid, block, args, None, shared_bytes)
    return to_host(sums)


def source_of(parameters, body):
    return f"""#include <cuda_fp16.h>
        #include <cuda_bf16.h>
        extern "C" __global__ void test({parameters}) {{ int t = threadIdx.x; {body} }}"""


def run(parameters, body, *args, grid=(1,), block=(32,), shared_bytes=0):
    kernel = runtime.kernel(source_of(parameters, body), "test")
    driver.run(kernel, grid, block, args, None, shared_bytes)


def test_correct_kernel_passes_and_is_recorded():
    np.testing.assert_array_equal(row_sums(), ROWS.sum(1))
    assert list(machine.launches) == [("row_sums", (2, 1, 1), (128, 1, 1), 0, 0, ROW_SUMS)]


@pytest.mark.parametrize(
    ("correct", "faulty", "message"),
    [
        ("__syncthreads();  // written", "", "race"),
        ("__syncthreads();  // read", "", "race"),
        ("__syncthreads();  // written", "if (threadIdx.x) __syncthreads();", "different barriers"),
        ("int row =", "int row = threadIdx.x > 63 ? rows :", "barrier that some thread never"),
        ("sum += __shfl", "if (threadIdx.x) sum += __shfl", "warp operation that some thread"),
        ("~0u", "0xffff", "leaves out its caller"),
        ("step, 32", "step, 24", "not a power of two"),
        ("partial[4]", "partial[3]", "out-of-bounds array index 3"),
        ("sums[row]", "sums[row + 1]", "store after a buffer of 20 bytes"),
        ("sums[row]", "sums[row - 1]", "store before a buffer"),
        ("sums[row]", "sums[row + 8]", "out-of-bounds access"),
        ("+ threadIdx.x]", "+ threadIdx.x + 1]", "out-of-bounds access"),
        ("row < rows", "row < rows / (rows - 5)", "division by zero"),
        ("partial[4]", "partial[12289]", "too much shared memory"),
        ("float sum", "flaot sum", "kernel.cu:7"),
    ],
)
def test_fault_is_caught_and_leaves_the_emulator_sound(correct, faulty, message):
    with pytest.raises(EmulatorError, match=message):
        row_sums(ROW_SUMS.replace(correct, faulty))
    np.testing.assert_array_equal(row_sums(), ROWS.sum(1))


def test_large_launches_alternate_their_order(monkeypatch):
    monkeypatch.setattr(machine, "compare_up_to", 0)
    np.testing.assert_array_equal(row_sums(), ROWS.sum(1))
    assert np.isnan(row_sums(ROW_SUMS.replace("__syncthreads();  // written", ""))).any()


def test_shuffle_width_is_honoured():
    halves = ROWS.reshape(5, 4, 2, 64)
    narrow = row_sums(ROW_SUMS.replace("step, 32", "step, 16"))
    np.testing.assert_array_equal(narrow, 2 * halves[:, :, 0].sum((1, 2)))


def test_race_between_blocks():
    with pytest.raises(EmulatorError, match="race"):
        run("int* y", "*y = blockIdx.x;", cupy.empty(1, np.int32), grid=(2,))


RING = """
extern "C" __global__ void __cluster_dims__(4, 1, 1) ring(int* y) {
    __shared__ int own;
    const int rank = __clusterRelativeBlockRank();
    if (threadIdx.x == 0) own = blockIdx.x;
    __cluster_barrier_arrive(); __cluster_barrier_wait();  // started
    if (threadIdx.x == 0) y[blockIdx.x] = *(int*)__cluster_map_shared_rank(&own, (rank + 1) % 4);
    __cluster_barrier_arrive(); __cluster_barrier_wait();  // read
}
"""


def ring(source=RING, blocks=8):
    y = cupy.empty(blocks, np.int32)
    driver.run(runtime.kernel(source, "ring"), (blocks,), (64,), (y,))
    return to_host(y).tolist()


@pytest.mark.parametrize(
    ("correct", "faulty", "message"),
    [
        (
            "__cluster_barrier_arrive(); __cluster_barrier_wait();  // started",
            "",
            "not have started",
        ),
        ("__cluster_barrier_arrive(); __cluster_barrier_wait();  // read", "", "exit"),
        ("__cluster_barrier_wait();  // read", "", "exit"),
        ("% 4", "", "no block has rank 4"),
        ("(&own,", "(y,", "not an address in shared memory"),
        ("    if (threadIdx.x == 0) own", "if (rank) return;\n if (threadIdx.x == 0) own", "never"),
    ],
)
def test_fault_in_a_cluster_is_caught(correct, faulty, message):
    with pytest.raises(EmulatorError, match=message):
        ring(RING.replace(correct, faulty))
    assert ring() == [1, 2, 3, 0, 5, 6, 7, 4]


def test_clusters_must_divide_the_grid_and_need_sm_90(monkeypatch):
    with pytest.raises(EmulatorError, match="clusters of 4"):
        ring(blocks=6)
    monkeypatch.setattr(machine, "compute_capability", (8, 0))
    with pytest.raises(EmulatorError, match="clusters of 4"):
        ring()


def test_approximate_instructions_err_by_all_that_is_documented():
    x = np.random.default_rng(0).uniform(1, 9, 32).astype(np.float32)
    for call, exact in [
        ("exp2f(y[t])", 2.0 ** x.astype(float)),
        ("__fdividef(3, y[t])", 3 / x.astype(float)),
    ]:
        run("float* y", f"y[t] = {call};", y := to_device(x))
        ulps = (to_host(y) - exact) / np.spacing(exact.astype(np.float32))
        assert 1 <= abs(ulps).min() <= abs(ulps).max() <= 2
        assert ulps.min() < 0 < ulps.max()


def test_misaligned_wide_load():
    shifted = np.zeros(ROWS.size + 1, np.float32)[1:]
    with pytest.raises(EmulatorError, match=r"kernel\.cu:6: misaligned"):
        row_sums(x=shifted)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"grid": (0,)}, "grid"),
        ({"grid": (1, 65536)}, "grid"),
        ({"block": (1, 1, 65)}, "block"),
        ({"block": (43, 3)}, "bound of 128 threads"),
        ({"shared_bytes": 227 * 1024}, "too much shared memory"),
    ],
)
def test_launch_limits(launch, message):
    with pytest.raises(EmulatorError, match=message):
        row_sums(**launch)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (2, 5, "takes a 4-byte integer, but was given a 8-byte integer"),
        (2, np.float32(5), "given a 4-byte float"),
        (2, None, "given a 8-byte pointer"),
        (0, ROWS, "CuPy cannot pass"),
        (3, None, "takes 3 arguments"),
    ],
)
def test_arguments_must_match_the_signature(position, value, message):
    args = [to_device(ROWS), cupy.empty(5, np.float32), np.int32(5)]
    args[position : position + 1] = [value]
    with pytest.raises(EmulatorError, match=message):
        driver.run(runtime.kernel(ROW_SUMS, "row_sums"), (1,), (128,), tuple(args))


def test_array_must_have_the_pointers_dtype():
    with pytest.raises(EmulatorError, match="given a 8-byte pointer to 8-byte float"):
        row_sums(x=ROWS.astype(np.float64))


def test_structs_null_pointers_and_three_dimensions():
    source = """
        struct Target { int scale; long long* y; };
        extern "C" __global__ void test(Target target, const float* absent, long long shift) {
            int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
            int i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x;
            if (!absent) target.y[i + threadIdx.x] = (i + threadIdx.x) * target.scale + shift;
        }"""
    y = cupy.empty(24 * 30, np.int64)
    fields = [("scale", np.int32), ("y", np.uint64)]

    def launch(align):
        target = np.array([(3, y.data.ptr)], np.dtype(fields, align=align))
        driver.run(runtime.kernel(source, "test"), (2, 3, 4), (5, 3, 2), (target, None, 2**40))

    launch(align=True)
    np.testing.assert_array_equal(to_host(y), np.arange(y.size) * 3 + 2**40)
    with pytest.raises(EmulatorError, match="takes a 16-byte struct"):
        launch(align=False)


def test_shuffles_and_votes():
    lane = np.arange(32)
    expected = {
        "__shfl_sync(~0u, t, 11, 8)": lane // 8 * 8 + 3,
        "__shfl_up_sync(~0u, 0.5 * t, 2, 8)": 0.5 * np.where(lane % 8 < 2, lane, lane - 2),
        "__shfl_down_sync(~0u, 1ll * t << 40, 3)": np.where(lane < 29, lane + 3, lane) << 40,
        "__shfl_xor_sync(~0u, float(t), 16, 16)": lane % 16,
        "__shfl_xor_sync(0xffu << t / 8 * 8, t, 5)": lane ^ 5,
        "__shfl_xor_sync(0xffu << t / 8 * 8, 1.f, 8)": np.nan,
        "__ballot_sync(~0u, t % 2)": 0xAAAAAAAA,
        "__any_sync(0xffffu << t / 16 * 16, t == 3)": lane < 16,
        "__all_sync(0xffffu << t / 16 * 16, t != 3)": lane >= 16,
        "__syncthreads_count(t < 7)": 7,
        "__syncthreads_or(t == 7)": 1,
        "__syncthreads_and(t != 7)": 0,
    }
    y = cupy.empty((len(expected), 32), np.float64)
    run("double* y", "".join(f"y[{32 * i} + t] = {call};" for i, call in enumerate(expected)), y)
    for row, (call, values) in zip(to_host(y), expected.items(), strict=True):
        np.testing.assert_array_equal(row, values, err_msg=call)


def test_shared_memory_can_be_used_to_its_limits():
    body = "__shared__ int all[12288]; all[t] = t; __syncthreads(); y[t] = all[31 - t];"
    y = cupy.empty(32, np.int32)
    dynamic = machine.shared_bytes - 48 * 1024
    run("int* y", body, y, shared_bytes=dynamic)
    assert to_host(y).tolist() == list(range(31, -1, -1))


def test_dynamic_shared_memory_is_poisoned_and_bounded():
    body = """extern __shared__ __align__(16) float tile[];
        if (t) tile[t + shift] = t;
        __syncwarp();
        y[t] = tile[31 - t];"""
    y = cupy.empty(32, np.float32)
    run("float* y, long long shift", body, y, 0, shared_bytes=128)
    np.testing.assert_array_equal(to_host(y), [*range(31, 0, -1), np.nan])
    for shift in (1, 20000):
        with pytest.raises(EmulatorError, match="out-of-bounds"):
            run("float* y, long long shift", body, y, shift, shared_bytes=128)


@pytest.mark.parametrize(("dtype", "name"), [(np.float16, "half"), (bfloat16, "bfloat16")])
def test_narrow_conversions_agree_with_numpy(dtype, name):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    half_step = 1 << (12 if dtype is np.float16 else 15)
    near_ties = wide.view(np.uint32) + np.uint32(
        [[0], [half_step - 1], [half_step], [half_step + 1]]
    )
    x = near_ties.view(np.float32).ravel()
    x = np.concatenate([x, np.arange(4096, dtype=np.float32) * 2**-26])  # subnormal in float16
    x = x[~np.isnan(x) & (x.view(np.uint32) << 1 >= 1 << 24)]  # normal in float32
    widened, narrowed = cupy.empty(every.shape, np.float32), cupy.empty(x.shape, np.uint32)
    for values, results, parameters, converted in [
        (every, widened, f"{name.replace('bf', 'nv_bf')}* x, float* y", "x[i]"),
        (x, narrowed, "float* x, unsigned* y", f"__{name}_as_ushort(__float2{name}_rn(x[i]))"),
    ]:
        body = f"for (int i = t; i < {values.size}; i += 32) y[i] = {converted};"
        run(parameters, body, to_device(values), results)
    np.testing.assert_array_equal(to_host(widened), wide)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(to_host(narrowed), x.astype(dtype).view(np.uint16))


@pytest.mark.parametrize("padding", ["y[0] *= y[0] + y[0];", "z[0] *= z[0] + z[0];"])
def test_only_float32_subnormals_are_flushed(padding):
    """The padding decides which type's instructions are the more common."""
    y, z = to_device(np.float32([0, 2**-126, 2**-130])), to_device([0, 2**-1022, 2**-1030])
    body = "y[1] /= 3; y[2] = fmaf(y[2], 256, 0); z[1] /= 3; z[2] = fma(z[2], 256., 0.);"
    run("float* y, double* z", 9 * padding + body, y, z, block=(1,))
    assert to_host(y).tolist() == [0, 0, 0]
    assert to_host(z).tolist() == [0, 2**-1022 / 3, 2**-1022]
    assert np.float32(2**-126) / 2 > 0  # the host's own mode is restored


@pytest.mark.parametrize("dtype", [bfloat16, np.float64])
@pytest.mark.parametrize("view", [np.s_[1:, 1::2], np.s_[::-1, ::-3], np.s_[2, 3, ...], np.s_[:0]])
def test_transfers_keep_the_layout(dtype, view):
    x = np.arange(35).reshape(5, 7).astype(dtype)[view].T
    array = to_device(x)
    assert isinstance(array, cupy.ndarray)
    np.testing.assert_array_equal(to_host(array), x, strict=True)
    assert not x.size or (array.strides, array.data.ptr % 16) == (x.strides, x.ctypes.data % 16)


def test_allocations_are_poisoned_and_counted():
    before = machine.allocated
    array = cupy.empty(100, np.float16)
    assert np.isnan(to_host(array)).all()
    del array
    assert (machine.allocated, machine.peak) == (before, before + 200)


def test_a_copy_follows_strides():
    x = to_device(ROWS)[::2, ::-1]
    y = cupy.empty((512, 3), np.float16).T
    runtime.copy_into(y, x)
    np.testing.assert_array_equal(to_host(y), ROWS[::2, ::-1])


def test_products_are_not_fused():
    run("float* y", "y[t] = y[t] * y[t] + 1;", to_device(np.ones(32, np.float32)))
    (launch,) = machine.launches
    assert "FMUL" in nvrtc.compile_kernels(launch.source, 75)[launch.name].sass


def test_launch_must_be_on_the_arrays_device():
    y = to_device(np.zeros(32, np.int32), device=1)
    with pytest.raises(EmulatorError, match="device 0 is current, but data is on 1"):
        run("int* y", "y[t] += t;", y)
    with runtime.on_device(1):
        run("int* y", "y[t] += t;", y)
        assert cupy.empty(1).device.id == 1
    assert to_host(y).tolist() == list(range(32))
    assert list(machine.devices_entered) == [1]


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
def test_nvrtc_reports_on_each_kernel(architecture):
    spilling = """
        extern "C" __global__ void __launch_bounds__(1024) spilling(volatile float* x) {
            float held[80];
            _Pragma("unroll") for (int i = 0; i < 80; ++i) held[i] = x[i];
            _Pragma("unroll") for (int i = 0; i < 80; ++i) x[i] = held[79 - i];
        }"""
    kernels = nvrtc.compile_kernels(ROW_SUMS + spilling, architecture)
    lean, heavy = kernels["row_sums"], kernels["spilling"]
    assert (lean.spill_bytes, lean.stack_bytes, lean.shared_bytes) == (0, 0, 16)
    assert heavy.spill_bytes and heavy.stack_bytes and heavy.registers > lean.registers
    assert "LDG.E.128" in lean.sass and "SHFL.BFLY" in lean.sass
    assert f"sm_{architecture}" in lean.sass and "STL" not in lean.sass
