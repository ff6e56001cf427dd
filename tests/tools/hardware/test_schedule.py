from collections import Counter
from math import inf

import pytest

from cute_kernels.architectures import Gpu
from tools.hardware import steps
from tools.hardware.preparation import quota_for
from tools.hardware.schedule import BUDGET, OVERHEAD, first_run, turns
from tools.hardware.steps import STEPS, TUNING_CANDIDATES
from tools.measuring.layers import VARIANTS
from tools.measuring.session import by_quota, jobs_for

GPU = Gpu.named("sm_90a")
NAMED = {step.name: step for step in STEPS}


def jobs_of(name):
    return jobs_for([], NAMED[name].variants.split(","), GPU, TUNING_CANDIDATES, small=False)


def test_the_first_run_is_two_commands_of_correctness_then_layers_then_models():
    first, second = first_run(STEPS)
    assert 2 * BUDGET <= 18 * 60 and all(sum(each.values()) + OVERHEAD <= BUDGET for each in (first, second))
    assert [*first] == [step.name for step in STEPS if isinstance(step, steps.Tests)] + ["top-layers"]
    assert first | second == {step.name: step.slot for step in STEPS if step.slot} and [*second] == ["models"]


def test_every_variant_gets_its_quota_early_and_from_different_workloads():
    jobs, quota = jobs_of("top-layers"), quota_for(STEPS, [], GPU)
    chosen = by_quota(jobs, quota)
    assert quota >= 5 and Counter(job.variant for job in chosen) == dict.fromkeys(VARIANTS, quota)
    assert {job.variant for job in chosen[: len(VARIANTS)]} == {*VARIANTS}
    assert len({(job.variant, job.workload) for job in chosen}) == len(chosen)
    needed, with_one_more = (sum(job.seconds(GPU) for job in by_quota(jobs, n)) for n in (quota, quota + 1))
    assert needed <= NAMED["top-layers"].measuring_seconds < with_one_more


def test_the_models_fit_their_slot():
    jobs = jobs_of("models")
    assert len(jobs) == 5 and sum(job.seconds(GPU) for job in jobs) <= NAMED["models"].measuring_seconds


def commands(needs, count, budget=BUDGET - OVERHEAD):
    """Each turn's step and seconds, where steps need their slots unless `needs` says otherwise."""
    needs, spent, taken = {step.name: step.slot or inf for step in STEPS} | needs, Counter(), []

    def unless_done(step):
        return spent[step.name] if spent[step.name] < needs[step.name] else None

    for _ in range(count):
        taken.append([])
        for step, limit in turns(STEPS, unless_done, lambda: budget - sum(seconds for _, seconds in taken[-1])):
            taken[-1].append((step.name, min(limit, needs[step.name] - spent[step.name])))
            spent[step.name] += taken[-1][-1][1]
    return taken


def test_endless_tests_take_no_time_from_the_measurements():
    endless = {step.name: inf for step in STEPS[1:] if isinstance(step, steps.Tests)}
    assert [*map(dict, commands(endless, 2))] == first_run(STEPS)


def test_spare_time_goes_to_the_next_step_and_at_last_to_the_unfinished():
    first, second = commands({"smoke": 10, "kernels": 200, "models": 300}, 2)
    assert dict(first)["kernels"] == NAMED["smoke"].slot - 10 + NAMED["kernels"].slot
    assert [name for name, _ in second] == ["models", "kernels", "all-layers"]


@pytest.mark.parametrize("budget", [120, 300])
def test_short_commands_get_there_too(budget):
    taken = [turn for command in commands({"smoke": 100}, 12, budget) for turn in command]
    assert taken[0] == ("smoke", 100) and {name for name, _ in taken} == {*NAMED}
