"""Kernels from another compiler give the right answers, so the simulator does not share a misreading with ours."""

import re

import pytest
import torch

from cute_kernels.layouts.tensor_map import TiledMap
from tests.simulator import MissingThreadSyncFence, simulated_gpu

from .harness import launch, with_thread_sync_fences

triton = pytest.importorskip("triton")
tl = triton.language

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
M, N, K = 104, 72, 200


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")


@triton.jit
def descriptor_matmul(
    a, b, c, depth, columns, tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr, transposed: tl.constexpr
):
    row, column = tl.program_id(0) // columns * tile_m, tl.program_id(0) % columns * tile_n
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for k in range(0, depth, tile_k):
        left = a.load([k, row]).T if transposed & 2 else a.load([row, k])
        right = b.load([column, k]).T if transposed & 1 else b.load([k, column])
        total = tl.dot(-left, -right, total) if transposed & 4 else tl.dot(left, right, total)
    c.store([row, column], total.to(c.dtype))


@triton.jit
def pointer_matmul(a, b, c, m: tl.constexpr, n: tl.constexpr, depth: tl.constexpr, transposed: tl.constexpr):
    rows = (tl.program_id(0) // 3 * 64 + tl.arange(0, 64))[:, None]
    columns = (tl.program_id(0) % 3 * 32 + tl.arange(0, 32))[None, :]
    total = tl.zeros((64, 32), tl.float32)
    for start in range(0, depth, 32):
        across, down = (start + tl.arange(0, 32))[None, :], (start + tl.arange(0, 32))[:, None]
        in_a = across * m + rows if transposed & 2 else rows * depth + across
        in_b = columns * depth + down if transposed & 1 else down * n + columns
        left = tl.load(a + in_a, (rows < m) & (across < depth), 0)
        total = tl.dot(left, tl.load(b + in_b, (down < depth) & (columns < n), 0), total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def smooth_rows(x, y, width):
    places = tl.program_id(0) * width + tl.arange(0, 256)
    inside = tl.arange(0, 256) < width
    row = tl.load(x + places, inside, 0)
    weights = tl.where(inside, tl.exp(row - tl.max(row)), 0)
    tl.store(y + places, weights / tl.sum(weights) + tl.erf(row) * tl.sin(row) + tl.log(1 + row * row), inside)


def compiled(function, types, constants, capability, aligned=0):
    signature = dict(zip(function.arg_names, [*types, *["constexpr"] * len(constants)]))
    hints = {(index,): [["tt.divisibility", 16]] for index in range(aligned)}
    source = triton.compiler.ASTSource(function, signature, constants, hints)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    return triton.compile(source, target=target, options={"num_warps": 4, "num_stages": 3})


def run(binary, arch, arguments, grid, edit_ptx=None):
    ptx = binary.asm["ptx"]
    if triton.__version__.startswith("3.8."):  # it may fence after the barrier; the simulator makes each writer fence
        ptx = re.sub(r"(st\.shared.*\n(?:\s*(?://|\.loc).*\n)*)(\s*bar\.sync)", r"\1fence.proxy.async;\n\2", ptx)
    with simulated_gpu(arch, edit_ptx=edit_ptx) as gpu:  # the two extra arguments are scratch pointers, unused here
        return launch(gpu, ptx, [*arguments, 0, 0], grid=grid, threads=128, shared_bytes=binary.metadata.shared)


def with_a_fenced_address(ptx):
    """Triton passes tensor memory's address through bytes that TMA then fills, with no proxy fence between."""
    return re.sub(r"ld\.shared\.b32[^;]*;", r"\g<0> fence.proxy.async;", ptx, count=1)


def with_every_fence(ptx):
    return with_thread_sync_fences(with_a_fenced_address(ptx))


def operands(dtype, transposed):
    """A, B and C as they lie in memory, and the product."""
    generator = torch.Generator().manual_seed(transposed)
    a, b = (torch.randint(-3, 4, shape, generator=generator).to(dtype) for shape in ((M, K), (K, N)))
    stored = [matrix.T.contiguous() if transposed & bit else matrix for matrix, bit in ((a, 2), (b, 1))]
    return [*stored, torch.full((M, N), torch.nan, dtype=dtype)], (a.double() @ b.double()).to(dtype)


def multiply_through_tma(capability, dtype, tile_m, tile_n, tile_k, transposed, edit_ptx=None):
    """Checks the result and the count of multiply-adds, and returns the launch's record."""
    tensors, expected = operands(dtype, transposed)
    blocks = [
        [tile_m, tile_k][:: -1 if transposed & 2 else 1],
        [tile_k, tile_n][:: -1 if transposed & 1 else 1],
        [tile_m, tile_n],
    ]
    types = [f"tensordesc<{TYPE_NAMES[dtype]}[{rows},{columns}]>" for rows, columns in blocks]
    constants = {"tile_m": tile_m, "tile_n": tile_n, "tile_k": tile_k, "transposed": transposed}
    binary, arguments = compiled(descriptor_matmul, [*types, "i32", "i32"], constants, capability), []
    for tensor, wanted in zip(tensors, binary.metadata.tensordesc_meta):
        description = TiledMap(
            element=str(dtype).removeprefix("torch."),
            extents=tuple(tensor.shape[::-1]),
            strides=(tensor.stride(0) * tensor.element_size(),),
            element_strides=(1, 1),
            box=tuple(wanted["block_size"][::-1]),
            swizzle=(0, 32, 64, 128)[wanted["swizzle"]],
        )
        arguments += [(description, tensor), *tensor.shape, *tensor.stride()]
    columns = triton.cdiv(N, tile_n)
    record = run(binary, f"sm_{capability}a", [*arguments, K, columns], triton.cdiv(M, tile_m) * columns, edit_ptx)
    assert torch.equal(tensors[2], expected)
    assert record.count("cp.async.bulk.tensor")
    assert record.macs == 128 * columns * tile_n * triton.cdiv(K, tile_k) * tile_k
    return record


@pytest.mark.parametrize(
    ("dtype", "tile_n", "tile_k", "transposed"),
    [
        (torch.bfloat16, 128, 64, 0),  # K-major A and MN-major B in two boxes, both with the 128-byte swizzle
        (torch.float16, 32, 32, 2),  # MN-major A; MN-major B with the 64-byte swizzle
        (torch.float16, 16, 32, 0),  # K-major with the 64-byte swizzle, MN-major with the 32-byte
        (torch.bfloat16, 64, 16, 1),  # both K-major with the 32-byte swizzle
        (torch.float32, 32, 32, 1),
        (torch.float16, 32, 32, 4),  # negated, so that A comes from registers and B from ordinary stores
    ],
)
def test_tma_and_wgmma(dtype, tile_n, tile_k, transposed):
    assert multiply_through_tma(90, dtype, 64, tile_n, tile_k, transposed).count("wgmma.mma_async")


@pytest.mark.parametrize(
    ("capability", "dtype", "tile_m", "tile_n", "tile_k", "transposed", "shape"),
    [
        (100, torch.bfloat16, 128, 128, 64, 0, "32x32b"),  # the majors and swizzles are those of the cases above
        (100, torch.float16, 64, 32, 32, 2, "16x32bx2"),
        (103, torch.float16, 128, 16, 32, 0, "32x32b"),
        (100, torch.bfloat16, 64, 64, 16, 1, "16x32bx2"),
        (100, torch.float32, 128, 32, 32, 1, "32x32b"),
    ],
)
def test_tma_and_tcgen05(capability, dtype, tile_m, tile_n, tile_k, transposed, shape):
    record = multiply_through_tma(capability, dtype, tile_m, tile_n, tile_k, transposed, with_every_fence)
    assert record.count("tcgen05.mma") and record.count(f"tcgen05.ld.sync.aligned.{shape}")


def test_tcgen05_as_triton_writes_it_lacks_the_fences():
    with pytest.raises(MissingThreadSyncFence):
        multiply_through_tma(100, torch.bfloat16, 64, 64, 16, 1, with_a_fenced_address)


@pytest.mark.parametrize(("dtype", "transposed"), [(torch.bfloat16, 0), (torch.float16, 3), (torch.float32, 1)])
def test_cp_async_ldmatrix_and_mma_sync(dtype, transposed):
    tensors, expected = operands(dtype, transposed)
    constants = {"m": M, "n": N, "depth": K, "transposed": transposed}
    record = run(compiled(pointer_matmul, [f"*{TYPE_NAMES[dtype]}"] * 3, constants, 120, 3), "sm_120a", tensors, 6)
    assert torch.equal(tensors[2], expected)
    assert record.count("mma.sync") and record.count("ldmatrix") and record.count("cp.async.cg")
    assert record.macs == 128 * 96 * 224
    assert record.bank_conflicts["ldmatrix"] == 0  # Triton swizzles its tiles to that end


def test_reductions_and_libdevice():
    x = torch.randn(70, 200, generator=torch.Generator().manual_seed(0))
    x[3, 5] = 1e6  # takes the slow path of sin, which has a table and a local array
    y = torch.empty_like(x)
    run(compiled(smooth_rows, ["*fp32", "*fp32", "i32"], {}, 90), "sm_90a", [x, y, 200], 70)
    torch.testing.assert_close(y, x.softmax(1) + x.erf() * x.sin() + (1 + x * x).log())
