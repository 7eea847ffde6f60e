"""CUDA graphs: a function's kernel launches are recorded once, and replayed as one."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from posetorch.core import constants

Function = Callable[..., Sequence[Tensor]]
_lock = threading.Lock()


class _Studio:
    """Where the graphs for one stream are recorded. They take turns, so they share memory."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = torch.cuda.Stream(stream.device)
        self.graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()


_studio = cache(_Studio)


@contextmanager
def _recordable() -> Iterator[None]:
    """Without MAGMA, which waits for the device, and the collector, which may free a graph."""
    library, collecting = torch.backends.cuda.preferred_linalg_library(), gc.isenabled()
    torch.backends.cuda.preferred_linalg_library("cusolver")
    gc.disable()
    try:
        yield
    finally:
        torch.backends.cuda.preferred_linalg_library(library)
        if collecting:
            gc.enable()


class Replay:
    """A `function` of tensors like those `given`, on the current stream. It must not wait."""

    def __init__(self, function: Function, given: Sequence[Tensor]) -> None:
        stream = torch.cuda.current_stream(given[0].device)
        studio, self._graph = _studio(stream), torch.cuda.CUDAGraph()
        self._inputs = [tensor.clone() for tensor in given]
        studio.stream.wait_stream(stream)
        with _lock, _recordable(), torch.cuda.stream(studio.stream):
            function(*self._inputs)  # Libraries set themselves up for each stream.
            self._reads = function, constants.alive()  # The graph has only their addresses.
            sharers = list(studio.graphs)
            pool = sharers[0].pool() if sharers else None
            with torch.inference_mode(False):  # It makes tensors that all later graphs write to.
                self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._outputs = function(*self._inputs)
            finally:
                self._graph.capture_end()
            studio.graphs.add(self._graph)
        stream.wait_stream(studio.stream)

    def __call__(self, *given: Tensor) -> list[Tensor]:
        """Copies of the results, since the next replay of any graph may write over them."""
        with _lock, torch.cuda.device(given[0].device):
            with torch.inference_mode():
                for kept, tensor in zip(self._inputs, given, strict=True):
                    kept.copy_(tensor)
                self._graph.replay()
            return [tensor.clone() for tensor in self._outputs]
