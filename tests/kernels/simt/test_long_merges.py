"""Statistics over so many tiles that each thread of the merge has several rounds of loads in flight."""

import re
from itertools import count

import pytest

from cute_kernels import ConvProblem
from cute_kernels.epilogue import ACCUMULATOR as Y
from cute_kernels.epilogue import MEAN, VARIANCE, Result
from cute_kernels.planning.statistics import MOST_TRIPS, MergeShape
from cute_kernels.problems.tasks import Forward
from cute_kernels.runtime import bind
from cute_kernels.specs.statistics import MergeSpec
from tests.harness import assert_one_rounding, on_gpu, reference, task_inputs
from tests.simulator import simulated_gpu

# One wide group leaves few threads to share the partial sums, so a small image gives each of them many.
RESULTS = Y, *(Result(Y, "float32", "pixels", finish, 128) for finish in (MEAN, VARIANCE))
TASK = Forward(ConvProblem((1, 8, 97, 91), (128, 8, 1, 1), epilogue=RESULTS))


def check_statistics(device="cpu", task=TASK):
    inputs = [tensor.abs_() for tensor in task_inputs(task, device)]  # so that no partial sum is near zero
    for actual, expected in zip(bind(task, inputs)(inputs), reference(task, inputs), strict=True):
        assert_one_rounding(actual, expected)


def test_every_partial_sum_counts():
    with on_gpu() as gpu:
        check_statistics(gpu.device)


@pytest.mark.parametrize(("group", "phases"), [(1, 1), (3, 2), (72, 1)])
def test_a_merge_in_two_launches(monkeypatch, group, phases):
    """Only large images need it, so here a first launch is asked for outright."""

    def in_three_parts(slots, channels, group):
        return [MergeShape.of(slots, channels, 1)._replace(parts=3, depth=1), MergeShape.of(3, channels, group)]

    monkeypatch.setattr(MergeShape, "launches", in_three_parts)
    results = Y, *(Result(Y, "bfloat16", "pixels", finish, group) for finish in (MEAN, VARIANCE))
    task = Forward(ConvProblem((2, 8, 301), (8, 144, phases), stride=phases, transposed=True, epilogue=results))
    with on_gpu() as gpu:
        check_statistics(gpu.device, task)
    assert sum("merge_statistics" in launch.symbol for launch in gpu.launches) == 2


@pytest.mark.parametrize("group", [1, 4, 10, 32, 64, 512])
def test_no_merge_waits_for_more_than_seven_rounds_of_slots(group):
    for slots in (1, 7, 100, 2048, 3585, 2**14, 2**16 + 1, 2**19):
        shapes = MergeShape.launches(slots, 2560, group)
        assert sum(shape.trips for shape in shapes) <= MOST_TRIPS or slots * group > 2**22
        assert len(shapes) == 1 or slots * max(group, 8) > 2**14
        assert all(shape.depth * shape.lanes <= MergeSpec.threads for shape in shapes)


@pytest.mark.slow
def test_it_fails_without_any_one_load_of_the_merge():
    loads = []

    def without_one(ptx):
        if "merge_statistics" not in ptx:
            return ptx
        loads[:] = re.finditer(r"(@\S+\s+)?ld\.global[^;]*;", ptx)
        return ptx[: loads[dropped].start()] + ptx[loads[dropped].end() :]

    for dropped in count():
        with simulated_gpu(edit_ptx=without_one), pytest.raises(AssertionError, match="not close"):
            check_statistics()
        if dropped == len(loads) - 1:
            break
    assert len(loads) >= 4
