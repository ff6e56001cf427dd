"""Bad input is refused before any launch, with its cause."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.ops.support import refusal
from tests.harness import on_gpu

INVALID, UNSUPPORTED = ck.InvalidProblem, ck.UnsupportedProblem


def spec(*shape, dtype=torch.bfloat16, device=None):
    return lambda default: torch.zeros(shape, dtype=dtype, device=device or default)


def made(value, device):
    if isinstance(value, list):
        return [made(item, device) for item in value]
    return value(device) if getattr(value, "__qualname__", "").startswith("spec") else value


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        ("conv2d", {"input": spec(2, 7, 6, 6)}, INVALID, "input has 7 channels"),
        ("conv2d", {"input": spec(6, 6)}, INVALID, r"3 \(unbatched\) or 4 dimensions"),
        ("conv2d", {"input": spec(2, 8, 2, 6)}, INVALID, "leaves no output"),
        ("conv2d", {"weight": spec(8, 8, 3)}, INVALID, "weight must have 4 dimensions"),
        ("conv2d", {"weight": spec(8, 8, 3, 3, dtype=torch.float16)}, INVALID, "weight has dtype torch.float16"),
        ("conv2d", {"weight": spec(8, 8, 3, 3, device="meta")}, INVALID, "weight is on meta"),
        ("conv2d", {"bias": spec(7)}, INVALID, r"bias must have shape \[8\], not \[7\]"),
        ("conv2d", {"bias": spec(8, dtype=torch.float32)}, INVALID, "bias has dtype torch.float32"),
        ("conv2d", {"bias": 1.0}, TypeError, "bias must be a tensor"),
        ("conv2d", {"residual": spec(2, 8, 6, 6)}, INVALID, "residual of shape .* does not broadcast"),
        ("conv2d", {"stride": 0}, INVALID, "stride must be at least 1"),
        ("conv2d", {"stride": (1, 1, 1)}, INVALID, "stride must have one value, or one for each of 2"),
        ("conv2d", {"stride": 1.5}, INVALID, "stride must be whole numbers"),
        ("conv2d", {"padding": -1}, INVALID, "padding must be at least 0"),
        ("conv2d", {"padding": "full"}, INVALID, "'same' or 'valid'"),
        ("conv2d", {"padding": "same", "stride": 2}, INVALID, "needs a stride of 1"),
        ("conv2d", {"padding": ((1, 2, 3), 1)}, INVALID, r"\(before, after\) pair"),
        ("conv2d", {"groups": 3}, INVALID, "3 groups"),
        ("conv2d", {"activation": "swish"}, INVALID, "activation must be one of relu"),
        ("conv2d", {"activation": "relu", "epilogue": torch.tanh}, INVALID, "cannot be combined"),
        ("conv2d", {"operands": [spec(1)]}, INVALID, "operands need an epilogue"),
        ("conv2d", {"epilogue": "relu"}, INVALID, "epilogue must be a function"),
        ("conv2d", {"epilogue": torch.sum}, UNSUPPORTED, "sum"),
        ("conv2d", {"epilogue": torch.mul, "operands": spec(8, 1, 1)}, TypeError, "operands must be a tuple"),
        ("conv2d", {"epilogue": torch.mul, "operands": [spec(8)]}, INVALID, "does not broadcast"),
        ("conv2d", {"epilogue": torch.mul, "operands": [spec(1, dtype=torch.int32)]}, UNSUPPORTED, "torch.int32"),
        ("conv_transpose2d", {"output_padding": 1}, INVALID, "output_padding must be smaller"),
        ("conv_transpose2d", {"padding": "same"}, INVALID, "padding must be numbers"),
        ("linear", {"weight": spec(8, 5)}, INVALID, "must end in the weight's 5 features"),
        ("linear", {"weight": spec(8, 6, 1)}, INVALID, "weight must have 2 dimensions"),
        ("linear", {"weight": spec(8, 6), "bias": spec(7)}, INVALID, r"bias of shape \[7\]"),
        ("linear", {"input": spec(6, dtype=torch.float64), "weight": spec(8, 6)}, UNSUPPORTED, "torch.float64"),
    ],
)
def test_bad_input_names_its_cause(function, changes, error, message, grad):
    with on_gpu() as gpu:
        arguments = {"input": spec(2, 8, 6, 6), "weight": spec(8, 8, 3, 3), **changes}
        arguments = {name: made(value, gpu.device) for name, value in arguments.items()}
        arguments["input"].requires_grad_(grad)
        with pytest.raises(error, match=message):
            getattr(ck, function)(**arguments)
    assert not gpu.launches


def test_a_mismatch_is_caught_as_torchs_would_be():
    assert issubclass(ck.InvalidProblem, RuntimeError) and issubclass(ck.InvalidProblem, ValueError)


def test_cpu_tensors_are_refused():
    with pytest.raises(UNSUPPORTED, match="tensors are on cpu"):
        ck.linear(torch.zeros(8, 8, dtype=torch.bfloat16), torch.zeros(8, 8, dtype=torch.bfloat16))
    assert "tensors are on cpu" in refusal(ck.LinearProblem((8, 8), (8, 8)), torch.device("cpu"))


def test_sparse_tensors_are_refused():
    with on_gpu() as gpu, pytest.raises(UNSUPPORTED, match="not sparse"):
        ck.linear(spec(8, 8)(gpu.device), spec(8, 8)(gpu.device).to_sparse())


def test_a_miss_with_compilation_off_gives_the_command(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTE_KERNELS_REGISTRY", str(tmp_path))
    monkeypatch.setenv("CUTE_KERNELS_JIT", "0")
    with on_gpu() as gpu, pytest.raises(ck.KernelNotFound, match="cute-kernels precompile"):
        ck.linear(spec(8, 8)(gpu.device), spec(8, 8)(gpu.device))
