"""/v1/images/generations and /v1/images/edits. No picture is kept on the server."""

import base64
import contextlib
import re
import time
from typing import Annotated, Literal

import pydantic
from aiohttp import web

from hostler.auth.access import Caller, allow
from hostler.common.limits import MAX_REQUEST_BYTES, invalid
from hostler.rest.bodies import checked, read_body
from hostler.rest.content import file_in
from hostler.rest.errors import openai_error
from hostler.rest.forms import read_form
from hostler.rest.replies import EVENT_STREAM, Event, Stream, reply_of_any_size
from hostler.rest.shapes import Body, Count, Json, refuse
from hostler.rest.state import SUPERVISOR, TRACE
from hostler.supervisor.requests.buffers import ReplyQueue, Upload
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()
_SIZE = re.compile(r"\s*([1-9]\d{0,8})\s*[xX*\N{MULTIPLICATION SIGN}]\s*([1-9]\d{0,8})\s*")
_ONE_PICTURE = "this model edits one picture at a time."


class _Generation(Body):
    model: str
    prompt: str
    n: Annotated[Count, pydantic.Field(ge=1)] = 1
    size: str = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    background: Literal["auto", "opaque", "transparent"] = "auto"
    stream: bool = False
    # These are not OpenAI's.
    progress: bool = False
    seed: Annotated[int, pydantic.Field(ge=-1, lt=2**63)] | None = None
    steps: Count | None = pydantic.Field(
        None, validation_alias=pydantic.AliasChoices("steps", "step")
    )
    guidance: float | None = None
    negative_prompt: str | None = None

    def request(self) -> pb.DrawRequest:
        if self.background == "transparent":
            raise refuse("background", "these models make opaque pictures.")
        if self.progress and not self.stream:
            raise invalid("progress", "needs stream to be true.")
        width, height = size_in(self.size)
        return pb.DrawRequest(
            model=self.model,
            prompt=self.prompt,
            negative_prompt=self.negative_prompt,
            n=self.n,
            width=width,
            height=height,
            steps=self.steps,
            guidance=self.guidance,
            seed=self.seed,
            format=self.output_format,
        )


class _FormEdit(_Generation):
    model_config = pydantic.ConfigDict(strict=False)  # a form's values are all strings

    strength: float | None = None

    def edit(self, image: bytes, mask: bytes) -> pb.DrawRequest:
        if not image:
            raise invalid("image", "is empty. Send the picture to edit.")
        request = self.request()
        request.MergeFrom(pb.DrawRequest(image=image, mask=mask, strength=self.strength))
        return request


class _Picture(Body):
    image_url: str


class _JsonEdit(_FormEdit):
    images: Annotated[list[_Picture], pydantic.Field(min_length=1, fail_fast=True)]
    mask: _Picture | None = None

    def request_with_pictures(self) -> pb.DrawRequest:
        if len(self.images) > 1:
            raise refuse("images[1]", _ONE_PICTURE)
        mask = file_in(self.mask.image_url, "mask") if self.mask else b""
        return self.edit(file_in(self.images[0].image_url, "images[0]"), mask)


def size_in(text: str) -> tuple[int, int]:
    """Zeros for the model's own."""
    if match := _SIZE.fullmatch(text):
        return int(match[1]), int(match[2])
    if text not in ("", "auto"):
        raise invalid("size", f"is {text[:40]!r}. Write a width and a height, as in 512x768.")
    return 0, 0


@routes.post("/v1/images/generations")
@allow(Caller.CLIENT)
async def generate(request: web.Request) -> web.StreamResponse:
    body, message = await read_body(request, _Generation, lambda body: (body, body.request()))
    return await _answer(request, body, message, "image_generation")


@routes.post("/v1/images/edits")
@allow(Caller.CLIENT)
async def edit(request: web.Request) -> web.StreamResponse:
    body: _FormEdit
    if request.content_type != "multipart/form-data":
        body, message = await read_body(
            request, _JsonEdit, lambda body: (body, body.request_with_pictures())
        )
        return await _answer(request, body, message, "image_edit")
    with contextlib.closing(Upload()) as image, contextlib.closing(Upload()) as mask:
        fields = await read_form(request, {"image": image, "mask": mask}, MAX_REQUEST_BYTES)
        body = checked(request, _FormEdit, fields)
        message = body.edit(b"".join(image.parts()), b"".join(mask.parts()))
    return await _answer(request, body, message, "image_edit")


async def _answer(
    request: web.Request, body: _Generation, message: pb.DrawRequest, kind: str
) -> web.StreamResponse:
    async with request.app[SUPERVISOR].run(request[TRACE], message) as replies:
        if body.stream:
            return await _send_events(request, body, replies, kind)
        pictures = [chunk async for chunk in replies if chunk.image]
    whole = _about(body, pictures[0]) | {
        "created": int(time.time()),
        "data": (_picture(body, chunk) for chunk in pictures),
    }
    return await reply_of_any_size(request, whole, large=True)


async def _send_events(
    request: web.Request, body: _Generation, replies: ReplyQueue, kind: str
) -> web.StreamResponse:
    stream = Stream(request, EVENT_STREAM)
    try:
        async for chunk in replies:
            if chunk.image:
                data = _about(body, chunk) | _picture(body, chunk)
                data |= {"type": f"{kind}.completed", "created_at": int(time.time())}
            elif body.progress:
                data = {"type": f"{kind}.progress", "step": chunk.done_steps, "steps": chunk.steps}
            else:
                continue
            event = Event(data | {"index": chunk.index}, data["type"], large=bool(chunk.image))
            await stream.send(stream.with_ignored([event]))
    except HostlerError as error:
        if not stream.started:
            raise
        await stream.send([Event(openai_error(error))])
    return stream.response


def _about(body: _Generation, chunk: pb.DrawChunk) -> Json:
    size = f"{chunk.width}x{chunk.height}"
    return {"size": size, "output_format": body.output_format, "background": "opaque"}


def _picture(body: _Generation, chunk: pb.DrawChunk) -> Json:
    text = base64.b64encode(chunk.image).decode()
    if body.response_format == "url":
        return {"url": f"data:image/{body.output_format};base64,{text}", "seed": chunk.seed}
    return {"b64_json": text, "seed": chunk.seed}
