"""Image and depth files."""

import struct
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from posetorch.core import limits
from posetorch.core.errors import InputError

SUFFIXES = frozenset((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".pgm", ".ppm"))
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "PPM")
# By EXIF orientation: whether to swap rows and columns, and then which axes to reverse.
_TURNS: dict[int, tuple[bool, tuple[int, ...]]] = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


def list_images(folder: Path) -> list[Path]:
    """The image files in `folder`, by name, without hidden and stray files."""
    return sorted(
        file
        for file in folder.iterdir()
        if file.suffix.lower() in SUFFIXES and not file.name.startswith(".") and file.is_file()
    )


def _turns(orientation: int, exif: str, source: object) -> bool:
    """Whether a picture with that EXIF `orientation` is to be turned."""
    if orientation in _TURNS and exif == "refuse":
        raise InputError(
            f"{source}: has an EXIF turn, and a camera or a depth map may describe the picture"
            ' before or after it. Say which: Views(..., exif="stored") for the pixels as the'
            ' sensor gave them, or exif="upright" for the picture as a viewer shows it'
        )
    return orientation in _TURNS and exif == "upright"


def _narrowed(pixels: np.ndarray) -> np.ndarray:
    """Whole numbers as uint16, if they all fit."""
    fits = pixels.dtype.kind in "iu" and pixels.min() >= 0 and pixels.max() < 2**16
    return pixels.astype(np.uint16) if fits else pixels


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode == "F" or image.mode.startswith("I"):
        return _narrowed(np.array(image))
    if image.has_transparency_data:
        return np.array(image.convert("RGBA"))
    mode = "L" if image.mode in ("1", "L") else "RGB"
    return np.array(image if image.mode == mode else image.convert(mode))


def _oriented(pixels: np.ndarray, orientation: int, exif: str, source: object) -> np.ndarray:
    if not _turns(orientation, exif, source):
        return pixels
    transposed, flips = _TURNS[orientation]
    return np.flip(pixels.swapaxes(0, 1) if transposed else pixels, flips)


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def from_pillow(image: Image.Image, exif: str = "upright", source: object = "image") -> np.ndarray:
    """Pixels (H, W) or (H, W, 3 or 4). See `read_image` for `exif`."""
    image.load()  # Pillow turns a TIFF as it loads it, and drops its tag.
    return _oriented(_pixels(image), _orientation(image), exif, source)


def _read_tiff(file: Path, exif: str) -> np.ndarray:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
        if len(pages) != 1:
            raise InputError(f"{file}: a TIFF of {len(pages)} pages; save each as its own file")
        page = pages[0]
        limits.within(page.imagewidth * page.imagelength, limits.PIXELS, "pixels", file)
        orientation = page.tags.valueof("Orientation", 1)
        if page.samplesperpixel == 1 and page.bitspersample > 8:  # Pillow misreads some of these.
            return _oriented(_narrowed(page.asarray()), orientation, exif, file)
    # Given a name, Pillow 11 maps a turned TIFF into memory with its sides swapped.
    with file.open("rb") as stream, Image.open(stream, formats=_FORMATS) as image:
        pixels = _pixels(image)  # Already upright.
    if _turns(orientation, exif, file):
        return pixels
    return _oriented(pixels, {6: 8, 8: 6}.get(orientation, orientation), "upright", file)


def read_image(path: str | Path, exif: str = "upright", counts: bool = False) -> np.ndarray:
    """Decode an image file, as `from_pillow` gives it, or a `.npy` array.

    Args:
        exif: What to do about an EXIF turn: apply it ("upright"), ignore it ("stored") or
            "refuse" it.
        counts: Keep a PGM's numbers as they are, where a picture's would be stretched to white.
    """
    file = limits.readable(path)
    try:
        if file.suffix.lower() == ".npy":
            array = np.load(file, mmap_mode="r", allow_pickle=False)
            limits.within(array.size, 4 * limits.PIXELS, "values", path)
            return np.array(array)
        if file.suffix.lower() in (".tif", ".tiff"):
            return _read_tiff(file, exif)
        with Image.open(file, formats=_FORMATS) as image:
            limits.within(image.width * image.height, limits.PIXELS, "pixels", path)
            codec, _, _, coding = image.tile[0] if image.tile else (None,) * 4
            if image.format == "PNG" and coding == "RGB;16B":
                import kornia_rs  # Pillow would drop the low byte.

                pixels = kornia_rs.io.read_image_png_u16(str(file), "rgb")
                return _oriented(pixels, _orientation(image), exif, path)
            pixels = from_pillow(image, exif, path)
            if counts and codec in ("ppm", "ppm_plain") and isinstance(coding, tuple):
                return (pixels * (coding[-1] / np.iinfo(pixels.dtype).max)).round()
            return pixels
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: over the limit of {limits.PIXELS:,} pixels") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        raise InputError(f"{path}: not a readable image ({error})") from error


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write (H, W) or (H, W, 3) pixels, uint8 or uint16, as a PNG."""
    path.parent.mkdir(exist_ok=True)
    if pixels.dtype == np.uint16 and pixels.ndim == 3:
        import kornia_rs

        pixels = np.ascontiguousarray(pixels)
        kornia_rs.io.write_image_png_u16(str(path), pixels, "rgb")
    else:
        Image.fromarray(pixels).save(path, compress_level=1)
