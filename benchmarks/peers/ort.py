"""ONNX Runtime, with inputs and outputs bound to buffers that it reuses. It has no backward."""

from functools import partial

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from ..cases import GROUPS
from ..contenders import Contender

OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]


class Graph:
    def __init__(self):
        self.nodes, self.constants = [], []

    def add(self, operator, *inputs, outputs=1, **attributes):
        """Append a node, and return its output's name. An array becomes a constant."""
        inputs = [self._constant(v) if isinstance(v, np.ndarray) else v for v in inputs]
        names = [f"node{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def _constant(self, array):
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def session(self, inputs, outputs, threads):
        """`inputs` and `outputs` map names to arrays of the right shape and dtype."""
        ends = [
            [helper.make_tensor_value_info(n, onnx_type(a), a.shape) for n, a in arrays.items()]
            for arrays in (inputs, outputs)
        ]
        graph = helper.make_graph(self.nodes, "case", *ends, self.constants)
        model = helper.make_model(graph, opset_imports=OPSETS, ir_version=11)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )


def onnx_type(array):
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def _nodes(graph, case, x, weight=None, bias=None, residual=None):
    """The case's results, from the operators that have kernels of their own."""
    add, eps = graph.add, case.eps
    if case.adds:
        fused = partial(add, "SkipSimplifiedLayerNormalization", domain="com.microsoft")
        y, _, _, total = fused(x, residual, weight, epsilon=eps, outputs=4)
        graph.nodes[-1].output[1:3] = ["", ""]
        return [y, total]
    if case.function == "l2_normalize":
        return [add("LpNormalization", x, p=2)]
    if case.function == "rms_norm":
        return [add("RMSNormalization", x, weight, epsilon=eps)]
    if case.grouped:
        return [_group_norm(add, case, x, weight, bias)]
    if len(case.shape) == 2:
        return [add("LayerNormalization", x, weight, bias, epsilon=eps)]
    x = add("Transpose", x, perm=[0, 2, 3, 1])
    y = add("LayerNormalization", x, weight, bias, epsilon=eps)
    return [add("Transpose", y, perm=[0, 3, 1, 2])]


def _group_norm(add, case, x, weight, bias):
    """As exporters write it: GroupNormalization itself expands to a dozen plain operators."""
    if case.channels_last:
        x = add("Transpose", x, perm=[0, 3, 1, 2])
    groups = add("Reshape", x, np.array([0, GROUPS, -1]))
    ones = np.ones(GROUPS, weight.dtype)
    y = add("InstanceNormalization", groups, ones, 0 * ones, epsilon=case.eps)
    y = add("Reshape", y, np.array(case.shape))
    y = add("Add", add("Mul", y, weight.reshape(-1, 1, 1)), bias.reshape(-1, 1, 1))
    if case.silu:
        y = add("Mul", y, add("Sigmoid", y))
    return add("Transpose", y, perm=[0, 2, 3, 1]) if case.channels_last else y


class OnnxRuntime:
    name = "ONNX Runtime"

    def __init__(self, device):
        self.device = device

    def contenders(self, case, inputs):
        if case.backward:
            return []
        large = {name: array for name, array in inputs.items() if array.ndim > 1}
        operands = inputs | {name: name for name in large}
        graph = Graph()
        if case.dtype == "bfloat16":  # which its CPU kernels lack
            operands = {n: graph.add("Cast", n, to=TensorProto.FLOAT) for n in large}
            operands |= {name: inputs[name].astype(np.float32) for name in case.parameters}
        names = _nodes(graph, case, **operands)
        if case.dtype == "bfloat16":
            names = [graph.add("Cast", name, to=TensorProto.BFLOAT16) for name in names]

        outputs = {name: self.device.empty_like(inputs["x"]) for name in names}
        session = graph.session(large, outputs, self.device.threads)
        binding = session.io_binding()
        for bind, arrays in ((binding.bind_input, large), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, "cpu", 0, onnx_type(array), array.shape, array.ctypes.data)
        run = partial(session.run_with_iobinding, binding)
        return [Contender(self.name, run, lambda _: list(outputs.values()), reuses_buffers=True)]
