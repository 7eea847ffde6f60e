"""Objects as JSON plus tensors, so that saving them needs no pickle."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from numbers import Integral
from typing import Any

from torch import Tensor

from posetorch.core.errors import InputError

KINDS: dict[str, type["Record"]] = {}
_signature: Callable[[type], inspect.Signature] = cache(inspect.signature)


class Record:
    """An object that is rebuilt by calling its class with its arguments.

    It keeps each constructor argument in an attribute of the same name. Our own records
    declare a `kind`, which stands for the class in a model file. An argument that
    defaults to None is an optional section: a file has it only where it is set.
    """

    def __init_subclass__(cls, kind: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if kind is not None:
            KINDS[kind] = cls

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, with those that it passes on to its base."""
        names = fields(type(self))
        if missing := [name for name in names if not hasattr(self, name)]:
            raise InputError(
                f"{type(self).__name__} cannot be saved: keep its argument"
                f" {missing[0]!r} in self.{missing[0]}"
            )
        return {name: getattr(self, name) for name in names}


def fields(record: type) -> dict[str, Any]:
    """The name and the default of each of a `Record` class's arguments."""
    found: dict[str, Any] = {}
    for cls in record.__mro__:
        if not issubclass(cls, Record) or "__init__" not in vars(cls):
            continue
        listed = list(_signature(cls).parameters.values())
        for parameter in listed:
            if parameter.kind is not parameter.VAR_KEYWORD:
                found.setdefault(parameter.name, parameter.default)
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in listed):
            break
    return found


def pack(
    value: Any,
    tensors: dict[str, Tensor],
    classes: set[type],
    path: str,
    shared: Sequence[Record] = (),
) -> Any:
    """Describe `value` as JSON, adding what it holds to `tensors` and `classes`.

    A record with the class and arguments of one in `shared` is only referred to.
    """

    def each(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        return {str(k): pack(v, tensors, classes, f"{path}/{k}", shared) for k, v in items}

    if isinstance(value, Tensor):
        tensors[path] = value
        return {"tensor": path}
    if isinstance(value, Record):
        cls: type = type(value)
        classes.add(cls)
        for index, own in enumerate(shared):
            if type(own) is cls and repr(own.arguments()) == repr(value.arguments()):
                return {"shared": index}
        given, defaults = value.arguments().items(), fields(cls)
        present = each((k, v) for k, v in given if v is not None or defaults[k] is not None)
        kind = next((kind for kind, own in KINDS.items() if own is cls), None)
        return ({"kind": kind} if kind else {"user_class": cls.__name__}) | {"fields": present}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Integral):  # NumPy's.
        return int(value)
    if isinstance(value, Mapping):
        # A key becomes part of a buffer's name, where it can have no dot.
        if all(isinstance(key, str) and not {".", "/"} & set(key) for key in value):
            return {"mapping": each(value.items())}
        return {"pairs": pack([list(pair) for pair in value.items()], tensors, classes, path)}
    if isinstance(value, Sequence):
        items = list(each(enumerate(value)).values())
        return {"tuple": items} if isinstance(value, tuple) else items
    raise InputError(
        f"{path}: cannot save a {type(value).__name__}; use tensors, numbers, text,"
        " lists, dicts or subclasses of posetorch.Record"
    )


def unpack(
    node: Any, tensors: Mapping[str, Any], classes: Iterable[type], shared: Sequence[Record] = ()
) -> Any:
    """Undo `pack`. Only our own records and those in `classes` are instantiated."""
    named = {cls.__name__: cls for cls in classes}

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [build(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            return tensors[node["tensor"]]
        if "shared" in node:
            return shared[node["shared"]]
        if "tuple" in node:
            return tuple(build(node["tuple"]))
        if "pairs" in node:
            return dict(build(node["pairs"]))
        if "mapping" in node:
            return {key: build(item) for key, item in node["mapping"].items()}
        return _class_of(node, named)(**build({"mapping": node["fields"]}))

    return build(node)


def _class_of(node: Mapping[str, Any], named: Mapping[str, type]) -> type:
    if "kind" not in node:
        if (name := node["user_class"]) not in named:
            raise InputError(
                f"the model needs the class {name}, which is not part of posetorch;"
                f" name it in load(path, classes=[{name}])"
            )
        return named[name]
    cls: type | None = KINDS.get(node["kind"])
    unknown = [node["kind"]] if cls is None else sorted(node["fields"].keys() - fields(cls).keys())
    if cls is None or unknown:
        raise InputError(
            f"the model has a section {unknown[0]!r} that is not part of posetorch as"
            " installed; upgrade posetorch"
        )
    return cls
