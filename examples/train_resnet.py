"""ResNet-50 from xnorm's fused modules, beside the plain model.

    python examples/train_resnet.py                            # random weights
    python examples/train_resnet.py --weights resnet50.pth     # torchvision's or timm's
    python examples/train_resnet.py --channels-last --device cuda

Each BatchNorm runs in one kernel with the ReLU after it, and the last of a block adds the shortcut
too. The two models have the same state dict.
"""

import argparse
import copy
import statistics
import time

import torch
from torch import nn

import xnorm.torch


class PlainNorm(nn.BatchNorm2d):
    """What xnorm's module replaces: three operations, of which two are in place."""

    def __init__(self, channels, post=None):
        super().__init__(channels)
        self.relu = post == "relu"

    def forward(self, x, shortcut=None):
        y = super().forward(x)
        if shortcut is not None:
            y += shortcut
        return y.relu_() if self.relu else y


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Bottleneck(nn.Module):
    def __init__(self, norm, inputs, width, stride):
        super().__init__()
        self.conv1, self.bn1 = convolution(inputs, width, 1), norm(width, post="relu")
        self.conv2, self.bn2 = convolution(width, width, 3, stride), norm(width, post="relu")
        self.conv3, self.bn3 = convolution(width, 4 * width, 1), norm(4 * width, post="relu")
        self.downsample = nn.Identity()
        if stride != 1 or inputs != 4 * width:
            projection = convolution(inputs, 4 * width, 1, stride)
            self.downsample = nn.Sequential(projection, norm(4 * width))

    def forward(self, x):
        y = self.bn1(self.conv1(x))
        y = self.bn2(self.conv2(y))
        return self.bn3(self.conv3(y), shortcut=self.downsample(x))


class ResNet(nn.Module):
    def __init__(self, norm, depths=(3, 4, 6, 3), width=64, classes=1000):
        super().__init__()
        self.conv1, self.bn1 = convolution(3, width, 7, 2), norm(width, post="relu")
        self.maxpool, inputs = nn.MaxPool2d(3, 2, 1), width
        for stage, depth in enumerate(depths):
            blocks = nn.Sequential()
            for i in range(depth):
                blocks.append(Bottleneck(norm, inputs, width << stage, 2 if stage and not i else 1))
                inputs = 4 * width << stage
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(inputs, classes)

    def forward(self, x):
        x = self.maxpool(self.bn1(self.conv1(x)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def plain_and_fused(state=None, **sizes):
    plain, fused = ResNet(PlainNorm, **sizes), ResNet(xnorm.torch.BatchNorm2d, **sizes)
    if state is not None:
        plain.load_state_dict(state)
    fused.load_state_dict(plain.state_dict())
    return plain, fused


def loss_and_gradients(model, images, labels):
    """In float64, where rounding puts no value on the other side of a ReLU's kink."""
    model = copy.deepcopy(model).double()
    loss = nn.functional.cross_entropy(model(images.double()), labels)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


def training_step(model, images, labels, rate=1e-3):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=rate)

    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def seconds(step):
    start = time.perf_counter()
    step().item()  # waits for a GPU
    return time.perf_counter() - start


def load(path):
    if path.endswith(".safetensors"):
        from safetensors.torch import load_file

        return load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", help="a state dict, from torch.save or as .safetensors")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=224, help="of the images")
    parser.add_argument("--steps", type=int, default=5, help="how many to time")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    models = plain_and_fused(load(options.weights) if options.weights else None)
    images = torch.randn(options.batch, 3, options.size, options.size)
    labels = torch.randint(1000, [options.batch], device=options.device)
    *models, images = (one.to(options.device, memory_format=layout) for one in (*models, images))

    (loss, gradients), (fused_loss, fused_gradients) = (
        loss_and_gradients(model, images[:2], labels[:2]) for model in models
    )
    difference = (fused_gradients - gradients).norm() / gradients.norm()
    print(f"loss: {loss:.8f} plain, {fused_loss:.8f} fused")
    print(f"relative difference of the gradients: {difference:.1e}")

    # The models take turns. The first turn compiles kernels, and is left out.
    steps = [training_step(model, images, labels) for model in models]
    turns = [[seconds(step) for step in steps] for _ in range(1 + options.steps)][1:]
    plain, fused = map(statistics.median, zip(*turns, strict=True))
    print(f"training step: {plain:.3f} s plain, {fused:.3f} s fused, {plain / fused:.2f}x as fast")


if __name__ == "__main__":
    main()
