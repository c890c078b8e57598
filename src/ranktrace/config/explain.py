"""Turns validation errors into messages that name the file, the key and the mend."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ranktrace.config.models import Config
from ranktrace.config.values import nearest

Location = tuple[int | str, ...]

_EXPECTED = {
    "model_type": "`key: value` pairs",
    "dict_type": "`key: value` pairs",
    "list_type": "a list, such as [a, b]",
    "string_type": "text",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}


def explain(error: ValidationError, layers: Sequence[tuple[str, Any]]) -> str:
    lines = []
    for problem in error.errors():
        location = tuple(part for part in problem["loc"] if part != "[key]")
        source = max(reversed(layers), key=lambda layer: _depth(layer[1], location))[0]
        lines.append(f"{source}: {_spell(location)}: {_cause(problem, location)}")
    return "\n".join(lines)


def _cause(problem: ErrorDetails, location: Location) -> str:
    kind, given = problem["type"], problem["input"]
    if kind == "extra_forbidden":
        return _unknown_key(location)
    if kind == "missing":
        return "this key is required"
    if kind == "literal_error":
        valid = re.findall(r"'(\w+)'", problem["ctx"]["expected"])
        guess = nearest(str(given), valid)
        hint = f"did you mean {guess!r}? " if guess else ""
        return f"{given!r} is not known; {hint}Valid values: {', '.join(valid)}"
    if kind == "too_short":
        return f"needs at least {problem['ctx']['min_length']} item(s)"
    if kind in _EXPECTED:
        return f"expected {_EXPECTED[kind]}, not {given!r}"
    message = problem["msg"].removeprefix("Value error, ")
    return message if kind == "value_error" else f"{message.removeprefix('Input ')}, not {given!r}"


def _unknown_key(location: Location) -> str:
    model: type[BaseModel] = Config
    for part in location[:-1]:
        if isinstance(part, str):
            model = next(_models_in(model.model_fields[part].annotation))
    key = str(location[-1])
    if guess := nearest(key, model.model_fields):
        return f"unknown key; did you mean {guess!r}?"
    for section, field in Config.model_fields.items():
        if any(key in other.model_fields for other in _models_in(field.annotation)):
            return f"unknown key here; it belongs under {section!r}"
    if key in Config.model_fields:
        return "unknown key here; it belongs at the top level"
    return f"unknown key. Valid keys: {', '.join(model.model_fields)}"


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _depth(layer: Any, location: Location) -> int:
    """How much of the location this source holds."""
    for depth, part in enumerate(location):
        try:
            layer = layer[part]
        except (KeyError, IndexError, TypeError):
            return depth
    return len(location)


def _spell(location: Location) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return "".join(parts).removeprefix(".")
