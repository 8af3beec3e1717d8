"""Making pictures, one after another."""

import io
import math
from collections.abc import Generator
from dataclasses import replace
from typing import TYPE_CHECKING

from hostler_sdk._images import ImageEngine, ImageRequest
from hostler_sdk._runtime.serving.driver import GeneratorJob, TurnTakingDriver
from hostler_sdk._runtime.serving.jobs import Job
from hostler_sdk._runtime.serving.outbox import Replies
from hostler_sdk.shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

if TYPE_CHECKING:
    from PIL.Image import Image

_SHORTEST_SIDE, _LONGEST_SIDE = 64, 2048
_SAVING = {"png": {"compress_level": 3}, "jpeg": {"quality": 95}, "webp": {"quality": 95}}


class ImageDriver(TurnTakingDriver):
    engine: ImageEngine
    request_type = pb.DrawRequest
    survives = HostlerError  # after another, such as a GPU's, a smaller attempt may work

    def describe(self, loaded: pb.Loaded) -> None:
        super().describe(loaded)
        loaded.capabilities.append(pb.CAPABILITY_DRAW)

    def prepare(self, request: pb.DrawRequest, replies: Replies) -> Job:
        from hostler_sdk._runtime.media.pictures import cropped, picture_to_edit

        image, mask = picture_to_edit(request.image, request.mask) if request.image else (None,) * 2
        width, height = size = self._size_of(request, image)
        given = {field.name: value for field, value in request.ListFields()}
        picture = ImageRequest(
            prompt=request.prompt,
            negative_prompt=given.get("negative_prompt"),
            width=width,
            height=height,
            steps=given.get("steps"),
            guidance=given.get("guidance"),
            seed=request.seed,
            image=image and cropped(image, size),
            mask=mask and cropped(mask, size),
            strength=given.get("strength"),
            progress=lambda *_: None,
            ignore=lambda _: None,
        )
        return GeneratorJob(replies, self._chunks(request, picture, replies))

    def _size_of(self, request: pb.DrawRequest, image: "Image | None") -> tuple[int, int]:
        """Unless it is given, an edit keeps its picture's shape, at no more than the usual area."""
        unit, usual = self.engine.size_multiple, self.engine.usual_size
        if request.width % unit or request.height % unit:
            message = f"size must be in multiples of {unit} for this model."
            raise HostlerError("invalid_request", message, param="size")
        if request.width or image is None:
            return (request.width, request.height) if request.width else usual
        scale = min(1, math.sqrt(math.prod(usual) / math.prod(image.size)))
        scale = min(scale, _LONGEST_SIDE / max(image.size))
        sides = (max(_SHORTEST_SIDE, side * scale) for side in image.size)
        width, height = (round(side / unit) * unit for side in sides)
        return width, height

    def _chunks(
        self, request: pb.DrawRequest, picture: ImageRequest, replies: Replies
    ) -> Generator[pb.DrawChunk, None, None]:
        for index in range(request.start_index, request.n or 1):
            seeded = replace(picture, seed=picture.seed + index)
            yield self._draw(seeded, index, request.format or "png", replies)

    def _draw(self, picture: ImageRequest, index: int, form: str, replies: Replies) -> pb.DrawChunk:
        def progress(done: int, steps: int) -> None:
            self.beat(replies)
            replies.write(pb.DrawChunk(index=index, done_steps=done, steps=steps))

        chunk, file = pb.DrawChunk(index=index, seed=picture.seed), io.BytesIO()
        image = self.engine.draw(replace(picture, progress=progress, ignore=chunk.ignored.append))
        image.save(file, form, **_SAVING[form])
        chunk.image, chunk.width, chunk.height = file.getvalue(), image.width, image.height
        return chunk
