"""Python numbers that change from call to call in an epilogue."""

import shlex

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import cute_kernels as ck
from cute_kernels.cli import main
from cute_kernels.epilogue import ACCUMULATOR, constant, scalar, scalar_count
from cute_kernels.epilogue.derivatives import adjoints
from cute_kernels.ops.observers import observing
from cute_kernels.ops.tracing import numbers
from cute_kernels.ops.tracing.numbers import with_constants, with_scalars
from cute_kernels.ops.tracing.tape import Symbolic, trace_epilogue
from cute_kernels.runtime import forget_plans
from tests.harness import assert_exact, evaluate, on_gpu, small_integers

VALUES = (0.25, 0.75, 1.25, -2.5, 3.0625, 40.5)
USES = {
    "factor": lambda y, s: y * s,
    "divisor": lambda y, s: y / s,
    "subtrahend": lambda y, s: y - s,
    "two that swap their order": lambda y, s: y * s + y.sin() * 2 + y * 1.125,
    "shared": lambda y, s: F.silu(y * s) ** 2,
    "exponent": lambda y, s: y.abs() ** s,
    "base": lambda y, s: s**y,
    "clamp": lambda y, s: y.clamp(s, 64),
    "hardtanh": lambda y, s: F.hardtanh(y, s, 64),
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "celu": F.celu,
    "softplus": F.softplus,
    "softshrink": F.softshrink,
    "alpha": lambda y, s: torch.sub(y, y.relu(), alpha=s),
    "filled": lambda y, s: torch.where(y > 0, y, torch.full_like(y, s)),
}


def traced(use, value):
    return trace_epilogue(lambda y: use(y, value), 0)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_one_tree_serves_every_value_with_the_same_results_and_gradients(use):
    y, trees = torch.tensor([-3, -2.5, -1, 0, 0.25, 0.75, 1.25, 2, 64], dtype=torch.float64), set()
    for value in VALUES:
        fixed = traced(use, value)
        general, values = with_scalars(fixed)
        trees.add(general)
        assert with_constants(general, values) == fixed
        gradients = [adjoints([(*each, constant(1))])[ACCUMULATOR] for each in (general, fixed)]
        for ours, theirs in ((*general, *fixed), gradients):
            expected = evaluate(theirs, y, ())
            torch.testing.assert_close(evaluate(ours, y, (), scalars=values), expected, equal_nan=True)
    assert len(trees) == 1


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_symbolic_number_gives_the_plain_tree_back(use):
    for value in (*VALUES, 1.0, 2.0):
        assert with_constants(traced(use, Symbolic(0)), [value]) == traced(use, value)


def test_numbers_that_shape_the_kernel_stay():
    for fn in (F.relu, lambda y: y**7, lambda y: y**-0.5, lambda y: y * 1):
        assert with_scalars(trace_epilogue(fn, 0)) == (trace_epilogue(fn, 0), ())
    assert with_scalars(trace_epilogue(lambda y: y * 0, 0)) == ((ACCUMULATOR * scalar(0),), (0,))


@pytest.fixture(autouse=True)
def fresh_process():
    numbers._first_seen.cache_clear()
    torch.compiler.reset()


def scaled(x, w, value):
    return ck.linear(x, w, epilogue=lambda y: F.relu(y * value))


def epilogues_called(function, values):
    problems, x = [], torch.empty(16, 16, dtype=torch.bfloat16, device="meta")
    with observing(problems.append):
        for value in values:
            function(x, x, value)
    return [problem.epilogue for problem in problems]


def test_two_fixed_values_stay_compiled_in():
    called = epilogues_called(scaled, (2, 3, 2, 3, 4, 2, 5, 3))
    assert [scalar_count(epilogue) for epilogue in called] == [0, 0, 0, 0, 1, 0, 1, 0]


def test_endless_values_make_three_problems_and_fill_only_bounded_caches():
    assert len(set(epilogues_called(scaled, (2 + step / 4096 for step in range(1100))))) == 3
    assert numbers._first_seen.cache_info().currsize == 1
    assert with_scalars.cache_info().currsize <= 1024


def test_an_odd_bias_and_a_vector_weight_leave_the_scalars_last():
    def layer(x, w, value):
        return ck.linear(x, w[0], w[0, 0], epilogue=lambda y, a: y * value + a, operands=(w[0],))

    def broadcast(x, w, value):
        return ck.linear(x, w, w, epilogue=lambda y: y * value)

    for function in (layer, broadcast):
        assert scalar_count(epilogues_called(function, VALUES)[-1]) == 1


def check(gpu, function, value, train):
    x, w = (small_integers((16, 16), device=gpu.device, seed=seed) for seed in range(2))
    out = function(x.requires_grad_(train), w, value)
    y = F.linear(exact := x.detach().cpu().double().requires_grad_(), w.cpu().double())
    assert_exact(out, expected := F.relu(y * value))
    if train:
        assert_exact(*torch.autograd.grad(out.sum(), x), *torch.autograd.grad(expected.sum(), exact))


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_kernels_and_graphs_settle(backend, train):
    counter, problems = CompileCounterWithBackend(backend), []
    function = torch.compile(scaled, backend=counter, fullgraph=True) if backend else scaled
    with on_gpu(sm_count=4) as gpu, observing(problems.append):
        for value in (*VALUES, 0.0, 8.0, 9.0, 10.0):
            check(gpu, function, value, train)
    assert (len(set(problems)), counter.frame_count) == ((2, 2) if backend else (3, 0))


@pytest.fixture
def switch(monkeypatch, tmp_path):
    """To a process with compilation on or off, on a registry of this test's own."""

    def restart(jit):
        monkeypatch.setenv("CUTE_KERNELS_REGISTRY", str(tmp_path))
        monkeypatch.setenv("CUTE_KERNELS_JIT", str(int(jit)))
        numbers._first_seen.cache_clear()
        torch.compiler.reset()
        forget_plans()

    return restart


def test_a_registry_of_fixed_values_still_serves_them(switch):
    values = VALUES[:4]
    with on_gpu(sm_count=4) as gpu:
        for value in values:
            switch(jit=True)
            check(gpu, scaled, value, train=True)
        for function in (scaled, torch.compile(scaled, backend="aot_eager")):
            switch(jit=False)
            for value in values * 2:
                check(gpu, function, value, train=True)


def test_one_command_cures_every_value(switch):
    switch(jit=False)
    with on_gpu() as gpu:
        with pytest.raises(ck.KernelNotFound) as miss:
            check(gpu, scaled, 0.125, train=False)
        with pytest.raises(SystemExit, match="0"):
            main(shlex.split(str(miss.value).splitlines()[-1])[1:])
        for function in (scaled, torch.compile(scaled, backend="aot_eager")):
            for value in (0.125, *VALUES):
                check(gpu, function, value, train=False)
