"""The angles by which each position turns the pairs of a head."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# YaRN leaves alone the pairs that turn more often than the first in the original context, slows
# those that turn less often than the second, and blends the rest.
_YARN_TURNS = 32, 1


def rope_tables(network: Mapping[str, Any], positions: int) -> dict[str, NDArray[np.float32]]:
    size, base, factor = network["head_size"], network["rope_base"], network["rope_factor"]
    pairs = np.arange(size // 2)
    speeds = base ** (-2 * pairs / size) / np.array(network.get("rope_divisors", 1))
    length = 1.0
    if network["rope_scaling"] == "linear":
        speeds /= factor
    elif network["rope_scaling"] == "yarn":
        fast, slow = (
            size * math.log(network["rope_original"] / (2 * math.pi * turns)) / (2 * math.log(base))
            for turns in _YARN_TURNS
        )
        first, last = max(0, math.floor(fast)), min(size - 1, math.ceil(slow))
        slowed = np.clip((pairs - first) / max(0.001, last - first), 0, 1)
        speeds *= 1 - slowed + slowed / factor
        length += 0.1 * math.log(factor)
    angles = np.outer(np.arange(positions), speeds)
    return {
        "cos": (length * np.cos(angles)).astype(np.float32),
        "sin": (length * np.sin(angles)).astype(np.float32),
    }
