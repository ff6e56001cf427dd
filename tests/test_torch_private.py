"""After an upgrade of torch, a failure here names the private part of it that changed."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from cute_kernels import torch_private as private


@pytest.mark.parametrize("name", private.NAMES)
def test_torch_still_has(name):
    assert getattr(private, name) is not None


def test_a_name_that_torch_has_dropped_is_named(monkeypatch):
    monkeypatch.setitem(private.NAMES, "gone", "torch._C:_gone")
    with pytest.raises(ImportError, match=r"needs torch\._C:_gone, which torch .* lacks"):
        from cute_kernels.torch_private import gone  # noqa: F401


SWITCHES = {
    "is_any_autocast_enabled": lambda: torch.autocast("cpu"),
    "is_in_forward_mode": forward_ad.dual_level,
}


@pytest.mark.parametrize("name", SWITCHES)
def test_is_true_just_inside_its_context(name):
    ask = getattr(private, name)
    with SWITCHES[name]():
        inside = ask()
    assert inside and not ask()


def test_is_in_transform():
    assert torch.vmap(lambda x: x * private.is_in_transform())(torch.ones(1)) and not private.is_in_transform()


def test_has_storage():
    assert private.has_storage(torch.ones(2)) and not private.has_storage(torch.ones(2).to_sparse())


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build of torch has no streams")
def test_current_stream():
    assert callable(torch._C._cuda_getCurrentRawStream)
    if torch.cuda.is_available():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            assert private.current_stream(stream.device.index) == stream.cuda_stream


def test_replace_tensors_and_replicate():
    layer = nn.BatchNorm1d(2)
    weight = layer.weight
    private.replace_tensors(nn.Sequential(layer), lambda tensor: tensor + 1)
    assert layer.weight is weight and weight.tolist() == layer.running_var.tolist() == [2, 2]
    assert private.REPLICATE in nn.parallel.replicate.__code__.co_names


class AsksWhileLoading:
    def __reduce__(self):
        return private.is_loading_unzipped_file, ()


@pytest.mark.parametrize("zipped", [False, True])
def test_is_loading_unzipped_file(zipped):
    file = io.BytesIO()
    torch.save(AsksWhileLoading(), file, _use_new_zipfile_serialization=zipped)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False) is not zipped
    assert pickle.loads(pickle.dumps([torch.ones(1), AsksWhileLoading()]))[1] is False


def test_constant_to_dynamo():
    untraceable = private.constant_to_dynamo(lambda: len(pickle.dumps(1)))
    assert torch.compile(lambda x: x * untraceable(), backend="eager", fullgraph=True)(torch.ones(1)) == untraceable()


@pytest.mark.parametrize("strict", [False, True])
def test_is_exporting(strict):
    class Asks(nn.Module):
        def forward(self, x):
            return x * private.is_exporting()

    x = torch.ones(1)
    assert torch.export.export(Asks(), (x,), strict=strict).module()(x)
    assert not torch.compile(Asks(), backend="eager", fullgraph=True)(x)


def test_is_erased_and_parameter_names():
    graph = torch.fx.Graph()
    kept, erased = graph.placeholder("kept"), graph.placeholder("erased")
    graph.erase_node(erased)
    assert private.is_erased(erased) and not private.is_erased(kept)
    assert private.parameter_names(torch.ops.aten.mm.default) == ["self", "mat2"]


def test_keeping_signature():
    program = torch.export.export(nn.ReLU(), (torch.ones(1),))
    source, result = list(program.graph.nodes)[:2]
    with private.keeping_signature(program):
        result.replace_all_uses_with(source)
    assert program.graph_signature.user_outputs == (source.name,)


def test_set_enabled():
    private.set_enabled(autocast := torch.autocast("cpu", enabled=False), True)
    with autocast:
        assert torch.is_autocast_enabled("cpu")


def test_choosing_convolution_layouts():
    with private.choosing_convolution_layouts(lambda *_: torch.channels_last), torch._subclasses.FakeTensorMode():
        result = torch.conv2d(torch.empty(2, 3, 4, 4), torch.empty(5, 3, 1, 1))
    assert result.stride(1) == 1


def test_never_a_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @private.never_a_graph
    def doubled(x):
        return x * 2

    torch.compile(doubled, backend=backend)(torch.ones(1))
    assert not graphs
    torch.compile(lambda x: doubled(x), backend=backend, fullgraph=True)(torch.ones(1))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "context", [lambda: FlopCounterMode(display=False), lambda: torch.device("cpu"), forward_ad.dual_level]
)
def test_is_intercepted(context):
    with context():
        inside = private.is_intercepted()
    assert inside and not private.is_intercepted()


def test_is_zero_tensor():
    assert private.is_zero_tensor(torch._efficientzerotensor(2)) and not private.is_zero_tensor(torch.zeros(2))


READ_ONLY_HOST = """
import os, sys, tempfile

def refuse_to_write(event, args):  # as a read-only file system does. Permission bits do not stop root
    if event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and args[0] != os.devnull):
        raise PermissionError(args[0])

os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
sys.addaudithook(refuse_to_write)
import cute_kernels as ck
ck.conv2d, ck.convert, ck.load
ck.load("tests/data/saved_format_1.pt2", "cpu")
import torch._inductor.compiler_bisector  # torch imports it whenever it decomposes an op
assert tempfile.tempdir is None
"""


@pytest.mark.slow
def test_a_read_only_host_can_import_and_load_and_keeps_its_temporary_folder_unset():
    subprocess.run([sys.executable, "-c", READ_ONLY_HOST], cwd=Path(__file__).parents[1], check=True)
