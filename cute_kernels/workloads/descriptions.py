"""Problems and tasks in a few words, for tables and messages."""

from collections.abc import Iterable

from ..problems import ConvProblem, Problem
from ..problems.tasks import Forward, InputGradient, Pointwise, Product, Sum, Task, WeightGradient

_PASSES = {InputGradient: "input gradient", WeightGradient: "weight gradient", Pointwise: "pointwise", Sum: "sum"}


def pass_of(task: Task) -> str:
    if isinstance(task, Forward):
        return "training forward" if task.keep_preactivation else "forward"
    return _PASSES[type(task)]


def describe_task(task: Task) -> str:
    if not isinstance(task, Product):
        return f"{pass_of(task)} {_shape(task.outputs[0].shape)}"
    return describe(task.problem) + ("" if task == Forward(task.problem) else f" ({pass_of(task)})")


def describe(problem: Problem) -> str:
    words = ["linear" + "_transpose" * problem.transposed, _shape(problem.input), "*", _shape(problem.weight)]
    if isinstance(problem, ConvProblem):
        words[0] = f"conv{'_transpose' * problem.transposed}{problem.rank}d"
        for name, values in (("stride", problem.stride), ("dilation", problem.dilation), ("groups", [problem.groups])):
            if set(values) != {1}:
                words.append(f"{name}={values[0] if len(set(values)) == 1 else _shape(values)}")
        if not problem.channels_last:
            words.append("contiguous")
        words += ["upsample"] * bool(problem.cat_scales) + ["cat"] * (problem.cat_at > 0)
        words += ["prologue"] * (problem.prologue is not None)
    fused = {"bias": problem.bias, "residual": problem.residual is not False, "epilogue": problem.epilogue}
    if names := [name for name, present in fused.items() if present] + [*filter(None, [problem.activation])]:
        words.append("+" + "+".join(names))
    return " ".join(words)


def _shape(extents: Iterable[int]) -> str:
    return "x".join(map(str, extents))
