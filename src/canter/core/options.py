"""Declares settings, and reads their values from flags, config files and keywords alike."""

import dataclasses
import inspect
import math
import numbers
import operator
import os
import re
import sys
import typing
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from canter.core.arguments import merged, read_argument, words_with_arguments
from canter.core.errors import UsageError
from canter.core.synonyms import setting_hint

_LIMITS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_LARGEST = {int: 2**64, float: sys.float_info.max}


def setting(default: Any, help: str, **limits: float) -> Any:
    """A field of a settings dataclass, with the `help` that `canter list` shows for its flag.

    The limits are `at_least`, `above`, `at_most` and `below`; `at_most=math.inf` lets a float be infinite.
    A subclass changes a default by declaring the field again with a plain value.
    """
    metadata = {"help": help, "limits": limits}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Option(NamedTuple):
    name: str
    type: Any
    default: Any
    help: str
    limits: Mapping[str, float]

    def read(self, value: Any) -> Any:
        """`value` as this option's type, from text or from a Python value."""
        kind = self.type
        if type(None) in typing.get_args(kind):  # X | None
            if value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null")):
                return None
            kind = typing.get_args(kind)[0]
        origin = typing.get_origin(kind)
        if origin is dict:
            return self._read_pairs(value)
        if origin is tuple:
            each = self._replace(type=typing.get_args(kind)[0])
            items = each._split(value) if isinstance(value, str) else value
            return tuple(map(each.read, items if _is_list(items) else [items]))
        if origin is Literal:
            choices = typing.get_args(kind)
            alike = [choice for choice in choices if str(choice).lower() == str(value).strip().lower()]
            if not alike:
                raise self._refusal(f"one of {', '.join(map(str, choices))}", value)
            return value if value in alike else alike[0]
        if kind is bool:
            if str(value).strip().lower() not in _WORDS:
                raise self._refusal("true or false", value)
            return _WORDS[str(value).strip().lower()]
        if kind is str:
            if isinstance(value, bool | list | dict) or value is None:
                raise self._refusal("text", value)
            return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if kind not in (int, float):
            raise UsageError(
                f"The setting {self.name} cannot be a {kind}. Declare it as an int, float, bool, str, "
                "Literal of strings or tuple[X, ...], or as one of those | None."
            )
        return self._read_number(value, kind)

    def _split(self, text: str) -> list[str]:
        """The items of a list, which may stand in brackets."""
        if self.type in (int, float):
            if re.search(r"\d,0\d", text):  # 1,024 is hardly 1 and 24.
                raise self._refusal("numbers without a comma inside them, such as 1024 512", text)
            text = re.sub(r"^\s*(?:\[(.*)\]|\((.*)\)|none)\s*$", r"\1\2", text, flags=re.IGNORECASE)
        if self.type is str and "(" in text:
            return words_with_arguments(text)
        return text.replace(",", " ").split()

    def _read_number(self, given: Any, kind: type) -> Any:
        value: Any = given
        if isinstance(given, str):
            if kind is int and re.fullmatch(r"\d{1,3}\.\d{3}", given.strip()):  # 100.000 may mean 100000.
                raise self._refusal("a whole number without a point, such as 1000 or 1e6", given)
            try:
                value = int(given) if given.strip().lstrip("+-").isdigit() else float(given)
            except ValueError:
                value = None
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or value != value:
            raise self._refusal("a whole number, such as 1000 or 1e6" if kind is int else "a number", given)
        if (
            typing.cast(float, abs(value)) > _LARGEST[kind]
            and not value == self.limits.get("at_most") == math.inf
        ):
            raise self._refusal(f"a number below {_LARGEST[kind]:.0e} in size", given)
        if kind is int and value % 1:
            raise self._refusal("a whole number", given)
        if not all(_LIMITS[word](value, limit) for word, limit in self.limits.items()):
            finite = {word: limit for word, limit in self.limits.items() if math.isfinite(limit)}
            limits = (f"{word.replace('_', ' ')} {limit:g}" for word, limit in finite.items())
            raise self._refusal(" and ".join(limits), given)
        return kind(value)

    def _read_pairs(self, value: Any) -> dict[str, Any]:
        if isinstance(value, Mapping):
            return dict(value)
        pairs: dict[str, Any] = {}
        for word in value if _is_list(value) else [value]:
            if (pair := read_argument(str(word))) is None:
                raise self._refusal("a list of KEY=VALUE", word)
            pairs = merged(pairs, pair)
        return pairs

    def _refusal(self, expected: str, value: Any) -> UsageError:
        expected += ", or none" * (type(None) in typing.get_args(self.type))
        return UsageError(f"{flag(self.name)} must be {expected}: got {str(value) or 'nothing'}.")


def options_of(settings: type) -> dict[str, Option]:
    """The options of a settings dataclass, by name."""
    described: dict[str, Any] = {}
    for ancestor in reversed(settings.__mro__[:-1]):
        if inspect.get_annotations(ancestor) and "__dataclass_fields__" not in vars(ancestor):
            raise UsageError(f"Put @dataclass(frozen=True, kw_only=True) above class {ancestor.__name__}.")
        fields = vars(ancestor).get("__dataclass_fields__", {})
        described |= {name: field.metadata for name, field in fields.items() if field.metadata}
    options, kinds = {}, typing.get_type_hints(settings)
    for field in dataclasses.fields(settings):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if default is dataclasses.MISSING:
            raise UsageError(f"The setting {field.name} of {settings.__name__} needs a default.")
        about = described.get(field.name, {"help": "", "limits": {}})
        options[field.name] = Option(field.name, kinds[field.name], default, **about)
    return options


def read_options(settings: type, values: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """`values` checked and converted. Their names may have dashes or underscores."""
    return read_values(options_of(settings), values, owner)


def read_values(options: Mapping[str, Option], values: Mapping[str, Any], owner: str) -> dict[str, Any]:
    result = {}
    for given, value in values.items():
        name = given.strip().replace("-", "_")
        if name not in options:
            hint = setting_hint(name, options)
            raise UsageError(
                f"{owner} has no setting {flag(name)}.{hint} `canter list {owner}` shows them all."
            )
        if name in result:
            raise UsageError(f"{flag(name)} is given twice. Keep one.")
        result[name] = options[name].read(value)
    return result


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1
