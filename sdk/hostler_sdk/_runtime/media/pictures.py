"""A picture's file as the pixels that a person would see."""

import contextlib
import functools
import hmac
import io
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from hostler_sdk._engine import Picture
from hostler_sdk.shared.errors import HostlerError

MAX_PIXELS = 120_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_MAX_METADATA_BYTES = 2**27  # unpacked. Photoshop leaves XMP blocks of many megabytes
_KEPT_PIXELS = 8_000_000  # more than any model takes, so the rest would only cost time
# Models' preprocessors round a thinner picture's short side down to nothing.
_MAX_ASPECT, _MIN_SIDE = 50, 8
_REMEMBERED = 1024
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = None  # the limit is ours, with a message that gives it
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_METADATA_BYTES
# One at a time, since the largest takes a gigabyte. This also guards `_sizes`.
_reading = threading.Lock()
_sizes: OrderedDict[int, tuple[int, int]] = OrderedDict()  # of those that were whole, by key


def read_picture(data: bytes, param: str, salt: str = "") -> Picture:
    """Checks the whole file, unless an earlier turn has."""
    # Salted, or the time that a picture takes would show that another client has sent it.
    key = -1 - (int.from_bytes(hmac.digest(salt.encode(), data, "sha256")[:8]) >> 1)
    pixels = functools.partial(decode, data, param)
    with _reading:
        if key not in _sizes:
            _sizes[key] = pixels().size
        _sizes.move_to_end(key)
        size = _sizes[key]
        if len(_sizes) > _REMEMBERED:
            _sizes.popitem(last=False)
    return Picture(key, size, pixels)


def decode(data: bytes, param: str) -> Image.Image:
    """Of an animation the first frame, and of a TIFF the first page."""
    with _explained(param):
        image = _opaque(_read(data, param))
        return image.resize(_usable_size(*image.size), reducing_gap=2)


def picture_to_edit(data: bytes, mask_data: bytes) -> tuple[Image.Image, Image.Image | None]:
    """With its mask, which is white where the picture may change."""
    with _reading, _explained("image"):
        image = _read(data, "image")
    if not mask_data:
        return _opaque(image), _clear_parts(image)
    with _reading, _explained("mask"):
        given = _read(mask_data, "mask")
    # A large JPEG is read at a fraction of its size, so only the shapes can be compared.
    if not math.isclose(given.width / given.height, image.width / image.height, rel_tol=0.01):
        raise _bad("mask", "has another shape than image. Make them the same size.")
    mask = _clear_parts(given) or _opaque(given).convert("L")
    if not mask.point(lambda value: value // 128).getbbox():
        raise _bad("mask", "leaves nothing to change. Make that part clear, or white.")
    return _opaque(image), mask


def cropped(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image if image.size == size else ImageOps.fit(image, size)


def _clear_parts(image: Image.Image) -> Image.Image | None:
    if not image.has_transparency_data:
        return None
    clear = ImageOps.invert(image.convert("RGBA").getchannel("A"))
    return clear if clear.point(lambda value: value // 128).getbbox() else None


def _read(data: bytes, param: str) -> Image.Image:
    image = _open(data)
    if image.width * image.height > MAX_PIXELS:
        problem = f"has {image.width} by {image.height} pixels, and the limit is {MAX_PIXELS:,}"
        raise _bad(param, f"{problem} in all. Send a smaller one.")
    image.draft(None, _usable_size(*image.size))  # a JPEG decodes faster at a half or less
    return _upright(image)


def _open(data: bytes) -> Image.Image:
    formats: tuple[str, ...] = _FORMATS
    if data[4:8] == b"ftyp" and b"avif" not in data[8:40]:
        from pi_heif import register_heif_opener

        register_heif_opener()
        formats += ("HEIF",)
    return Image.open(io.BytesIO(data), formats=formats)


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's own function also writes the EXIF data again, and fails on any camera's odd tag."""
    image.load()
    with contextlib.suppress(Exception):  # the pixels are good, whatever is wrong with their tags
        return image.transpose(_TURNS[image.getexif()[ExifTags.Base.Orientation]])
    return image


def _usable_size(width: int, height: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(_KEPT_PIXELS / (width * height)), 2**14 / max(width, height))
    shortest = max(_MIN_SIDE, int(max(width, height) * scale) // _MAX_ASPECT)
    return max(shortest, int(width * scale)), max(shortest, int(height * scale))


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _shallow(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    paper = Image.new("RGB", image.size, "white")
    image = image.convert("RGBA")
    paper.paste(image, mask=image)
    return paper


def _shallow(grey: Image.Image) -> Image.Image:
    """Deep grey in 8 bits. A plain conversion would clip it to white, or round it to black."""
    values = np.nan_to_num(np.asarray(grey, np.float32), posinf=0, neginf=0)
    # Only 16 bits have an agreed white. Fractions mostly end at 1.
    white = 2**16 - 1 if grey.mode.startswith("I;16") else max(1, values.max())
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


@contextlib.contextmanager
def _explained(param: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        problem = "is not a PNG, JPEG, WebP, GIF, HEIC, AVIF, BMP or TIFF file. Convert it to one."
        raise _bad(param, problem) from None
    except (HostlerError, MemoryError):
        raise
    except Exception as error:  # the decoders' errors share no other class
        if "MAX_TEXT" in str(error):
            problem = f"has over {_MAX_METADATA_BYTES >> 20} MiB of metadata. Save it without that."
            raise _bad(param, problem) from None
        raise _bad(param, f"is cut short or damaged ({error}). Send the whole file.") from None


def _bad(param: str, problem: str) -> HostlerError:
    return HostlerError("invalid_request", f"The picture {param} {problem}", param=param)
