"""The backend with Inductor behind it: caches, a user's own passes, layouts and concatenation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache, run_and_get_code

import cute_kernels as ck
from cute_kernels import planning
from cute_kernels.problems.tasks import Forward
from cute_kernels.registry.records import Tuned
from tests.harness import on_gpu, random_normal, small_integers

from .modelling import Block, assert_matches, in_float64


def compiled(model, **options):
    torch._dynamo.reset()
    return torch.compile(model, backend="cute_kernels", options=options)


@pytest.mark.slow
def test_cached_graph_is_used_only_while_it_is_right(tmp_path, monkeypatch):
    def run(**options):
        counters.clear()
        gpu.launches.clear()
        assert_matches(compiled(model, **options)(x), in_float64(model)(in_float64(x)))
        return counters["inductor"]["fxgraph_cache_hit"], len(gpu.launches)

    monkeypatch.setenv("CUTE_KERNELS_REGISTRY", str(tmp_path))
    with on_gpu() as gpu, torch.no_grad(), fresh_cache():
        model = Block(lambda m, x: m.linear(x)).to(gpu.device, torch.bfloat16)
        x, report = random_normal((8, 16), device=gpu.device), ck.Report()
        assert [run(), run()] == [(0, 1), (1, 1)]
        assert run(report=report) == (0, 1)
        (decision,) = report

        task, description = Forward(decision.problem), gpu.description
        choice = next(planning.choices(task, description))
        ck.Registry.default().tunings.put(Tuned(task, description.arch.name, description.sm_count, choice, 2.0, 1.0))
        assert [run(), run()] == [(0, 0), (1, 0)]
        with pytest.raises(Exception, match="tuning measured"):
            run(strict=True)


class Doubling(CustomGraphPass):
    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            node.update_arg(1, 2 * node.args[1])

    def uuid(self):
        return "doubling"


@pytest.mark.slow
def test_users_own_passes_still_run():
    with on_gpu() as gpu, torch.no_grad():
        model, seen = Block(lambda m, x: m.linear(x) * 3).to(gpu.device, torch.bfloat16), []
        x = random_normal((8, 16), device=gpu.device)
        with torch._inductor.config.patch(post_grad_custom_pre_pass=Doubling()):
            actual = compiled(model, post_grad_custom_post_pass=seen.append)(x)
    assert_matches(actual, 2 * in_float64(model)(in_float64(x)))
    assert len(seen) == 1


def joined(m, x):
    skip = m.a(x).relu()
    return F.conv2d(torch.cat([m.b(skip).relu(), x, skip], 1), m.wide_conv.weight.repeat(1, 3, 1, 1))


@pytest.mark.sampled(ci=2)
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_result_that_feeds_a_concatenation_is_written_into_its_slice(dynamic):
    torch._dynamo.reset()
    with on_gpu() as gpu, torch.no_grad():
        model = Block(joined).to(gpu.device, torch.bfloat16, memory_format=torch.channels_last)
        x = random_normal((2, 16, 5, 6), device=gpu.device)
        actual, (code,) = run_and_get_code(torch.compile(model, backend="cute_kernels", dynamic=dynamic), x)
        assert len(gpu.launches) == 3
    assert_matches(actual, joined(in_float64(model), in_float64(x)), roundings=3)
    assert code.count("torch.ops.cute_kernels.conv_into.default(") == 2


@pytest.mark.slow
def test_a_max_pool_s_gradient_is_gathered():
    """Small integers, so that the forward pass is exact and both sides pick the same maxima."""
    torch._dynamo.reset()
    with on_gpu() as gpu:
        model = nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.MaxPool2d(3, 2, 1))
        model[0].weight.data.copy_(small_integers((16, 16, 1, 1), seed=1))
        exact, x = in_float64(model), small_integers((2, 16, 7, 6), device=gpu.device)
        compiled = torch.compile(model.to(gpu.device, torch.bfloat16), backend="cute_kernels")
        _, codes = run_and_get_code(lambda: compiled(x).sum().backward())
    exact(in_float64(x)).sum().backward()
    assert_matches(model[0].weight.grad, exact[0].weight.grad, roundings=1)
    assert len(codes) == 2 and "scatter_add" not in codes[1] and "atomic_add" not in codes[1]
