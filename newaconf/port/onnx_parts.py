"""Building ONNX graphs from parts: tracing a module, joining what was traced, and rounding weights to 8 bits.

Tracing takes seconds for each layer, and joining next to nothing. So a part that recurs is traced only once.
"""

import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

_OPSET = 18
_IR_VERSION = 8  # The oldest that has this opset, so that an app's older ONNX Runtime loads the graphs.
_MIN_PEAK = np.float32(1e-20)
# x86 processors without VNNI add pairs of products in 16 bits, which larger weights would overflow.
_MAX_WEIGHT, _MAX_INPUT, _INPUT_ZERO_POINT = 63, 127, np.uint8(128)


class Part(NamedTuple):
    """A traced module. `weights` are the values of its last inputs, and `may_round` allows int8."""

    graph: GraphProto
    outputs: Sequence[str]
    weights: Sequence[Tensor] = ()
    may_round: bool = True


def trace(module: Any, *example: Any, free: Sequence[Sequence[int]] = ()) -> Part:
    """`free` lists the axes of each input that may have any size. `module.OUTPUTS` names the outputs."""
    shapes = torch.export.ShapesCollection()
    for tensor, axes in zip(example, free, strict=False):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns of packages that it does not need.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            example,
            dynamic_shapes=shapes.dynamic_shapes(module, example) if free else None,
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return Part(program.model_proto.graph, module.OUTPUTS)


class Graph(NamedTuple):
    """Parts that run in turn. Each input is the latest output of its name, or else an input of the whole."""

    parts: Sequence[Part]
    outputs: Sequence[str]
    metadata: Mapping[str, object] = {}

    def write(self, path: Path, *, int8: bool) -> None:
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(GraphProto(name="newaconf"), opset_imports=opsets, ir_version=_IR_VERSION)
        helper.set_model_props(model, {key: str(value) for key, value in self.metadata.items()})
        graph, latest = model.graph, dict[str, ValueInfoProto]()
        for number, part in enumerate(self.parts):
            copier = _Copier(graph, part, f"{number}/")
            for value in part.graph.input[: len(part.graph.input) - len(part.weights)]:
                if value.name not in latest:
                    latest[value.name] = graph.input.add(name=value.name, type=_unnamed_axes(value.type))
                copier.names[value.name] = latest[value.name].name
            for node in part.graph.node:
                copier.copy(node, int8 and part.may_round)
            for name, value in zip(part.outputs, part.graph.output, strict=True):
                latest[name] = helper.make_value_info(copier.name(value.name), _unnamed_axes(value.type))
        for name in self.outputs:
            graph.node.add(op_type="Identity", input=[latest[name].name], output=[name])
            graph.output.add(name=name, type=latest[name].type)
        path.write_bytes(model.SerializeToString())


def _unnamed_axes(kind: TypeProto) -> TypeProto:
    """Two traces may give one name to different sizes, which ONNX Runtime would then take to be equal."""
    shape = [axis.dim_value or None for axis in kind.tensor_type.shape.dim]
    return helper.make_tensor_type_proto(kind.tensor_type.elem_type, shape)


class _Copier:
    """Adds a part's nodes to a graph. It leaves behind their stack traces, with this computer's paths."""

    def __init__(self, graph: GraphProto, part: Part, prefix: str) -> None:
        self.graph, self.prefix = graph, prefix
        self.names = {"": ""}  # From the part's names to the graph's. An input that is left out has none.
        self.stored = {each.name: numpy_helper.to_array(each) for each in part.graph.initializer}
        for value, weight in zip(reversed(part.graph.input), reversed(part.weights), strict=False):
            self.stored[value.name] = weight.numpy(force=True)

    def name(self, own: str) -> str:
        """The graph's name for a value of the part. A stored one is copied when it is first used."""
        if own not in self.names:
            self.names[own] = self.prefix + own
            if own in self.stored:
                self.graph.initializer.append(numpy_helper.from_array(self.stored[own], self.names[own]))
        return self.names[own]

    def copy(self, node: NodeProto, int8: bool) -> None:
        stored = self.stored
        if node.op_type == "Transpose" and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]].transpose(node.attribute[0].ints)
        elif int8 and node.op_type == "MatMul" and np.ndim(stored.get(node.input[1], 0)) == 2:
            self._int8_product(node.input[0], stored[node.input[1]], node.output[0])
        else:
            inputs, outputs = map(self.name, node.input), map(self.name, node.output)
            self.graph.node.add(op_type=node.op_type, input=inputs, output=outputs, attribute=node.attribute)

    def _int8_product(self, x: str, weight: np.ndarray, y: str) -> None:
        """y = x @ weight [inputs, outputs], with a scale for each frame and for each output.

        ONNX Runtime's own quantiser has one scale for a whole batch, so a loud frame would blur the rest.
        """

        def add(operator: str, *inputs: str | np.ndarray | np.generic, **attributes: Any) -> str:
            output = f"{y}/{len(self.graph.node)}"
            names = [each if isinstance(each, str) else f"{output}/{i}" for i, each in enumerate(inputs)]
            for name, each in zip(names, inputs, strict=True):
                if not isinstance(each, str):
                    self.stored[name] = np.asarray(each)
            self.copy(helper.make_node(operator, names, [output], **attributes), int8=False)
            return output

        scales = np.abs(weight).max(0).clip(min=_MIN_PEAK) / _MAX_WEIGHT
        peaks = add("Max", add("ReduceMax", add("Abs", x), np.array([-1], np.int64)), _MIN_PEAK)
        rounded = add("QuantizeLinear", add("Div", x, peaks), np.float32(1 / _MAX_INPUT), _INPUT_ZERO_POINT)
        sums = add("MatMulInteger", rounded, np.round(weight / scales).astype(np.int8), _INPUT_ZERO_POINT)
        product = add("Mul", add("Cast", sums, to=TensorProto.FLOAT), scales / _MAX_INPUT)
        self.names[y] = self.name(add("Mul", product, peaks))
