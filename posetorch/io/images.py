"""Image and depth files."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from posetorch.core import limits
from posetorch.core.errors import InputError

SUFFIXES = frozenset((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".pgm", ".ppm"))
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "PPM")


def list_images(folder: Path) -> list[Path]:
    """The image files in `folder`, by name, without hidden and stray files."""
    return sorted(
        file
        for file in folder.iterdir()
        if file.suffix.lower() in SUFFIXES and not file.name.startswith(".") and file.is_file()
    )


def from_pillow(image: Image.Image) -> np.ndarray:
    """Upright pixels, (H, W) or (H, W, 3 or 4): uint8, uint16 or float32."""
    image.load()  # Pillow turns a TIFF as it loads it.
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # It would copy even then.
        image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        return np.array(image)
    if image.mode.startswith("I"):
        return np.array(image).astype(np.uint16)
    if image.has_transparency_data:
        return np.array(image.convert("RGBA"))
    mode = "L" if image.mode in ("1", "L") else "RGB"
    return np.array(image if image.mode == mode else image.convert(mode))


def read_image(path: str | Path) -> np.ndarray:
    """Decode an image file, as `from_pillow` gives it, or a `.npy` array."""
    file = limits.readable(path)
    try:
        if file.suffix.lower() == ".npy":
            array = np.load(file, mmap_mode="r", allow_pickle=False)
            limits.within(array.size, 4 * limits.PIXELS, "values", path)
            return np.array(array)
        with Image.open(file, formats=_FORMATS) as image:
            limits.within(image.width * image.height, limits.PIXELS, "pixels", path)
            if image.format == "PNG" and image.tile[0].args == "RGB;16B":
                import kornia_rs  # Pillow would drop the low byte.

                return kornia_rs.io.read_image_png_u16(str(file), "rgb")
            return from_pillow(image)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: over the limit of {limits.PIXELS:,} pixels") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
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
