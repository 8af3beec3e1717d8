"""A message's content, in the parts that the dialects write it in: texts and pictures."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from hostler.limits import invalid
from hostler.rest.shapes import Body, Items, joined, refuse
from hostler_sdk.v1 import backend_pb2 as pb

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_PICTURE_PARTS = ("image_url", "input_image", "image")
_USUAL_DETAIL = ("auto", "high", "original")  # the model decides how large it sees a picture

Piece = str | bytes  # a text, or a picture's file


class _WithDetail(Body):
    detail: str = "auto"

    def ignored_fields(self) -> Iterator[str]:
        yield from super().ignored_fields()
        if self.detail not in _USUAL_DETAIL:
            yield "detail"


class _ImageUrl(_WithDetail):
    url: str


class _Source(Body):
    type: str = "base64"
    media_type: str = ""  # the file's content decides
    data: str | None = None


class Part(_WithDetail):
    type: str
    text: str = ""
    image_url: str | _ImageUrl = ""  # OpenAI's two APIs
    source: _Source = _Source()  # Anthropic's
    cache_control: Any = None  # prefixes are cached anyway
    annotations: Any = None
    logprobs: Any = None

    @property
    def _url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url

    @property
    def has_picture(self) -> bool:
        has_data = self.source.data is not None or self._url[:5].lower() == "data:"
        return self.type in _PICTURE_PARTS and has_data

    def piece(self, param: str) -> Piece:
        if self.type in _TEXT_PARTS:
            return self.text
        if self.has_picture:
            return picture_in(self.source.data or self._url, param)
        if self.type in _PICTURE_PARTS:
            why = (
                "it names a picture by a URL or an id, and hostler fetches nothing. Send the file "
                "itself: as data:image/png;base64,... or, in Anthropic's API, as a base64 source."
            )
        else:
            why = f"it has a part of type {self.type[:40]!r}, and models take text and pictures."
        raise refuse(param, why)


class ResultPart(Part):
    """A part of a tool's result. A refusal here would end an agent's session for good."""

    tool_name: str = ""  # in a tool_reference, with which a search for tools names what it found

    @property
    def _is_readable(self) -> bool:
        return self.type in (*_TEXT_PARTS, "tool_reference") or self.has_picture

    def ignored_fields(self) -> Iterator[str]:
        return super().ignored_fields() if self._is_readable else iter([self.type[:40]])

    def piece(self, param: str) -> Piece:
        if not self._is_readable:
            return f"[{self.type[:40]} left out: this model cannot open it]"
        return found_tool(self.tool_name) if self.type == "tool_reference" else super().piece(param)


Content = str | Items[Part]
Result = str | Items[ResultPart]


def picture_in(text: str, param: str) -> bytes:
    """`text` is base64, alone or in a data URL."""
    if text[:5].lower() == "data:":
        text = unquote(text.partition(",")[2])
    try:
        # Encoders differ in their line breaks, their padding and two of their letters.
        return base64.b64decode(f"{text}==", altchars=b"-_")
    except ValueError:
        raise invalid(param, "has a picture that is not valid base64. Encode it again.") from None


def pieces_of(content: Content | Result, param: str) -> Iterator[Piece]:
    return iter([content]) if isinstance(content, str) else (part.piece(param) for part in content)


def texts_of(content: Content, param: str) -> list[str]:
    """For a place where no picture can be."""
    pieces = list(pieces_of(content, param))
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) < len(pieces):
        raise refuse(param, "it has a picture. Put that in a user's message or a tool's result.")
    return texts


def fill(message: pb.Message, pieces: Iterable[Piece]) -> None:
    """A line break goes between two texts."""
    texts: list[str] = []
    length, follows_text = 0, False
    for piece in pieces:
        if isinstance(piece, bytes):
            message.images.add(data=piece, position=length)
        else:
            texts += ["\n", piece] if follows_text else [piece]
            length += follows_text + len(piece)
        follows_text = isinstance(piece, str)
    message.content = joined(texts)


def found_tool(name: str) -> str:
    """What the model reads of a search's result. The tool itself is among the chat's tools."""
    return f"The tool {name[:128]} can now be called."
