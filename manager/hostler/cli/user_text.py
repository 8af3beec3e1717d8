"""What the user types or pipes in, as the text that a model gets."""

import codecs
import sys
import threading

from hostler.cli.display import say
from hostler_sdk import HostlerError

_BYTE_ORDER_MARK = "\ufeff"


def piped_text() -> str:
    hint = threading.Timer(3, say, ["Waiting for stdin to end. If it has nothing, add: </dev/null"])
    hint.daemon = True
    hint.start()
    data = sys.stdin.buffer.read()
    hint.cancel()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise _not_utf8("The text on stdin", "it starts like UTF-16", "utf-16")
    if b"\0" in data:  # which is valid UTF-8, and in no text
        raise _not_utf8("The text on stdin", "it has zero bytes, like UTF-16 or a binary file")
    return checked_text(data.decode(errors="surrogateescape"), "The text on stdin").rstrip("\r\n")


def checked_text(text: str, name: str) -> str:
    """Python keeps the bytes of an argument that it could not decode, as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        byte = ord(text[error.start]) & 0xFF
        raise _not_utf8(name, f"line {line} has the byte 0x{byte:02X}") from None
    return text.replace(_BYTE_ORDER_MARK, "")  # files that were joined have one each


def _not_utf8(name: str, sign: str, encoding: str = "ENCODING") -> HostlerError:
    message = f"{name} is not UTF-8: {sign}. Convert it, as with iconv -f {encoding} -t utf-8."
    return HostlerError("invalid_request", message)
