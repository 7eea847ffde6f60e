"""Running tensor functions as whole compiled graphs, one for each shape of their arguments."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from posetorch.core.constants import uploaded

T = TypeVar("T")


def each_tensor(change: Callable[..., Tensor], tree: T, *others: T) -> T:
    """`tree`, of dicts, tuples and named tuples, with `change` applied to each of its tensors.

    `change` also gets the tensors at the same place in the `others`.
    """
    if isinstance(tree, Tensor):
        return cast(T, change(tree, *others))
    if isinstance(tree, dict):
        trees: Any = (tree, *others)
        return cast(T, {key: each_tensor(change, *(t[key] for t in trees)) for key in tree})
    if not isinstance(tree, tuple):
        return tree
    fields = [each_tensor(change, *same) for same in zip(tree, *cast(Any, others), strict=True)]
    return cast(T, getattr(tree, "_make", tuple)(fields))


def _listed(tree: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    each_tensor(lambda tensor: tensors.append(tensor) or tensor, tree)  # type: ignore[func-returns-value]
    return tensors


def rows_of(tree: T, rows: list[int]) -> T:
    """Those `rows` of each tensor in a `tree`."""
    index = uploaded(rows, _listed(tree)[0], torch.int64)
    return each_tensor(lambda tensor: tensor[index], tree)


def fetched(tree: T) -> T:
    """`tree` on the CPU, after one wait for the device. Its integers must be small."""
    tensors = _listed(tree)
    if tensors[0].is_cpu:
        return tree
    packed = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    pieces = iter(packed.split([tensor.numel() for tensor in tensors]))
    return each_tensor(lambda tensor: next(pieces).view(tensor.shape).to(tensor.dtype), tree)


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _refilled(leaves: list[Any], spec: Any, tensors: Any) -> Any:
    """The tree of `leaves`, with `tensors` in the place of its own."""
    fresh = iter(tensors)
    return pytree.tree_unflatten([next(fresh) if leaf is Tensor else leaf for leaf in leaves], spec)


def _hollow(leaves: list[Any]) -> list[Any]:
    return [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]


class Graphs:
    """Compiles each function that it is asked to run, with `torch.compile`'s `options`.

    A function is first traced to plain operators. That fails if it waits for the device,
    and it makes the graph hold every constant that it reads, as a CUDA graph needs.
    Arguments that are not tensors must be hashable, and select the graph.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self._compiled: dict[Hashable, Callable[[list[Tensor]], Any]] = {}

    def __reduce__(self) -> Any:
        return Graphs, (self.options,)  # A copy has other tensors, so it compiles anew.

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(*arguments)`."""
        leaves, spec = pytree.tree_flatten(arguments)
        tensors, hollow = _tensors(leaves), _hollow(leaves)
        forms = tuple((t.shape, t.stride(), t.dtype, t.device) for t in tensors)
        if (run := self._compiled.get(key := (function, spec, tuple(hollow), forms))) is not None:
            return run(tensors)
        with warnings.catch_warnings():  # An FFT runs as it does uncompiled, which is as meant.
            warnings.filterwarnings("ignore", "Torchinductor does not support code generation")
            run = self._compile(lambda given: function(*_refilled(hollow, spec, given)), tensors)
            result = run(tensors)
        self._compiled[key] = run
        return result

    def _compile(self, call: Callable[[Any], Any], tensors: list[Tensor]) -> Any:
        from torch.fx.experimental.proxy_tensor import make_fx

        leaves, spec = pytree.tree_flatten(call(tensors))  # This also fills the caches.
        hollow, replayed = _hollow(leaves), tensors[0].is_cuda
        traced = make_fx(lambda *given: _tensors(pytree.tree_leaves(call(given))))(*tensors)
        options: dict[str, Any] = {"fullgraph": True, "dynamic": False} | self.options
        if replayed and not options.keys() & {"mode", "options", "backend"}:
            options["mode"] = "reduce-overhead"
        compiled = torch.compile(traced.forward, **options)

        def run(given: list[Tensor]) -> Any:
            results = compiled(*given)
            # The next replay of a CUDA graph writes over its results.
            return _refilled(hollow, spec, map(torch.clone, results) if replayed else results)

        return run
