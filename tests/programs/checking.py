"""Runs a program by each route, and says how it differs from torch."""

import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

import cute_kernels as ck

from .bounds import Expected
from .program import Program
from .routes import Compile, Convert, Fuse, RightNormGradients, in_turn, without_inductor
from .running import run, traced_strides


class Failure(NamedTuple):
    program: Program
    route: str
    kind: str  # "value", "type", "strides", "aliases", or the class of an exception
    call: int  # its position among the route's calls
    detail: str

    def __str__(self):
        return f"seed {self.program.seed}, {self.route}, call {self.call}: {self.kind}: {self.detail}\n{self.program}"


class Checker:
    """Launches go to the active driver, so use it inside `on_gpu()` or `by_reference()`, or on a GPU.

    `compile(model, report, dynamic)` returns the compiled model. `tf32` says that float32 products round their factors,
    as the kernels do and the reference does not.
    """

    def __init__(self, device="cpu", compile=without_inductor, tf32=True):
        self.device, self.tf32 = device, tf32
        self.routes = {route.name: route for route in (Convert(), Compile(compile), Fuse())}
        self.counts = Counter()

    def failures(self, program, routes=None):
        """At most one for each route. `counts` gains one for each kind of fusion that a route made at all."""
        with _tf32_allowed(), warnings.catch_warnings(action="ignore"):
            found = [self._failure(program, self.routes[name]) for name in routes or [in_turn(program.seed)]]
        return [failure for failure in found if failure]

    def _failure(self, program, route):
        """A difference that torch's own compiler or exporter makes as well, with no kernel of ours, is not counted."""
        report = ck.Report()
        outcomes = self._outcomes(program, route, lambda: route.ours(program, self.device, report))
        # Folding an upsampling rounds its sums of taps to TF32 in the graph, whatever computes the launch.
        tf32 = self.tf32 or any("upsample" in layer.fused for layer in report)
        expected = Expected(program, route.calls(program), self.device, tf32)
        ours = list(self._differences(program, route, expected, outcomes))
        kinds = {"programs", *(kind for layer in report for kind in _fusions(layer))}
        self.counts.update(f"{route.name}: {kind}" for kind in kinds | _exercised(program, route))
        if not ours:
            return None
        torchs = self._outcomes(program, route, lambda: route.torchs(program, self.device))
        shared = {_signature(each) for each in self._differences(program, route, expected, torchs)}
        own = next((each for each in ours if _signature(each) not in shared), None)
        if own is None:
            cause = ours[0].kind if ours[0].kind.islower() else f"{ours[0].kind}: {ours[0].detail[:60]}"
            self.counts[f"{route.name}: torch alone differs in the same way ({cause})"] += 1
        else:
            self.counts[f"{route.name}: FAILED"] += 1
        return own

    def _outcomes(self, program, route, prepare):
        """Of each call, up to the first that raises. Its outcome is the exception."""
        outcomes = []
        try:
            model, function = prepare()
            with RightNormGradients() if route.name == "fuse" else nullcontext():
                for outcome in run(program, route.calls(program), model, self.device, function):
                    outcomes.append(outcome)
        except Exception as error:
            outcomes.append(getattr(error, "inner_exception", error))
        return outcomes

    def _differences(self, program, route, expected, outcomes):
        for position, (call, outcome) in enumerate(zip(route.calls(program), outcomes)):
            if isinstance(outcome, ck.UnsupportedProblem) and route.name == "fuse" and call.gradients:
                self.counts["fuse: refused to differentiate"] += 1
                return
            if isinstance(outcome, Exception):
                differences = [(type(outcome).__name__, _message(outcome))]
            else:
                differences = list(_compare_tensors(outcome, expected, position))
                # An exported graph's layouts are those of its example, so with another input they are not eager's.
                if not (route.name == "fuse" and call.other_layout):
                    differences += self._compare_memory(program, route, call, outcome, expected.eager[position])
            yield from (Failure(program, route.name, kind, position, detail) for kind, detail in differences)

    def _compare_memory(self, program, route, call, outcome, eager):
        for at, (name, ours, theirs) in enumerate(zip(program.outputs, outcome.strides, eager.strides)):
            if ours != theirs and (route.name == "convert" or ours != self._traced_strides(program, route, call)[at]):
                yield "strides", f"result {name}: {ours}, not {theirs}"
        if outcome.aliases != eager.aliases:
            yield "aliases", f"{outcome.aliases}, not {eager.aliases}"

    def _traced_strides(self, program, route, call):
        """Export traces with oneDNN off, which changes the layout of a convolution on the CPU."""
        with torch.backends.mkldnn.flags(enabled=route.name != "fuse"):
            return traced_strides(program, call, self.device)


def _compare_tensors(outcome, expected, position):
    eager = expected.eager[position]
    for name, theirs in eager.tensors.items():
        ours = outcome.tensors.get(name)
        if ours is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            yield "type", f"{name}: {_type_of(ours)}, not {_type_of(theirs)}"
        elif excess := expected.excess(position, name, ours):
            yield "value", f"{name}: {excess}"


def _message(error):
    frames = [each for each in traceback.extract_tb(error.__traceback__) if "/cute_kernels/" in each.filename]
    place = f" ({frames[-1].filename.rpartition('/cute_kernels/')[2]}:{frames[-1].lineno})" if frames else ""
    return str(error).strip()[:300] + place


def _type_of(tensor):
    return "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"


def _signature(failure):
    """What two runs have in common if they go wrong in the same way."""
    if failure.kind in ("value", "type"):
        return failure.kind, failure.call, failure.detail.partition(":")[0]
    return failure.kind, failure.call, failure.detail if failure.kind in ("strides", "aliases") else ""


def _exercised(program, route):
    calls = route.calls(program)
    kinds = {
        "with gradients": any(call.gradients for call in calls),
        "at two sizes": len({call.size for call in calls}) > 1,
        "with a changing float": program.takes_float and len({call.s for call in calls}) > 1,
    }
    return {kind for kind, present in kinds.items() if present}


def _fusions(layer):
    """The kinds of fusion in one entry of a report."""
    if layer.reason:
        return ["a layer left on torch"]
    problem = layer.problem
    results = problem.fusion().results
    kinds = {
        "epilogue": problem.epilogue is not None or problem.activation is not None or problem.residual is not False,
        "two results": sum(not each.is_statistic for each in results) > 1,
        "cast": any(each.dtype != problem.dtype and not each.is_statistic for each in results),
        "gate": problem.gated,
        "statistics": any(each.is_statistic for each in results),
        "norm over channels": any(each.over == "channels" for each in results),
        "prologue": getattr(problem, "prologue", None) is not None,
        "input in two parts": getattr(problem, "cat_at", 0) > 0,
        "upsampled part": bool(getattr(problem, "cat_scales", ())),
        **{name: name in layer.fused for name in ("upsample", "pad", "batch_norm", "sums", "pixel_shuffle")},
    }
    fused = [f"fused {kind}" for kind, present in kinds.items() if present]
    return ["a layer on the kernels", *fused, *["fused anything"] * bool(fused)]


@contextmanager
def _tf32_allowed():
    """Without this, float32 linear layers would stay on torch."""
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = previous
