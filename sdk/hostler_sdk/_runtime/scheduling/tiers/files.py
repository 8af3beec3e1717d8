"""One entry of the disk tier as a file.

    name:     KIND-START-PREFIX-DIGEST_OF_TOKENS.kv
    content:  magic, checksum, bytes of tokens, bytes of state; the tokens; the state

An engine trusts the states that it is given, so one is returned only if all of it checks out. The
checksum covers the name, and the name the model's identity, so a file cannot pass for another.
"""

import hashlib
import os
import re
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hostler_sdk._runtime.scheduling.tiers.entries import Key, Kind

SUFFIX = ".kv"
UNFINISHED = ".unfinished"
_MAGIC = b"hstlrkv1"
_HEADER = struct.Struct("<8sIQQ")
_NAME = re.compile(rf"({'|'.join(Kind)})-([0-9]+)-([0-9a-f]{{32}})-[0-9a-f]{{32}}\{SUFFIX}")


class DamagedError(Exception):
    pass


def name_of(key: Key) -> str:
    digest = hashlib.sha256(key.tokens).hexdigest()[:32]
    return f"{key.kind}-{key.start}-{key.prefix}-{digest}{SUFFIX}"


def parse_name(name: str) -> Key | None:
    """The key without its tokens, or None for a name that is not an entry's."""
    match = _NAME.fullmatch(name)
    return match and Key(Kind(match[1]), int(match[2]), match[3])


def size_of(key: Key, state: memoryview) -> int:
    return _HEADER.size + len(key.tokens) + len(state)


def write(folder: Path, key: Key, state: memoryview) -> None:
    """The entry appears whole or not at all. After a power cut, its checksum decides."""
    target = folder / name_of(key)
    unfinished = target.with_suffix(UNFINISHED)
    header = _HEADER.pack(_MAGIC, _checksum(key, state), len(key.tokens), len(state))
    try:
        with open(unfinished, "xb", opener=open_privately) as file:
            file.write(header + key.tokens)
            file.write(state)
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)


def read_key(path: Path) -> tuple[Key, int]:
    """The key, and the size of the state."""
    with open(path, "rb", opener=open_privately) as file:
        key, size, _ = _read_head(file, path.name)
    return key, size


def read_state(path: Path) -> memoryview:
    with open(path, "rb", opener=open_privately) as file:
        key, size, checksum = _read_head(file, path.name)
        state = np.empty(size, np.uint8).data
        if file.readinto(state) != size or _checksum(key, state) != checksum:
            raise DamagedError
    return state


def open_privately(path: str, flags: int) -> int:
    # A link could lead anywhere, and a pipe in an entry's place would block for ever.
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _read_head(file: BinaryIO, name: str) -> tuple[Key, int, int]:
    status, named = os.fstat(file.fileno()), parse_name(name)
    if named is None or status.st_uid != os.geteuid() or status.st_size < _HEADER.size:
        raise DamagedError
    magic, checksum, token_bytes, state_bytes = _HEADER.unpack(file.read(_HEADER.size))
    if magic != _MAGIC or _HEADER.size + token_bytes + state_bytes != status.st_size:
        raise DamagedError
    key = Key(named.kind, named.start, named.prefix, file.read(token_bytes))
    if name_of(key) != name:
        raise DamagedError
    return key, state_bytes, checksum


def _checksum(key: Key, state: memoryview) -> int:
    return zlib.crc32(state, zlib.crc32(name_of(key).encode()))
