"""Rewriting an ONNX graph so that its linear layers multiply in int8. It needs no calibration data.

ONNX Runtime's own `quantize_dynamic` gives a whole input one scale. A few tokens and channels of a vision transformer
are a hundred times the rest, so SigLIP's vectors then have a cosine of only 0.7 to 0.9 with float32's. Here each token
has its own scale, and inputs and weights are first rotated by one Hadamard matrix, as in QuaRot (Ashkboos et al. 2024).
That spreads a large channel over its group, and leaves the product as it was.

Shapes: R rows (tokens), I input width, O output width, G channels that are rotated together.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import scipy.linalg
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

_GROUP = 32
_LEVELS, _ZERO_POINT = 127, 128
_EXACT_LAYERS = 4
"""The first block's attention stays in float32. In SigLIP it is 3% of the work, and would cause 30% of the error."""
_MICROSOFT = "com.microsoft"
_LARGE_TABLE = 10_000_000


def quantized(graph: ir.Model) -> ir.Model:
    """Return a copy of a graph of fixed shapes, with int8 linear layers and with any large embedding table in fp16."""
    graph = graph.clone()
    graph.opset_imports[_MICROSOFT] = 1
    inputs: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}  # the query, key and value layers share theirs
    linear_layers = [node for node in graph.graph if node.op_type == "MatMul" and _matrix(node.inputs[1]) is not None]
    for node in list(graph.graph):
        tape = _Tape(graph.graph)
        if node in linear_layers[_EXACT_LAYERS:] and (weights_IO := _matrix(node.inputs[1])) is not None:
            rows, rotation_GG = node.inputs[0], _hadamard(math.gcd(len(weights_IO), _GROUP))
            assert rows
            if rows not in inputs:
                inputs[rows] = _quantize_rows(tape, rows, rotation_GG)
            output = _multiply(tape, *inputs[rows], weights_IO, rotation_GG)
            output = tape.apply("Reshape", output, _shape(node.outputs[0]))
        elif node.op_type == "Gather" and (table := _matrix(node.inputs[0])) is not None and table.size > _LARGE_TABLE:
            axis = node.attributes.get_int("axis", 0)
            looked_up = tape.apply("Gather", table.astype(np.float16), node.inputs[1], axis=axis)
            output = tape.apply("Cast", looked_up, to=ir.DataType.FLOAT)
        else:
            continue
        ir.convenience.replace_nodes_and_values(graph.graph, node, [node], tape.nodes, node.outputs, [output])
    return NameFixPass()(RemoveUnusedNodesPass()(graph).model).model


class _Tape(ir.tape.Tape):
    """Records new nodes, and adds the arrays among their inputs to the graph's weights."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__()
        self.graph = graph

    def apply(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        values = [value if isinstance(value, ir.Value) else self._constant(value) for value in inputs]
        return self.op(operator, values, attributes, domain=domain)

    def _constant(self, array: Any) -> ir.Value:
        value = self.initializer(ir.tensor(np.asarray(array)), f"quantized_{len(self.graph.initializers)}")
        self.graph.register_initializer(value)
        return value


def _quantize_rows(tape: _Tape, rows: ir.Value, rotation_GG: np.ndarray) -> tuple[ir.Value, ir.Value]:
    """Return the rotated `rows_RI` in uint8, which the kernels take faster than int8, and their `scales_R1`."""
    *leading, width = _shape(rows)
    count = math.prod(leading)
    rotated = tape.apply("MatMul", tape.apply("Reshape", rows, [-1, len(rotation_GG)]), rotation_GG)
    rotated_RI = tape.apply("Reshape", rotated, [count, width])
    most_R1, least_R1 = (tape.apply(reduction, rotated_RI, [1]) for reduction in ("ReduceMax", "ReduceMin"))
    largest_R1 = tape.apply("Max", most_R1, tape.apply("Neg", least_R1), np.float32(1e-30))
    scales_R1 = tape.apply("Div", largest_R1, np.float32(_LEVELS))
    scales_R = tape.apply("Reshape", scales_R1, [count])
    zero_points_R = np.full(count, _ZERO_POINT, np.uint8)
    return tape.apply("QuantizeLinear", rotated_RI, scales_R, zero_points_R, axis=0), scales_R1


def _multiply(
    tape: _Tape, rows_RI: ir.Value, scales_R1: ir.Value, weights_IO: np.ndarray, rotation_GG: np.ndarray
) -> ir.Value:
    groups = weights_IO.reshape(-1, len(rotation_GG), weights_IO.shape[1])
    rotated_IO = (rotation_GG.T @ groups).reshape(weights_IO.shape)
    levels_IO, scales_O = quantize_weights(rotated_IO)
    operands = rows_RI, levels_IO, np.float32(1), scales_O, np.uint8(_ZERO_POINT)
    return tape.apply("Mul", tape.apply("MatMulIntegerToFloat", *operands, domain=_MICROSOFT), scales_R1)


def quantize_weights(weights_IO: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights in int8, and their `scales_O`.

    Without VNNI, x86 adds each two neighbouring products in 16 bits. So the sum of such a pair of weights must fit in
    8 bits too. That leaves half again as many levels as the usual remedy, 7 bits for every weight.
    """
    pair_sums = np.add.reduceat(weights_IO, np.arange(0, len(weights_IO), 2))
    scales_O = np.maximum(np.abs(weights_IO).max(0), np.abs(pair_sums).max(0)).clip(min=1e-30) / _LEVELS
    return np.rint(weights_IO / scales_O).astype(np.int8), scales_O


def _hadamard(size: int) -> np.ndarray:
    """Return an orthogonal matrix whose entries are all equally large. `size` is a power of two."""
    # With random signs, a row of equal values is spread too, and not gathered into one channel.
    signs = np.random.RandomState(0).choice([-1, 1], (size, 1))
    return (scipy.linalg.hadamard(size) * signs / math.sqrt(size)).astype(np.float32)


def _matrix(value: ir.Value | None) -> np.ndarray | None:
    """Return the value's numbers if it is a constant matrix of floats."""
    tensor = value.const_value if value else None
    is_matrix = tensor is not None and len(tensor.shape) == 2 and tensor.dtype == ir.DataType.FLOAT
    return tensor.numpy() if tensor is not None and is_matrix else None


def _shape(value: ir.Value) -> list[int]:
    assert value.shape is not None
    return list(value.shape.numpy())
