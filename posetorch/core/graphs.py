"""Running tensor functions as whole graphs, one for each shape of their arguments."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from posetorch.core import trees
from posetorch.core.replay import Function, Replay

REPLAY_ONLY = {"backend": "cudagraphs"}
_WITHOUT_REPLAYS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_KEPT = 128  # Graphs. A tracker needs one for each size of its part.
_REPLAYED_BYTES = 2**25  # With more input, a GPU takes longer over the work than over its launches.


class Graphs:
    """Compiles each function that it is asked to run, with `torch.compile`'s `options`.

    On CUDA, a function that comes again with arguments of the same form is replayed as a CUDA
    graph. With `backend="cudagraphs"` that is all, and nothing is compiled.
    Arguments that are not tensors must be hashable, and select the graph.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        compiles = options.get("backend") != REPLAY_ONLY["backend"]
        self.options, self._replays = options, Graphs(REPLAY_ONLY) if compiles else None
        self._slot = lru_cache(_KEPT)(lambda *_: _Graph(options if compiles else None))

    @property
    def replays(self) -> "Graphs":
        """Those for work that is too slight or too varied to repay compiling."""
        return self._replays or self

    def __reduce__(self) -> Any:
        return Graphs, (self.options,)  # A copy has other tensors, so it compiles anew.

    def __call__[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(*arguments)`."""
        tensors: list[Tensor] = []
        form: Hashable = trees.form(arguments, tensors)
        stream = torch.cuda.current_stream(tensors[0].device) if tensors[0].is_cuda else None
        return self._slot(function, form, stream)(function, arguments, tensors)


class _Graph:
    """One function, for one form of its arguments; compiled if there are `options`."""

    def __init__(self, options: dict[str, Any] | None) -> None:
        self._options, self._run = options, None
        self._hollow: Any = None

    def __call__[T](self, function: Callable[..., T], arguments: Any, tensors: list[Tensor]) -> T:
        if self._hollow is None:  # This also fills the caches of constants.
            result = function(*arguments)
            self._hollow = _hollow(result)
            if self._options is None:
                return result
        if self._run is None:
            self._run = self._prepared(function, _hollow(arguments), tensors)
        return trees.refilled(self._hollow, self._run(*tensors))

    def _prepared(self, function: Any, hollow: Any, tensors: list[Tensor]) -> Any:
        def flat(*given: Tensor) -> Sequence[Tensor]:
            return trees.listed(function(*trees.refilled(hollow, given)))

        run: Function = flat
        replayed = tensors[0].is_cuda and sum(t.nbytes for t in tensors) <= _REPLAYED_BYTES
        if self._options is not None:
            given = [tensor.clone() for tensor in tensors] if replayed else tensors
            run = _compiled(flat, given, self._options)
        return Replay(run, tensors) if replayed else run


def _hollow[T](tree: T) -> T:
    """`tree` without the memory of its tensors."""
    return trees.each_tensor(lambda _: torch.empty(0), tree)


def _compiled(function: Function, given: list[Tensor], options: dict[str, Any]) -> Function:
    """It is first traced to plain operators, which fails if it waits for the device."""
    from torch.fx.experimental.proxy_tensor import make_fx

    options = {"fullgraph": True, "dynamic": False} | options
    if "mode" in options:
        options["mode"] = _WITHOUT_REPLAYS.get(options["mode"], options["mode"])
    compiled = torch.compile(make_fx(function)(*given).forward, **options)
    with warnings.catch_warnings():  # An FFT runs as it does uncompiled, which is as meant.
        warnings.filterwarnings("ignore", "Torchinductor does not support code generation")
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
        compiled(*given)
    return compiled
