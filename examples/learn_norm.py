"""Fit a surface with a network whose normalization is its own, and learn that norm's parameters.

    python examples/learn_norm.py          # NumPy
    python examples/learn_norm.py --cuda   # CuPy

`poly_norm` is plain NumPy. xnorm runs it as one kernel, and derives its backward pass.
"""

import argparse
import importlib

import numpy as np

import xnorm

WIDTH = 32


def rms(v):
    return v / np.sqrt(np.mean(v**2, axis=-1, keepdims=True) + 1e-6)


@xnorm.fuse
def poly_norm(x, mix, bias):
    """A learned mix of x's first three powers, each normalized by itself."""
    return mix[0] * rms(x) + mix[1] * rms(x**2) + mix[2] * rms(x**3) + bias


def surface(rng, count):
    u, v = rng.uniform(-1, 1, (2, count))
    return np.stack([u, v, np.ones(count)], axis=1), np.sin(3 * u) * np.cos(2 * v)


def initial_parameters(rng):
    """The first layer, the norm's mix and bias, and the last layer."""
    return [rng.normal(0, 1, (3, WIDTH)), np.full(3, 1 / 3), np.zeros(WIDTH), np.zeros(WIDTH)]


def loss_and_gradients(parameters, points, targets):
    first, mix, bias, last = parameters
    x = points @ first
    hidden = poly_norm(x, mix, bias)
    errors = hidden @ last - targets

    derrors = 2 * errors / len(points)
    dx, dmix, dbias = poly_norm.backward(derrors[:, None] * last, x, mix, bias)
    return (errors**2).mean(), [points.T @ dx, dmix, dbias, derrors @ hidden]


def train(xp, steps=600):
    """Descend with momentum, and return the mean squared error on points that it has not seen."""
    rng = np.random.default_rng(0)

    def on_device(arrays):
        return [xp.asarray(array, dtype="float32") for array in arrays]

    parameters = on_device(initial_parameters(rng))
    velocities = [xp.zeros_like(parameter) for parameter in parameters]
    for step in range(steps):
        loss, gradients = loss_and_gradients(parameters, *on_device(surface(rng, 128)))
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            velocity[...] = 0.9 * velocity - 0.02 * gradient
            parameter += velocity
        if step % 100 == 0:
            print(f"step {step:3}: loss {float(loss):.4f}")
    return float(loss_and_gradients(parameters, *on_device(surface(rng, 1000)))[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cuda", action="store_true", help="train on the GPU, with CuPy")
    library = importlib.import_module("cupy" if parser.parse_args().cuda else "numpy")
    print(f"loss on new points: {train(library):.5f}")
