"""Mesh files as CAD and scanning tools write them: colours, textures, polygons and bodies."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import posetorch as pt
from posetorch.core import records
from posetorch.render import render
from posetorch.render.shapes import box

RED, LINEAR_RED = (0.8, 0.1, 0.1), (0.6038, 0.0100, 0.0100)
SQUARE = [(-32, 32, 0), (32, 32, 0), (32, -32, 0), (-32, -32, 0)]  # From the image's lower left.
UV = [(0, 0), (1, 0), (1, 1), (0, 1)]


def lines(prefix, rows):
    return "".join(f"{prefix}{' '.join(map(str, row))}\n" for row in rows)


def square_obj(folder, material=None, extra=(), uv=UV):
    if material is not None:
        (folder / "a.mtl").write_text(f"newmtl paint\n{material}\n")
    head = "mtllib a.mtl\nusemtl paint\n" + lines("v ", [(*v, *extra) for v in SQUARE])
    face = "f 1/1 2/2 3/3 4/4\n" if len(uv) else "f 1 2 3 4\n"
    (folder / "a.obj").write_text(head + lines("vt ", uv) + face)
    return folder / "a.obj"


def square_ply(folder, comment, colors=()):
    names = ["float x", "float y", "float z", "float texture_u", "float texture_v"]
    names += ["uchar red", "uchar green", "uchar blue"][: len(colors)]
    (folder / "a.ply").write_text(
        f"ply\nformat ascii 1.0\ncomment {comment}\nelement vertex 4\n"
        + lines("property ", [[name] for name in names])
        + "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
        + lines("", [(*v, *uv, *colors) for v, uv in zip(SQUARE, UV, strict=True)])
        + "3 0 1 2\n3 0 2 3\n"
    )
    return folder / "a.ply"


def square_gltf(folder, material, vertex=(1, 1, 1), image=None):
    """Written here, so that what trimesh reads is not what it wrote."""
    corners = [0, 1, 2, 0, 2, 3]
    arrays = [np.array(SQUARE)[corners] / 1000, np.array(UV)[corners] * (1, -1) + (0, 1)]
    arrays = [array.astype("<f4") for array in (*arrays, np.tile(vertex, (6, 1)))]
    (folder / "a.bin").write_bytes(b"".join(array.tobytes() for array in arrays))
    attributes = {"POSITION": 0, "TEXCOORD_0": 1, "COLOR_0": 2}
    tree = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": attributes, "material": 0}]}],
        "materials": [{"pbrMetallicRoughness": material}],
        "buffers": [{"uri": "a.bin", "byteLength": 192}],
        "bufferViews": [
            {"buffer": 0, "byteOffset": start, "byteLength": array.nbytes}
            for start, array in zip((0, 72, 120), arrays, strict=True)
        ],
        "accessors": [
            {"bufferView": n, "componentType": 5126, "count": 6, "type": f"VEC{array.shape[1]}"}
            for n, array in enumerate(arrays)
        ],
    }
    if image:
        material["baseColorTexture"] = {"index": 0}
        tree |= {"textures": [{"source": 0}], "images": [{"uri": image}]}
    (folder / "a.gltf").write_text(json.dumps(tree))
    return folder / "a.gltf"


def flat_on(mesh, size=64, device="cpu", **options):
    """(H, W, 3) the 64 mm square, filling the image, in an even light."""
    options = options or {"scale": size / 64}
    seen = render(mesh, torch.eye(3).to(device), size=size, ambient=1.0, samples=1, **options)
    return seen.images[0].movedim(0, 2).cpu().int()


@pytest.fixture
def speckle(tmp_path):
    pixels = torch.randint(0, 256, (64, 64, 3), dtype=torch.uint8)
    (tmp_path / "maps").mkdir()
    for name in ("t.png", "maps/my t.png"):
        Image.fromarray(pixels.numpy()).save(tmp_path / name)
    return pixels.int()


TEXTURED = {
    "obj": lambda folder: square_obj(folder, "Kd 0.4 0.4 0.4\nmap_Kd t.png"),
    "windows": lambda folder: square_obj(folder, "map_Kd -s 1 1 1 maps\\my t.png"),
    "ply": lambda folder: square_ply(folder, "TextureFile t.png"),
    "gltf": lambda folder: square_gltf(folder, {}, image="maps/my%20t.png"),
}


@pytest.mark.parametrize("kind", TEXTURED)
def test_a_texture_is_drawn_texel_for_texel(kind, speckle, tmp_path):
    mesh = pt.read_mesh(TEXTURED[kind](tmp_path))
    assert (flat_on(mesh) - speckle).abs().max() <= 1
    corner = (mesh.vertices - torch.tensor([32, -32, 0])).norm(dim=1).argmin()
    assert mesh.painted and mesh.colors.shape == mesh.vertices.shape
    torch.testing.assert_close(mesh.colors[corner], speckle[0, -1] / 255)


def test_a_texture_repeats_and_is_averaged_from_afar(speckle, tmp_path, device):
    mesh = pt.read_mesh(square_obj(tmp_path, "map_Kd t.png", uv=np.array(UV) * 2 - 1))
    camera = [[490, 0, 15.5], [0, 490, 15.5], [0, 0, 1]]  # Nearly 4 texels to a pixel.
    means = speckle.view(16, 4, 16, 4, 3).float().mean(dim=(1, 3)).repeat(2, 2, 1)
    assert (flat_on(mesh, 32, device, scale=0.5 - 1e-4) - means).abs().max() <= 2
    assert flat_on(mesh, 32, device, camera=camera).float().std() < speckle.float().std() / 3


def test_textures_survive_joining_moving_and_saving(speckle, tmp_path):
    first = pt.read_mesh(TEXTURED["obj"](tmp_path))
    Image.fromarray((255 - speckle).byte().numpy()).save(tmp_path / "t.png")
    second = pt.read_mesh(TEXTURED["obj"](tmp_path))
    parts = [first.moved((-64, 0, 0)), box((64, 64, 2), 0.2), second.moved((64, 0, 0))]
    mesh, tensors = pt.Mesh.join(parts), {}
    saved = records.unpack(records.pack(mesh, tensors, set(), "mesh"), tensors, [])
    want = torch.cat([speckle, torch.full_like(speckle, 51), 255 - speckle], dim=1)
    assert (flat_on(saved, (64, 192), scale=1.0) - want).abs().max() <= 1
    assert saved == mesh and first != second
    assert (flat_on(first.replace(colors=0.2)) == 51).all()


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: square_obj(folder, "Kd 0.8 0.1 0.1"),
        lambda folder: square_obj(folder, "Kd 0.8 0.1 0.1", uv=()),
        lambda folder: square_obj(folder, "Kd 0.5 0.5 0.5", extra=RED),
        lambda folder: square_ply(folder, "no texture", (204, 26, 26)),
        lambda folder: square_gltf(folder, {"baseColorFactor": [*LINEAR_RED, 1]}),
        lambda folder: square_gltf(folder, {}, LINEAR_RED),
        lambda folder: square_gltf(
            folder, {"baseColorFactor": [1, 0.2, 0.2, 1]}, (0.6, 0.05, 0.05)
        ),
    ],
)
def test_plain_colours_come_as_srgb_in_millimetres(write, tmp_path):
    mesh = pt.read_mesh(write(tmp_path))
    assert mesh.painted and mesh.texture is None
    assert (mesh.colors - torch.tensor(RED)).abs().max() < 0.015  # trimesh keeps 8 linear bits.
    assert mesh.vertices.max() == pytest.approx(32)


def test_a_step_file_keeps_its_colour(tmp_path):
    pytest.importorskip("cascadio")
    text = (Path(__file__).parent / "fixtures" / "wedge.step").read_text()
    solid = text[: text.index("FACETED_BREP(")].rpartition("#")[2].split("=")[0].strip()
    style = f"""#9001=MECHANICAL_DESIGN_GEOMETRIC_PRESENTATION_REPRESENTATION('',(#9002),#9010);
        #9002=STYLED_ITEM('color',(#9003),#{solid});
        #9003=PRESENTATION_STYLE_ASSIGNMENT((#9004));
        #9004=SURFACE_STYLE_USAGE(.BOTH.,#9005);
        #9005=SURFACE_SIDE_STYLE('',(#9006));
        #9006=SURFACE_STYLE_FILL_AREA(#9007);
        #9007=FILL_AREA_STYLE('',(#9008));
        #9008=FILL_AREA_STYLE_COLOUR('',#9009);
        #9009=COLOUR_RGB('',0.8,0.1,0.1);
        #9010=GEOMETRIC_REPRESENTATION_CONTEXT('','',3);
        ENDSEC;"""
    (tmp_path / "a.step").write_text(style.join(text.rsplit("ENDSEC;", 1)))
    assert (pt.read_mesh(tmp_path / "a.step").colors - torch.tensor(RED)).abs().max() < 0.015


@pytest.mark.parametrize(
    ("write", "lost"),
    [
        (square_obj, "a.mtl"),
        (lambda folder: square_obj(folder, "map_Kd t.png"), "t.png"),
        (TEXTURED["ply"], "t.png"),
        (TEXTURED["gltf"], "t.png"),
    ],
)
def test_a_lost_material_or_texture_is_named(write, lost, tmp_path):
    with pytest.warns(UserWarning, match=f"{lost}, which is missing"):
        mesh = pt.read_mesh(write(tmp_path))
    assert mesh.texture is None and float(mesh.colors.std()) < 1e-6


@pytest.mark.parametrize("suffix", ["obj", "off", "ply"])
@pytest.mark.parametrize(
    ("outline", "area"),
    [
        ([(40, -30), (40, -10), (-20, -10), (-20, 30), (-40, 30), (-40, -30)], 2400),
        ([(30, -20), (0, 30), (-30, -20), (0, 10)], 600),
    ],
)
def test_concave_faces_are_not_filled_in(suffix, outline, area, tmp_path):
    n = len(outline)
    vertices = [(x, y, z) for z in (-10, 10) for x, y in outline]
    faces = [(k, (k + 1) % n, n + (k + 1) % n, n + k) for k in range(n)]
    faces += [range(n, 2 * n), (0, *range(n - 1, 0, -1))]
    body = lines("", vertices) + lines("", [(len(face), *face) for face in faces])
    text = {
        "obj": lines("v ", vertices) + lines("f ", [[k + 1 for k in face] for face in faces]),
        "off": f"OFF\n{2 * n} {n + 2} 0\n{body}",
        "ply": f"ply\nformat ascii 1.0\nelement vertex {2 * n}\n"
        + lines("property float ", "xyz")
        + f"element face {n + 2}\nproperty list uchar int vertex_indices\nend_header\n{body}",
    }
    (file := tmp_path / f"a.{suffix}").write_text(text[suffix])
    mesh = pt.read_mesh(file)
    assert mesh.closed
    assert render(mesh, torch.eye(3), size=100, samples=1).masks.sum() == pytest.approx(area, abs=5)


def test_negative_indices_count_back_from_their_own_line(tmp_path):
    squares = (lines("v ", np.array(SQUARE) + shift) + "f -4 -3 -2 -1\n" for shift in (0, 10))
    (tmp_path / "a.obj").write_text("".join(squares))
    assert pt.read_mesh(tmp_path / "a.obj").vertices[:, 2].unique().tolist() == [0, 10]


def test_an_inside_out_body_shows_its_outside(tmp_path):
    large, small = trimesh.creation.box((40, 40, 40)), trimesh.creation.box((20, 20, 20))
    small.apply_translation((35, 0, 0)).invert()
    (large + small).export(tmp_path / "a.stl")
    seen = render(pt.read_mesh(tmp_path / "a.stl"), torch.eye(3), size=101)
    assert seen.depth[0, 50, [50, 85]].tolist() == pytest.approx([980, 990])
    assert seen.images[0, 0, 50, 50] == seen.images[0, 0, 50, 85]
