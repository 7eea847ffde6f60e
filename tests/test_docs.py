"""The notebooks run, and so do the README's and the docs' Python examples."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image

import posetorch as pt
from posetorch.datasets import tabletop

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.fixture
def workbench(folder, figurine, monkeypatch):
    """The files that the pages read, beside the folder of views "duck"."""
    monkeypatch.chdir(folder.parent)
    (mesh, model), camera = figurine(1), tabletop.CAMERA
    pytest.importorskip("trimesh").Trimesh(mesh.vertices, mesh.faces).export("part.stl")
    Path("camera.json").write_text(json.dumps({"camera_matrix": camera.matrix.tolist()}))
    truth, plain = tabletop.random_transforms(1, (500, 520), 0), tabletop.Conditions(clutter=0.3)
    image, depth = tabletop.photograph([mesh], truth, plain, 0)
    Image.fromarray(image.permute(1, 2, 0).numpy()).save("frame.png")
    Image.fromarray(depth.numpy().astype("uint16")).save("depth.png")
    model.save("part.safetensors")
    figurine(2)[1].save("other.safetensors")


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_in_order(page, workbench):
    names = {}
    for block in PAGES[page]:
        exec(block, names)
    assert names["poses"].found.any()


@pytest.mark.parametrize("name", sorted(file.name for file in ROOT.glob("notebooks/*.ipynb")))
def test_a_notebook_runs_and_draws(name, tmp_path):
    import nbclient
    import nbformat

    book = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    nbclient.execute(book, cwd=tmp_path, timeout=300)
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in [*pt.__all__, *pt.functional.__all__] if f"`{name}" not in page] == []
