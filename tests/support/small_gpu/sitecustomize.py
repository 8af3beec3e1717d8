"""Makes the supervisor see only the first GPU, and only SMALL_GPU_BYTES of it."""

import os
import sys
from dataclasses import replace

if "serve" in sys.orig_argv or "doctor" in sys.orig_argv:
    from hostler_llama_cpp import queries

    size, listed = int(os.environ["SMALL_GPU_BYTES"]), queries.devices
    queries.devices = lambda python: [replace(listed(python)[0], total_bytes=size, free_bytes=size)]
