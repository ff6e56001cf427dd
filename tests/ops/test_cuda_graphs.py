"""Which launches Inductor puts inside a CUDA graph. A replay keeps the numbers of the call that was captured."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import compile_fx

import cute_kernels as ck
from tests.cuda.process import on_cuda
from tests.harness import on_gpu
from tests.ops.comparing import assert_same, integers

USES = {
    "factor": lambda y, s: y * s,
    "alpha": lambda y, s: torch.add(y, y.relu(), alpha=s),
    "host tensor": lambda y, s: y * s,
}


def captured_ops(use, values, backend, train):
    """Checks a compiled layer at each value, and gives our ops that ran inside what would be a CUDA graph."""
    inside, seen = [], []

    def in_place_of_capture(model, *args, **kwargs):
        def run(inputs):
            start = len(gpu.launches)
            results = model(inputs)
            seen.extend(gpu.launches[start:])
            return results

        return run

    def layer(x, w, value):
        return ck.linear(x * 2, w, epilogue=lambda y: USES[use](y, value)) * 2

    compiled = torch.compile(layer, backend=backend, mode="reduce-overhead", fullgraph=True)
    with on_gpu(sm_count=4) as gpu, mock.patch.object(compile_fx, "cudagraphify", in_place_of_capture):
        for value in values:
            seen.clear()
            given = torch.tensor(value) if use == "host tensor" else value
            tensors = integers("cuda", (16, 16), (16, 16), grad=train)
            assert_same(
                lambda x, w, s=given: compiled(x, w, s),
                lambda x, w, s=value: USES[use](F.linear(x * 2, w), s) * 2,
                tensors,
            )
            inside.append([each.symbol for each in seen])
    return inside


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "backend", "train"),
    [
        ("factor", "inductor", True),
        pytest.param(
            "host tensor",
            "inductor",
            False,
            marks=pytest.mark.xfail(torch.__version__ < "2.12", reason="this Inductor moves the scalar to the GPU"),
        ),
        ("factor", "cute_kernels", False),
        ("alpha", "inductor", False),
    ],
)
@on_cuda
def test_a_changing_number_stays_out_of_cuda_graphs(use, backend, train):
    torch.compiler.reset()
    first, *later = captured_ops(use, (0.5, 0.25, 2.0), backend, train)
    assert bool(first) == (use != "host tensor")  # until a number changes, Dynamo guards its value
    assert not [symbol for symbols in later for symbol in symbols if "fused" in symbol or "pointwise" in symbol]
