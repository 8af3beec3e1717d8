"""Turns pictures into embeddings, with llama.cpp's mtmd."""

import ctypes
import functools
import math
import weakref
from collections import OrderedDict
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp
from numpy.typing import NDArray

from hostler_llama_cpp import sizes
from hostler_llama_cpp.context import Context
from hostler_llama_cpp.native import POOL_FULL
from hostler_llama_cpp.native_log import LOG
from hostler_llama_cpp.tiles import TileShape, find_tiles
from hostler_sdk import HostlerError, LoadError, LoadSpec, Picture, Sequence, Tile

mtmd: Any = mtmd_cpp
Size = tuple[int, int]
_TEXT_CHUNK = 0  # enum mtmd_input_chunk_type
_EMBEDDING = -1  # in a layout's tokens
# A tile's cost grows with the square of its size. A larger one would take a CPU minutes.
_CPU_TILE_EMBEDDINGS = 1024
_REMEMBERED_SIZES = 512


class _Layout:
    """What mtmd makes of a picture: the model's markers and the tiles between them."""

    def __init__(self, projector: Any, size: Size, pixels: bytes | None = None) -> None:
        """Without pixels it is quick, and good for everything but encoding."""
        self.size = size
        chunks = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, chunks)
        data = ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(*size, data)
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        failed = mtmd.mtmd_tokenize(projector, chunks, ctypes.byref(text), bitmaps, 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            message = f"The model cannot take a picture of {size[0]} by {size[1]} pixels"
            raise HostlerError("invalid_request", f"{message}: {LOG.failure()}", param="messages")
        self.tokens: list[int] = []
        self.tiles: list[Any] = []
        self.shapes: list[TileShape] = []
        for number in range(mtmd.mtmd_input_chunks_size(chunks)):
            self._add(mtmd.mtmd_input_chunks_get(chunks, number))

    def _add(self, chunk: Any) -> None:
        count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if mtmd.mtmd_input_chunk_get_type(chunk) == _TEXT_CHUNK:
            ids = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))
            self.tokens += ids[:count]
        else:
            self.tokens += [_EMBEDDING] * count
            self.tiles.append(chunk)
            self.shapes.append(TileShape(count, mtmd.mtmd_input_chunk_get_n_pos(chunk)))

    @property
    def largest_tile(self) -> int:
        return max(shape.embeddings for shape in self.shapes)


class Projector:
    def __init__(
        self, spec: LoadSpec, path: Path, model: llama_cpp.llama_model_p, context: Context
    ) -> None:
        spec.progress("loading the projector", None)
        mtmd.mtmd_helper_log_set(LOG.callback, None)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = spec.settings.get("gpu_layers", 0) != 0
        params.n_threads = spec.threads
        params.print_timings = False
        params.warmup = params.use_gpu  # a GPU's memory must be taken while it is free
        params.image_max_tokens = spec.settings.get("image_max_tokens", -1)
        self._native = mtmd.mtmd_init_from_file(bytes(path), model, params)
        if not self._native:
            raise LoadError(LOG.failure())
        if not mtmd.mtmd_support_vision(self._native):
            raise LoadError("it is for sound, not pictures")
        self._context, self._batch_tokens = context, sizes.batch_tokens(spec.settings)
        self._width = llama_cpp.llama_model_n_embd_inp(model)
        self._shrinks = not params.use_gpu and "image_max_tokens" not in spec.settings
        self._layout = functools.lru_cache(_REMEMBERED_SIZES)(self._layout_for)
        self._open: tuple[int, _Layout] | None = None  # the picture that is being encoded
        # For a picture that comes again after other words, where the prefix cache cannot help.
        self._encoded: OrderedDict[tuple[int, int], NDArray[np.float32]] = OrderedDict()

    def _layout_for(self, size: Size) -> _Layout:
        layout = _Layout(self._native, size)
        scale = 1.0
        while self._shrinks and layout.largest_tile > _CPU_TILE_EMBEDDINGS:
            scale *= min(0.95, math.sqrt(_CPU_TILE_EMBEDDINGS / layout.largest_tile))
            if min(size) * scale < 8:  # its tiles have one size, whatever the picture's
                return _Layout(self._native, size)
            layout = _Layout(self._native, (int(size[0] * scale), int(size[1] * scale)))
        return layout

    def tokens_of(self, picture: Picture) -> list[int]:
        tokens = self._layout(picture.size).tokens
        return [picture.key if token == _EMBEDDING else token for token in tokens]

    def tiles_of(self, sequence: Sequence) -> list[Tile]:
        shapes = {key: self._layout(each.size).shapes for key, each in sequence.pictures.items()}
        return find_tiles(sequence.tokens, shapes)

    def place(self, slot: int, tiles: list[Tile]) -> None:
        self._context.tiles[slot] = tiles

    def compute(self, picture: Picture, tile: Tile, slot: int) -> bool:
        embeddings, layout = self._embeddings(picture, tile), self._layout(picture.size)
        result = mtmd.mtmd_helper_decode_image_chunk(
            self._native,
            self._context.native,
            layout.tiles[tile.number],
            embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
            self._context.position(slot, tile.start),
            slot,
            self._batch_tokens,
            ctypes.byref(llama_cpp.llama_pos()),
            mtmd.mtmd_helper_post_decode_callback(),
            None,
        )
        if result not in (0, POOL_FULL):
            raise RuntimeError(f"A picture could not be computed: {LOG.failure()}")
        LOG.errors.clear()
        return not result

    def _embeddings(self, picture: Picture, tile: Tile) -> NDArray[np.float32]:
        name = tile.key, tile.number
        found = self._encoded.pop(name, None)
        embeddings = self._encoded[name] = self._encode(picture, tile) if found is None else found
        kept = sum(each.nbytes for each in self._encoded.values())
        while kept > sizes.ENCODED_PICTURE_BYTES and len(self._encoded) > 1:
            kept -= self._encoded.popitem(last=False)[1].nbytes
        return embeddings

    def _encode(self, picture: Picture, tile: Tile) -> NDArray[np.float32]:
        if self._open is None or self._open[0] != picture.key:
            size = self._layout(picture.size).size
            pixels = picture.pixels().resize(size).tobytes()
            self._open = picture.key, _Layout(self._native, size, pixels)
        _, layout = self._open
        if tile.number == len(layout.tiles) - 1:
            self._open = None
        if mtmd.mtmd_encode_chunk(self._native, layout.tiles[tile.number]):
            raise HostlerError("internal", f"A picture could not be encoded: {LOG.failure()}")
        shape = tile.end - tile.start, self._width
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._native), shape).copy()
