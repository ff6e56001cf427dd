"""Autocast, and float32 under torch's precision switches."""

import pytest
import torch
import torch.nn.functional as F
from torch import backends

import cute_kernels as ck
from tests.harness import on_gpu
from tests.ops.comparing import assert_like_torch, assert_same, integers

SHAPES = {"conv2d": [(2, 16, 5, 6), (16, 16, 3, 3), (16,)], "linear": [(2, 5, 16), (16, 16), (16,)]}


@pytest.fixture(autouse=True)
def default_switches():
    yield
    backends.fp32_precision = "none"
    backends.cudnn.allow_tf32 = True
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize(
    ("name", "owner", "switch", "allowing", "forbidding"),
    [
        ("conv2d", backends.cudnn, "allow_tf32", True, False),
        ("conv2d", backends.cudnn.conv, "fp32_precision", "tf32", "ieee"),
        ("linear", backends.cuda.matmul, "allow_tf32", True, False),
        ("linear", backends.cuda.matmul, "fp32_precision", "tf32", "ieee"),
        ("linear", backends, "fp32_precision", "tf32", "ieee"),
    ],
    ids=["old conv", "new conv", "old matmul", "new matmul", "global"],
)
def test_float32_follows_the_switch_even_when_warm(name, owner, switch, allowing, forbidding):
    with on_gpu(sm_count=4) as gpu:
        tensors = integers(gpu.device, *SHAPES[name], dtype=torch.float32)
        setattr(owner, switch, allowing)
        assert assert_like_torch(name, tensors).dtype == torch.float32
        pending = getattr(ck, name)(*tensors)
        setattr(owner, switch, forbidding)
        for refused in (lambda: getattr(ck, name)(*tensors), pending.sum().backward):
            with pytest.raises(ck.UnsupportedProblem, match="asks for full float32"):
                refused()


def test_by_default_float32_linear_is_refused_until_matmul_precision_is_lowered():
    with on_gpu(sm_count=4) as gpu:
        tensors = integers(gpu.device, *SHAPES["linear"], dtype=torch.float32, grad=False)
        with pytest.raises(ck.UnsupportedProblem, match=r"torch\.backends\.cuda\.matmul\.fp32_precision"):
            ck.linear(*tensors)
        torch.set_float32_matmul_precision("high")
        assert_like_torch("linear", tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_computes_in_its_dtype_and_gives_float32_gradients(dtype):
    with on_gpu(sm_count=4) as gpu:
        tensors = integers(gpu.device, *SHAPES["linear"], dtype=torch.float32)
        result = assert_same(torch.autocast(gpu.device.type, dtype)(ck.linear), F.linear, tensors)
    assert result.dtype == dtype


def test_meta_tensors_follow_cuda_autocast():
    tensor = torch.empty(8, 8, device="meta")
    torch.set_autocast_enabled("cuda", True)  # the context manager does nothing on a machine with no GPU
    try:
        assert ck.linear(tensor, tensor, residual=tensor).dtype == torch.get_autocast_dtype("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)
