"""Asks whether each part of a fusion is predicted to gain over leaving that part to torch."""

from dataclasses import replace
from typing import Any, NamedTuple

from .... import planning
from ....architectures import Gpu
from ....epilogue import Result
from ....planning.gemm.cost import pass_seconds, transfer_seconds
from ....problems import Problem
from ....problems.tasks import Forward
from ...estimates import TOLERATED_SECONDS
from ..match.fusion import Fusion


class Candidate(NamedTuple):
    fusion: Fusion
    problems: tuple[Problem, ...]  # the fused op's, then that of folded upsampling's correction


def pays(candidate: Candidate, bare: Problem, gpu: Gpu) -> bool:
    """Whether the fusion is predicted to beat a simpler one plus a separate torch pass for the rest.

    The answer depends on sizes, so a fusion that the registry was built for skips this test.
    """
    problem, results = candidate.problems[0], candidate.fusion.results
    image_bytes = Forward(bare).outputs[0].nbytes
    if problem.is_fed and not planning.feeding_pays(Forward(problem), gpu):
        return False
    if candidate.fusion.product.feeding.scales and not _upsampling_pays(problem, gpu):
        return False
    if candidate.fusion.product.doubled and _folding_loses(candidate, bare, gpu):
        return False
    if candidate.fusion.product.shuffle:
        return planning.beats_a_pass(Forward(problem.bare()), Forward(bare.bare()), 2 * image_bytes, gpu)
    if results[-1].over:
        plain = dict.fromkeys(Result(each.expression, each.dtype) for each in results if not each.is_statistic)
        simpler = replace(problem, epilogue=tuple(plain) or (results[0].expression,))
        moved = image_bytes if results[-1].is_statistic else 2 * image_bytes
        return planning.beats_a_pass(Forward(problem), Forward(simpler), moved, gpu)
    return True


def _upsampling_pays(problem: Any, gpu: Gpu) -> bool:
    fused, plain = Forward(problem), Forward(replace(problem, cat_scales=()))
    moved = sum(small.nbytes + large.nbytes for small, large in zip(fused.inputs, plain.inputs) if small != large)
    return planning.beats_a_pass(fused, plain, moved, gpu)


def _folding_loses(candidate: Candidate, bare: Problem, gpu: Gpu) -> bool:
    """Whether folding clearly costs more than it saves, as it does for a large weight on a small image."""
    plain, folded, correction = map(Forward, (bare, *(each.bare() for each in candidate.problems)))
    image, weight = plain.inputs[:2]
    # One pass writes the folded weight, and a second reads both weights to write the correction's.
    moved = 2 * (weight.nbytes + folded.inputs[1].nbytes) + correction.inputs[1].nbytes
    ours = sum(planning.rank(task, gpu).best.seconds for task in (folded, correction)) + transfer_seconds(moved, gpu)
    unfolded = planning.rank(plain, gpu).best
    theirs = unfolded.seconds + pass_seconds(folded.inputs[0].nbytes + image.nbytes, gpu)
    return unfolded.choice.kernel is not None and ours > theirs + TOLERATED_SECONDS
