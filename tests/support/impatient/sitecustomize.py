"""With this folder on its PYTHONPATH, a server keeps its streams alive twenty times a second."""

import sys

if "serve" in sys.orig_argv:  # and not its backends
    from hostler.rest import answers

    answers.KEEP_ALIVE_SECONDS = 0.05
