"""Imports exllamav2, which may compile its CUDA extension, and mends what it would get wrong."""

import copy
import fcntl
import os
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from hostler_exllamav2.attention import paged_attention
from hostler_sdk import LoadError, LoadSpec


def import_library(spec: LoadSpec) -> Any:
    prebuilt = find_spec("exllamav2_ext") is not None
    if prebuilt:
        # First, so that one built for another torch fails with its own message.
        __import__("exllamav2_ext")
    if not torch.cuda.is_available():
        raise LoadError(
            "torch finds no CUDA device. Check the driver, and install a CUDA build of torch."
        )
    if not prebuilt:
        _build_extension(spec)
    import exllamav2

    torch.set_num_threads(spec.threads)  # the import sets it to 1
    _mend_attention(spec)
    _mend_yarn()
    return exllamav2


def _build_extension(spec: LoadSpec) -> None:
    # Shared by all models; one folder for each torch, since the result fits only that.
    folder = spec.cache_dir.parents[1] / f"exllamav2-extension-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    done = threading.Event()
    threading.Thread(target=_report_build, args=(spec, folder, done), daemon=True).start()
    try:
        with (folder / "build.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # torch's own lock is a plain file. One left by a killed build would block for ever.
            (folder / "exllamav2_ext" / "lock").unlink(missing_ok=True)
            __import__("exllamav2")
    except (OSError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[-1][:300]
        raise LoadError(
            f"cannot build its CUDA extension: {cause}. "
            "Install the CUDA toolkit (nvcc), or a prebuilt exllamav2 wheel."
        ) from error
    finally:
        done.set()


def _report_build(spec: LoadSpec, folder: Path, done: threading.Event) -> None:
    # One file can take minutes, so the report goes by the clock. It stops after an hour with no
    # new file.
    built, quiet_seconds = 0, 0
    while not done.wait(1) and quiet_seconds < 3600:
        now_built = len(list(folder.glob("*/*.o")))
        quiet_seconds = quiet_seconds + 1 if now_built == built else 0
        built = now_built
        spec.progress(f"building the CUDA extension, once ({built} files done)", None)


def _mend_attention(spec: LoadSpec) -> None:
    """Without flash-attn the library cannot batch, and its fallback applies no causal mask."""
    from exllamav2 import attn

    # flash-attn also needs an Ampere GPU or newer.
    if attn.has_flash_attn_with_paged and getattr(attn, "is_ampere_or_newer_gpu", False):
        return
    attn.flash_attn_with_kvcache = paged_attention
    attn.has_flash_attn = False
    attn.has_flash_attn_with_paged = True
    attn.has_flash_attn_with_window = True
    attn.has_flash_attn_with_softcap = True
    spec.note("attention runs in plain torch; installing flash-attn would make it faster")


def _mend_yarn() -> None:
    """The library shapes YaRN by the loaded context, where transformers uses the trained one."""
    from exllamav2 import rope

    original = rope.get_rope_params_yarn

    def by_trained_length(device: Any, config: Any, base: float) -> Any:
        config = copy.copy(config)
        config.max_seq_len = config.yarn_rope_original_max_position_embeddings
        # Otherwise it would not scale at this length.
        config.yarn_rope_original_max_position_embeddings = 0
        return original(device, config, base)

    rope.get_rope_params_yarn = by_trained_length
