"""What holds for all the kernels without tensor cores: on each architecture, and at offsets beyond 32 bits."""

from dataclasses import replace

import pytest
import torch

from cute_kernels import planning
from cute_kernels.architectures import ARCHITECTURES
from cute_kernels.layouts.im2col import Axis
from cute_kernels.planning.simt import copies, sums, traversal
from cute_kernels.planning.simt.unfold import unfold
from cute_kernels.problems.tasks import Forward
from cute_kernels.sass.listing import Listing
from tests.harness import assert_exact, on_gpu, small_integers, task_inputs
from tests.kernels.checks import check_exact, three_passes
from tests.kernels.steps import binary_of, blank, laid_out, run_step

from . import test_pointwise
from .test_copy import check_copy
from .test_depthwise import PROBLEMS
from .test_sum import check_sum
from .test_unfold import windows


def run_each_family(gpu, place, problems):
    """Gives the plans. `place` lays out each step's source."""
    source = small_integers((2, 24, 40), device=gpu.device)
    plans = [
        check_copy(gpu, place(source)),
        check_copy(gpu, place(source), gap=1),
        check_copy(gpu, place(source).transpose(1, 2)),
        check_sum(gpu, place(source), (1, 1, 40))[0],
        check_sum(gpu, place(source), (2, 1, 1))[0],
    ]
    partials, bias, scale = test_pointwise.tensors(gpu, 3, (2, 40), (1, 40), (2, 40))
    plans.append(test_pointwise.check(gpu, partials, bias, place(scale)))

    axes, unfolded = (Axis(24, 24, 3, 1, 1, 1),), blank((2, 24, 8), "bfloat16", gpu.device)
    plans.append(run_step(gpu, unfold, place(source)[..., :2], unfolded, axes=axes))
    assert_exact(unfolded, windows(source[..., :2], axes, 8))

    for task in (task for problem in problems for task in three_passes(problem)):
        first, *others = task_inputs(task, gpu.device)
        check_exact(gpu, task, inputs=[place(first), *others])
        plans.append(planning.plan(task, gpu.description))
    return plans


@pytest.mark.sampled(ci=2)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_exact_and_free_of_local_memory(arch):
    problems = PROBLEMS["convnext"], replace(PROBLEMS["3x3_stride_2"], dtype="float16", bias=True, activation="gelu")
    with on_gpu(arch) as gpu:
        plans = run_each_family(gpu, laid_out, [problems[0], problems[1].bare()])
    specs = {spec for plan in (*plans, planning.plan(Forward(problems[1]), gpu.description)) for spec in plan.kernels}
    assert [spec.name for spec in specs if Listing.of(binary_of(spec, arch).cubin).local_bytes] == []


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("limit", [32, 300])
def test_work_split_into_several_launches(limit, monkeypatch):
    for module in (copies, sums, traversal):
        monkeypatch.setattr(module, "LAUNCH_LIMIT", limit)
    with on_gpu() as gpu:
        source = laid_out(small_integers((2, 5, 70), device=gpu.device))
        plans = [
            check_copy(gpu, source, 104),
            check_copy(gpu, laid_out(small_integers((2, 70, 50), device=gpu.device), (0, 2, 1)), 136),
            check_sum(gpu, source, (1, 1, 1))[0],
            check_sum(gpu, source, (1, 5, 70))[0],
            test_pointwise.check(gpu, *test_pointwise.tensors(gpu, 9, (9, 70), (1, 70), (9, 1))),
        ]
    assert all(len(plan.launches) > 1 for plan in plans)


def test_offsets_beyond_32_bits():
    with on_gpu() as gpu:
        memory = torch.empty(2**31 + 2**16, dtype=torch.bfloat16, device=gpu.device)  # almost all of it stays untouched

        def far_apart(tensor):
            return memory.as_strided(tensor.shape, (2**31 + 8, *tensor.stride()[1:])).copy_(tensor)

        run_each_family(gpu, far_apart, [PROBLEMS["3x3"], PROBLEMS["convnext"]])
