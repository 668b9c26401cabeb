"""What a command's schema says about a dotted key."""

import dataclasses
import functools
import types
import typing
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ValueType:
    """This is the type of one setting, or of a section of settings."""

    annotation: Any

    @functools.cached_property
    def members(self) -> list[Any]:
        """These are the types that it allows, and their marks: `Count | None` gives int, Ge(1) and NoneType."""
        return _members(self.annotation)

    @property
    def is_optional(self) -> bool:
        return type(None) in self.members

    @property
    def is_text(self) -> bool:
        """Text is a free string, or a list of them. A choice among fixed words is not text."""
        return str in self.members or (self.item is not None and self.item.is_text)

    @property
    def is_section(self) -> bool:
        return self.fields is not None

    @property
    def has_open_keys(self) -> bool:
        """The user names the keys of such a section, as in `phases.NAME`."""
        return self._argument_of(dict) is not None

    @property
    def is_untyped(self) -> bool:
        return Any in self.members

    @property
    def item(self) -> "ValueType | None":
        return self._argument_of(list) or self._argument_of(tuple)

    @functools.cached_property
    def fields(self) -> dict[str, Any] | None:
        for member in self.members:
            if isinstance(member, type) and dataclasses.is_dataclass(member):
                return _fields_of(member)
        return None

    def child(self, name: str) -> "ValueType | None":
        if self.fields is not None:
            return ValueType(self.fields[name]) if name in self.fields else None
        if not name:
            return None
        return self if self.is_untyped else self._argument_of(dict)

    def _argument_of(self, container: type) -> "ValueType | None":
        """Return the type of what a list, tuple or dict holds."""
        for member in self.members:
            if typing.get_origin(member) is container:
                return ValueType(typing.get_args(member)[1 if container is dict else 0])
        return None


@functools.lru_cache(maxsize=4096)
def type_of(schema: type, key: str) -> ValueType | None:
    """Return the type at a dotted key, or None if the schema has nothing there."""
    section, dot, name = key.rpartition(".")
    parent = type_of(schema, section) if dot else ValueType(schema)
    return parent.child(name) if parent else None


@functools.cache
def _fields_of(section: type) -> dict[str, Any]:
    return typing.get_type_hints(section, include_extras=True)


def _members(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) in (typing.Annotated, typing.Union, types.UnionType):
        return [member for part in typing.get_args(annotation) for member in _members(part)]
    return [annotation]
