"""The models of the chaos benchmark. Each makes requests, and knows their exact answers."""

import string
import zlib
from random import Random

from tests.support import models, parrot

POISONS = ("\a", "\x06")  # a prompt with one of these crashes the engine


class Scripted:
    def __init__(self, server):
        script = {"step_seconds": 0.002, "quiet": True, "concurrency": 16}
        script["on_token"] = f"if set({POISONS}) & set(prompt): die(signal.SIGSEGV)"
        self.name = server.script(first=script)

    def question(self, random):
        """The request's fields, the answer's text, and its length in tokens."""
        prompt, length = f"request {random.random()}", random.randint(1, 40)
        tokens = [256, *prompt.encode()]
        for _ in range(length):
            tokens.append(97 + zlib.crc32(repr((len(tokens), tokens[-64:])).encode()) % 26)
        return {"prompt": prompt, "max_tokens": length}, bytes(tokens[-length:]).decode(), length


class Parrot:
    """It goes on from wherever its prompt leaves off, so another's cache gives a wrong answer."""

    def __init__(self, server, name):
        self.name = name
        self._text = "".join(Random(name).choices(string.ascii_lowercase, k=130))
        parrot.write(server.folder / f"{name}.gguf", self._text)

    def question(self, random):
        start, length = random.randint(1, 90), random.randint(1, 40)
        prompt = f"{random.randrange(10**6)} {self._text[:start]}"
        return {"prompt": prompt, "max_tokens": length}, self._text[start : start + length], length


class Smol:
    """The real small model, held to words that only this request has."""

    def __init__(self, server):
        self.name = models.link(models.download(), server.folder / "smol").name

    def question(self, random):
        answer = f" ticket {random.randrange(10**6)}"
        return {"prompt": "Your number is", "max_tokens": 40, "regex": answer}, answer, None


def install(server, backend):
    if backend == "scripted":
        return [Scripted(server) for _ in range(3)]
    return [Parrot(server, "polly"), Parrot(server, "flint"), Smol(server)]
