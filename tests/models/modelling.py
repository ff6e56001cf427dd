"""What the tests of whole models share."""

import copy

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._pytree import tree_leaves, tree_map_only

import cute_kernels as ck
from cute_kernels.models.compile.backend import fuse


class Compiled:
    """`torch.compile` with the backend's rewrite but without Inductor, whose C++ takes many seconds for each graph."""

    def __init__(self, model, **arguments):
        torch._dynamo.reset()
        self.report, self.graphs = ck.Report(), []
        self._compiled = torch.compile(model, backend=self._backend, **arguments)

    def _backend(self, module, inputs):
        fuse(module, self.report)
        module.graph.lint()
        self.graphs.append(module.graph)
        return aot_eager(module, inputs)

    def __call__(self, *args):
        return self._compiled(*args)

    @property
    def fused(self):
        assert [fate.reason for fate in self.report if fate.reason] == []
        return [" ".join(fate.fused) for fate in self.report]


def calls(graph):
    return [getattr(node.target, "__name__", node.target) for node in graph.nodes if node.op.startswith("call")]


def in_float64(value):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to("cpu", torch.float64)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", torch.float64), value)


def relative_error(actual, expected):
    return float((in_float64(actual) - expected.detach()).norm() / expected.detach().norm().clamp(min=1e-30))


def assert_matches(actual, expected, roundings=2):
    """Within a few roundings of the float64 result, in the Euclidean norm. One rounding is on average eps / 4."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert ours.shape == theirs.shape
        error = relative_error(ours, theirs)
        assert error < roundings * torch.finfo(torch.bfloat16).eps / 2, f"relative error {error:.3g}"


def randomize_norms(model):
    """A new batch norm is nearly the identity, which would hide a wrong one."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            for tensor in (*module.parameters(), module.running_mean, module.running_var):
                tensor.data.uniform_(0.5, 1.5)
    return model
