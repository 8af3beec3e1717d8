"""Leaves out the pictures and documents of a chat that its model cannot take."""

import itertools

from hostler.supervisor.instance import Instance
from hostler.supervisor.trace import Trace
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

_NO_PICTURE = "[image left out: this model takes text only]"


def fit_attachments(instance: Instance, chat: pb.Chat, trace: Trace) -> None:
    """A refusal of a picture in a tool's result would end an agent's session for good."""
    loaded = instance.loaded
    if pb.CAPABILITY_IMAGES in loaded.capabilities:
        return
    for message in chat.messages:
        if not message.images:
            continue
        if message.role != "tool":
            reason = f"This model takes text only, on the {instance.backend} backend."
            raise HostlerError("unsupported", loaded.no_images_reason or reason, param="images")
        cuts = sorted(image.position for image in message.images)
        content = message.content
        first, *others = (content[a:b] for a, b in itertools.pairwise([0, *cuts, len(content)]))
        lines = [first, *(line for text in others for line in (_NO_PICTURE, text))]
        message.content = "\n".join(filter(None, lines))
        del message.images[:]
        trace.note_ignored(["images"])
