"""A picture's file as the pixels that a person would see."""

import contextlib
import functools
import hashlib
import io
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator

from PIL import ExifTags, Image, UnidentifiedImageError

from hostler_sdk._engine import Picture
from hostler_sdk._shared.errors import HostlerError

MAX_PIXELS = 120_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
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
# One at a time, since the largest takes a gigabyte. This also guards `_sizes`.
_reading = threading.Lock()
_sizes: OrderedDict[int, tuple[int, int]] = OrderedDict()  # of those that were whole, by key


def read_picture(data: bytes, param: str) -> Picture:
    """Checks the whole file, unless an earlier turn has."""
    key = -1 - (int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 1)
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
    """Of an animation, the first frame."""
    with _explained(param):
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            problem = f"has {image.width} by {image.height} pixels, and the limit is {MAX_PIXELS:,}"
            raise _bad(param, f"{problem} in all. Send a smaller one.")
        image.draft(None, _usable_size(*image.size))  # a JPEG decodes faster at a half or less
        image = _opaque(_upright(image))
        return image.resize(_usable_size(*image.size), reducing_gap=2)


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
    if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
        image = image.point(lambda value: value / 257)
    if not image.has_transparency_data:
        return image.convert("RGB")
    paper = Image.new("RGB", image.size, "white")
    image = image.convert("RGBA")
    paper.paste(image, mask=image)
    return paper


@contextlib.contextmanager
def _explained(param: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        problem = "is not a PNG, JPEG, WebP or GIF file. Convert it to one of these."
        raise _bad(param, problem) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise _bad(param, f"is cut short or damaged ({error}). Send the whole file.") from None


def _bad(param: str, problem: str) -> HostlerError:
    return HostlerError("invalid_request", f"The picture {param} {problem}", param=param)
