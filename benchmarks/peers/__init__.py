"""The libraries that xnorm is timed against.

A peer has a `name`, and `contenders(case, inputs)`: its ways to run the case, if any.
"""

import importlib
import importlib.util
import sys

from ..cases import matches
from .onednn import OneDnn

# For each device: the peer's name -> the package it needs, and its module and class here.
PEERS = {
    "host": {
        "PyTorch": ("torch", "pytorch", "Eager"),
        "ONNX Runtime": ("onnxruntime", "ort", "OnnxRuntime"),
        "JAX": ("jax", "plain", "Jax"),
    },
    "cuda": {
        "PyTorch": ("torch", "pytorch", "Eager"),
        "torch.compile": ("torch", "pytorch", "Compiled"),
        "CuPy": ("cupy", "plain", "Plain"),
        "Liger": ("liger_kernel", "pytorch", "Liger"),
    },
}


def load(bench):
    """The peers that are asked for. By default they are all that are installed."""
    device, found = bench.device, []
    for name, (package, module, kind) in PEERS[device.name].items():
        if not bench.takes(name):
            continue
        if importlib.util.find_spec(package):
            found.append(getattr(importlib.import_module(f"{__name__}.{module}"), kind)(device))
        else:
            print(f"Left out: {package} is not installed.", file=sys.stderr)
    if device.name == "host" and bench.onednn and bench.takes(OneDnn.name):
        found.append(OneDnn(device, bench.onednn))
    for word in bench.peers or ():
        if not any(matches(peer.name, [word]) for peer in found):
            raise SystemExit(f"No peer on {device.name} matches {word!r}.")
    return found
