"""An engine that makes pictures. The runtime reads and writes their files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hostler_sdk._engine import Engine

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class ImageRequest:
    """For one picture. Where a field is None, the engine chooses."""

    prompt: str
    negative_prompt: str | None
    width: int
    height: int
    steps: int | None
    guidance: float | None
    seed: int
    image: Image | None  # to edit; RGB, and of the size above
    mask: Image | None  # grey, and white where the picture may change
    strength: float | None
    # progress(done, steps), after each step. It raises once the client has left.
    progress: Callable[[int, int], None]
    ignore: Callable[[str], None]  # names a part of the request that has no effect


class ImageEngine(Engine, ABC):
    """The runtime adds seeds, several pictures, file formats, and going on after a crash."""

    usual_size: tuple[int, int]  # the width and height of a request that names none
    size_multiple: int = 8  # other sizes are refused

    @abstractmethod
    def draw(self, request: ImageRequest) -> Image:
        """Raise HostlerError to refuse. Any other exception ends the process."""
