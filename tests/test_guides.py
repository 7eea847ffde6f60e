"""The commands in the docs run as they are written."""

import re
from pathlib import Path

import pytest
import trimesh
from test_locating import CAMERA, save

from posetorch.datasets import films, parts
from posetorch.io import video

DOCS = Path(__file__).parents[1] / "docs"
QUICKER = {"data.mesh=part.stl": "data.count=40 data.pitch=[-20,20] data.yaw=[-20,20]"}


@pytest.mark.parametrize("page", ["commands.md", "sweeps.md", "extending.md"])
def test_a_pages_commands_run_in_order(page, cli, folder):
    mesh = parts.part_mesh("b")
    trimesh.Trimesh(mesh.vertices, mesh.faces).export("part.stl")
    Path("camera.json").write_text('{"fx": 280, "fy": 280, "cx": 79.5, "cy": 59.5}')
    (image,) = films.film(mesh, CAMERA, 600, frames=1).images
    save(image, "photos/one.png")
    save(image[:, 40:100, 50:110], "template.png")
    with video.writing("film.mp4") as append:
        append(image.movedim(0, -1).numpy())
    text = (DOCS / page).read_text("utf-8")
    blocks = re.findall(r"^```\n(posetorch .*?)\n```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    for _, *words in map(str.split, "\n".join(blocks).splitlines()):
        words += [extra for word in words for extra in QUICKER.get(word, "").split()]
        status, _, errors = cli(*words)
        assert status == 0, (words, errors)
