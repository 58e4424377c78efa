"""The temporaries of kernels on a real card alone. `python -m benchmarks.temporaries` holds them against one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mtflms.graph.nodes import Node
from mtflms.graph.op_types import names

if TYPE_CHECKING:
    from mtflms.graph.read.op_costs import Operand

_WORD_BYTES = 4
# TensorFlow gives cuDNN channels-first copies of their images, and takes its result in one.
_CHANNELS_FIRST = names(
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3 "
    "_FusedBatchNormEx _FusedBatchNormGradEx AvgPoolGrad AvgPool3D AvgPool3DGrad MaxPool3D MaxPool3DGrad"
)


def on_a_real_card(node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> tuple[int, ...]:
    if node.op in ("Softmax", "LogSoftmax"):  # Each row's greatest, and its sum, get a whole row.
        return inputs[0].bytes, max(inputs[0].bytes, _WORD_BYTES * inputs[0].elements)
    if node.op == "SoftmaxCrossEntropyWithLogits":
        return (inputs[0].bytes,)
    if node.op == "TopKV2":  # It sorts whole rows, with their indices.
        values, indices = inputs[0].bytes, _WORD_BYTES * inputs[0].elements
        return indices, values + indices, *(values, indices) * (outputs[0].bytes < values)
    if node.op in _CHANNELS_FIRST and not node.is_channels_first:
        return tuple(own.bytes for own in (*inputs, *outputs) if len(own.shape) >= 4)
    return ()
