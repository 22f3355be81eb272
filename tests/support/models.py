"""Small models of other libraries, with random weights."""

import importlib.abc
import importlib.machinery
import sys
import types

import pytest
import torch
from torch import nn

TEXT = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "use_cache": False}
DECODER = {"intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2} | TEXT


class Wrapped(nn.Module):
    """Takes and gives one tensor, as every exporter can record."""

    def __init__(self, model, **constants):
        super().__init__()
        self.model = model
        for name, constant in constants.items():
            self.register_buffer(name, constant)

    def forward(self, x):
        result = self.model(x, **self._buffers)
        return result if isinstance(result, torch.Tensor) else result[0]


def text_model(family, constants=(), **options):
    import transformers

    config = transformers.AutoConfig.for_model(family, **options)
    tokens = torch.randint(64, (2, 8))
    # T5's default attention does not export to ONNX, with or without xnorm.
    attention = {"attn_implementation": "eager"} if family == "t5" else {}
    model = transformers.AutoModel.from_config(config, **attention)
    return Wrapped(model, **dict.fromkeys(constants, tokens)), tokens


def convnext():
    import transformers

    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return Wrapped(transformers.ConvNextModel(config)), torch.randn(2, 3, 16, 16)


def unet():
    import diffusers

    model = diffusers.UNet2DModel(
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["UpBlock2D", "UpBlock2D"],
        block_out_channels=[8, 16],
        layers_per_block=1,
        norm_num_groups=4,
    )
    return Wrapped(model, timestep=torch.tensor([3, 7])), torch.randn(2, 3, 8, 8)


def dit():
    import diffusers

    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=1, sample_size=8
    )
    labels = torch.tensor([3, 7])
    return Wrapped(model, timestep=labels, class_labels=labels.clone()), torch.randn(2, 4, 8, 8)


class _Anything(types.ModuleType):
    """A package whose every name is an empty class."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Empty(name, (nn.Module,), {})


class _Empty(type):
    def __getattr__(cls, name):
        if name.isupper():  # a member of an enumeration
            return name
        raise AttributeError(name)


class _NoTorchvision(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "torchvision":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Anything(spec.name)

    def exec_module(self, module):
        pass


def import_timm():
    """timm imports torchvision for its data loaders, which no model here uses.

    torchvision is built for one release of PyTorch, so empty modules stand in during the import.
    """
    before = set(sys.modules)
    sys.meta_path.insert(0, finder := _NoTorchvision())
    try:
        return pytest.importorskip("timm")
    finally:
        sys.meta_path.remove(finder)
        for name in set(sys.modules) - before:
            if name.partition(".")[0] == "torchvision":
                del sys.modules[name]


def timm_convnext():
    model = import_timm().models.ConvNeXt(depths=[1] * 4, dims=[8, 8, 16, 16], num_classes=4)
    return Wrapped(model), torch.randn(2, 3, 64, 64)


BUILDERS = {
    "llama": lambda: text_model("llama", **DECODER),
    "qwen3": lambda: text_model("qwen3", head_dim=16, **DECODER),
    "gemma": lambda: text_model("gemma", head_dim=16, **DECODER),
    "cohere": lambda: text_model("cohere", use_qk_norm=True, **DECODER),
    "mamba2": lambda: text_model(
        "mamba2", num_heads=4, head_dim=16, n_groups=2, state_size=4, chunk_size=8, **TEXT
    ),
    "t5": lambda: text_model(
        "t5", ["decoder_input_ids"], d_ff=48, d_kv=8, num_heads=2, num_decoder_layers=1, **TEXT
    ),
    "convnext": convnext,
    "unet": unet,
    "dit": dit,
    "timm_convnext": timm_convnext,
}


def build(name):
    """The model and its input. Its vectors are perturbed, so that no norm's weight is trivial."""
    torch.manual_seed(0)
    model, x = BUILDERS[name]()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval(), x
