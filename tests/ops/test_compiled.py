"""The ops under opcheck, torch.compile and torch.export."""

import io
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.variables.torch import get_overridable_functions
from torch._subclasses import FakeTensor

import cute_kernels as ck
from cute_kernels.epilogue import operand
from cute_kernels.epilogue.text import encode_epilogue
from cute_kernels.ops import launching, library
from cute_kernels.ops.tracing.numbers import with_constants
from tests.harness import on_gpu
from tests.ops.comparing import assert_same, integers

IMAGE, FILTERS = (2, 16, 5, 6), (16, 16, 3, 3)
ROWS, MATRIX = (2, 5, 16), (16, 16)
OPTIONS = ([1, 1], [1, 1, 1, 1], [1, 1], [0, 0], 1, False, True)
PRODUCT = encode_epilogue((operand(0) * operand(1),))


@pytest.fixture
def gpu():
    torch.compiler.reset()
    with on_gpu(sm_count=4) as gpu:
        yield gpu


def block(x, w, b, matrix):
    y = ck.conv2d(x, w, b, padding="same", residual=x, activation="relu")
    return y, ck.linear(x.movedim(1, -1), matrix, b)


def torch_block(x, w, b, matrix):
    return F.relu(F.conv2d(x, w, b, padding="same") + x), F.linear(x.movedim(1, -1), matrix, b)


def block_inputs(device, image=IMAGE):
    """Values of at most 1 keep the two halves of a gradient exact, so their sum is rounded only once."""
    return [each.detach().clamp(-1, 1).requires_grad_() for each in integers(device, image, FILTERS, (16,), MATRIX)]


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize(
    ("name", "shapes", "arguments"),
    [
        ("conv", [IMAGE, FILTERS, (16,), IMAGE], lambda *t: (*t, [], "relu", None, False, *OPTIONS)),
        ("linear", [ROWS, MATRIX, ROWS], lambda x, w, r: (x, w, None, r, [], "silu", None, False)),
        ("conv_input_gradient", [IMAGE, FILTERS], lambda *t: (*t, IMAGE, *OPTIONS)),
        ("conv_weight_gradient", [IMAGE, IMAGE], lambda *t: (*t, FILTERS, *OPTIONS)),
        ("linear_input_gradient", [ROWS, MATRIX], lambda *t: (*t, ROWS)),
        ("linear_weight_gradient", [ROWS, ROWS], lambda *t: (*t, MATRIX)),
        ("pointwise", [IMAGE, IMAGE], lambda *t: (list(t), PRODUCT, IMAGE, torch.bfloat16, True)),
        ("sum_to", [IMAGE], lambda t: (t, (1, 16, 1, 1), torch.bfloat16, True)),
    ],
)
def test_opcheck(gpu, name, shapes, arguments):
    report = torch.library.opcheck(getattr(torch.ops.cute_kernels, name), arguments(*integers(gpu.device, *shapes)))
    assert set(report.values()) == {"SUCCESS"}


def test_one_dynamic_graph_serves_other_shapes_forward_and_backward(gpu):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
    for image in (IMAGE, (4, 16, 7, 5)):
        assert_same(compiled, torch_block, block_inputs(gpu.device, image))
    assert counter.frame_count == 1


@pytest.mark.slow  # Inductor builds C++ on a machine with no GPU
def test_inductor_finds_the_strides_that_were_promised(gpu):
    assert_same(torch.compile(block, fullgraph=True), torch_block, block_inputs(gpu.device))


def test_an_exported_program_survives_saving_and_trains(gpu):
    class Block(torch.nn.Module):
        forward = staticmethod(block)

    auto = torch.export.Dim.DYNAMIC
    example = tuple(each.detach() for each in block_inputs(gpu.device))
    file = io.BytesIO()
    shapes = ({0: auto, 2: auto, 3: auto}, None, None, None)
    torch.export.save(torch.export.export(Block(), example, dynamic_shapes=shapes), file)
    file.seek(0)
    assert_same(torch.export.load(file).module(), torch_block, block_inputs(gpu.device, (4, 16, 7, 5)))


def called_problem(function, *tensors):
    """With the values of its scalars written in."""
    calls, forward_problem = [], library.forward_problem
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "forward_problem", lambda call: calls.append(call) or forward_problem(call))
        function(*tensors)
    (call,) = (call for call in calls if not isinstance(call.input, FakeTensor))
    problem, (_, _, numbers) = forward_problem(call), launching._read_numbers(call.epilogue, call.operands)
    return replace(problem, epilogue=tuple(with_constants(tree, numbers) for tree in problem.epilogue))


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_epilogue_is_the_eager_one_even_after_a_constant_changes(dynamic):
    activation = torch.nn.LeakyReLU(0.1)

    def layer(x, w, alpha, power):
        def epilogue(y, alpha):
            y += 1 - torch.sin(alpha * y).pow(power) / (alpha + 1e-9)
            return torch.where(y > 0, y.clamp(max=6), -y), activation(F.gelu(alpha, approximate="none").to(y.dtype))

        return ck.linear(x, w, epilogue=epilogue, operands=(alpha,))

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="eager", fullgraph=True, dynamic=dynamic)
    tensors = integers("meta", ROWS, MATRIX, (16,), grad=False)
    seen = set()
    for activation.negative_slope, power in ((0.1, 2), (0.2, 2), (0.3, 2), (0.3, 3), (0.3, 4)):
        problem = called_problem(compiled, *tensors, power)
        assert problem == called_problem(layer, *tensors, power)
        seen.add(problem)
    assert len(seen) == 5


@pytest.mark.parametrize(
    ("epilogue", "fullgraph"),
    [(lambda y: F.hardswish(F.relu_(F.tanh(y))), True), (lambda y: torch.where(~(y > 0), y, torch.tensor(2.0)), False)],
)
def test_epilogues_that_dynamo_does_not_expect_give_the_eager_tree(epilogue, fullgraph):
    def layer(x, w):
        return ck.linear(x, w, epilogue=epilogue)

    torch.compiler.reset()
    tensors = integers("meta", ROWS, MATRIX, grad=False)
    compiled = torch.compile(layer, backend="eager", fullgraph=fullgraph)
    assert called_problem(compiled, *tensors) == called_problem(layer, *tensors)


def test_a_captured_scalar_tensor_is_read_at_every_compiled_call():
    scale = torch.tensor(2.0)

    def layer(x, w):
        return ck.linear(x, w, epilogue=lambda y: y * scale + (scale - y))

    torch.compiler.reset()
    compiled, tensors = (
        torch.compile(layer, backend="eager", fullgraph=True),
        integers("meta", ROWS, MATRIX, grad=False),
    )
    for _ in range(4):
        scale.add_(1)
        assert called_problem(compiled, *tensors) == called_problem(layer, *tensors)


def test_autocast_odd_shapes_and_unbatched_inputs_compile_without_a_break():
    def layers(x, w, vector, scalar):
        y = ck.conv_transpose1d(x, w, None, 2, 1, 1)
        return ck.linear(ck.linear(y.T, w[0].T, scalar, activation="gelu"), vector)

    torch.compiler.reset()
    tensors = integers("meta", (8, 7), (8, 4, 3), (3,), (), dtype=torch.float32)
    torch.set_autocast_enabled("cuda", True)
    try:
        result = torch.compile(layers, backend="aot_eager", fullgraph=True, dynamic=True)(*tensors)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert (result.shape, result.dtype) == ((14,), torch.get_autocast_dtype("cuda"))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("breaks", [False, True])
def test_dynamos_table_is_as_it_was_whenever_another_thread_could_trace(breaks, fullgraph):
    before, seen = set(get_overridable_functions()), []

    @torch.compiler.disable
    def look():
        seen.append(set(get_overridable_functions()))

    def epilogue(y):
        if breaks:
            look()
        return F.hardswish(y)

    def backend(graph, inputs):
        look()
        return graph

    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: ck.linear(x, w, epilogue=epilogue), backend=backend, fullgraph=fullgraph)
    with pytest.raises(torch._dynamo.exc.Unsupported) if breaks and fullgraph else nullcontext():
        compiled(*integers("meta", ROWS, MATRIX, grad=False))
    look()
    assert all(table == before for table in seen)


@pytest.mark.slow  # it builds C++
def test_a_fused_program_runs_from_an_aotinductor_package(gpu, tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.ReLU(), torch.nn.Linear(4, 8))
    (x,) = integers(gpu.device, IMAGE, grad=False)
    with torch.no_grad():
        fused = ck.fuse(torch.export.export(model.to(gpu.device, torch.bfloat16), (x,)), strict=True)
        package = torch._inductor.aoti_compile_and_package(fused, package_path=str(tmp_path / "model.pt2"))
        actual = torch._inductor.aoti_load_package(package)(x)
        assert len(gpu.launches) >= 2
        assert torch.equal(actual, fused.module()(x))
