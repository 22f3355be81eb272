"""Train a residual network to tell three spirals apart, with no framework.

    python examples/train_network.py          # NumPy
    python examples/train_network.py --cuda   # CuPy

Each block adds relu(layer_norm(stream)) @ matrix to the stream. One call does the addition, the
normalization and the activation, and one call undoes all three on the way back.
"""

import argparse
import importlib

import numpy as np

import xnorm

CLASSES, WIDTH, BLOCKS = 3, 48, 3


def spirals(rng, count):
    labels, radius = rng.integers(CLASSES, size=count), rng.uniform(0.1, 1, count)
    angle = 2 * np.pi * (labels / CLASSES + radius) + rng.normal(0, 0.15, count)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle), np.ones(count)], axis=1)
    return points, np.eye(CLASSES)[labels]


def initial_parameters(rng):
    """The embedding, then each block's weight, bias and matrix. The last block makes the logits."""
    parameters = [rng.normal(0, 1, (3, WIDTH))]
    for outputs in [WIDTH] * (BLOCKS - 1) + [CLASSES]:
        matrix = rng.normal(0, WIDTH**-0.5, (WIDTH, outputs))
        parameters += [np.ones(WIDTH), np.zeros(WIDTH), matrix]
    return parameters


def forward(parameters, points):
    """The logits, and what each block must remember for the backward pass."""
    embedding, *rest = parameters
    update, stream, tape = points @ embedding, None, []
    for weight, bias, matrix in zip(rest[0::3], rest[1::3], rest[2::3], strict=True):
        hidden, stream, stats = xnorm.add_layer_norm(
            update, stream, weight, bias, post="relu", return_stats=True
        )
        update = hidden @ matrix
        tape.append((weight, bias, matrix, hidden, stream, stats))
    return update, tape


def loss_and_gradients(xp, parameters, points, targets):
    logits, tape = forward(parameters, points)
    logits = logits - logits.max(axis=1, keepdims=True)
    log_odds = logits - xp.log(xp.exp(logits).sum(axis=1, keepdims=True))
    loss = -(targets * log_odds).sum() / len(points)

    dupdate, dstream, gradients = (xp.exp(log_odds) - targets) / len(points), None, []
    for weight, bias, matrix, hidden, stream, stats in reversed(tape):
        dstream, dweight, dbias = xnorm.layer_norm_backward(
            dupdate @ matrix.T, stream, weight, bias, post="relu", stats=stats, dresidual=dstream
        )
        gradients = [dweight, dbias, hidden.T @ dupdate, *gradients]
        # The stream is a sum, so both of its terms have its gradient.
        dupdate = dstream
    return loss, [points.T @ dupdate, *gradients]


def train(xp, steps=300):
    """Descend with momentum, and return the accuracy on points that it has not seen."""
    rng = np.random.default_rng(0)

    def on_device(arrays):
        return [xp.asarray(array, dtype="float32") for array in arrays]

    parameters = on_device(initial_parameters(rng))
    velocities = [xp.zeros_like(parameter) for parameter in parameters]
    for step in range(steps):
        loss, gradients = loss_and_gradients(xp, parameters, *on_device(spirals(rng, 128)))
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            velocity[...] = 0.9 * velocity - 0.05 * gradient
            parameter += velocity
        if step % 50 == 0:
            print(f"step {step:3}: loss {float(loss):.3f}")

    points, targets = on_device(spirals(rng, 1000))
    logits, _ = forward(parameters, points)
    return float((logits.argmax(axis=1) == targets.argmax(axis=1)).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cuda", action="store_true", help="train on the GPU, with CuPy")
    library = importlib.import_module("cupy" if parser.parse_args().cuda else "numpy")
    print(f"accuracy on new points: {train(library):.1%}")
