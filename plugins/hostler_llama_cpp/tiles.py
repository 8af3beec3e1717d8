"""Where a prompt's pictures lie, and what they do to the positions of its tokens.

With M-RoPE, as in Qwen's models, a tile's embeddings share a few positions, so a later token's
position is less than its index.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hostler_sdk import Tile


class TileShape(NamedTuple):
    embeddings: int
    positions: int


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


def position_of(tiles: Sequence[Tile], index: int) -> int:
    """A tile that `index` would cut counts whole."""
    begun = [tile for tile in tiles if tile.start < index]
    end = max(index, begun[-1].end) if begun else index
    return end - sum(tile.end - tile.start - tile.positions for tile in begun)
