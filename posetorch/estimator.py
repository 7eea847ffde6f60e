"""What all estimators share: fitting in batches, devices, `found` and saving."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from posetorch.core import records
from posetorch.core.cores import share_cores
from posetorch.core.errors import InputError, number, whole
from posetorch.core.graphs import Graphs
from posetorch.core.precision import full_precision
from posetorch.data.frames import Frames, parse_boxes
from posetorch.data.views import Views
from posetorch.features.channels import Channel, parse_channels
from posetorch.geometry.poses import Poses
from posetorch.io.migration import migrated

Features = dict[str, Tensor]


class Estimator(nn.Module, records.Record):
    """Learns a part from `Views`, and gives its pose in new images.

    A subclass defines `reduce`, `solve` and `estimate`, and may define `plan`. What
    `solve` returns becomes `state`, whose tensors are the module's buffers.

    Args:
        min_score: A pose that scores under this is not found. 0 keeps every guess.
        seed: Fixes everything random.
    """

    batch_pixels = {"cpu": 2**22, "cuda": 2**26}  # noqa: RUF012
    _anchor: Tensor
    _state: Any
    _graphs: Graphs | None = None

    def __init__(self, *, min_score: float = 0.5, seed: int = 0) -> None:
        super().__init__()
        self.min_score = number("min_score", min_score, 0, 1)
        self.seed = whole("seed", seed, 0, 2**32)
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        self._classes: set[type] = set()
        self._adopt(None, {})

    def use_channels(self, channels: Any) -> list[Channel] | None:
        """Parse a `channels` argument. Those that are modules become submodules, in eval mode."""
        parsed = parse_channels(channels)
        for index, channel in enumerate(parsed or ()):
            if isinstance(channel, nn.Module):
                self.add_module(f"channel_{index}", channel.eval())
        return parsed

    @property
    def weighted_channels(self) -> list[Any]:
        """The channels that are modules. The state refers to these, and never to copies."""
        return [child for child in self.children() if isinstance(child, Channel)]

    def plan(self, views: Views) -> Any:
        """Check the views and decide what `reduce` and `solve` must agree on."""
        return None

    def reduce(self, frames: Frames, plan: Any) -> Features:
        """Turn a batch of training frames into small tensors, one row per frame."""
        raise NotImplementedError

    def solve(self, features: Features, views: Views, plan: Any) -> Any:
        """Compute the state from the features of all the views."""
        raise NotImplementedError

    def estimate(self, frames: Frames) -> Poses:
        """The best guess and its `score` for each frame, on the device or the host."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        """Where the model computes, and where its results are."""
        return self._anchor.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the model computes in."""
        return self._anchor.dtype

    @property
    def is_fitted(self) -> bool:
        """Whether there is a state."""
        return self._layout is not None

    @property
    def state(self) -> Any:
        """What `solve` returned, on the model's device."""
        if self._state is None:
            if not self.is_fitted:
                raise InputError(f"this {type(self).__name__} is not fitted; call fit")
            shared = self.weighted_channels
            self._state = records.unpack(self._layout, self._buffers, self._classes, shared)
        return self._state

    def remember(self, state: Any) -> None:
        """Make `state` the model's state."""
        tensors: dict[str, Tensor] = {}
        layout = records.pack(state, tensors, self._classes, "state", self.weighted_channels)
        self._adopt(layout, tensors)

    def _adopt(self, layout: Any, tensors: dict[str, Tensor]) -> None:
        for name in [name for name in self._buffers if name.startswith("state")]:
            del self._buffers[name]
        for name, tensor in tensors.items():
            dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
            with torch.inference_mode(False):  # So that gradients can pass through it.
                kept = tensor.detach().to(self.device, dtype).contiguous().clone()
            self.register_buffer(name, kept)
        self._layout = layout
        self._forget()

    def _forget(self) -> None:
        """Drop what was derived from the buffers, which have changed."""
        self._state = None
        if self._graphs is not None:
            self.compile(**self._graphs.options)

    def compile(self, **options: Any) -> None:
        """Run each stage of a prediction as one compiled graph, and on CUDA as a CUDA graph.

        The first call with each new shape of input compiles, which may take minutes. `options`
        go to `torch.compile`; `backend="cudagraphs"` skips the compiling.
        """
        self._graphs = Graphs(options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (dtype := fn(self._anchor).dtype) not in (torch.float32, torch.float64):
            raise InputError(
                f"{dtype}: its three digits cannot place a pixel or solve for a pose; a"
                f" {type(self).__name__} computes in float32 or float64"
            )
        self._forget()
        return super()._apply(fn, recurse)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(json.dumps(self._layout).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._layout = migrated(json.loads(bytes(state.tolist())))
        self._forget()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # The buffers' names and shapes are known only after a fit, so take them over.
        names = [name for name in state_dict if name.startswith(f"{prefix}state")]
        self._adopt(None, {n.removeprefix(prefix): state_dict[n] for n in names})
        records.pack(self, {}, self._classes, "model")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={v!r}" for k, v in self.arguments().items())

    def batches(
        self, views: Views, label: str, rows: Sequence[int] | None = None
    ) -> Iterator[Frames]:
        """The views in batches that suit the model's device."""
        device = self.device
        pixels = self.batch_pixels["cpu" if device.type == "cpu" else "cuda"]
        return views.batches(rows, pixels=pixels, device=device, label=label)

    def begin_fit(self, views: Views) -> Any:
        """Check that there is something to learn from, and return the plan."""
        if not isinstance(views, Views):
            raise InputError(f"fit: expected Views, got {type(views).__name__}; see read_views")
        if not len(views) or not views.poses.columns:
            raise InputError(f"fit: expected images with a pose column, got {views}")
        with self.computing():
            return self.plan(views)

    @contextmanager
    def computing(self, mode: Any = torch.no_grad) -> Iterator[None]:
        """Around the model's work: an autograd `mode`, and the precision of its dtype."""
        share_cores()
        with mode(), full_precision(self.device):
            yield

    def fit(self, views: Views) -> Self:
        """Learn the part. If this fails, the model stays as it was."""
        plan = self.begin_fit(views)
        with self.computing():
            parts = (self.reduce(frames, plan) for frames in self.batches(views, "fitting"))
            self.remember(self.solve(join(parts), views, plan))
        return self

    def check_camera(self, camera: Any) -> None:
        """Raise if a `camera` was given that the fitted model could do nothing with."""
        if camera is not None:
            raise InputError(
                f"camera: {type(self).__name__}.predict gives no metric pose; a camera"
                " applies to Localizer.predict and to GraspPipeline.grasp"
            )

    def inputs(self, images: Any, depth: Any, camera: Any, bgr: bool) -> Views:
        """The arguments of `predict` as `Views`."""
        self.check_camera(camera)
        if not isinstance(images, Views):
            views = Views(images, depth=depth, camera=camera, bgr=bgr)
        elif depth is not None or bgr:
            raise InputError("depth and bgr belong to the Views; give them to Views()")
        else:
            views = images if camera is None else images.calibrated()
        if not len(views):
            raise InputError("images: expected at least one image, got none")
        return views

    def collect(self, views: Views, estimate: Callable[..., Poses], boxes: Any = None) -> Poses:
        """Run `estimate` on every batch, with its `boxes=` if any, and mark what is found."""
        parsed = None if boxes is None else parse_boxes(boxes, len(views))
        with self.computing(torch.inference_mode):
            parts = [
                estimate(f) if parsed is None else estimate(f, boxes=parsed[list(f.rows)])
                for f in self.batches(views, "predicting")
            ]
        return Poses.cat(parts).judged(self.min_score).to(self.device)

    def collect_instances(self, views: Views, find: Callable[[Frames], Iterable[Poses]]) -> Poses:
        """`find` each frame's poses, and keep the rows that are found, best first."""
        parts = []
        with self.computing(torch.inference_mode):
            for frames in self.batches(views, "detecting"):
                for row, poses in zip(frames.rows, find(frames), strict=True):
                    index = torch.full((len(poses),), row, device=self.device)
                    parts.append(poses.replace(image_index=index))
        poses = Poses.cat(parts).judged(self.min_score)
        poses = poses[poses.column("found")]
        return poses[poses.column("score").argsort(descending=True, stable=True)]

    def predict(
        self, images: Any, depth: Any = None, camera: Any = None, *, bgr: bool = False
    ) -> Poses:
        """The part's pose in each image.

        Args:
            images: Tensors, arrays, Pillow images, paths, a list of these, or `Views`.
            depth: (N, H, W) mm along z.
            camera: Intrinsics, for the estimators that give a metric pose.
            bgr: Whether colour comes in OpenCV's order.
        """
        return self.collect(self.inputs(images, depth, camera, bgr), self.estimate)

    def forward(self, *args: Any, **kwargs: Any) -> Poses:
        """The same as `predict`."""
        return self.predict(*args, **kwargs)

    def save(self, path: str | Path) -> None:
        """Write the arguments and the state to one safetensors file, atomically."""
        from posetorch.io.weights import write_weights

        tensors: dict[str, Tensor] = {}
        write_weights(path, self.described(tensors), tensors)

    def described(self, tensors: dict[str, Tensor], prefix: str = "") -> dict[str, Any]:
        """The arguments and the state as JSON. What they hold is added to `tensors`."""
        weights = [channel.state_dict() for channel in self.weighted_channels]
        packed = records.pack(weights, tensors, set(), f"{prefix}channels")
        return ({"channels": packed} if weights else {}) | {
            "estimator": records.pack(self, tensors, set(), f"{prefix}model"),
            "state": records.pack(self.state, tensors, set(), f"{prefix}state"),
        }


def join(parts: Iterable[Features]) -> Features:
    """The rows of all `parts`, in order."""
    listed = list(parts)
    return {name: torch.cat([p.pop(name) for p in listed]) for name in list(listed[0])}
