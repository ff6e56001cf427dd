"""Decides whether a convolution stores a contiguous result itself, where torch would copy it or read it slowly.

Kernels that were built for either layout run both, so this decision never makes a registry miss.
"""

from dataclasses import replace

from torch.fx import Node

from .... import planning
from ....architectures import Gpu
from ....planning.gemm.by_sample import BY_SAMPLE
from ....planning.gemm.cost import pass_seconds
from ....problems import ConvProblem, Problem
from ....problems.tasks import Forward
from ....registry import Registry
from ....specs.gemm import GemmSpec
from ...estimates import is_strided
from ..graph.nodes import (
    example,
    first_input,
    is_contiguous,
    is_graph_input,
    operation,
    reduced_axes,
    shape_of,
)
from ..graph.pins import is_observed, may_notice_strides
from ..graph.pointwise import is_elementwise
from ..graph.views import base_of, is_reshape
from ..graph.walks import walk
from ..match.fusion import Fusion
from ..match.products import is_product


def in_cheapest_layout(fusion: Fusion, problem: Problem, gpu: Gpu) -> tuple[Fusion, Problem]:
    """A layer that was tuned as channels-last stays so, and keeps its tuned choice."""
    product = fusion.product
    if not (isinstance(problem, ConvProblem) and product.geometry) or product.doubled or product.shuffle:
        return fusion, problem
    images = [node for node, result in fusion.written.items() if not result.is_statistic]
    if not images or not all(_is_best_contiguous(node, fusion) for node in images):
        return fusion, problem
    contiguous = replace(problem, memory_format="contiguous")
    if not _pays(fusion, problem, contiguous, gpu) or Registry.default().tuned(Forward(problem), gpu):
        return fusion, problem
    return replace(
        fusion, product=replace(product, geometry=product.geometry._replace(channels_last=False))
    ), contiguous


def _is_best_contiguous(node: Node, fusion: Fusion) -> bool:
    if not (shape_of(node) == fusion.product.shape and is_contiguous(example(node)) and is_strided(example(node), 1)):
        return False
    readers = [user for user in node.users if user not in fusion.members]
    if is_observed(node) and all(map(may_notice_strides, readers)):
        return True
    later = walk(node, lambda each: each.users if each is node or is_elementwise(each) or is_reshape(each) else ())
    return not any(map(is_product, readers)) and any(map(_normalises_lines, later))


def _normalises_lines(node: Node) -> bool:
    """Whether it starts a norm or a softmax along the last axis, which takes Inductor three passes unless dense."""
    is_softmax = operation(node) == "amax" and any(operation(user) == "sub" for user in node.users)
    if not (is_softmax or operation(node) == "var_mean"):
        return False
    return example(first_input(node)).ndim - 1 in reduced_axes(node)


def _pays(fusion: Fusion, problem: ConvProblem, contiguous: ConvProblem, gpu: Gpu) -> bool:
    """The planner weighs a planar store against a copy. A 1x1 layer also needs its other images contiguous."""
    task = Forward(contiguous)
    seconds, choice = planning.rank(task, gpu).best
    if max(problem.weight[2:]) > 1:
        return isinstance(choice.kernel, GemmSpec) and choice.kernel.planar
    if choice.route != BY_SAMPLE:
        return False
    saved = planning.rank(Forward(problem), gpu).best.seconds - seconds
    saved += sum(pass_seconds(2 * result.nbytes, gpu) for result in task.outputs)
    operands = [each.node for each in fusion.operands if each.role == "tensor" and each.shape == fusion.product.shape]
    for node, size in ((fusion.product.input, task.inputs[0]), *((node, task.outputs[0]) for node in operands)):
        # Any other tensor may come from one of our convolutions, which would write it channels-last.
        is_given = is_graph_input(base_of(node)) and is_contiguous(example(node))
        saved += pass_seconds(2 * size.nbytes, gpu) * (1 if is_given else -1)
    return saved > 0
