"""PyTorch tensors as arrays: every function and argument, on the kernels and with no copy."""

import subprocess
import sys

import numpy as np
import pytest

import xnorm
from tests.support import backends
from tests.support.bounds import assert_same_bits, check
from tests.support.processes import run
from tests.support.samples import OPERATIONS, each, laid_out, normal
from xnorm import post
from xnorm._core import dtypes, plan

torch = pytest.importorskip("torch")
library = pytest.importorskip("xnorm.torch._tensors.library")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Torch(backends.Backend):
    def __init__(self, device):
        self.device = device

    def from_numpy(self, array, writable=False):
        values = torch.from_numpy(array.astype(np.float64))
        strides = [stride // array.itemsize for stride in array.strides]
        dtype = self.dtype(array.dtype.name)
        tensor = torch.empty_strided(array.shape, strides, dtype=dtype, device=self.device)
        return tensor.copy_(values)

    def to_numpy(self, tensor):
        assert type(tensor) is torch.Tensor
        assert tensor.device.type == self.device
        return tensor.double().cpu().numpy().astype(dtypes.name_of(tensor.dtype))

    def dtype(self, name):
        return getattr(torch, name)


@pytest.fixture(params=DEVICES)
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def tensors(device):
    return Torch(device)


@each(OPERATIONS)
def test_every_operation(tensors, rng, case):
    case.check(tensors, rng, normal(rng, case.shape))


def test_every_dtype_has_the_bits_of_the_host_kernels(rng, dtype):
    x, dy, weight = (normal(rng, shape, dtype) for shape in [(6, 40), (6, 40), 40])
    for name, args in [("layer_norm", (x, weight)), ("layer_norm_backward", (dy, x, weight))]:
        assert_same_bits(Torch("cpu").call(name, *args), backends.Host().call(name, *args))


def test_every_argument(tensors, rng):
    x, other = (laid_out(normal(rng, (3, 5, 16), "bfloat16"), (1, 0, 2)) for _ in range(2))
    weight, var = normal(rng, 16), 1 + rng.random((3, 5, 1), np.float32)
    check(tensors, "add_layer_norm", x, other, weight, return_stats=True)
    check(tensors, "rms_norm_backward", other, x.copy(), weight, dresidual=x)
    _, stats = check(tensors, "layer_norm", x, weight, weight_offset=1, return_stats=True)
    check(tensors, "layer_norm_backward", other, x, weight, weight, stats=stats, out=other)
    check(tensors, "l2_normalize", x[:, 1:, ::2], axis=(0, 2), return_norm=True)
    check(tensors, "layer_norm", x, post=[("multiply", other), ("divide", 0.05)], dtype="int8")
    check(tensors, "rms_norm", rng.integers(-99, 99, (3, 5, 16), np.int8), var=var)
    check(tensors, "add_rms_norm", x, other, weight.tolist(), out=x, residual_out=other)


@pytest.mark.parametrize("shape", [(0, 8), (4, 0)])
def test_empty(device, shape):
    x = torch.empty(shape, device=device, requires_grad=True)
    weight = torch.ones(shape[1], device=device, requires_grad=True)
    xnorm.layer_norm(x, weight).sum().backward()
    assert x.grad.shape == shape
    assert torch.equal(weight.grad, torch.zeros_like(weight))
    for result in (xnorm.standardize(x), xnorm.l2_norm(x), *xnorm.moments(x)):
        assert torch.autograd.grad(result.sum(), x, retain_graph=True)[0].shape == shape


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_kernels_get_the_tensors_own_memory(tensors, dtype, monkeypatch):
    def spy(*arguments):
        def addresses(arrays):
            seen.append(found := real(arrays))
            return found

        real = addresser(*arguments)
        return addresses

    addresser, seen = library.addresser, []
    monkeypatch.setattr(library, "addresser", spy)
    plan.forget_all()
    x = torch.randn(4, 120, device=tensors.device).to(tensors.dtype(dtype))[:, 40:80]
    y = xnorm.layer_norm(x)
    plan.forget_all()
    assert [list(filter(None, each)) for each in seen] == [[x.data_ptr(), y.data_ptr()]]


def test_results_are_pytorchs_own(device):
    y = xnorm.layer_norm(torch.randn(4, 8, device=device))
    assert y.resize_(64, 8).shape == (64, 8)


@pytest.mark.parametrize("name", ["x", "weight", "out"])
@pytest.mark.parametrize("left", [0, 40], ids=["freed", "shrunk"])
def test_storage_that_is_gone(device, name, left):
    arguments = {
        "x": torch.randn(5, 8, device=device)[1:],
        "weight": torch.randn(16, device=device)[8:],
        "out": torch.zeros(4, 8, device=device),
    }
    xnorm.layer_norm(**arguments)
    arguments[name].untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match=f"layer_norm: {name} must have memory"):
        xnorm.layer_norm(**arguments)


def test_storage_that_is_freed_before_the_backward_pass(device):
    norm = xnorm.torch.LayerNorm(64, device=device)
    y = norm(torch.randn(4, 64, device=device))
    norm.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="layer_norm_backward: weight must have memory"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="layer_norm: weight must have memory"):
        norm(y)


def test_inputs_stay_resizable(device):
    x = torch.randn(4, 8, device=device)
    xnorm.layer_norm(x)
    x.untyped_storage().resize_(0)
    assert x.untyped_storage().nbytes() == 0


def test_result_keeps_the_memory_order(device):
    x = torch.randn(2, 4, 3, 5, device=device).to(memory_format=torch.channels_last)
    assert xnorm.group_norm(x, 2).stride() == x.stride()


def test_negative_bit(device):
    values = torch.randn(4, 8, dtype=torch.complex64, device=device)
    x = values.conj().imag
    assert x.is_neg()
    expected = xnorm.layer_norm(-values.imag)
    torch.testing.assert_close(xnorm.layer_norm(x), expected)
    assert xnorm.layer_norm(x, out=x) is x
    torch.testing.assert_close(-values.imag, expected)


def test_weight_that_the_kernels_cannot_read(device):
    x, weight = torch.randn(4, 8, device=device), torch.randn(8, device=device)
    weight = weight.to(torch.float8_e4m3fnuz)
    assert torch.equal(xnorm.rms_norm(x, weight), xnorm.rms_norm(x, weight.float()))


def test_out_that_overlaps_x(device):
    memory = torch.randn(5, 8, device=device)
    expected = xnorm.layer_norm(memory[:-1])
    assert torch.equal(xnorm.layer_norm(memory[:-1], out=memory[1:]), expected)


def test_meta_tensors():
    x = torch.empty(2, 6, 5, device="meta", dtype=torch.bfloat16, requires_grad=True)
    y, stats = xnorm.group_norm(x, 3, [1.0] * 6, return_stats=True)
    y.sum().backward()
    assert (y.device, y.dtype, y.shape) == (x.device, x.dtype, x.shape)
    assert (stats.rstd.shape, stats.rstd.dtype) == ((2, 3), torch.float32)
    assert (x.grad.device, x.grad.shape) == (x.device, x.shape)


def test_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(4, 8)
    y = xnorm.layer_norm(x.as_subclass(Tagged))
    assert type(y) is Tagged
    torch.testing.assert_close(y.as_subclass(torch.Tensor), xnorm.layer_norm(x))


def test_overlapping_outputs_beside_a_subclass():
    class Tagged(torch.Tensor):
        pass

    x, out = torch.randn(4, 8).as_subclass(Tagged), torch.zeros(4, 8)
    for total in (out[:], torch.zeros(8).expand(4, 8)):
        with pytest.raises(ValueError, match="must not overlap"):
            xnorm.add_rms_norm(x, x, out=out, residual_out=total)
        assert not out.any()


def inference_tensor():
    with torch.inference_mode():
        return torch.zeros(4, 8)


def nested(layout):
    return torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=layout)


REFUSED = {
    "sparse": ("x", lambda: torch.eye(4).to_sparse(), TypeError, "be a dense tensor"),
    "sparse weight": ("weight", lambda: torch.ones(8).to_sparse(), TypeError, "be a dense tensor"),
    "nested": ("x", lambda: nested(torch.strided), TypeError, "be a dense tensor"),
    "jagged": ("x", lambda: nested(torch.jagged), TypeError, "be a dense tensor"),
    "conjugate": ("x", lambda: (torch.ones(4, 8) * 1j).conj(), TypeError, "hold real numbers"),
    "numpy": ("weight", lambda: np.ones(8), TypeError, "be an array of x's library"),
    "shape": ("weight", lambda: torch.ones(7), ValueError, r"have shape \(8,\)"),
    "device": ("bias", lambda: torch.ones(8, device="meta"), ValueError, "be on x's device"),
    "expanded": ("out", lambda: torch.zeros(8).expand(4, 8), ValueError, "not overlap itself"),
    "inference": ("out", inference_tensor, ValueError, "be writable"),
    "leaf": ("out", lambda: torch.zeros(4, 8, requires_grad=True), ValueError, "be None while"),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("name", "make", "error", "need"), REFUSED.values(), ids=REFUSED)
def test_refused(name, make, error, need):
    arguments = {"x": torch.randn(4, 8), "out": torch.zeros(4, 8), name: make()}
    with pytest.raises(error, match=f"layer_norm: {name} must {need}"):
        xnorm.layer_norm(**arguments)
    assert not arguments["out"].any()


def test_only_xnorm_torch_imports_pytorch():
    script = "import sys, xnorm; assert 'torch' not in sys.modules; print(xnorm.torch.RMSNorm(8))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("RMSNorm((8,)"), done.stderr


@pytest.mark.parametrize("version", ["2.4.1", "2.6.0+cu124"])
def test_an_old_pytorch_is_refused_in_one_line(version):
    script = f"""
        import torch, xnorm
        torch.__version__ = type(torch.__version__)("{version}")
        for use in (lambda: xnorm.torch, lambda: xnorm.rms_norm(torch.ones(2))):
            try:
                use()
            except ImportError as error:
                print(error)
    """
    assert run(script) == f"xnorm needs PyTorch 2.7 or later, got {version}\n" * 2


def test_numpy_calls_go_on_beside_an_old_pytorch():
    script = """
        import torch, xnorm
        torch.__version__ = type(torch.__version__)("2.6.0")
        print(xnorm.elementwise([1.0], lambda v: v * 2).tolist())
    """
    assert run(script) == "[2.0]\n"


def test_no_grad_is_noticed_before_any_call_has_had_a_tensor():
    script = """
        import pytest, torch, xnorm
        with pytest.raises(TypeError, match="would ignore"):
            xnorm.post.function(torch.no_grad()(lambda v: v * 2))
    """
    run(script)


@pytest.mark.thorough
def test_a_first_call_that_was_interrupted_can_be_retried():
    """Each try gets one step further into the module that defines the operators."""
    script = """
        import itertools, sys, torch, xnorm
        def watch(frame, event, _):
            global left
            if not frame.f_code.co_filename.endswith("definitions.py"):
                return None
            if (left := left - 1) < 0:
                raise KeyboardInterrupt
            return watch
        x, interrupts = torch.tensor([1.0, 3.0]), []
        for left in itertools.count():
            sys.settrace(watch)
            try:
                y = xnorm.layer_norm(x, eps=0)
                break
            except KeyboardInterrupt as interrupt:
                interrupts.append(interrupt)  # A prompt keeps the traceback, and so the module.
            finally:
                sys.settrace(None)
        interrupted = len(interrupts) > 30
        interrupts.clear()
        import gc; gc.collect()
        from torch.fx.experimental.proxy_tensor import make_fx
        graph = make_fx(lambda x: xnorm.layer_norm(x, eps=0), tracing_mode="fake")(x)
        print(interrupted, y.tolist(), graph(x).tolist())
    """
    assert run(script) == "True [-1.0, 1.0] [-1.0, 1.0]\n"


def test_cuda_tensors_are_launched_by_address_on_pytorchs_stream(tensors_as_cuda):
    machine = tensors_as_cuda
    x = torch.randn(5, 3, 48).bfloat16().transpose(0, 1)[1:, :, 16:32]
    x, weight = x.requires_grad_(), torch.randn(16, requires_grad=True)
    y, expected = xnorm.layer_norm(x, weight), torch.layer_norm(x.float(), [16], weight).bfloat16()
    dy = torch.randn_like(y)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, [x, weight], dy) for v in (y, expected)))
    assert y.transpose(0, 1).is_contiguous()
    assert list(machine.ranges) == ["layer_norm", "layer_norm_backward"]
    assert set(machine.streams) == {0}
    assert machine.peak == machine.allocated, "CuPy allocated something"


@pytest.mark.gpu
def test_cupys_current_stream_is_kept():
    import cupy

    with cupy.cuda.Stream() as outer:
        (stream := cupy.cuda.Stream()).use()
        xnorm.layer_norm(torch.randn(4, 8, device="cuda"))
        assert cupy.cuda.get_current_stream() is stream is not outer


@pytest.mark.gpu
def test_runs_on_the_current_stream():
    x, source = torch.zeros(64, 1024, device="cuda"), torch.randn(64, 1024, device="cuda")
    expected = xnorm.layer_norm(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would read x before it is filled.
        torch.cuda._sleep(200_000_000)
        y = xnorm.layer_norm(x.copy_(source))
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.gpu
def test_graph_capture_keeps_results_and_temporaries():
    def step():
        return xnorm.layer_norm_backward(dy, x, weight, post=post.silu())

    x, dy, weight = (torch.randn(s, device="cuda") for s in [(512, 1024), (512, 1024), 1024])
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    x.normal_()
    expected = step()
    graph.replay()
    assert torch.equal(captured.dx, expected.dx)
    assert torch.equal(captured.dweight, expected.dweight)
