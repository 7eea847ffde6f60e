"""The views, and the assumptions, that a mesh or a single picture teaches a part by."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from posetorch.core import quantizing
from posetorch.core.errors import InputError, interval, positive
from posetorch.data.views import Views
from posetorch.geometry.camera import Camera
from posetorch.localizer.features.planes import Extractor
from posetorch.localizer.model.part import Part, Reach
from posetorch.localizer.model.shape import DRAWN_FACES, MOST_FACES, make_shape
from posetorch.localizer.model.surface import simplified
from posetorch.localizer.sizes import AROUND_TAUGHT
from posetorch.localizer.tuning import Confidence, Ranking, Tuning
from posetorch.render.cad import extent, read_mesh
from posetorch.render.mesh import Mesh
from posetorch.render.views import render_views

_RADII = (18.0, 36.0)  # Pixels: the part is drawn as the camera sees it, but within these.
_USUAL_SPAN = 1 / 3  # Of the frame's short side, for the perspective of a part at any distance.
_VIEWS, _LEAST_VIEWS = 1100, 200  # For the whole sphere: two for each kernel. And for any range.
_PLAIN = 0.02  # Colours that deviate less are a material's name, more than the part's look.
_UNTAUGHT = 2.0  # `Confidence.untaught` for a part whose sides differ only in shape.
_FREE_DRIFT = 30.0  # In units of noise: any brightness and any hue.


def mesh_views(
    source: Any, camera: Any, distance: Any, units: str | None, **options: Any
) -> tuple[Views, Reach | None]:
    """The views that `Localizer.from_mesh` learns from, and where it will search."""
    mesh = read_mesh(source, units)
    if camera is None:
        if distance is not None:
            raise InputError("distance: needs a camera")
        return _rendered(mesh, MOST_FACES, **options), None
    lens = Camera.of(camera)
    if distance is not None and not isinstance(distance, Sequence):
        away = positive("distance", distance)
        reach = Reach(lens, (away / AROUND_TAUGHT[1], away / AROUND_TAUGHT[0]))
        return _rendered(mesh, MOST_FACES, camera=lens, distance=away, **options), reach
    options.setdefault("count", _count(options))
    middle = mesh.vertices.amin(dim=0) + extent(mesh) / 2
    radius, distances = float((mesh.vertices - middle).norm(dim=1).max()), None
    if distance is None:
        side = min(lens.size or (2 * lens.matrix[:2, 2]).tolist())
        away, pixels = 2 * radius * lens.focal / max(_USUAL_SPAN * side, 2 * _RADII[1]), _RADII[1]
        away = max(away, 3 * radius)
    else:
        distances = interval("distance", distance, 0)
        if distances[0] < 1.2 * radius or lens.focal * radius / distances[0] < 4:
            raise InputError(
                f"distance: {distances[0]:g} mm does not suit a part {2 * radius:.3g} mm across;"
                " give it in mm, and check the mesh's units"
            )
        away = (distances[0] * distances[1]) ** 0.5
        pixels = min(max(lens.focal * radius / away, _RADII[0]), _RADII[1])
    focal = pixels * away / radius
    virtual = Camera([[focal, 0, 0], [0, focal, 0], [0, 0, 1]])
    return _rendered(mesh, DRAWN_FACES, camera=virtual, distance=away, **options), Reach(
        lens, distances
    )


def _rendered(mesh: Mesh, faces: int, **options: Any) -> Views:
    """`render_views`, drawn with about that many `faces`. A texture needs its own faces."""
    textured = mesh.texture is not None and len(mesh.faces) < 8 * MOST_FACES
    views = render_views(mesh if textured else simplified(mesh, faces), **options)
    views.mesh = mesh
    return views


def _count(options: dict[str, Any]) -> int:
    """How many views the ranges among `render_views`' `options` need."""
    low, high = map(math.radians, interval("pitch", options.get("pitch", (-90, 90)), -90, 90))
    left, right = interval("yaw", options.get("yaw", (-180, 180)), -360, 360)
    share = (math.sin(high) - math.sin(low)) / 2 * (right - left) / 360
    return max(_LEAST_VIEWS, round(_VIEWS * share**0.5))


def with_mesh(part: Part, views: Views) -> Part:
    """The `part` with the shape of the mesh that its `views` show."""
    placement, mesh = part.placement, views.mesh
    pivot, distance = torch.zeros(3), None
    if placement.pixels_per_mm is not None and placement.focal is not None:
        distance = placement.focal / placement.pixels_per_mm
        if placement.pivot is not None:
            pivot = placement.pivot.cpu().float() / placement.pixels_per_mm
    shape = make_shape(mesh, placement.up, pivot, distance)
    return replace(part, shape=shape, tuning=tuning_for(mesh))


def compact(part: Part) -> Part:
    """The `part` with its large tables rounded to bytes or to float16, for a small file.

    That adds about 1% to a feature's variance, and moves an edge by at most 1/2000 of the radius.
    """

    def rounded(record: Any, *, halves: Sequence[str] = (), coded: Sequence[str] = ()) -> Any:
        tables = {n: t for n in (*halves, *coded) if (t := getattr(record, n, None)) is not None}
        changes = {
            name: quantizing.rounded(table) if name in coded else table.half().to(table)
            for name, table in tables.items()
        }
        return record and replace(record, **changes)

    levels = [
        replace(
            rounded(level, halves=["alpha", "relative_depth"]),
            density=rounded(level.density, halves=["factors"], coded=["coefficients"]),
        )
        for level in part.levels
    ]
    shape = rounded(part.shape, halves=["edges"])
    templates = rounded(part.templates, coded=["mixes", "kernels"])
    return replace(part, levels=levels, shape=shape, templates=templates)


def tuning_for(mesh: Mesh) -> Tuning:
    """The constants for a part that is taught from this `mesh`."""
    if not is_plain(mesh):
        return Tuning()
    return Tuning(ranking=Ranking(shift_weight=0.0), confidence=Confidence(untaught=_UNTAUGHT))


def is_plain(mesh: Mesh) -> bool:
    """Whether the mesh has no colour or only one, which the real part need not have."""
    return not mesh.painted or float(mesh.colors.std(dim=0).max()) < _PLAIN


def of_any_color(extractor: Extractor) -> Extractor:
    """The `extractor` for a part that may be painted any one colour."""
    planes = [replace(p, drift=_FREE_DRIFT) if p.drift else p for p in extractor.planes]
    return replace(extractor, planes=planes)
