"""Objects as JSON plus tensors, so that saving them needs no pickle."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from posetorch.core.errors import InputError

_OWN: dict[str, type] = {}


class Record:
    """An object that is rebuilt by calling its class with its arguments.

    It keeps each constructor argument in an attribute of the same name. The names
    of our own subclasses and of their arguments are part of the model file format.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("posetorch."):
            _OWN[cls.__name__] = cls

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, with those that it passes on to its base."""
        names: list[str] = []
        for cls in type(self).__mro__:
            if not issubclass(cls, Record) or "__init__" not in vars(cls):
                continue
            listed = list(inspect.signature(cls).parameters.values())
            names += [p.name for p in listed if p.kind is not p.VAR_KEYWORD]
            if all(p.kind is not p.VAR_KEYWORD for p in listed):
                break
        if missing := [name for name in names if not hasattr(self, name)]:
            raise InputError(
                f"{type(self).__name__} cannot be saved: keep its argument"
                f" {missing[0]!r} in self.{missing[0]}"
            )
        return {name: getattr(self, name) for name in names}


def pack(value: Any, tensors: dict[str, Tensor], classes: set[type], path: str) -> Any:
    """Describe `value` as JSON, adding what it holds to `tensors` and `classes`."""

    def each(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        return {str(k): pack(v, tensors, classes, f"{path}/{k}") for k, v in items}

    if isinstance(value, Tensor):
        tensors[path] = value
        return {"tensor": path}
    if isinstance(value, Record):
        cls = type(value)
        classes.add(cls)
        origin = "class" if _OWN.get(cls.__name__) is cls else "user_class"
        return {origin: cls.__name__, "arguments": each(value.arguments().items())}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {"mapping": each(value.items())}
    if isinstance(value, Sequence):
        items = list(each(enumerate(value)).values())
        return {"tuple": items} if isinstance(value, tuple) else items
    raise InputError(
        f"{path}: cannot save a {type(value).__name__}; use tensors, numbers, text,"
        " lists, dicts or subclasses of posetorch.Record"
    )


def unpack(node: Any, tensors: Mapping[str, Any], classes: Iterable[type]) -> Any:
    """Undo `pack`. Only our own records and those in `classes` are instantiated."""
    known = {"class": _OWN, "user_class": {cls.__name__: cls for cls in classes}}

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [build(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            return tensors[node["tensor"]]
        if "tuple" in node:
            return tuple(build(node["tuple"]))
        if "mapping" in node:
            return {key: build(item) for key, item in node["mapping"].items()}
        origin = "class" if "class" in node else "user_class"
        if (name := node[origin]) not in known[origin]:
            raise InputError(
                f"the model needs the class {name}, which is not part of posetorch;"
                f" name it in load(path, classes=[{name}])"
            )
        return known[origin][name](**build({"mapping": node["arguments"]}))

    return build(node)
