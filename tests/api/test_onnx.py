"""ONNX's own node tests, from the installed package."""

import functools
import importlib

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

pytestmark = pytest.mark.thorough

# The module that defines each operator's cases, and how many it must give at least.
OPERATORS = {
    "LayerNormalization": ("layernormalization", 19),
    "RMSNormalization": ("rmsnormalization", 19),
    "GroupNormalization": ("groupnormalization", 2),
    "InstanceNormalization": ("instance_normalization", 2),
    "LpNormalization": ("lpnormalization", 3),
}


@functools.cache
def node_tests(operator):
    """(attributes, test) for each case that is this one node, and not its expansion."""
    # Importing a module registers its cases. `collect_testcases` would build every operator's.
    registry = importlib.import_module("onnx.backend.test.case.node")
    with np.errstate(invalid="ignore"):
        importlib.import_module(f"{registry.__name__}.{OPERATORS[operator][0]}")
    defaults = [one.default_value for one in onnx.defs.get_schema(operator).attributes.values()]
    found = []
    for test in registry._NodeTestCases:
        node, *others = test.model.graph.node
        if node.op_type == operator and not others:
            given = [one for one in (*defaults, *node.attribute) if one.name]
            attributes = {one.name: onnx.helper.get_attribute_value(one) for one in given}
            if attributes.get("p", 2) == 2:
                found.append((attributes, test))
    return found


def run_node(backend, operator, attributes, x, *parameters):
    """The node's outputs, in its order."""
    if operator == "LpNormalization":
        return [backend.call("l2_normalize", x, axis=attributes["axis"], eps=0)]
    eps = attributes["epsilon"]
    if operator == "InstanceNormalization":
        return [backend.call("instance_norm", x, *parameters, eps=eps)]
    if operator == "GroupNormalization":
        return [backend.call("group_norm", x, attributes["num_groups"], *parameters, eps=eps)]
    axes = tuple(range(attributes["axis"] % x.ndim, x.ndim))
    if operator == "RMSNormalization":
        return [backend.call("rms_norm", x, *parameters, axis=axes, eps=eps)]
    y, stats = backend.call("layer_norm", x, *parameters, axis=axes, eps=eps, return_stats=True)
    return [y, stats.mean, stats.rstd]


@pytest.mark.parametrize("operator", OPERATORS)
def test_node_tests(backend, operator):
    tests = [
        (attributes, test)
        for attributes, test in node_tests(operator)
        if test.data_sets[0][0][0].dtype.name in backend.floats
    ]
    assert len(tests) >= OPERATORS[operator][1]
    for attributes, test in tests:
        for inputs, outputs in test.data_sets:
            results = run_node(backend, operator, attributes, *inputs)
            for actual, expected in zip(results, outputs, strict=True):
                np.testing.assert_allclose(
                    actual, expected, test.rtol, test.atol, err_msg=test.name, strict=True
                )
