"""JSON for the frozen values that registries hold: problems, tasks, kernel specs and tuned choices."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T", bound=type)
Fields = dict[str, Any]


class _Form(NamedTuple):
    cls: type
    tag: str
    added: tuple[str, ...]
    upgrade: Callable[[Fields], Fields]


_BY_TAG: dict[str, _Form] = {}
_BY_CLASS: dict[type, _Form] = {}


def stored(tag: str, added: tuple[str, ...] = (), upgrade: Callable[[Fields], Fields] = dict) -> Callable[[T], T]:
    """Lets a dataclass be stored. Its tag and field names become part of the format.

    A task's JSON names its records, so a field that was `added` after a release is left out while it has its default.
    `upgrade` takes the fields of any earlier format to today's.
    """

    def register(cls: T) -> T:
        _BY_TAG[tag] = _BY_CLASS[cls] = _Form(cls, tag, added, upgrade)
        return cls

    return register


def to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [to_json(item) for item in value]
    form = _BY_CLASS.get(type(value))
    if form is None:
        return value
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.init)
    kept = {field.name: item for field, item in fields if field.name not in form.added or item != field.default}
    return {"type": form.tag, **{name: to_json(item) for name, item in kept.items()}}


def from_json(data: Any) -> Any:
    """Raises ValueError if the data describes no valid value."""
    if isinstance(data, list):
        return tuple(from_json(item) for item in data)
    if not isinstance(data, dict):
        return data
    try:
        form = _BY_TAG[data["type"]]
        return form.cls(**form.upgrade({name: from_json(item) for name, item in data.items() if name != "type"}))
    except (KeyError, TypeError) as error:
        raise ValueError(f"not a stored {data.get('type', 'value')}: {error}") from error
