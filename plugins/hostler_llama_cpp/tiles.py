"""Where a prompt's pictures lie, and what they do to the positions of its tokens.

A tile is a part of a picture that is encoded and computed as one. A slot that has any of a tile's
embeddings has them all. With M-RoPE, as in Qwen's models, they share a few positions, so a later
token's position is less than its index.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class TileShape(NamedTuple):
    embeddings: int
    positions: int


class Tile(NamedTuple):
    start: int  # the indices of its embeddings among the prompt's tokens
    end: int
    positions: int
    key: int  # of its picture
    number: int  # among that picture's tiles


def find_tiles(tokens: list[int], shapes: Mapping[int, Sequence[TileShape]]) -> list[Tile]:
    """`shapes` has each picture's tiles, by its key."""
    tiles, seen, index = [], Counter[int](), 0
    while shapes and index < len(tokens):
        if (key := tokens[index]) >= 0:
            index += 1
            continue
        number = seen[key] % len(shapes[key])  # a picture may come twice
        seen[key] += 1
        embeddings, positions = shapes[key][number]
        tiles.append(Tile(index, index + embeddings, positions, key, number))
        index += embeddings
    return tiles


def next_tile(tiles: Sequence[Tile], index: int) -> Tile | None:
    return next((tile for tile in tiles if tile.start >= index), None)


def past_its_tile(tiles: Sequence[Tile], index: int) -> int:
    """`index`, or the end of the tile that it would cut."""
    return next((tile.end for tile in tiles if tile.start < index < tile.end), index)


def position_of(tiles: Sequence[Tile], index: int) -> int:
    index = past_its_tile(tiles, index)
    saved = (tile.end - tile.start - tile.positions for tile in tiles if tile.end <= index)
    return index - sum(saved)
