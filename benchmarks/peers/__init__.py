"""The libraries that xnorm is timed against.

A peer has a `name`, a `version`, and `contenders(case, inputs)`: its ways to run the case, if any.
"""

import importlib
import importlib.util
import sys

# For each device: the peer's option -> the package it needs, and its module and class here.
PEERS = {
    "host": {
        "torch": ("torch", "pytorch", "Eager"),
        "onnxruntime": ("onnxruntime", "ort", "OnnxRuntime"),
        "jax": ("jax", "plain", "Jax"),
    },
    "cuda": {
        "torch": ("torch", "pytorch", "Eager"),
        "compile": ("torch", "pytorch", "Compiled"),
        "cupy": ("cupy", "plain", "Plain"),
        "liger": ("liger_kernel", "pytorch", "Liger"),
    },
}
NAMES = [*PEERS["host"] | PEERS["cuda"], "onednn"]


def load(names, device, onednn_prefix=None):
    """The named peers, or with None all that are installed."""
    found = {}
    for name, (package, module, kind) in PEERS[device.name].items():
        if names is not None and name not in names:
            continue
        if importlib.util.find_spec(package):
            found[name] = getattr(importlib.import_module(f"{__name__}.{module}"), kind)(device)
        else:
            print(f"Left out: {package} is not installed.", file=sys.stderr)
    if device.name == "host" and onednn_prefix and (names is None or "onednn" in names):
        from .onednn import OneDnn

        found["onednn"] = OneDnn(device, onednn_prefix)
    if missing := [name for name in names or () if name not in found]:
        raise SystemExit(f"Not available on {device.name}: {', '.join(missing)}. See --help.")
    return list(found.values())
