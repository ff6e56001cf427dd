"""Takes the mask of a ReLU's gradient from the batch norm before it, so that the backward pass reads one image fewer.

Autograd tests the sign of the ReLU's result. The norm's backward sums read the norm's input in the same kernel, and the
sign follows from that. This works on the joint graph, so that AOTAutograd then saves what the new test needs.
"""

import torch
from torch.fx import Graph, Node

from ..graph.nodes import arguments, first_input, is_widening, operation, shape_of, sole_user, tensor_inputs
from ..graph.pointwise import is_elementwise
from ..graph.walks import reachable
from .norms import batch_normalised

aten = torch.ops.aten


def recompute_masks(graph: Graph) -> None:
    normalised = batch_normalised(graph)
    for target in (aten.le.Scalar, aten.gt.Scalar):
        for test in graph.find_nodes(op="call_function", target=target):
            activation = _behind_copies(first_input(test))
            if test.args[1] == 0 and _keeps_sign(activation) and _follows_from(first_input(activation), normalised):
                test.update_arg(0, first_input(activation))


def _behind_copies(node: Node) -> Node:
    while operation(node) == "alias" or is_widening(node):
        node = first_input(node)
    return node


def _keeps_sign(node: Node) -> bool:
    """Whether its result is positive exactly where its input is."""
    if operation(node) == "leaky_relu":
        slope = arguments(node).get("negative_slope", 0.01)
        return isinstance(slope, int | float) and slope > 0
    return operation(node) == "relu"


def _follows_from(node: Node, images: set[Node]) -> bool:
    """Whether it is a pointwise function of these images, and of no other tensor of their size.

    A step with a second reader gets a second gradient, so its norm's sums would be taken in another kernel.
    """

    def large_inputs(each: Node) -> list[Node]:
        return [] if each in images else [one for one in tensor_inputs(each) if shape_of(one) == shape_of(node)]

    steps = [each for each in reachable(node, large_inputs) or () if each not in images]
    return bool(steps) and all(is_elementwise(each) and large_inputs(each) and sole_user(each) for each in steps)
