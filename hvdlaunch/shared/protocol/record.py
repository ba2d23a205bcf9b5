"""The base class of messages, and of the records inside them.

Python 3.6 has no dataclasses, and creating this many named tuples would slow every agent's start.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Dict, Tuple, Type, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda kind: kind


_Record = TypeVar("_Record", bound="Record")
TYPES: Dict[str, Type["Record"]] = {}


@dataclass_transform(frozen_default=True)
class Record:
    """A subclass declares its fields as a dataclass does, and mypy checks it as one."""

    if TYPE_CHECKING:
        _fields: ClassVar[Tuple[str, ...]]
    _fields = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._fields = tuple(dict.fromkeys([*cls._fields, *getattr(cls, "__annotations__", ())]))
        if TYPES.setdefault(cls.__name__, cls).__module__ != cls.__module__:
            raise TypeError(f"two records are named {cls.__name__}")

    def __init__(self, *values: Any, **named: Any) -> None:
        named.update(zip(self._fields, values))
        for name in self._fields:
            if name not in named and not hasattr(type(self), name):
                raise TypeError(f"{type(self).__name__} needs {name}")
            vars(self)[name] = named.pop(name) if name in named else getattr(self, name)
        if named or len(values) > len(self._fields):
            raise TypeError(f"{type(self).__name__} has only the fields {self._fields}")

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    def replace(self: _Record, **changes: Any) -> _Record:
        return type(self)(**{**vars(self), **changes})


class Message(Record):
    """A record that is sent by itself. It can carry bytes, in a field named `blob`."""
