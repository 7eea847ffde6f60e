"""Where a data set of the BOP benchmark keeps its images, cameras, targets and meshes."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from posetorch.core import limits
from posetorch.core.errors import InputError
from posetorch.data.views import Views
from posetorch.geometry.camera import Camera
from posetorch.io.images import list_images

LEAST_VISIBLE = 0.1  # BOP's targets show at least this share of themselves.
DEFAULT_SENSOR = "primesense"  # The toolkit's, for the sets that were taken with several.


def scenes_in(folder: Path) -> list[Path]:
    """The scene folders of a BOP split, or `folder` itself if it is one."""
    found = [*folder.glob("scene_camera.json"), *sorted(folder.glob("*/scene_camera.json"))]
    return [file.parent for file in found]


def read_json(path: Path) -> Any:
    """One of the data set's JSON files."""
    file = limits.readable(path, limits.TABLE_BYTES)
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error


@contextmanager
def parsing(source: Path) -> Iterator[None]:
    """Around the use of what `source` holds: a missing or odd entry is bad input."""
    try:
        yield
    except InputError:
        raise
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{source}: not in BOP's layout ({error!r})") from error


def camera_of(cam_K: list[float]) -> Camera:
    """The camera of a row-major matrix."""
    return Camera([cam_K[:3], cam_K[3:6], cam_K[6:]])


@dataclass
class Frame:
    """One image of a scene.

    Attributes:
        instances: Its entries of `scene_gt.json` and `scene_gt_info.json`, each with its
            `mask` file and whether it is a `target`. None without ground truth.
        counts: How many instances to find, by object id. None if nothing says.
    """

    scene_id: int
    im_id: int
    image: Path
    depth: Path | None
    depth_scale: float
    cam_K: list[float]
    instances: list[dict[str, Any]] | None
    counts: dict[int, int] | None

    def views(self) -> Views:
        """The image with its depth and camera, as one row."""
        return Views(
            self.image,
            depth=self.depth,
            depth_scale=self.depth_scale,
            camera=camera_of(self.cam_K),
            names=["/".join(self.image.parts[-3:])],
        )


def _by_id(folder: Path) -> dict[int, Path]:
    files = list_images(folder) if folder.is_dir() else []
    return {int(file.stem): file for file in files if file.stem.isdecimal()}


def _mark_targets(instances: list[dict[str, Any]], counts: dict[int, int] | None) -> dict[int, int]:
    """Set `target` on the `counts` most visible instances, or else on all that show."""
    marked: dict[int, int] = {}
    for instance in sorted(instances, key=lambda i: -i.get("visib_fract", 1.0)):
        obj_id = instance["obj_id"]
        if counts is None:
            instance["target"] = instance.get("visib_fract", 1.0) >= LEAST_VISIBLE
        else:
            instance["target"] = marked.get(obj_id, 0) < counts.get(obj_id, 0)
        if instance["target"]:
            marked[obj_id] = marked.get(obj_id, 0) + 1
    return marked if counts is None else counts


def read_scene(scene: Path, targets: dict[int, dict[int, int]] | None = None) -> list[Frame]:
    """A scene's frames in order. `targets` has the counts of each image that has any."""
    truth, info = (
        read_json(file) if file.exists() else None
        for file in (scene / "scene_gt.json", scene / "scene_gt_info.json")
    )
    pictures = scene / ("rgb" if (scene / "rgb").is_dir() else "gray")
    images, depths, frames = _by_id(pictures), _by_id(scene / "depth"), []
    with parsing(scene):
        cameras = {int(key): c for key, c in read_json(scene / "scene_camera.json").items()}
        shared = scene.absolute().parent.parent / "camera.json"
        depth_scale = read_json(shared).get("depth_scale", 1.0) if shared.exists() else 1.0
        labelled = {int(key): key for key in truth or ()}
        for im_id in sorted(images if truth is None else labelled):
            if im_id not in images:
                raise InputError(f"{pictures}: no image {im_id:06d}")
            instances, counts = None, None if targets is None else targets.get(im_id, {})
            if truth is not None:
                key = labelled[im_id]
                instances = [
                    instance
                    | (info[key][index] if info else {})
                    | {"mask": scene / "mask_visib" / f"{im_id:06d}_{index:06d}.png"}
                    for index, instance in enumerate(truth[key])
                ]
                counts = _mark_targets(instances, counts)
            lens = cameras[im_id]
            files = (images[im_id], depths.get(im_id), lens.get("depth_scale", depth_scale))
            scene_id = int(scene.absolute().name)
            frames.append(Frame(scene_id, im_id, *files, lens["cam_K"], instances, counts))
    return frames


@dataclass
class Split:
    """Some `scenes` of the split in `folder`."""

    folder: Path
    scenes: list[Path]

    @classmethod
    def find(cls, path: str | Path, name: str = "test") -> "Split":
        """The split `name` of a data set's folder; or the split or the scene that `path` is."""
        given = Path(path).expanduser().absolute()
        given = given.resolve() if given.name == ".." else given
        if not given.is_dir():
            raise InputError(f"{path}: no such folder")
        if scenes := scenes_in(given):
            return cls(scenes[0].parent, scenes)
        splits = {f.name: f for f in sorted(given.iterdir()) if f.is_dir() and scenes_in(f)}
        kinds = [key for key in splits if key.startswith(f"{name}_")]
        for key in (name, f"{name}_{DEFAULT_SENSOR}", *(kinds if len(kinds) == 1 else ())):
            if key in splits:
                return cls.find(splits[key])
        if splits:
            raise InputError(f"split: {path} has {', '.join(splits)}; got {name!r}")
        raise InputError(f"{path}: not a BOP data set; expected SPLIT/SCENE/scene_camera.json")

    @property
    def results_name(self) -> str:
        """METHOD_DATASET-SPLIT.csv. The toolkit splits it at `_` and `-`."""
        dataset = "".join(filter(str.isalnum, self.folder.parent.name))
        split = self.folder.name.removesuffix(f"_{DEFAULT_SENSOR}").replace("_", "-")
        return f"posetorch_{dataset}-{split}.csv"

    @property
    def models(self) -> Path | None:
        """The folder of meshes to teach from. T-LESS calls it `models_cad`."""
        folders = (self.folder.parent / name for name in ("models", "models_cad", "models_eval"))
        return next((f for f in folders if (f / "models_info.json").exists()), None)

    def frames(self) -> list[Frame]:
        """Every frame, with the targets that the data set's targets file gives it."""
        file = self.folder.parent / f"{self.folder.name.split('_')[0]}_targets_bop19.json"
        if not file.exists():
            return [frame for scene in self.scenes for frame in read_scene(scene)]
        listed: dict[int, dict[int, dict[int, int]]] = {}
        with parsing(file):
            for target in read_json(file):
                counts = listed.setdefault(target["scene_id"], {}).setdefault(target["im_id"], {})
                counts[target["obj_id"]] = target["inst_count"]
            frames = [f for s in self.scenes for f in read_scene(s, listed.get(int(s.name), {}))]
        read = {(frame.scene_id, frame.im_id) for frame in frames}
        whole = self.scenes == scenes_in(self.folder)
        expected = listed.keys() if whole else listed.keys() & {scene for scene, _ in read}
        if absent := {(scene, image) for scene in expected for image in listed[scene]} - read:
            warnings.warn(
                f"{file}: {len(absent)} of its images are not in {self.folder}, so their"
                " targets are left out",
                stacklevel=2,
            )
        return frames


def mesh_file(models: str | Path, obj_id: int) -> Path:
    """An object's mesh in a folder of them."""
    return Path(models, f"obj_{obj_id:06d}.ply")
