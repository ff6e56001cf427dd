"""JSON for the frozen values that registries hold: problems, tasks, kernel specs and tuned choices."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

_CLASSES: dict[str, type] = {}
_TAGS: dict[type, str] = {}


def stored(tag: str) -> Callable[[T], T]:
    """Lets a dataclass be stored. Its tag and field names become part of the format; new fields need defaults."""

    def register(cls: T) -> T:
        _CLASSES[tag], _TAGS[cls] = cls, tag
        return cls

    return register


def to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [to_json(item) for item in value]
    if type(value) in _TAGS:
        fields = {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init}
        return {"type": _TAGS[type(value)], **fields}
    return value


def from_json(data: Any) -> Any:
    """Raises ValueError if the data describes no valid value."""
    if isinstance(data, list):
        return tuple(from_json(item) for item in data)
    if not isinstance(data, dict):
        return data
    try:
        return _CLASSES[data["type"]](**{name: from_json(item) for name, item in data.items() if name != "type"})
    except (KeyError, TypeError) as error:
        raise ValueError(f"not a stored {data.get('type', 'value')}: {error}") from error
