"""Takes a chat's pictures through its template, as words that no text has."""

import re
import secrets
from collections.abc import Callable

from hostler_sdk._engine import BatchEngine, Picture
from hostler_sdk._shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

# Only letters and digits, so that no filter of a template escapes or trims it.
_STAND_IN = f"picture{secrets.token_hex(12)}n{{}}x"
_ANY_STAND_IN = re.compile(_STAND_IN.format(r"(\d+)"))


class ChatPictures:
    """Those of one request. Each is read when a prompt first has it, so not if its turn is cut."""

    def __init__(self, engine: BatchEngine) -> None:
        self.by_key: dict[int, Picture] = {}
        self._engine = engine
        self._files: list[tuple[bytes, str]] = []  # each with its name in an error
        self._tokens: dict[int, list[int]] = {}  # by the picture's number

    def take_from(self, chat: pb.Chat) -> None:
        """Put a stand-in in the place of each picture."""
        for index, message in enumerate(chat.messages):
            if not message.images:
                continue
            content, parts, done = message.content, [], 0
            for number, image in enumerate(message.images):
                file = image.data, f"messages[{index}].images[{number}]"
                note = note_if_unreadable(image.data) if message.role == "tool" else ""
                parts += [
                    content[done : image.position],
                    note or _STAND_IN.format(len(self._files)),
                ]
                done = max(done, image.position)
                self._files.append(file)
            message.content = "".join([*parts, content[done:]])
            del message.images[:]

    def encode(self, text: str, encode_text: Callable[[str], list[int]]) -> list[int]:
        tokens: list[int] = []
        for position, part in enumerate(_ANY_STAND_IN.split(text)):
            if position % 2:
                tokens += self._tokens_of(int(part))
            elif part:
                tokens += encode_text(part)
        return tokens

    def check_shown(self, chat: pb.Chat) -> None:
        """For the chat that has been encoded."""
        for message in chat.messages if self._files else ():
            for number in map(int, _ANY_STAND_IN.findall(message.content)):
                if number not in self._tokens:
                    param = self._files[number][1]
                    problem = f"The model's chat template leaves out the picture {param}."
                    remedy = "Put it in a user's message."
                    raise HostlerError("invalid_request", f"{problem} {remedy}", param=param)

    def _tokens_of(self, number: int) -> list[int]:
        from hostler_sdk._runtime.media.pictures import read_picture

        if number not in self._tokens:
            picture = read_picture(*self._files[number])
            self.by_key[picture.key] = picture
            self._tokens[number] = self._engine.picture_tokens(picture)
        return self._tokens[number]


def note_if_unreadable(data: bytes) -> str:
    """An agent sends a tool's result again at every turn, so a refusal would end its session."""
    from hostler_sdk._runtime.media.pictures import read_picture

    try:
        read_picture(data, "here")
    except HostlerError as error:
        return f"[image left out: {error.message}]"
    return ""
