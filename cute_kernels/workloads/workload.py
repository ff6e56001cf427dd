"""Workload files."""

import json
import os
import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

from ..architectures import ARCHITECTURES
from ..atomic import write_whole
from ..fields import dtype_named, fields_of, fold, parse
from ..problems.sizes import joined, sizeless
from .layers import Layer, layer_from_json, layer_to_json

MAX_FILE_BYTES = 4 << 20
_BUILT_IN = Path(__file__).parent


class WorkloadError(ValueError):
    """A workload cannot be read. The message names the file, the layer and the field."""


class Workload:
    """Layers in a model's order. `source` says where they came from.

    `variants` has the layers for each architecture on which the model fuses differently, by the architecture's name.
    """

    def __init__(self, layers: Iterable[Layer] = (), source: str = "") -> None:
        self.layers = list(layers)
        self.source = source
        self.variants: dict[str, list[Layer]] = {}

    def __repr__(self) -> str:
        return f"Workload({self.layers!r})"

    def save(self, path: str | os.PathLike[str], *, ranges: bool = False) -> None:
        """Writes a file for `cute-kernels precompile`, one layer to a line. A failure leaves an earlier file whole.

        With `ranges`, layers that differ only in size become one, over the range that holds them all.
        """
        fields = [f'  "source": {json.dumps(self.source)}'] if self.source else []
        lists = {"layers": self.layers} | {_key(arch): layers for arch, layers in self.variants.items()}
        for name, layers in lists.items():
            lines = (f"    {json.dumps(layer_to_json(layer))}" for layer in (_as_ranges(layers) if ranges else layers))
            fields.append(f'  "{name}": [\n' + ",\n".join(lines) + "\n  ]")
        write_whole(path, ("{\n" + ",\n".join(fields) + "\n}\n").encode())


def _key(arch: str) -> str:
    return f"layers_on_{arch}"


def _as_ranges(layers: Iterable[Layer]) -> list[Layer]:
    merged: list[Layer] = []
    places: defaultdict[Hashable, list[int]] = defaultdict(list)
    for layer in layers:
        alike = places[sizeless(layer.problem)]
        for place in alike:
            other = merged[place]
            if problem := joined(other.problem, layer.problem):
                smallest = tuple(map(min, *(each.smallest or each.problem.input for each in (other, layer))))
                merged[place] = Layer(problem, max(other.count, layer.count), smallest * (smallest != problem.input))
                break
        else:
            alike.append(len(merged))
            merged.append(layer)
    return merged


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("[!.]*.json"))


def load(name_or_path: str | os.PathLike[str], dtype: str | None = None) -> Workload:
    """A built-in workload or a file. `dtype` serves the layers that name none."""
    name = os.fspath(name_or_path)
    dtype = None if dtype is None else dtype_named(dtype)
    path = _BUILT_IN / f"{fold(name)}.json" if fold(name) in built_in_names() else Path(name)
    try:
        return _from_bytes(_read(path), dtype)
    except ValueError as error:
        raise WorkloadError(f"{name}: {textwrap.shorten(str(error), 600)}") from error


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError as error:
        raise ValueError(f"no such file, and the built-in workloads are {', '.join(built_in_names())}") from error
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return content


def _from_bytes(content: bytes, dtype: str | None) -> Workload:
    fields = fields_of(parse(content), ("source", "layers", *map(_key, ARCHITECTURES)), ("layers",))
    workload = Workload(_layers_under("layers", fields, dtype), str(fields.get("source", "")))
    workload.variants = {
        arch: _layers_under(_key(arch), fields, dtype) for arch in ARCHITECTURES if _key(arch) in fields
    }
    return workload


def _layers_under(key: str, fields: dict[str, Any], dtype: str | None) -> list[Layer]:
    if not isinstance(fields[key], list) or not fields[key]:
        raise ValueError(f"{key} must be a list of at least one layer")
    layers, place = [], "" if key == "layers" else f" of {key}"
    for number, data in enumerate(fields[key], 1):
        try:
            layers.append(layer_from_json(data, dtype))
        except ValueError as error:
            raise ValueError(f"layer {number}{place}: {error}") from error
    return layers
