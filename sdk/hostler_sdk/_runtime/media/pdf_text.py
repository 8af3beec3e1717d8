"""A program that takes a PDF on stdin, and writes its text, or else why not and status 3.

A backend runs it as a child, since a few kilobytes of PDF can cost pypdf minutes and gigabytes. A
thread could not be stopped, and would take the GIL from the engine. It imports nothing of the SDK,
so that it starts quickly.
"""

import contextlib
import io
import resource
import sys

MAX_PAGES = 1000
MAX_CHARACTERS = 4 * 2**20
MAX_CPU_SECONDS = 30
REFUSED = 3
_MAX_MEMORY_BYTES = 2**30
_IN_PARTS = "Send it in parts, or send its text."


class RefusedError(Exception):
    """Its text goes on from the document's name."""


def text_of(data: bytes) -> str:
    import pypdf

    try:
        # One that only forbids printing or copying opens with the empty password, as in any viewer.
        pages = pypdf.PdfReader(io.BytesIO(data)).pages
        if len(pages) > MAX_PAGES:
            raise RefusedError(f"has {len(pages)} pages, and the limit is {MAX_PAGES}. {_IN_PARTS}")
        texts, length = [], 0
        for page in pages:
            texts.append(page.extract_text().strip())
            length += len(texts[-1])
            if length > MAX_CHARACTERS:
                raise RefusedError(f"has more than {MAX_CHARACTERS} characters. Send it in parts.")
    except RefusedError:
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise RefusedError("is an encrypted PDF. Send a copy without the password.") from None
    except (MemoryError, pypdf.errors.LimitReachedError):
        raise RefusedError(f"is a PDF that expands to too much to read. {_IN_PARTS}") from None
    except Exception as error:  # on a damaged file pypdf raises built-in errors of every kind too
        cause = str(error)[:100] or type(error).__name__
        raise RefusedError(f"is a PDF that is cut short or damaged ({cause}).") from None
    if not length:
        raise RefusedError(
            "is a PDF with no text, such as a scan. Run OCR on it, or send its pages as pictures."
        )
    return "\n\n".join(text or f"[page {n} has no text]" for n, text in enumerate(texts, 1))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the limit on time would leave a core file
    for kind, limit in (
        (resource.RLIMIT_CPU, MAX_CPU_SECONDS),
        (resource.RLIMIT_AS, _MAX_MEMORY_BYTES),
    ):
        with contextlib.suppress(ValueError):  # there is a lower one, or macOS does not take it
            resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))
    try:
        text, status = text_of(sys.stdin.buffer.read()), 0
    except RefusedError as error:
        text, status = str(error), REFUSED
    sys.stdout.buffer.write(text.encode(errors="replace"))  # fonts can map to half a surrogate pair
    sys.exit(status)


if __name__ == "__main__":
    main()
