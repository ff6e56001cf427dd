import json

import pytest
import torch

import cute_kernels as ck
from cute_kernels import workloads
from cute_kernels.problems.sizes import landmarks, resized, samples
from cute_kernels.workloads import WorkloadError

CONV = {"op": "conv", "input": [[1, 8], 16, [4, 40], 9], "weight": [32, 16, 3, 3], "stride": 2}
SCALED = {"epilogue": {"mul": ["y", "x0"]}}


def load(tmp_path, **changes):
    (tmp_path / "model.json").write_text(json.dumps({"layers": [CONV | changes]}))
    return workloads.load(tmp_path / "model.json")


@pytest.mark.parametrize("shape", [[[1, 8], 32, [1, 19], 1], [8, 32, 19, 1]])
def test_an_operand_follows_the_range_and_is_written_with_its_own(tmp_path, shape):
    workload = load(tmp_path, **SCALED, operands=[{"shape": shape}])
    (layer,) = workload.layers
    assert (layer.smallest, layer.problem.input) == ((1, 16, 4, 9), (8, 16, 40, 9))
    assert resized(layer.problem, (3, 16, 7, 9)).operands[0].shape == (3, 32, 3, 1)
    workload.save(tmp_path / "again.json")
    (written,) = json.loads((tmp_path / "again.json").read_text())["layers"]
    assert (written["input"], written["operands"][0]["shape"]) == (CONV["input"], [[1, 8], 32, [1, 19], 1])
    assert workloads.load(tmp_path / "again.json").layers == [layer]


def test_a_range_of_one_size_is_that_size(tmp_path):
    assert load(tmp_path, input=[[8, 8], [16, 16], 9, 9]).layers == load(tmp_path, input=[8, 16, 9, 9]).layers


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            ({"input": [span, 16, 9, 9]}, r"input: a range must be \[smallest, largest\]")
            for span in ([8, 1], [0, 8], [1], [1, 2, 4], [1, "8"], [1, None], [True, 8], [[1, 2], 8])
        ),
        ({"input": [1, [8, 16], 9, 9]}, "channels cannot be a range"),
        ({"input": [0, 16, [4, 9], 9]}, "an empty one cannot have a range"),
        ({"input": [1, 16, [1, 9], 9]}, r"input of shape \[1, 16, 1, 9\] leaves no output"),
        ({"input": [[1, 2**50], 16, 9, 9]}, "more than 2"),
        ({"weight": [[1, 32], 16, 3, 3]}, "weight must be whole numbers"),
        ({"residual": [[2, 8], 32, 1, 1]}, r"residual: the range \[2, 8\] does not follow .* gives \[1, 8\]"),
        ({**SCALED, "operands": [{"shape": [[1, 32], 1, 1]}]}, "operands, x0: the range .* gives 32"),
    ],
)
def test_a_wrong_range_is_named(tmp_path, changes, message):
    with pytest.raises(WorkloadError, match=f"layer 1: .*{message}"):
        load(tmp_path, **changes)


def test_samples_span_the_range_more_finely_than_a_tile():
    problem = ck.LinearProblem((8192, 64), (64, 64))
    rows = [each.input[0] for each in samples(problem, (1, 64))]
    assert (rows[0], rows[-1]) == (1, 8192) and max(high - low for low, high in zip(rows, rows[1:256])) < 8  # noqa: RUF007
    assert {-(-each // 128) for each in rows} == set(range(1, 65))
    assert [each.input[0] for each in landmarks(problem, (1, 64))] == [2**power for power in range(13, -1, -1)]


def test_a_recording_at_several_sizes_saves_as_ranges(tmp_path):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    with ck.record() as workload:
        for batch, length in ((1, 50), (4, 20), (2, 30)):
            x, weight = empty(batch, 8, length), empty(8, 8, 1)
            ck.conv1d(x, weight, residual=empty(batch, 8, 1))
            ck.conv1d(x, weight, residual=x, activation="relu")
            ck.conv1d(x, weight, residual=empty(1, 8, 1), activation="gelu")
            ck.linear(empty(5, 8), empty(8, 8))
    workload.save(tmp_path / "ranges.json", ranges=True)
    layers = json.loads((tmp_path / "ranges.json").read_text())["layers"]
    assert [layer["input"] for layer in layers] == [[[1, 4], 8, [20, 50]]] * 3 + [[5, 8]]
    assert [layer.get("residual") for layer in layers] == [[[1, 4], 8, 1], True, [1, 8, 1], None]
    workload.save(tmp_path / "sizes.json")
    assert workloads.load(tmp_path / "sizes.json").layers == workload.layers and len(workload.layers) == 10
