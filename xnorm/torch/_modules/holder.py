"""A module that holds a BatchNorm, and has that one's attributes and keys in state dicts."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from xnorm.torch._internals import WRAPPED_CHILD as CHILD
from xnorm.torch._modules.steps import WithSteps

_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_SETTINGS = ("num_features", "eps", "momentum", "affine", "track_running_stats", "process_group")
_FORWARDED = frozenset((*_TENSORS, *_SETTINGS, "reset_parameters", "reset_running_stats"))


class Holder(WithSteps):
    """The base of `NormWithSteps`. Its child `norm` owns the tensors, and tools may replace it."""

    norm: nn.Module

    @classmethod
    def take_over(cls, module: nn.Module) -> None:
        """Make a BatchNorm one of this class, in place. Its owners and its hooks stay."""
        norm = object.__new__(type(module))
        nn.Module.__init__(norm)
        vars(norm).update(training=module.training, post=None)
        for old, new in [
            (vars(module), vars(norm)),
            (module._parameters, norm._parameters),
            (module._buffers, norm._buffers),
        ]:
            new.update({name: old.pop(name) for name in list(old) if name in _FORWARDED})
        object.__setattr__(module, "__class__", cls)
        module._modules = {CHILD: norm, **module._modules}

    def __getattr__(self, name: str) -> Any:
        # No tool can fold or rebuild a BatchNorm without its eps. An AttributeError would let one
        # go on with a default.
        if name == "eps" and self.post is not None:
            raise TypeError(
                "a BatchNorm with post= cannot be folded or replaced whole, which would lose its "
                "steps: do that to its child `norm`, and read eps there"
            )
        if name in _FORWARDED:
            return getattr(self._modules[CHILD], name)
        return super().__getattr__(CHILD if name == "norm" else name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _FORWARDED:
            super().__setattr__(CHILD if name == "norm" else name, value)
            if name != "training":
                return
        norm: Any = self._modules[CHILD]
        if name in norm._parameters and isinstance(value, Tensor):
            norm._parameters[name] = value  # `torch.func.functional_call` passes plain tensors.
        else:
            setattr(norm, name, value)

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        own: Any = OrderedDict()
        own._metadata = getattr(destination, "_metadata", OrderedDict())
        own = super().state_dict(destination=own, prefix=prefix, keep_vars=keep_vars)
        if destination is None:
            destination = OrderedDict()
            destination._metadata = own._metadata
        shorter = {f"{prefix}{CHILD}.{name}": prefix + name for name in _TENSORS}
        destination.update({shorter.get(key, key): value for key, value in own.items()})
        return destination

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Pass the norm's keys on to the child, which PyTorch loads from this copy of the dict."""
        for name in _TENSORS:
            if prefix + name in state:
                state[f"{prefix}{CHILD}.{name}"] = state.pop(prefix + name)
        super()._load_from_state_dict(state, prefix, *others)

    def __repr__(self) -> str:
        return super().__repr__().replace(f"({CHILD}):", "(norm):")
