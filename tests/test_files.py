"""Tables, images, depth and meshes as people save them."""

import csv
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

import posetorch as pt
from posetorch.io.atomic import staged
from posetorch.io.tables import read_table, write_table

ROWS = "image,yaw,split\nimages/é 1.png,1.5,train\nimages/b.png,-20,test\n"
TABLES = {
    "clean": ROWS.encode(),
    "semicolons": ROWS.replace(",", ";").replace("1.5", "1,5").encode(),
    "tabs": ROWS.replace(",", "\t").encode("utf-16"),
    "bom and crlf": ROWS.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": ROWS.replace("/", "\\").encode("cp1252"),
    "title and gaps": ("My part,,\n\n" + ROWS.replace("\n", "\n,,\n")).encode(),
    "capitals": ROWS.replace("image,yaw,split", " Image, YAW ,Split")
    .replace("train", " Train")
    .encode(),
    "minus signs": ROWS.replace("é 1", "b").replace("-", "\N{MINUS SIGN}").encode(),
    "decomposed": ROWS.replace("é", "e\u0301").encode(),
}


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("é 1.png", "b.png"):
        Image.new("L", (8, 6), 100).save(tmp_path / "images" / name)
    return tmp_path


@pytest.mark.parametrize("table", TABLES)
def test_tables_as_spreadsheets_save_them(table, pictures):
    (pictures / "poses.csv").write_bytes(TABLES[table])
    views = pt.read_views(pictures)
    assert views.poses.yaw.tolist() == [1.5, -20]
    assert views.labels == {"split": ["train", "test"]}
    assert views.images.shape == (2, 1, 6, 8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5", "", "row 2, column yaw: expected a number, got an empty cell"),
        ("-20", "abc", "row 3, column yaw: .*'abc'"),
        ("1.5", "1,5", "row 2: 4 cells"),
        ("-20", '"1,020"', "row 3, column yaw: .*'1,020'"),
        ("yaw", "angle", "no pose column"),
        ("b.png", "gone.png", "row 3, column image: no such file"),
        ("test", "tset", "row 3, column split"),
        ("image,", "file,", "a column named 'image'"),
    ],
)
def test_a_bad_table_names_the_cause(old, new, message, pictures):
    (pictures / "poses.csv").write_text(ROWS.replace(old, new), encoding="utf-8")
    with pytest.raises(pt.InputError, match=message):
        pt.read_views(pictures)


def test_radians_are_questioned(pictures):
    (pictures / "poses.csv").write_text(
        ROWS.replace("1.5", "1.5708").replace("-20", "3.1416"), "utf-8"
    )
    with pytest.warns(UserWarning, match="radians"):
        pt.read_views(pictures)


def test_poses_in_file_names(tmp_path):
    for name in ("obj1__5.png", "obj1__-10.5.PNG", "obj2__7.png", "._obj1__9.png"):
        Image.new("L", (4, 4)).save(tmp_path / name)
    assert pt.read_views(tmp_path, pattern="obj1__{yaw}.png").poses.yaw.tolist() == [5, -10.5]


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "@x", "-a.png", "'=b", "plain"]
    write_table(tmp_path / "t.csv", {"image": names, "yaw": [-1.0] * 5})
    rows = list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))[1:]
    assert all(name[0] not in "=@-" and yaw == "-1" for name, yaw in rows)
    assert read_table(tmp_path / "t.csv", "image").columns["image"] == names


@pytest.mark.parametrize("suffix", ["png", "TIFF", "bmp", "webp", "pgm"])
def test_lossless_formats_keep_their_pixels(suffix, tmp_path):
    gray = torch.randint(0, 256, (6, 9), dtype=torch.uint8)
    Image.fromarray(gray.numpy()).save(tmp_path / f"a.{suffix}", lossless=True)
    assert (pt.Views(tmp_path / f"a.{suffix}").images == gray).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_survive(suffix, tmp_path):
    values = np.arange(30, dtype=np.uint16).reshape(5, 6) * 2001
    Image.fromarray(values).save(file := tmp_path / f"a.{suffix}")
    views = pt.Views(file, depth=file, depth_scale=0.1)
    np.testing.assert_allclose(views.images[0, 0] * 65535, values, atol=0.01)
    np.testing.assert_allclose(views.depth[0], values * 0.1, rtol=1e-6)


def test_float_depth_files(tmp_path):
    depth = np.random.default_rng(0).uniform(400, 500, (5, 6)).astype(np.float32)
    Image.fromarray(depth).save(tmp_path / "d.tif")
    np.save(tmp_path / "d.npy", depth)
    views = pt.Views(torch.zeros(2, 1, 5, 6), depth=[tmp_path / "d.tif", tmp_path / "d.npy"])
    assert (views.depth == torch.from_numpy(depth)).all()


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("dtype", ["<i2", ">i2", "<i4", "<u4", ">u2", ">f4", "<f8"])
def test_depth_in_any_tiff(dtype, compression, tmp_path):
    stored = np.full((5, 6), 7000 if dtype[2] == "2" else 70_000, dtype)
    stored[0, 0] = -1 if dtype[1] == "i" else 0
    tifffile.imwrite(tmp_path / "d.tif", stored, byteorder=dtype[0], compression=compression)
    depth = pt.Views(torch.zeros(5, 6), depth=tmp_path / "d.tif").depth[0]
    np.testing.assert_array_equal(depth, stored.clip(0))


def test_a_twelve_bit_pgm_keeps_its_depth_and_its_brightness(tmp_path):
    values = np.arange(4096, dtype=">u2").reshape(64, 64)
    (file := tmp_path / "a.pgm").write_bytes(b"P5 64 64 4095\n" + values.tobytes())
    views = pt.Views(file, depth=file)
    np.testing.assert_array_equal(views.depth[0], values)
    np.testing.assert_allclose(views.images[0, 0], values / 4095, atol=1e-5)


def test_a_tiff_of_several_pages_is_refused_but_a_thumbnail_is_no_page(tmp_path):
    for name, kind in (("pages.tif", 0), ("thumbnail.tif", 1)):
        with tifffile.TiffWriter(tmp_path / name) as tiff:
            tiff.write(np.full((8, 8), 9, np.uint8))
            tiff.write(np.zeros((8, 8), np.uint8), subfiletype=kind)
    assert (pt.Views(tmp_path / "thumbnail.tif").images == 9).all()
    with pytest.raises(pt.InputError, match="2 pages"):
        _ = pt.Views(tmp_path / "pages.tif").images


def test_the_camera_file_scales_depth_files(pictures):
    Image.fromarray(np.full((6, 8), 7000, np.uint16)).save(pictures / "d.png")
    (pictures / "poses.csv").write_text("image,depth,yaw\nimages/b.png,d.png,10\n")
    (camera := pictures / "camera.json").write_text(
        '{"fx": 600, "fy": 600, "cx": 4, "cy": 3, "depth_scale": 0.1}'
    )
    pt.read_views(pictures).write(pictures / "copy")
    array = pt.Views(torch.zeros(6, 8), depth=torch.full((6, 8), 700), camera=camera)
    for views in (pt.read_views(pictures), pt.read_views(pictures / "copy"), array):
        assert views.depth.unique().tolist() == [700]
    assert pt.read_views(pictures, depth_scale=0.5).depth.unique().tolist() == [3500]


def turned_photo(file, orientation):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 9), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(file, exif=exif)
    return pixels


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_the_caller_chooses_the_frame_of_a_turned_photo(suffix, orientation, tmp_path):
    stored = turned_photo(file := tmp_path / f"a.{suffix}", orientation)
    turned_photo(tmp_path / "b.png", orientation)
    upright = np.array(ImageOps.exif_transpose(Image.open(tmp_path / "b.png")))
    for exif, want in (("stored", stored), ("upright", upright)):
        views = pt.Views(file, camera=torch.eye(3), exif=exif)
        np.testing.assert_array_equal(views[:1].images[0, 0], want)


def test_a_turned_photo_with_a_camera_or_depth_is_refused(tmp_path):
    turned_photo(file := tmp_path / "a.jpg", 3)
    depth, model = torch.full((6, 9), 500), pt.Estimator()
    model.check_camera = lambda camera: None
    for make in (
        lambda: pt.Views(file, camera=torch.eye(3)),
        lambda: pt.Views(Image.open(file), depth=depth),
        lambda: pt.Views(file).with_depth(depth),
        lambda: model.inputs(pt.Views(file), None, torch.eye(3), False),
    ):
        with pytest.raises(pt.InputError, match=r"EXIF turn.*stored.*upright"):
            next(make().batches())


def test_exif_palette_and_alpha(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 2, (6, 9, 4), dtype=np.uint8) * 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(pixels[..., :3]).quantize(8).save(tmp_path / "palette.png")
    turned, palette = pt.Views(tmp_path / "turned.png"), pt.Views(tmp_path / "palette.png")
    assert torch.equal(next(turned.batches()).images, palette.images)
    assert np.array_equal(turned.masks[0], pixels[..., 3] > 0)


def test_a_broken_image_is_named_when_it_is_read(folder):
    broken = folder / "images" / "000004.png"
    broken.write_bytes(broken.read_bytes()[:200])
    views = pt.read_views(folder)
    with pytest.raises(pt.InputError, match=r"000004\.png: not a readable image"):
        pt.Bilinear().fit(views)


def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path):
    (tmp_path / "big.pgm").write_bytes(b"P5 9000 9000 255 ")
    with pytest.raises(pt.InputError, match="over the limit"):
        _ = pt.Views(tmp_path / "big.pgm").images


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.rand(2, 3, 8, 8) * 255, "0 to 1"),
        (torch.ones(2, 3, 8, 8, dtype=torch.int64), "int64"),
        (torch.full((1, 1, 8, 8), torch.nan), "NaN"),
        (torch.rand(2, 8, 8, 3), "channels"),
    ],
)
def test_bad_arrays_name_the_cause(images, message):
    with pytest.raises(pt.InputError, match=message):
        pt.Views(images)


def test_depth_of_another_size_names_both():
    with pytest.raises(pt.InputError, match=r"8 x 6.*4 x 3"):
        next(pt.Views(torch.rand(1, 3, 6, 8), depth=torch.rand(1, 3, 4)).batches())


def test_views_round_trip_through_a_folder(tmp_path):
    planes = {"depth": torch.randn(3, 6, 8), "masks": torch.rand(3, 6, 8) > 0.5}
    labels = {"pitch": torch.rand(3) * 90, "light": ["=a", "b", "c"], "depth_kind": "neighbors"}
    views = pt.Views(torch.rand(3, 3, 6, 8), camera=torch.eye(3), **planes, **labels)
    views.write(tmp_path / "v")
    back = pt.read_views(tmp_path / "v")
    torch.testing.assert_close(back.images, views.images, atol=1e-5, rtol=0)
    assert torch.equal(back.depth, views.depth) and torch.equal(back.masks, views.masks)
    assert torch.equal(back.poses.pitch, views.poses.pitch)
    assert (back.labels, back.depth_kind) == (views.labels, "neighbors")
    assert back.camera.fields() == views.camera.fields()
    with pytest.raises(pt.InputError, match="already exists"):
        views.write(tmp_path / "v")


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "a") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a", "old")]


@pytest.mark.parametrize("suffix", ["ply", "stl", "obj", "glb"])
def test_meshes_and_their_units(suffix, tmp_path):
    trimesh = pytest.importorskip("trimesh")
    trimesh.creation.box((0.1, 0.06, 0.04)).export(file := tmp_path / f"box.{suffix}")
    mesh = pt.read_mesh(file, units="m")
    assert mesh.vertices.amax(dim=0).tolist() == pytest.approx([50, 30, 20])
    assert mesh.closed and (mesh.normals.abs().amax(dim=1) > 0.999).all()  # Edges stay sharp.
    assert not mesh.painted
    with pytest.raises(pt.InputError, match=r"implausible.*units"):
        pt.read_mesh(file, units="mm")
    file.write_bytes(file.read_bytes()[:60])
    with pytest.raises(pt.InputError, match="box"):
        pt.read_mesh(file, units="m")


def test_step_comes_in_millimetres():
    pytest.importorskip("cascadio")
    mesh = pt.read_mesh(Path(__file__).parent / "fixtures" / "wedge.step")
    assert mesh.vertices.amax(dim=0).tolist() == pytest.approx([60, 40, 20])
