import json
import math
from collections import Counter

import pytest

from cute_kernels.epilogue import ACCUMULATOR as Y
from cute_kernels.epilogue import apply, operand
from cute_kernels.epilogue.text import MAX_DEPTH, MAX_NODES
from cute_kernels.problems import ConvProblem, LinearProblem
from cute_kernels.problems.tensor_type import TensorType
from cute_kernels.workloads import Layer, Workload, WorkloadError, built_in_names, load
from cute_kernels.workloads.workload import MAX_FILE_BYTES

CONV = {"op": "conv", "input": [2, 8, 9, 7], "weight": [16, 8, 3, 3], "padding": [1, 1], "activation": "relu"}
CLEAN = json.dumps({"source": "a café", "layers": [CONV]}, indent=2, ensure_ascii=False)
EXPECTED = [Layer(ConvProblem((2, 8, 9, 7), (16, 8, 3, 3), padding=1, activation="relu"), 1)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def load_layers(path, *layers, dtype=None):
    path.write_text(json.dumps({"layers": layers}))
    return load(path, dtype).layers


@pytest.mark.parametrize("name", built_in_names())
def test_a_built_in_workload_survives_saving(name, path):
    workload = load(name.upper())
    workload.save(path)
    assert (load(path).layers, load(path).source) == (workload.layers, workload.source)


def test_saving_expands_the_home_folder_and_names_the_users_path_in_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    load("vit_b16").save("~/model.json")
    assert load(tmp_path / "model.json").layers == load("vit_b16").layers
    with pytest.raises(FileNotFoundError, match=r"'~/absent/model\.json'"):
        load("vit_b16").save("~/absent/model.json")


def test_there_are_eleven_built_in_workloads():
    assert len(built_in_names()) == 11


@pytest.mark.slow
def test_resnet50_is_the_transformers_model_with_batch_norm_folded():
    import torch

    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)).eval()
    names, seen = {module: name for name, module in model.named_modules()}, Counter()

    def note(module, inputs):
        shapes, name = (inputs[0].shape, module.weight.shape), names[module]
        if isinstance(module, torch.nn.Linear):
            seen[LinearProblem(*shapes, bias=True)] += 1
            return
        ends_block = ".layer.2." in name  # the block adds its shortcut to this one, and then applies its own ReLU
        relu = ends_block or isinstance(
            getattr(model.get_submodule(name.rpartition(".")[0]), "activation", 0), torch.nn.ReLU
        )
        fused = {"bias": True, "residual": ends_block, "activation": "relu" if relu else None}
        seen[ConvProblem(*shapes, stride=module.stride, padding=module.padding, **fused)] += 1

    for module in names:
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            module.register_forward_pre_hook(note)
    model(torch.empty(128, 3, 224, 224, device="meta"))
    assert {layer.problem: layer.count for layer in load("resnet50").layers} == seen


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.upper().encode(),
        json.dumps({"layers": [{**CONV, "padding": 1, "stride": 1.0, "dilation": [1], "residual": None}]}).encode(),
        json.dumps(
            {"layers": [{**CONV, "padding": "Same", "dtype": "BF16", "memory_format": "Channels-Last"}]}
        ).encode(),
    ],
    ids=["byte-order mark", "UTF-16", "CRLF", "upper case", "scalars", "other spellings"],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(path, content):
    path.write_bytes(content)
    assert load(path).layers == EXPECTED


def test_a_layers_own_dtype_wins(path):
    layers = load_layers(path, CONV, {**CONV, "dtype": "float32"}, dtype="float16")
    assert [layer.problem.dtype for layer in layers] == ["float16", "float32"]


def test_everything_that_a_problem_holds_survives_saving(path):
    odd = apply("where", apply("lt", Y, -math.inf), math.nan, apply("min", Y * -0.0, 3.4028234e38))
    snake = Y + apply("sin", Y * operand(0)) / (operand(1) + 1e-9)
    operands = (TensorType((6, 1), "float32"), TensorType((), "bfloat16"))
    layers = [
        Layer(
            ConvProblem((2, 4, 9), (6, 2, 3), groups=2, padding=[(2, 0)], epilogue=(odd, snake), operands=operands), 3
        ),
        Layer(ConvProblem((1, 4, 5, 3), (4, 6, 2, 3), stride=(2, 3), output_padding=(1, 0), transposed=True)),
        Layer(ConvProblem((0, 4, 5), (4, 4, 1), memory_format="contiguous", residual=(), dtype="float16")),
        Layer(LinearProblem((2, 3, 8), (5, 8), bias=True, residual=(3, 1), activation="gelu_tanh")),
    ]
    Workload(layers).save(path)
    assert load(path).layers == layers


def test_an_epilogue_is_written_as_a_tree(path):
    fields = {"activation": None, "epilogue": {"MAX": [0, {"add": ["X0", "y"]}]}, "operands": [{"shape": [16, 1, 1]}]}
    (layer,) = load_layers(path, CONV | fields, dtype="float16")
    assert layer.problem.epilogue == (apply("max", Y + operand(0), 0),)
    assert layer.problem.operands == (TensorType((16, 1, 1), "float16"),)


def nested(depth, width=1):
    return "y" if depth == 0 else {"neg" if width == 1 else "add": [nested(depth - 1, width)] * width}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": "pool"}, "op must be one of"),
        ({"weight": None}, "weight is missing"),
        ({"strides": 2}, "'strides' is not a field; did you mean stride?"),
        ({"Padding": 2}, "padding is given twice"),
        ({"input": "2,8,9,7"}, "input must be whole numbers"),
        ({"input": [2, 9, 9, 7]}, "input has 9 channels"),
        ({"input": [10**30, 8, 9, 7]}, "input of shape"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"stride": 1.5}, "stride must be whole numbers"),
        ({"dilation": [1, 1, 1]}, "dilation must have one value"),
        ({"padding": {"top": 1}}, "padding must be whole numbers"),
        ({"groups": True}, "groups must be whole numbers"),
        ({"count": 0}, "count must be"),
        ({"bias": "false"}, "bias must be true or false"),
        ({"residual": "yes"}, "residual must be true, false or a shape"),
        ({"residual": [5]}, "residual of shape [5] does not broadcast"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"activation": ["relu"]}, "activation must be one of"),
        ({"memory_format": "nhwc"}, "memory_format must be one of"),
        ({"op": "linear"}, "padding belongs to convolutions"),
        ({"operands": [{"shape": 3}]}, "operands, x0: shape must be"),
        ({"epilogue": "y"}, "epilogue cannot be combined"),
        ({"activation": None, "epilogue": "x0"}, "epilogue reads operand 0"),
        ({"epilogue": "torch.relu(y)"}, "epilogue: 'torch.relu(y)' is not"),
        ({"epilogue": {"softmax": ["y"]}}, "epilogue: 'softmax' is not an operation"),
        ({"epilogue": {"add": ["y"]}}, "epilogue: add takes 2 arguments"),
        ({"epilogue": {"abs": "y", "neg": "y"}}, "epilogue: a node must name one operation"),
        ({"epilogue": nested(MAX_DEPTH)}, "epilogue: it may be at most"),
        ({"epilogue": nested(MAX_NODES.bit_length(), width=2)}, "epilogue: it may be at most"),
    ],
)
def test_a_bad_layer_gives_the_file_the_layer_and_the_field(path, change, message):
    with pytest.raises(WorkloadError) as raised:
        load_layers(path, CONV, CONV | change)
    assert str(raised.value).startswith(f"{path}: layer 2: {message}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"layers": [1,\n]}', "is not valid JSON at line"),
        (CLEAN[:-9].encode(), "is not valid JSON"),
        (CLEAN.encode("cp1252"), "is not UTF-8 or UTF-16 text"),
        (b"[" * 100_000, "is nested too deeply"),
        (b"[]", "must be an object with layers"),
        (b'{"layers": []}', "layers must be a list of at least one"),
        (b'{"layers": [3]}', "layer 1: must be an object"),
        (b'{"layers": [{"op": "conv", "op": "linear"}]}', "layer 1: op is given twice"),
        (CLEAN.encode().ljust(MAX_FILE_BYTES + 1), "is larger than the limit of 4 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gives_the_cause(path, content, message):
    path.write_bytes(content)
    with pytest.raises(WorkloadError) as raised:
        load(path)
    assert str(raised.value).startswith(f"{path}: {message}")


def test_a_wrong_name_lists_the_built_in_workloads(tmp_path):
    with pytest.raises(WorkloadError, match=r"resnet5: no such file.*resnet50"):
        load("resnet5")
    with pytest.raises(WorkloadError, match="cannot be read: Is a directory"):
        load(tmp_path)
