"""For `hostler doctor`: prints the answer format of the LoadRequest on standard input.

A template is foreign code, so it runs in this process and never in the manager's.
"""

import sys
from pathlib import Path

from hostler_sdk._huggingface import chat_templates
from hostler_sdk._runtime.prompting.chats import TEMPLATE_ERRORS, ChatRenderer, tool_formats_of
from hostler_sdk.v1 import backend_pb2 as pb


def describe(load: pb.LoadRequest) -> str:
    source, for_tools = load.chat_template or None, None
    if source is None:
        source, for_tools = chat_templates(Path(load.path))
    if source is None:
        return "there is no chat template"
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}  # the format does not depend on these
    try:
        return ChatRenderer(source, for_tools, tokens, tool_formats_of(load)).format.describe()
    except TEMPLATE_ERRORS as error:
        return f"the chat template is broken: {error}"


if __name__ == "__main__":
    sys.stdout.buffer.write(describe(pb.LoadRequest.FromString(sys.stdin.buffer.read())).encode())
