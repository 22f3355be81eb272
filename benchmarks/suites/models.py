"""Time whole models, converted against unconverted: a training step, and one decoded token.

The fused ResNet-50 is built from xnorm's modules, by its example. The contenders share their
parameters and take turns, in alternating order. A ratio is the median over the turns, with its
quartiles. timm's models and torch.compile run only on the host. The latter takes minutes for each
model, and `--peers` leaves it out.
"""

import copy
import importlib.util
import runpy
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import torch
import transformers

import xnorm.torch

from .. import report, timing
from ..peers.pytorch import Compiled, Liger

ON_GPU = True
ORIGINAL, XNORM = "Unconverted", "Converted"


def llama(layers, width, hidden, heads, shared_heads, vocabulary):
    return transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=shared_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )


# Without dropout, so that the contenders' losses can be compared.
GPT2 = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)

# For each device: the Llama, the dtype, the batch and length of a training step, and the turns.
SETTINGS = {
    "host": (llama(30, 576, 1536, 9, 3, 49152), "float32", (1, 256), 50),  # as SmolLM2-135M
    "cuda": (llama(8, 2048, 8192, 32, 8, 32000), "bfloat16", (8, 1024), 16),
}
CONTEXT = 128

RESNET = Path(__file__).parents[2] / "examples/train_resnet.py"
# For each device: the shape of the images, and the turns.
IMAGES = {"host": ((16, 3, 224, 224), 10), "cuda": ((128, 3, 224, 224), 16)}
LAYOUTS = {"NCHW": torch.contiguous_format, "channels last": torch.channels_last}

TIMM = ("convnextv2_atto", "efficientnet_b0", "regnety_008", "resnet50")
TIMM_IMAGES, TIMM_TURNS = (8, 3, 160, 160), 20
STANDING = [f"{name}, training step" for name in ("Llama", *[f"timm {name}" for name in TIMM])]
"""The cases of the geometric mean."""


def sharing_copy(model):
    """With the same tensors, so that no contender's memory lies better than another's."""
    return copy.deepcopy(model, {id(t): t for t in [*model.parameters(), *model.buffers()]})


def with_liger(model):
    """Only the norms are Liger's, as only they are xnorm's."""
    from liger_kernel.transformers.functional import liger_layer_norm, liger_rms_norm

    for record in xnorm.torch.survey_norms(model):
        norm = model.get_submodule(record.path)
        if isinstance(norm, torch.nn.LayerNorm):
            norm.forward = lambda x, m=norm: liger_layer_norm(x, m.weight, m.bias, m.eps)
        else:
            norm.forward = lambda x, m=norm: liger_rms_norm(x, m.weight, m.variance_epsilon)
    return model


def training_step(model, tokens):
    """The rate is 0, so that every turn does the same work and gives the same loss."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0)

    def step():
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def decoded_token(model, tokens):
    cache = transformers.DynamicCache()
    with torch.no_grad():
        model.eval()(tokens[:1, :CONTEXT], cache=cache)
    if not cache.get_seq_length():
        raise SystemExit("This needs a transformers whose models take cache=")

    @torch.no_grad()
    def step():
        logits = model(tokens[:1, :1], cache=cache).logits
        cache.crop(-1)
        return logits

    return step


TASKS = {"training step": training_step, "decoded token": decoded_token}


def check(runs):
    """Each contender's result must be the original's."""
    results = {name: run() for name, run in runs.items()}
    expected = results[ORIGINAL]
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.1
    for name, result in results.items():
        if not (result - expected).abs().max() <= tolerance * expected.abs().max():
            raise SystemExit(f"{name} gives a wrong result")


def row(bench, case, runs, rounds):
    first_step = None
    if Compiled.name in runs:
        with torch.compiler.config.patch(force_disable_caches=True):  # as for a new model
            first_step = bench.device.time(runs[Compiled.name], 1)
    check(runs)
    turns = timing.turns(runs, bench.device, bench.seconds, rounds, alternating=True)
    samples = {name: [median(turn) for turn in taken] for name, taken in turns.items()}
    ours = samples.pop(XNORM)
    cells = {"Case": case, f"{XNORM}, ms": round(median(ours) * 1e3, 1)}
    for name, theirs in samples.items():
        ratios = [their / our for their, our in zip(theirs, ours, strict=False)]
        low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
        cells[name] = f"{report.times(middle)} ({low:.2f}–{high:.2f})"
    return cells | ({"Its first step, s": round(first_step)} if first_step else {})


def contenders(bench, model, case):
    models = {ORIGINAL: model, XNORM: sharing_copy(model)}
    xnorm.torch.replace_norms(models[XNORM], detect=True)
    if case in STANDING and bench.device.name == "host" and bench.takes(Compiled.name):
        torch.compiler.reset()
        models[Compiled.name] = torch.compile(sharing_copy(model), dynamic=False)
    return models


def timm_models(bench):
    if bench.device.name != "host" or not importlib.util.find_spec("timm"):
        return
    from tests.support.models import import_timm

    step = runpy.run_path(str(RESNET))["training_step"]
    shape, rounds = ((2, 3, 64, 64), 2) if bench.small else (TIMM_IMAGES, TIMM_TURNS)
    for name in TIMM:
        if bench.wants(case := f"timm {name}, training step"):
            images, labels = torch.randn(shape), torch.randint(1000, shape[:1])
            models = contenders(bench, import_timm().create_model(name), case)
            runs = {key: step(one, images, labels, rate=0) for key, one in models.items()}
            yield row(bench, case, runs, rounds)


def resnets(bench):
    example, device = runpy.run_path(str(RESNET)), bench.device
    shape, rounds = ((4, 3, 64, 64), 2) if bench.small else IMAGES[device.name]
    sizes = {"depths": (1, 1, 1, 1), "width": 4} if bench.small else {}
    for name, layout in LAYOUTS.items():
        if not bench.wants(case := f"ResNet-50, {name}, training step"):
            continue
        with torch.device(device.torch_name):
            plain, fused = example["plain_and_fused"](**sizes)
            images, labels = torch.randn(shape), torch.randint(1000, shape[:1])
        fused.load_state_dict(plain.to(memory_format=layout).state_dict(), assign=True)
        images = images.to(memory_format=layout)
        runs = {
            contender: example["training_step"](model, images, labels, rate=0)
            for contender, model in {ORIGINAL: plain, XNORM: fused}.items()
        }
        yield row(bench, case, runs, rounds)


def language_models(bench):
    device = bench.device
    llama_config, dtype, shape, rounds = SETTINGS[device.name]
    has_liger = device.name == "cuda" and importlib.util.find_spec("liger_kernel")
    torch.manual_seed(0)
    for name, config in copy.deepcopy({"GPT-2": GPT2, "Llama": llama_config}).items():
        if not any(bench.wants(f"{name}, {task}") for task in TASKS):
            continue
        if bench.small:
            config.num_hidden_layers, shape, rounds = 1, (1, 4), 2
        with torch.device(device.torch_name):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
            tokens = torch.randint(config.vocab_size, shape)
        for task, prepare in TASKS.items():
            if bench.wants(case := f"{name}, {task}"):
                models = contenders(bench, model, case)
                if has_liger and bench.takes(Liger.name):
                    models[Liger.name] = with_liger(sharing_copy(model))
                runs = {contender: prepare(one, tokens) for contender, one in models.items()}
                yield row(bench, case, runs, rounds)


def run(bench):
    ratios = []
    for suite in (language_models, timm_models, resnets):
        for cells in suite(bench):
            if cells["Case"] in STANDING:
                ratios.append(float(cells[ORIGINAL].partition("×")[0]))
            yield cells
    if len(ratios) > 1:
        mean = report.times(geometric_mean(ratios))
        yield f"By geometric mean, {len(ratios)} converted models train {mean} as fast."
