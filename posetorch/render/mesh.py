"""`Mesh`: coloured triangles."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import limits
from posetorch.core.errors import InputError
from posetorch.core.records import Record
from posetorch.geometry.poses import as_tensor
from posetorch.render.texture import Texture

GRAY = 0.7  # Stands in for a colour that is not given.


class Mesh(Record, kind="mesh"):
    """A triangle mesh. Shading is smooth across faces that share vertices.

    Attributes:
        vertices: (V, 3) mm.
        faces: (F, 3) rows of `vertices`, counter-clockwise seen from outside.
        colors: (V, 3) RGB from 0 to 1; one colour serves all.
        closed: Whether the inside can never be seen, which halves the drawing.
        painted: Whether the colours are the part's own, and not a gray that stands in for
            them. By default, whether `colors` are given.
        texture: What is drawn in place of `colors`, or None. Without `colors`, they are
            sampled from it.
    """

    def __init__(
        self,
        vertices: Any,
        faces: Any,
        colors: Any = None,
        closed: bool = False,
        painted: bool | None = None,
        texture: Texture | None = None,
    ) -> None:
        self.vertices = as_tensor("vertices", vertices, torch.float32).cpu()
        self.faces = as_tensor("faces", faces, torch.int64).cpu()
        for name, rows in (("vertices", self.vertices), ("faces", self.faces)):
            if rows.shape[1:] != (3,) or not len(rows) or not rows.isfinite().all():
                raise InputError(f"{name}: expected finite (n, 3), got {rows.shape}")
        limits.within(len(self.faces), limits.FACES, "faces", "mesh")
        if self.faces.min() < 0 or self.faces.max() >= len(self.vertices):
            raise InputError("faces: one names a vertex that is not there")
        self.texture = texture
        if texture is not None and len(texture.uv) != len(self.vertices):
            raise InputError(f"texture: {len(texture.uv)} rows for {len(self.vertices)} vertices")
        if texture is not None and colors is None:
            colors = texture.colors()
        self.painted = colors is not None if painted is None else bool(painted)
        self.colors = as_tensor("colors", GRAY if colors is None else colors, torch.float32).cpu()
        if self.colors.shape not in ((), (3,), self.vertices.shape):
            raise InputError(f"colors: expected (V, 3), got {tuple(self.colors.shape)}")
        self.colors = self.colors.expand_as(self.vertices)
        self.closed = bool(closed)

    def __repr__(self) -> str:
        return f"Mesh({len(self.vertices)} vertices, {len(self.faces)} faces)"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mesh):
            return False
        pairs = zip(self.arguments().values(), other.arguments().values(), strict=True)
        return all(
            a.equal(b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a == b
            for a, b in pairs
        )

    def __hash__(self) -> int:
        return hash(repr(self))

    def replace(self, **changes: Any) -> "Mesh":
        """A copy with other values for some of the constructor's arguments.

        New `colors` take the place of a texture.
        """
        bare: dict[str, Any] = {"texture": None} if "colors" in changes else {}
        return Mesh(**self.arguments() | bare | changes)

    @cached_property
    def normals(self) -> Tensor:
        """(V, 3) unit normals, from the faces at each vertex weighted by area."""
        a, b, c = self.vertices[self.faces].unbind(dim=1)
        areas = torch.linalg.cross(b - a, c - a).repeat_interleave(3, dim=0)
        sums = torch.zeros_like(self.vertices).index_add_(0, self.faces.flatten(), areas)
        return functional.normalize(sums, dim=1)

    @cached_property
    def texel_density(self) -> Tensor:
        """(pictures,) the mean texels per mm of each picture in `texture`."""
        assert self.texture is not None
        return self.texture.density(self.vertices, self.faces)

    def moved(self, shift: Any = 0.0, rotation: Tensor | None = None) -> "Mesh":
        """A copy turned by `rotation` (3, 3), and then shifted."""
        turned = self.vertices if rotation is None else self.vertices @ rotation.T
        return self.replace(vertices=turned + as_tensor("shift", shift))

    @staticmethod
    def join(parts: Sequence["Mesh"]) -> "Mesh":
        """All the `parts` as one mesh."""
        starts = torch.tensor([0] + [len(p.vertices) for p in parts]).cumsum(0)
        texture = None
        if any(p.texture for p in parts):
            texture = Texture.join([p.texture or Texture.plain(p.colors) for p in parts])
        return Mesh(
            torch.cat([p.vertices for p in parts]),
            torch.cat([p.faces + start for p, start in zip(parts, starts, strict=False)]),
            torch.cat([p.colors for p in parts]),
            all(p.closed for p in parts),
            any(p.painted for p in parts),
            texture,
        )
