"""The arithmetic and the memory traffic that a node cannot do without."""

import math

from nbllm.graph import experts, fused, ops, recurrent
from nbllm.graph.graph import Node


def operations(node: Node, seen: float, scored: float) -> float:
    """Those of its products. A token attends to `seen` others, and the share `scored` reaches the head."""
    match node.op:
        case ops.Linear() | ops.LinearBackwardInput():
            return 2 * node.inputs[0].shape[0] * math.prod(node.inputs[1].shape)
        case fused.Joined():
            return 2 * node.inputs[0].shape[0] * sum(x.size for x in node.inputs[1 : 1 + node.op.parts])
        case ops.LinearBackwardWeight():
            return 2 * node.inputs[0].shape[0] * math.prod(node.outputs[0].shape)
        case experts.ExpertLinear() | experts.ExpertLinearBackwardInput():
            return 2 * math.prod(node.inputs[0].shape) * node.outputs[0].shape[1]
        case experts.ExpertLinearBackwardWeight():
            return 2 * math.prod(node.inputs[0].shape) * node.inputs[1].shape[1]
        case ops.OutputLoss() | ops.OutputLossBackward() | ops.OutputLossBackwardInput():
            products = 3 if isinstance(node.op, ops.OutputLossBackward) else min(2, len(node.outputs) - 1)
            weights = products * node.inputs[1].size
            teachers = node.inputs[5].size if node.op.teaching else 0
            return 2 * scored * node.inputs[0].shape[0] * (weights + teachers)
        case ops.OutputLossBackwardBand():
            return 2 * scored * node.inputs[0].shape[0] * 2 * node.inputs[1].size
        case ops.Attention() | ops.AttentionBackward():
            products = 2 if isinstance(node.op, ops.Attention) else 5
            return 2 * products * seen * math.prod(node.inputs[0].shape)
        case recurrent.DeltaRule() | recurrent.DeltaRuleBackward():
            products, values = (3, 2) if isinstance(node.op, recurrent.DeltaRule) else (6, 0)
            tokens, width = node.inputs[values].shape
            return 2 * products * tokens * width**2 / node.inputs[-2].shape[1]
    return 0


def traffic(node: Node) -> int:
    """In bytes."""
    if isinstance(node.op, ops.GetRows | ops.GetRowsBackward):  # they touch few rows of the table
        return 2 * min(x.nbytes for x in node.tensors if len(x.shape) == 2)
    return sum(tensor.nbytes for tensor in node.tensors + node.updated)
