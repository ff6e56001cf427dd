"""The counts from real kernels' SASS, against those of the simulator, which runs their PTX on every lane."""

from math import inf

import pytest

from cute_kernels import planning
from cute_kernels.problems import ConvProblem, LinearProblem
from cute_kernels.problems.tasks import Forward, WeightGradient
from cute_kernels.registry import Registry
from cute_kernels.runtime import bind
from cute_kernels.sass.bound import Bounds, bound_of
from tests.harness import task_inputs
from tests.simulator import simulated_gpu
from tools import bound
from tools.command import run_command

pytest.importorskip("cutlass")

SMALL = ConvProblem((2, 32, 16, 16), (32, 32, 3, 3), padding=1)
DEPTHWISE = ConvProblem((1, 32, 14, 14), (32, 1, 7, 7), padding=3, groups=32)
CASES = {
    "statistics": (Forward(bound.fused(SMALL, "pixels")), None, "sm_90a"),
    "prologue": (Forward(bound.fused(SMALL, prologue=True)), "halo_fed", "sm_90a"),
    "norm": (Forward(bound.fused(LinearProblem((700, 96), (64, 96)), norm=True)), None, "sm_90a"),
    "depthwise": (Forward(DEPTHWISE), None, "sm_90a"),
    "depthwise wgrad": (WeightGradient(DEPTHWISE), None, "sm_90a"),
    "warp MMAs": (Forward(SMALL), None, "sm_120a"),
}
# The instructions that ptxas turns into exactly one each: their opcodes in SASS, and in PTX.
TWINS = {
    "HGMMA": "wgmma.mma_async",
    "HMMA": "mma.sync",
    "LDSM": "ldmatrix",
    "STSM": "stmatrix",
}


def issues(found, *opcodes):
    return sum(role.opcodes.get(opcode, 0) for role in found.roles.values() for opcode in opcodes)


@pytest.mark.sampled(default=1, ci=6)
@pytest.mark.parametrize("case", CASES)
def test_the_counts_are_the_simulators(case):
    task, route, arch = CASES[case]
    with simulated_gpu(arch, sm_count=2) as simulated:
        gpu, inputs = simulated.gpu, task_inputs(task, "cpu")
        choice = next(each for each in planning.choices(task, gpu) if route in (None, each.route))
        bound_plan = bind(task, inputs, choice=choice)
        bound_plan(inputs)
    bounds = Bounds(Registry.default(), gpu)
    for launch, record in zip(bound_plan.plan.launches, simulated.launches, strict=True):
        found = bound_of(launch, bounds.program(launch), gpu, effort=inf)
        assert (found.walked, found.undecided, found.macs) == (launch.grid, 0, record.macs)
        assert {sass: issues(found, sass) for sass in TWINS} == {sass: record.count(ptx) for sass, ptx in TWINS.items()}
        # ptxas drops a broadcast of what it knows to be uniform, but no butterfly.
        assert record.count("shfl.sync.bfly") <= issues(found, "SHFL") <= record.count("shfl")
        # A first lane may skip what its neighbours run, and ptxas may guard what the PTX branches around.
        if launch.spec.family.startswith("depthwise") and not launch.macs:
            assert 0.75 * record.count("fma") <= issues(found, "FFMA") <= 1.25 * record.count("fma")
        if role := found.roles.get("prologue"):
            slow = sum(map(record.count, ("ex2", "rcp", "tanh", "div.approx")))
            assert 0.75 * slow <= role.opcodes["MUFU"] <= 1.25 * slow
        assert ("prologue" in found.roles) == (route == "halo_fed")


def test_the_command_finds_a_large_gemm_bound_by_its_tensor_cores(capsys):
    with pytest.raises(SystemExit) as ending:
        run_command(
            bound.bound, ["--op", "linear", "--input", f"{132 * 256},1024", "--weight", "256,1024", "--arch", "sm_90a"]
        )
    microseconds = 256 * 256 * 1024 / 2048 / 1830  # an SM's multiply-adds, at 2048 a cycle and 1830 MHz
    printed = capsys.readouterr().out
    assert ending.value.code == 0 and f"times its MMAs' {microseconds:.1f} us" in printed
    assert "consumer warp" in printed and "loader warp" in printed and "UNDECIDED" not in printed
