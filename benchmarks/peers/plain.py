"""The peers that run plain array expressions: JAX, jitted, and CuPy, one kernel at a time."""

from functools import partial

import numpy as np

from .. import expressions
from ..contenders import Contender


def _function_and_arguments(xp, case, inputs):
    dtype = "float64" if case.dtype == "float64" else "float32"
    if not case.backward:
        return partial(expressions.forward, xp, case, dtype), inputs
    stats = expressions.statistics(xp, case, inputs["x"], dtype)
    return partial(expressions.backward, xp, case, dtype), inputs | {"stats": stats}


class Plain:
    name = "CuPy"

    def __init__(self, device):
        self.xp = device.xp

    def contenders(self, case, inputs):
        function, arguments = _function_and_arguments(self.xp, case, inputs)
        return [Contender(self.name, partial(function, **arguments), list)]


class Jax:
    name = "JAX"

    def __init__(self, device):
        import jax

        jax.config.update("jax_platforms", "cpu")
        self.jax = jax

    def contenders(self, case, inputs):
        jax = self.jax
        function, arguments = _function_and_arguments(jax.numpy, case, jax.device_put(inputs))
        names, values = list(arguments), list(arguments.values())
        jitted = jax.jit(lambda *values: function(**dict(zip(names, values, strict=True))))

        def run():
            results = jitted(*values)
            results[0].block_until_ready()
            return results

        return [Contender(self.name, run, lambda results: [np.asarray(r) for r in results])]
