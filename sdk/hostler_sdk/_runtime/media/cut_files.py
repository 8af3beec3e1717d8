"""What a sound file says of its own length. FFmpeg reads one that is cut as if it were whole.

A file that was written to a pipe, as by a browser, states no length, so it is never taken for cut.
"""

import io
import re
from typing import IO

_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # writers to a pipe put one of several sizes from here up
_RIFF_SLACK = 1024  # some writers count the header twice
_MAX_BOXES = 100_000
_LARGEST_OGG_PAGE = 65_307
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
# With the flag that says a count of frames follows, and a count other than 0.
_XING_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0[\1\3\5\7\t\v\r\x0f](?!\0\0\0\0)")


def lacks_bytes(file: IO[bytes]) -> bool:
    size = file.seek(0, io.SEEK_END)
    head = _read(file, 0, 256)
    if head.startswith((b"RIFF", b"FORM")):  # wav and AIFF
        stated = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
        return size + _RIFF_SLACK < stated < _UNKNOWN_RIFF_SIZE
    if head.startswith(b"OggS"):
        return _ends_inside_a_page(_read(file, max(0, size - _LARGEST_OGG_PAGE), _LARGEST_OGG_PAGE))
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return size < _segment_end(head)
    return head[4:8] == b"ftyp" and _ends_inside_a_box(file, size)


def has_exact_duration(file: IO[bytes]) -> bool:
    """FFmpeg's duration of other files may be a guess from the bit rate, or that of a video."""
    head = _read(file, 0, 64)
    if head.startswith(b"ID3"):
        tag_size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
        head = _read(file, 10 + tag_size, 64)
    return head.startswith(b"fLaC") or bool(_XING_HEADER.search(head))


def _ends_inside_a_page(tail: bytes) -> bool:
    start = tail.rfind(b"OggS")
    if start < 0:
        return False
    page = tail[start:]
    header_size = 27 + int.from_bytes(page[26:27])
    return len(page) < header_size + sum(page[27:header_size])


def _segment_end(head: bytes) -> int:
    """0 if it is not stated."""
    before, mark, rest = head.partition(_MATROSKA_SEGMENT)
    if not rest:
        return 0
    width = 9 - rest[0].bit_length()
    unknown = (1 << 7 * width) - 1
    stated = int.from_bytes(rest[:width]) & unknown
    return 0 if stated == unknown else len(before + mark) + width + stated


def _ends_inside_a_box(file: IO[bytes], size: int) -> bool:
    position = 0
    for _ in range(_MAX_BOXES):
        header = _read(file, position, 16)
        length = int.from_bytes(header[:4])
        if length == 1:
            length = int.from_bytes(header[8:])
        if length < 8:  # the file's end, or a box that runs to it
            return False
        position += length
        if position > size:
            return header[4:8] in (b"mdat", b"moov", b"moof")  # phones append bytes of their own
    return False


def _read(file: IO[bytes], position: int, size: int) -> bytes:
    file.seek(position)
    return file.read(size)
