"""When the cost model takes the halo route, and what it expects of it. Nothing here is compiled or run."""

from dataclasses import replace

import pytest

from cute_kernels import planning, workloads
from cute_kernels.architectures import Gpu
from cute_kernels.problems import ConvProblem
from cute_kernels.problems.tasks import Forward, InputGradient, WeightGradient
from cute_kernels.stored import from_json, to_json
from tests.kernels.test_halo import normed

H100 = Gpu.named("sm_90a")
NARROW = ConvProblem((32, 64, 56, 56), (64, 64, 3, 3), padding=1)


def routes(task):
    return [choice.route for choice in planning.choices(task, H100)]


@pytest.mark.parametrize(("name", "share"), [("nnunet", 0.65), ("hifigan", 0.7)])
def test_the_model_s_share_of_roofline(name, share):
    roofline = predicted = 0
    for layer in workloads.load(name).layers:
        task = Forward(layer.problem)
        plan = planning.plan(task, H100)
        roofline += layer.count * planning.estimate(task, plan, H100).roofline_seconds
        predicted += layer.count * planning.predicted_seconds(task, H100, plan.choice)
    assert share <= roofline / predicted < 1


@pytest.mark.parametrize(
    "task",
    [
        WeightGradient(replace(NARROW, stride=2)),
        WeightGradient(replace(NARROW, weight=(256, 64, 3, 3))),
        Forward(replace(NARROW, stride=2)),
        InputGradient(replace(NARROW, stride=2)),  # its phases have different taps
        Forward(replace(NARROW, dtype="float32")),
        Forward(replace(NARROW, weight=(64, 2, 3, 3), groups=32)),
        Forward(replace(NARROW, dilation=24, padding=24)),  # its halo outgrows shared memory
        Forward(replace(NARROW, input=(2**23, 64, 2, 2))),  # 32 bits do not count its tiles' rows
    ],
)
def test_what_it_leaves_to_im2col(task):
    assert set(routes(task)) == {"im2col"}


@pytest.mark.parametrize("problem", [NARROW, replace(NARROW, input=(32, 64, 7, 7))], ids=["halo", "im2col"])
@pytest.mark.parametrize("count", [2, 3, 6])
def test_tuning_compares_the_best_of_each(problem, count):
    ranked = list(planning.choices(Forward(problem), H100))
    best = {next(choice for choice in ranked if choice.route == route) for route in ("halo", "im2col")}
    candidates = planning.tuning_candidates(Forward(problem), H100, count)
    assert best <= set(candidates) and candidates[0] == ranked[0] and len(candidates) == count


@pytest.mark.parametrize(("width", "size"), [(4, 56), (8, 7), (16, 14), (24, 28), (32, 14)])
def test_narrow_groups_need_no_copy(width, size):
    problem = ConvProblem((64, 13 * width * 2, size, size), (13 * width * 2, width, 3, 3), padding=1, groups=26)
    for task in (Forward(problem), InputGradient(problem)):
        assert len(planning.plan(task, H100).launches) == 1


def test_whether_feeding_pays():
    fed = normed(replace(NARROW, cat_at=32))
    assert planning.feeding_pays(Forward(fed), H100) and len(planning.plan(Forward(fed), H100).launches) == 1
    for changes in ({"stride": 2}, {"cat_at": 24}, {"dtype": "float32"}):
        task = Forward(replace(fed, **changes))
        assert not planning.feeding_pays(task, H100) and len(planning.plan(task, H100).launches) == 3


@pytest.mark.parametrize(("features", "widest"), [(192, 192), (256, 128)])
def test_a_prologue_s_tile_is_as_wide_as_ptxas_allows(features, widest):
    """With the prologue's warpgroup, a wgmma of 256 columns does not compile."""
    task = Forward(normed(ConvProblem((128, 768, 784), (features, 768, 1))))
    assert max(each.kernel.tile_n for each in planning.choices(task, H100) if each.route == "halo_fed") == widest


def test_a_stored_choice_is_checked_against_its_layer():
    choice = planning.plan(Forward(NARROW), H100).choice
    assert choice.route == "halo" and from_json(to_json(choice)) == choice
    assert planning.plan(Forward(replace(NARROW, input=(1, 64, 1, 1))), H100, choice).kernels == (choice.kernel,)
    wider = ConvProblem((32, 128, 56, 56), (64, 128, 3, 3), padding=1)
    for task in (Forward(replace(NARROW, dilation=2)), Forward(wider), InputGradient(NARROW), WeightGradient(NARROW)):
        with pytest.raises(ValueError, match="cannot run this problem"):
            planning.plan(task, H100, choice)
    for illegal in (replace(choice, splits=2), replace(choice, route="im2col"), replace(choice, route="halo_fed")):
        with pytest.raises(ValueError, match="cannot run this problem"):
            planning.plan(Forward(NARROW), H100, illegal)
