"""Leaves out the pictures and documents of a chat that its model cannot take."""

from hostler.supervisor.instance import Instance
from hostler.supervisor.trace import Trace
from hostler_sdk import HostlerError
from hostler_sdk._shared.attachments import current_message, insert_texts, note
from hostler_sdk.v1 import backend_pb2 as pb


def fit_attachments(instance: Instance, chat: pb.Chat, trace: Trace) -> None:
    loaded, backend = instance.loaded, instance.backend
    if pb.CAPABILITY_IMAGES not in loaded.capabilities:
        refusal = (
            loaded.no_images_reason or f"This model takes text only, on the {backend} backend."
        )
        _leave_out(chat, "images", note("image", "this model takes text only"), refusal, trace)
    if pb.CAPABILITY_DOCUMENTS not in loaded.capabilities:
        refusal = f"The {backend} backend reads no documents. Put their text in the message."
        _leave_out(chat, "documents", note("document", "this model cannot open it"), refusal, trace)


def _leave_out(chat: pb.Chat, field: str, text: str, refusal: str, trace: Trace) -> None:
    for index, message in enumerate(chat.messages):
        if not (attachments := getattr(message, field)):
            continue
        if index == current_message(chat):
            raise HostlerError("unsupported", refusal, param=field)
        notes = [(each.position, text) for each in attachments]
        del attachments[:]
        insert_texts(message, notes)
        trace.note_ignored([field])
