"""Fit a wave with a network whose activation is its own, and learn that activation's parameters.

    python examples/learn_activation.py          # NumPy
    python examples/learn_activation.py --cuda   # CuPy

`snake` is plain Python. xnorm runs it in the normalization's kernel, and derives its gradients.
"""

import argparse
import importlib

import numpy as np

import xnorm
from xnorm import post

WIDTH = 32


def snake(v, alpha):
    return v + np.sin(alpha * v) ** 2 / alpha


def wave(rng, count):
    t = rng.uniform(-1, 1, count)
    return np.stack([t, np.ones(count)], axis=1), np.sin(9 * t)


def initial_parameters(rng):
    """The first layer, the norm's weight and bias, each channel's alpha, and the last layer."""
    ones = np.ones(WIDTH)
    return [rng.normal(0, 1, (2, WIDTH)), ones, 0 * ones, 3 * ones, 0 * ones]


def loss_and_gradients(parameters, points, targets):
    first, weight, bias, alpha, last = parameters
    activation = post.function(snake, alpha)
    x = points @ first
    hidden = xnorm.layer_norm(x, weight, bias, post=activation)
    errors = hidden @ last - targets

    derrors = 2 * errors / len(points)
    (dx, dweight, dbias), (dalpha,) = xnorm.layer_norm_backward(
        derrors[:, None] * last, x, weight, bias, post=activation, return_operand_grads=True
    )
    return (errors**2).mean(), [points.T @ dx, dweight, dbias, dalpha, derrors @ hidden]


def train(xp, steps=600):
    """Descend with momentum, and return the mean squared error on points that it has not seen."""
    rng = np.random.default_rng(0)

    def on_device(arrays):
        return [xp.asarray(array, dtype="float32") for array in arrays]

    parameters = on_device(initial_parameters(rng))
    velocities = [xp.zeros_like(parameter) for parameter in parameters]
    for step in range(steps):
        loss, gradients = loss_and_gradients(parameters, *on_device(wave(rng, 128)))
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            velocity[...] = 0.9 * velocity - 0.02 * gradient
            parameter += velocity
        if step % 100 == 0:
            print(f"step {step:3}: loss {float(loss):.4f}")
    return float(loss_and_gradients(parameters, *on_device(wave(rng, 1000)))[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cuda", action="store_true", help="train on the GPU, with CuPy")
    library = importlib.import_module("cupy" if parser.parse_args().cuda else "numpy")
    print(f"loss on new points: {train(library):.5f}")
