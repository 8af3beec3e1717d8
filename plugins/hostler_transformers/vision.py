"""Pictures for a vision model, by way of its own processor."""

from collections import OrderedDict
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from hostler_sdk import LoadSpec, Picture, Sequence, common_length

_QUESTION = "Q"
_REMEMBERED = 256
_TOKEN_KINDS = ("token_type_ids", "mm_token_type_ids")  # 1 for each of a picture's embeddings


def is_vision_model(spec: LoadSpec) -> bool:
    if not spec.path.is_dir():
        return False
    config, _ = transformers.PretrainedConfig.get_config_dict(spec.path, local_files_only=True)
    is_known = config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return is_known and "vision_config" in config


class Vision:
    def __init__(self, spec: LoadSpec, model: Any) -> None:
        """Raises whatever transformers does, if the processor cannot be used."""
        from PIL import Image

        auto: Any = transformers.AutoProcessor
        self._processor = auto.from_pretrained(
            spec.path, local_files_only=True, trust_remote_code=False
        )
        self._model = model
        self._embedding: int = model.config.image_token_id
        self._placeholder = self._find_placeholder()
        self._tokens: OrderedDict[int, list[int]] = OrderedDict()
        if self._embedding not in self._process([Image.new("RGB", (64, 64))])["input_ids"][0]:
            raise ValueError("its processor puts no picture into the prompt")

    def _find_placeholder(self) -> str:
        """What the chat template writes for a picture, and the processor then expands."""

        def rendered(*parts: dict[str, str]) -> str:
            message = {"role": "user", "content": [{"type": "text", "text": _QUESTION}, *parts]}
            return str(self._processor.apply_chat_template([message]))

        without, with_one = rendered(), rendered({"type": "image"})
        # From the end, since a picture's marker and the turn's end often begin alike.
        ending = _shared(without[::-1], with_one[::-1])
        start = _shared(without[: len(without) - ending], with_one)
        found = with_one[start : len(with_one) - ending]
        return found if self._processor.image_token in found else str(self._processor.image_token)

    def _process(self, images: list[Any]) -> Any:
        text = self._placeholder * len(images)
        return self._processor(
            text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
        )

    def tokens_of(self, picture: Picture) -> list[int]:
        if (tokens := self._tokens.pop(picture.key, None)) is None:
            ids = self._process([picture.pixels()])["input_ids"][0].tolist()
            tokens = [picture.key if each == self._embedding else each for each in ids]
        self._tokens[picture.key] = tokens
        if len(self._tokens) > _REMEMBERED:
            self._tokens.popitem(last=False)
        return tokens

    def inputs(self, sequence: Sequence, tokens: list[int]) -> tuple[list[int], dict[str, Any]]:
        """The ids that the model knows for `tokens`, and its arguments for their pictures."""
        images, index = [], 0
        keys = [token for token in tokens if token < 0]
        while index < len(keys):
            picture = sequence.pictures[keys[index]]
            images.append(picture.pixels())
            index += self.tokens_of(picture).count(picture.key)
        ids = [self._embedding if token < 0 else token for token in tokens]
        found = self._process(images).to(self._model.device, self._model.dtype)
        more = {name: found[name] for name in found.keys() - {"input_ids", "attention_mask"}}
        for name in more.keys() & _TOKEN_KINDS:
            kinds = [[int(token < 0) for token in tokens]]
            more[name] = torch.tensor(kinds, device=self._model.device)
        return ids, more


def _shared(one: str, other: str) -> int:
    return common_length(list(map(ord, one)), list(map(ord, other)))
