"""`PartSet`: several parts that are searched for together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from posetorch.core.errors import InputError, choice, whole
from posetorch.data.views import Views
from posetorch.geometry.poses import Poses
from posetorch.io.weights import write_weights
from posetorch.localizer.detection import detect_all
from posetorch.localizer.estimator import Localizer


class PartSet(nn.Module):
    """Fitted `Localizer`s by name, which share a frame's features and compete for its pixels.

    It holds the models themselves, so a change to one, such as its `min_score`, counts here.
    """

    def __init__(self, parts: Mapping[str, Localizer]) -> None:
        super().__init__()
        if not isinstance(parts, Mapping) or not parts:
            raise InputError("PartSet: expected a dict of fitted Localizers by name")
        self.names: list[str] = []
        self.models = nn.ModuleList()
        for name, model in parts.items():
            self.add(name, model)

    @property
    def parts(self) -> dict[str, Any]:
        """The models by name, in the order of `Poses.part`."""
        return dict(zip(self.names, self.models, strict=True))

    def add(self, name: str, model: Localizer) -> None:
        """Add a part, which moves to the others' device. They stay as they are."""
        if not isinstance(name, str) or not name or name in self.names:
            raise InputError(f"PartSet: expected a name that is text and new, got {name!r}")
        if not isinstance(model, Localizer) or not model.is_fitted:
            raise InputError(f"PartSet: {name} is not a fitted Localizer")
        self.models.append(model.to(self[self.names[0]].device) if self.names else model)
        self.names.append(name)

    def __getitem__(self, name: str) -> Any:
        return self.models[self.names.index(choice("part", name, self.names))]

    def __len__(self) -> int:
        return len(self.names)

    def counts_of(self, counts: int | Mapping[str, int | None] | None) -> list[int | None]:
        """The most instances of each part. One that a dict leaves out has no limit."""
        if not isinstance(counts, Mapping):
            return [None if counts is None else whole("counts", counts)] * len(self)
        for name in counts:
            choice("counts", name, self.names)
        given = ((name, counts.get(name)) for name in self.names)
        return [None if n is None else whole(f"counts[{name!r}]", n, 0) for name, n in given]

    def inputs(self, images: Any, depth: Any, camera: Any, bgr: bool) -> Views:
        """The arguments of `detect` as `Views` that suit every part."""
        first, *others = self.parts.values()
        views = first.inputs(images, depth, camera, bgr)
        for model in others:
            model.inputs(views, None, camera, False)
        return views

    def detect(
        self,
        images: Any,
        depth: Any = None,
        camera: Any = None,
        *,
        counts: int | Mapping[str, int | None] | None = None,
        overlap: float | None = None,
        bgr: bool = False,
    ) -> Poses:
        """As `Localizer.detect`, with each row's `part`. `counts` may be a dict by name."""
        views, models = self.inputs(images, depth, camera, bgr), list(self.parts.values())
        return detect_all(models, views, camera, self.counts_of(counts), overlap)

    def forward(self, *args: Any, **kwargs: Any) -> Poses:
        """The same as `detect`."""
        return self.detect(*args, **kwargs)

    def compile(self, **options: Any) -> None:
        """`Localizer.compile` for each part."""
        for model in self.models:
            model.compile(**options)

    def save(self, path: str | Path) -> None:
        """Write all the parts to one safetensors file, atomically."""
        tensors: dict[str, Tensor] = {}
        parts = [
            {"name": name} | model.described(tensors, f"{index}/")
            for index, (name, model) in enumerate(self.parts.items())
        ]
        write_weights(path, {"parts": parts}, tensors)
