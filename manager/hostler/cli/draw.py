"""draw: a picture from a prompt, or an edit of one."""

import base64
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostler.cli import options
from hostler.cli.client import Client
from hostler.cli.display import say
from hostler.cli.files import format_of, progress_bar, writing
from hostler.cli.hosts import own_settings, own_supervisor, serves
from hostler.cli.user_text import checked_text
from hostler.common.settings import SupervisorSettings
from hostler_sdk import HostlerError

if TYPE_CHECKING:
    from hostler_sdk.v1.backend_pb2 import DrawChunk, DrawRequest

_FORMAT_OF_SUFFIX = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}


def draw(
    model: Annotated[str, typer.Argument(help="A name, a path, or a Hugging Face id.")],
    prompt: Annotated[str, typer.Argument(help="What the picture shows.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, .jpg or .webp file.")],
    size: Annotated[str, typer.Option(help="Such as 512x768. Default: the model's.")] = "",
    steps: Annotated[int | None, typer.Option(min=1, max=2**16, help="More take longer.")] = None,
    guidance: Annotated[float | None, typer.Option(help="How closely to follow.")] = None,
    seed: Annotated[int | None, typer.Option(min=-1, max=2**62, help="To repeat one.")] = None,
    negative_prompt: Annotated[str | None, typer.Option(help="What it must not show.")] = None,
    image: Annotated[Path | None, typer.Option(help="A picture to edit.")] = None,
    mask: Annotated[Path | None, typer.Option(help="Clear or white where to edit.")] = None,
    strength: Annotated[float | None, typer.Option(help="Of an edit, up to 1.")] = None,
    yes: options.Yes = False,
    models: options.Models = None,
    cache: options.Cache = None,
    server: options.Server = None,
    api_key: options.Key = None,
    stall_timeout: options.StallTimeout = SupervisorSettings.stall_timeout,
) -> None:
    """Make a picture, or edit one, pulling the model if need be."""
    from hostler.rest.openai.images import size_in
    from hostler.tasks.validation import validate_draw
    from hostler_sdk.v1.backend_pb2 import DrawRequest

    width, height = size_in(size)
    request = DrawRequest(
        prompt=checked_text(prompt, "The prompt"),
        negative_prompt=negative_prompt and checked_text(negative_prompt, "--negative-prompt"),
        format=format_of(output, _FORMAT_OF_SUFFIX),
        width=width,
        height=height,
        steps=steps,
        guidance=guidance,
        seed=seed,
        image=_contents(image),
        mask=_contents(mask),
        strength=strength,
    )
    validate_draw(request)  # before a download of gigabytes
    client, picture = Client(server, api_key), None
    with contextlib.ExitStack() as stack:
        if serves(client, model, named=server is not None, yes=yes):
            chunks = _from_server(client, model, request)
        else:
            settings = own_settings(cache, stall_timeout)
            own = stack.enter_context(own_supervisor(model, models, settings, task="draw", yes=yes))
            chunks = stack.enter_context(contextlib.closing(own.replies(request)))
        show = stack.enter_context(progress_bar("drawing"))
        for chunk in chunks:
            if chunk.image:
                picture = chunk
            else:
                show(chunk.done_steps, chunk.steps)
    if picture is None:
        raise HostlerError("backend_failed", "No picture came: the server went away.")
    for part in picture.ignored:
        say(f"warning: {part} had no effect.")
    say(f"Seed: {picture.seed}")
    with writing(output) as file:
        file.write(picture.image)


def _contents(file: Path | None) -> bytes:
    data = file.read_bytes() if file else b""
    if file and not data:
        raise HostlerError("invalid_request", f"{file} is empty.")
    return data


def _from_server(client: Client, model: str, request: "DrawRequest") -> Iterator["DrawChunk"]:
    from hostler_sdk.v1.backend_pb2 import DrawChunk

    given = {field.name: value for field, value in request.ListFields()}
    body = {"model": model, "stream": True, "progress": True, "output_format": given.pop("format")}
    if request.width:
        body["size"] = f"{given.pop('width')}x{given.pop('height')}"
    if request.image:
        body["images"] = [{"image_url": base64.b64encode(given.pop("image")).decode()}]
    if request.mask:
        body["mask"] = {"image_url": base64.b64encode(given.pop("mask")).decode()}
    path = f"/v1/images/{'edits' if request.image else 'generations'}"
    for event in client.lines(path, body | given):
        yield DrawChunk(
            image=base64.b64decode(event.get("b64_json", "")),
            seed=event.get("seed", 0),
            done_steps=event.get("step", 0),
            steps=event.get("steps", 0),
            ignored=event.get("hostler_ignored"),
        )
