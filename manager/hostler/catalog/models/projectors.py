"""Which projector belongs to a GGUF, from the names of the files beside it."""

import re
from collections.abc import Collection

from hostler.catalog.models.gguf_header import model_name

QUANTIZATION = r"(?:ud-)?(?:[it]?q\d\w*|bf16|fp?(?:16|32)|mxfp4\w*)"
_NOT_THE_NAME = re.compile(
    rf"(?<![a-z0-9])(?:mmproj|model|ggml|text|i1|{QUANTIZATION})(?![a-z0-9])"
)
_PREFERRED = ("f16", "bf16", "q8_0", "f32")


def is_projector(name: str) -> bool:
    return "mmproj" in name.lower() and name.lower().endswith(".gguf")


def _family(name: str) -> str:
    """What a model's quantisations and its projector have in common. Empty for mmproj-F16.gguf."""
    return re.sub(r"[\W_]", "", _NOT_THE_NAME.sub("", model_name(name).lower()))


def _precision_rank(name: str) -> int:
    words = re.split(r"[-.]", name.lower())
    return next((rank for rank, each in enumerate(_PREFERRED) if each in words), len(_PREFERRED))


class Projectors:
    def __init__(self, names: Collection[str]) -> None:
        """`names` are those of the files in one folder or repository."""
        self._by_family: dict[str, str] = {}
        for name in sorted(
            filter(is_projector, names), key=lambda each: (_precision_rank(each), each)
        ):
            self._by_family.setdefault(_family(name), name)
        models = (
            name for name in names if name.lower().endswith(".gguf") and not is_projector(name)
        )
        self._has_one_model = bool(self._by_family) and len(set(map(_family, models))) == 1

    def of(self, model: str) -> str | None:
        """One whose name says nothing of its model is used only where there can be no doubt."""
        if not self._by_family or is_projector(model):
            return None
        family = _family(model)
        if family in self._by_family and (family or self._has_one_model):
            return self._by_family[family]
        vaguer = (name for other, name in self._by_family.items() if other in family)
        return next(vaguer, None) if self._has_one_model else None

    def only(self) -> str | None:
        """For a repository, which is about one model whatever its files are called."""
        return next(iter(self._by_family.values())) if len(self._by_family) == 1 else None
