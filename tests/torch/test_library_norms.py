"""Every norm layer of timm, transformers and diffusers is converted, or skipped for a true reason.

With `-s`, each test prints how many it converted, and why it left the rest.
"""

import copy
import importlib
import inspect
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import xnorm

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close

from tests.support.models import import_timm  # noqa: E402
from tests.support.modules import (  # noqa: E402
    assert_alike,
    fused_calls,
    randomized,
    result_and_gradients,
)

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.filterwarnings("ignore:replace_norms converted none", "ignore:Mismatch dtype"),
]

WIDTH = 32
SHAPES = [(2, 5, WIDTH), (2, WIDTH, 3, 5), (2, WIDTH, 3), (2, 3, 5, WIDTH), (2, WIDTH, 2, 3, 5)]

ENDINGS = r"Gated|1P?|\d[dD]|Act|Activation|Tlu|Exp|NoBias|Fp32|[BS]\da?"
NORM_CLASS = re.compile(rf"^class (\w*(?:Norm|_norm|GRN)(?:{ENDINGS})*)\(", re.MULTILINE)
LIBRARIES = {
    "timm": (["layers/*.py", "models/*.py"], 40),
    "transformers": (["models/*/modeling_*.py"], 285),
    "diffusers": (["models/**/*.py"], 22),
}
"""Where each library keeps its layers, and how many of them are converted at least."""


def norm_classes(library):
    package = import_timm() if library == "timm" else pytest.importorskip(library)
    root = Path(package.__file__).parent
    for path in sorted(path for files in LIBRARIES[library][0] for path in root.glob(files)):
        for name in NORM_CLASS.findall(path.read_text("utf-8")):
            if "Encoder" not in name or not name.endswith("StableLayerNorm"):
                module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
                yield getattr(importlib.import_module(module), name)


def instances(kind):
    """One for each data format. The arguments are guessed from their names."""
    config = SimpleNamespace(hidden_size=WIDTH, eps=1e-6, rms_norm_eps=1e-6, num_experts=2)
    vars(config).update(num_groups=4, hidden_act="relu")
    known = {"config": config, "eps": 1e-6, "group_size": WIDTH // 2, "num_groups": 4}
    parameters = inspect.signature(kind).parameters
    arguments = {
        name: known.get(name, WIDTH)
        for name, p in parameters.items()
        if p.kind is p.POSITIONAL_OR_KEYWORD
        and (p.default is p.empty or name in ("hidden_size", "group_size"))
    }
    formats = [{"data_format": "channels_first"}] * ("data_format" in parameters)
    attempts = [
        ((), arguments),
        ((WIDTH,), {}),
        (((5, WIDTH),), {}),
        ((), {"num_groups": 4, "num_channels": WIDTH}),
    ]
    for args, options in attempts:
        try:
            return [randomized(kind(*args, **options, **more)) for more in [{}, *formats]]
        except (TypeError, ValueError, AttributeError, KeyError, AssertionError):
            continue
    return []


def accepted_inputs(module):
    """The first shape that it takes, with and without a second input."""
    second = [*inspect.signature(module.forward).parameters.values(), None][1]
    takes_two = second and (second.name == "gate" or second.default is second.empty)
    for shape in SHAPES:
        found = []
        for count in (1, 2)[: 1 + bool(takes_two)]:
            inputs = [torch.randn(shape) + 0.3 for _ in range(count)]
            inputs[0][0] *= 3e-3
            try:
                if copy.deepcopy(module)(*inputs).shape == shape:
                    found.append(inputs)
            except (
                RuntimeError,
                TypeError,
                ValueError,
                AttributeError,
                IndexError,
                AssertionError,
            ):
                continue
        if found:
            return found
    return []


def check_conversion(ours, theirs):
    cases = accepted_inputs(theirs)
    assert isinstance(ours, type(theirs))
    assert cases
    for inputs, training in itertools.product(cases, [True, False]):
        found, exact = (result_and_gradients(m.train(training), *inputs) for m in (ours, theirs))
        assert fused_calls(found[0]) == 1
        assert found[0].stride() == exact[0].stride()
        assert_alike(found, exact, 2e-5)
        assert_close(ours.state_dict(), theirs.state_dict())


def check_mixtures_of_dtypes(ours, theirs):
    dtypes = [torch.float32, torch.bfloat16]
    for x, weights, inputs in itertools.product(dtypes, dtypes, accepted_inputs(theirs)):
        cast = [tensor.to(x) for tensor in inputs]
        try:
            expected = result_and_gradients(copy.deepcopy(theirs).to(weights), *cast)
        except RuntimeError:  # PyTorch's own operations refuse some mixtures
            continue
        assert_alike(result_and_gradients(copy.deepcopy(ours).to(weights), *cast), expected, 0.03)


def is_true(reason, module):
    """Look for the reason in the module and in its source, without xnorm."""
    classes = [kind for kind in type(module).__mro__ if kind not in (nn.Module, object)]
    if found := re.fullmatch(r"its forward uses (?:\w+\.)*(\w+), .*", reason):
        code = [kind.forward for kind in classes if "forward" in vars(kind)]
        code += [f.__globals__.get(name) for f in code for name in f.__code__.co_names]
        return any(found[1] in f.__code__.co_names for f in code if inspect.isfunction(f))
    if found := re.fullmatch(r"its forward reads (\w+), a (\w+) that may change", reason):
        return type(getattr(module, found[1])).__name__ == found[2]
    if reason == "its forward has a try or a with statement":
        return bool(re.search(r"^ +(try:|with )", inspect.getsource(module.forward), re.MULTILINE))
    if reason == "its forward does not take one input, or two":
        return len(inspect.signature(module.forward).parameters) > 2
    if reason == "its forward does not return one tensor of its input's shape":
        return not accepted_inputs(module)
    if reason == "its forward does not divide by a statistic of its input":
        x, *others = accepted_inputs(module)[0]  # Then it is linear, but for a bias.
        y = [module(scale * x, *others) for scale in (1, 2, 3)]
        return torch.allclose(y[2] - y[1], y[1] - y[0], atol=1e-5)
    return False


def is_block(module):
    """Whether it holds a layer with weights, or another norm."""
    inner = list(module.modules())[1:]
    return any(one.state_dict() or "Norm" in type(one).__name__ for one in inner)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_norms_of(library):
    torch.manual_seed(0)
    done, left, unbuilt, mixed = set(), {}, [], set()
    for kind in norm_classes(library):
        if not (modules := instances(kind)):
            unbuilt.append(kind.__name__)
        for theirs in itertools.filterfalse(is_block, modules):
            xnorm.torch.replace_norms(ours := copy.deepcopy(theirs), detect=True)
            ((_, _, action, reason),) = xnorm.torch.survey_norms(ours)
            if action == "skipped":
                left[kind] = reason
                assert is_true(reason, theirs), kind
                continue
            done.add(kind)
            check_conversion(ours, theirs)
            # Most classes are copies of each other. A fused function would compile anew each time.
            code = kind.forward.__code__.co_code, kind.forward.__code__.co_names, reason
            if code not in mixed and not re.search("fused|steps", reason):
                mixed.add(code)
                check_mixtures_of_dtypes(ours, theirs)
    print(f"converted {len(done - left.keys())} of {len(done | left.keys())}; unbuilt: {unbuilt}")
    print(*[f"{kind.__name__}: {reason}" for kind, reason in left.items()], sep="\n")
    assert len(done - left.keys()) >= LIBRARIES[library][1]
