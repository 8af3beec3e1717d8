"""Notices when a file that a backend has mapped is written over.

The backend's weights then change under it, and it would answer nonsense as if nothing were wrong.
A file that is replaced by a rename, or deleted, does no harm: the mapping keeps the old one.
"""

from collections.abc import Mapping
from pathlib import Path

from hostler.catalog.files import Stamp, stamp_of


class MappedFiles:
    def __init__(self, pid: int, stamps: Mapping[Path, Stamp | None]) -> None:
        """`stamps` has every file that the process may have mapped."""
        self._pid = pid
        self._stamps = {path: stamp for path, stamp in stamps.items() if stamp}

    def overwritten(self) -> Path | None:
        """A write changes a file's time before its bytes, so no wrong reply can slip through."""
        for path, loaded in list(self._stamps.items()):
            if stamp_of(path) == loaded:
                continue
            is_mapped = self._is_mapped(loaded.inode)
            # Looked at again, since a rename over the file changes its time before taking its name.
            if is_mapped and (now := stamp_of(path)) and now.inode == loaded.inode:
                return path
            del self._stamps[path]
        return None

    def _is_mapped(self, inode: int) -> bool:
        try:
            mappings = Path(f"/proc/{self._pid}/maps").read_bytes().splitlines()
        except OSError:
            return True  # the process is gone, or the system does not tell
        return any(int(line.split()[4]) == inode for line in mappings)
