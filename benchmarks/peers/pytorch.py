"""PyTorch: eager, compiled, and with Liger's kernels."""

from functools import partial

import torch
from torch._functorch import config
from torch.nn import functional

from ..cases import DTYPES, GROUPS
from ..contenders import Contender, stored_results


def to_tensor(array):
    """Without a copy. DLPack carries the bits as integers, since NumPy's refuses bfloat16."""
    bits = torch.from_dlpack(array.view(f"int{8 * array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def to_array(xp, tensor):
    bits = tensor.detach().contiguous().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return xp.from_dlpack(bits).view(DTYPES[str(tensor.dtype).removeprefix("torch.")])


def compiled(function):
    config.donated_buffer = False  # one forward call serves many backward calls
    torch.compiler.reset()  # or it falls back to eager after a few shapes
    return torch.compile(function, fullgraph=True, dynamic=False)


class Eager:
    name = "PyTorch"

    def __init__(self, device):
        self.xp = device.xp
        if device.name == "host":
            torch.set_num_threads(device.threads)

    def forward(self, case):
        """A function of x, the residual if there is one, and the parameters; or None."""
        width, eps = case.shape[1:2], case.eps

        def layer_norm(x, weight, bias):
            return torch.layer_norm(x, width, weight, bias, eps)

        def layer_norm_of_channels(x, weight, bias):
            # The result stays channels last, which spares PyTorch the copy back.
            return layer_norm(x.movedim(1, -1), weight, bias).movedim(-1, 1)

        def rms_norm(x, weight):
            return torch.rms_norm(x, width, weight, eps)

        def add_rms_norm(x, residual, weight):
            total = x + residual
            return rms_norm(total, weight), total

        def group_norm(x, weight, bias):
            y = torch.group_norm(x, GROUPS, weight, bias, eps)
            return functional.silu(y, inplace=True) if case.silu else y

        return {
            "layer_norm": layer_norm if len(case.shape) == 2 else layer_norm_of_channels,
            "rms_norm": rms_norm,
            "add_rms_norm": add_rms_norm,
            "group_norm": group_norm,
            "l2_normalize": lambda x: functional.normalize(x, dim=1, eps=eps),
        }[case.function]

    def contenders(self, case, inputs):
        if (forward := self.forward(case)) is None:
            return []
        tensors = {n: to_tensor(case.as_nchw(a) if a.ndim > 1 else a) for n, a in inputs.items()}
        dy = tensors.pop("dy", None)
        arguments = [tensor.requires_grad_(case.backward) for tensor in tensors.values()]
        run = partial(forward, *arguments)
        if case.backward:
            run = partial(torch.autograd.grad, run(), arguments, dy, retain_graph=True)

        def results(returned):
            return [to_array(self.xp, tensor) for tensor in stored_results(case, returned)]

        return [Contender(self.name, run, results)]


class Compiled(Eager):
    name = "torch.compile"

    def forward(self, case):
        return compiled(super().forward(case))


class Liger(Eager):
    name = "Liger"
    WIDEST = 65536

    def forward(self, case):
        from liger_kernel.transformers import functional as liger

        channels, eps = case.shape[1], case.eps
        if case.grouped and not case.silu:
            return lambda x, w, b: liger.liger_group_norm(x, w, b, channels, GROUPS, eps)
        if len(case.shape) > 2 or channels > self.WIDEST:
            return None
        # By default its backward pass overwrites dy, which the other contenders read.
        return {
            "layer_norm": partial(liger.liger_layer_norm, eps=eps),
            "rms_norm": partial(liger.liger_rms_norm, eps=eps, in_place=False),
            "add_rms_norm": partial(liger.liger_fused_add_rms_norm, eps=eps, in_place=False),
        }.get(case.function)
