"""Views whose depth comes from the views beside them."""

from collections import defaultdict

import torch
from torch import Tensor

from posetorch.core.errors import InputError, whole
from posetorch.core.progress import track
from posetorch.data.frames import to_float
from posetorch.data.views import Views
from posetorch.depth.triangulation import weighted_depth
from posetorch.geometry import perspective

_NEAREST, _FURTHEST = 0.5, 21.0  # Degrees between the directions of two neighbours.
_PLAIN = 0.025  # Of the brightest pixel: a background that strays less shows only noise.
_MARGIN = 12  # Pixels around what is not plain, for the filters' windows and the parallax.


def choose_neighbors(views: Views, count: int) -> Tensor:
    """(N, count) each view's nearest others, those under the same light first.

    Views of different splits never meet, so no test image reaches a training view.
    """
    rotation = views.poses.rotation
    if rotation is None or not {"pitch", "yaw"} & views.poses.columns.keys():
        raise InputError("depth from neighbours needs views labelled with pitch or yaw")
    ahead, same = rotation[:, 2].double(), [None] * len(views)
    lights = views.labels.get("light", same)
    codes = {label: code for code, label in enumerate(dict.fromkeys(lights))}
    light = torch.tensor([codes[label] for label in lights])
    splits = defaultdict(list)
    for row, split in enumerate(views.labels.get("split", same)):
        splits[split].append(row)
    chosen = torch.empty(len(views), count, dtype=torch.int64)
    for members in map(torch.tensor, splits.values()):
        for rows in members.split(1024):
            apart = (ahead[rows] @ ahead[members].T).clamp(-1, 1).acos().rad2deg()
            usable = (apart >= _NEAREST) & (apart <= _FURTHEST)
            fewest, worst = usable.sum(dim=1).min(dim=0)
            if fewest < count:
                raise InputError(
                    f"{views.names[int(rows[worst])]}: needs {count} neighbours, and its"
                    f" split has {fewest} from {_NEAREST:g} to {_FURTHEST:g} degrees away"
                )
            cost = apart.round(decimals=3) + 100 * (light[rows, None] != light[members])
            order = cost.where(usable, torch.inf).argsort(dim=1, stable=True)
            chosen[rows] = members[order[:, :count]]
    return chosen


def relative_motion(views: Views, others: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, n, 4, 4) from each view's frame to those of its `others` (N, n)."""
    rotation, middle = views.poses.rotation, [(side - 1) / 2 for side in size[::-1]]
    assert rotation is not None
    place = [views.poses.column(n, m) - m for n, m in zip("xy", middle, strict=True)]
    origin = torch.stack([*place, torch.zeros_like(place[0])], dim=1)
    frames = perspective.transform(rotation.double(), origin.double())
    return frames[others] @ frames.inverse()[:, None]


def _busy_boxes(images: Tensor) -> tuple[Tensor, Tensor]:
    """The corners (N, 2) and sizes (N, 2), as x and y, of all but each image's plain background."""
    size, ends = torch.tensor(images.shape[:1:-1]), []
    for image in images:
        pixels = to_float(image[:3].cpu())
        background = pixels[:, :1].median(dim=2, keepdim=True).values
        busy = (pixels - background).abs().amax(dim=0) > _PLAIN * pixels.max()
        lines = [busy.any(dim=axis).nonzero()[:, 0] for axis in (0, 1)]
        ends.append([[int(line[i]) if len(line) else 0 for line in lines] for i in (0, -1)])
    first, last = torch.tensor(ends).unbind(dim=1)
    first, last = (first - _MARGIN).clamp_min(0), (last + 1 + _MARGIN).minimum(size)
    return first, last - first


def depth_from_neighbors(
    views: Views, neighbors: int = 4, *, device: torch.device | str = "cpu"
) -> Views:
    """The views with Pösl's weighted depth, from their `neighbors` nearest views.

    The poses give only the motion between views, as a robot arm would report it. The
    depth is a signed appearance channel, in pixels: 0 is a value, not a hole. A plain
    background has nothing reliable, so its depth is 0 without being computed.
    """
    others = choose_neighbors(views, whole("neighbors", neighbors))
    images = views.images
    if not isinstance(images, Tensor):
        raise InputError("depth from neighbours needs images of one size and kind")
    size = (images.shape[2], images.shape[3])
    transforms, (corners, sizes) = relative_motion(views, others, size), _busy_boxes(images)
    budget = 2**18 if torch.device(device).type == "cpu" else 2**24
    step = max(1, budget // (neighbors * size[0] * size[1]))
    depth = torch.zeros(len(views), *size)
    for rows in track(torch.arange(len(views)).split(step), len(views), "depth", len):
        group = torch.cat([rows[:, None], others[rows]], dim=1)
        box = sizes[group].amax(dim=(0, 1))
        room = torch.tensor(size[::-1]) - box
        starts = (corners[group] - (box - sizes[group]) // 2).clamp_min(0).minimum(room)
        (width, height), places = box.tolist(), starts.flatten(0, 1).tolist()
        pairs = zip(group.flatten().tolist(), places, strict=True)
        crops = torch.stack([images[i, :3, y : y + height, x : x + width] for i, (x, y) in pairs])
        crops = to_float(crops.to(device)).unflatten(0, group.shape)
        shifts = torch.eye(4).double().repeat(*group.shape, 1, 1)  # From a crop's middle.
        shifts[..., :2, 3] = starts - room / 2
        motions = shifts[:, 1:].inverse() @ transforms[rows] @ shifts[:, :1]
        maps = weighted_depth(crops[:, 0], crops[:, 1:], motions)[0].cpu()
        for row, (x, y), own in zip(rows.tolist(), starts[:, 0].tolist(), maps, strict=True):
            depth[row, y : y + height, x : x + width] = own
    return views.with_depth(depth, "neighbors")
