"""A tiny Llama at 4 bits, as EXL2 or GPTQ, beside the fp16 model that has the same weights."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

from tests.support.parrot import byte_spellings

WIDTH, VOCABULARY, GROUP, LAYERS = 256, 256, 128, 2
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MATRICES = [
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
]


def _packed(nibbles):
    """Each eight rows in one, the first in the lowest bits."""
    eights = nibbles.astype(np.uint32).reshape(-1, 8, nibbles.shape[1])
    shifts = np.arange(0, 32, 4, dtype=np.uint32)[:, None]
    return (eights << shifts).sum(axis=1, dtype=np.uint32).view(np.int32)


def _exl2(values, random):
    groups = WIDTH // GROUP
    levels, largest = random.integers(8, 16, (groups, WIDTH)), np.full(groups, 1 / 64, np.float16)
    stored = {
        "q_weight": _packed(values),
        "q_scale": _packed(levels.T).T,
        "q_scale_max": largest,
        "q_groups": np.array([(4, n * GROUP // 8) for n in range(groups)], np.int16).ravel(),
        "q_invperm": np.arange(WIDTH, dtype=np.int32),
    }
    return stored, ((levels + 1) / 16) ** 2 * largest[:, None]


def _gptq(values, random):
    scales = random.uniform(1 / 128, 1 / 64, (WIDTH // GROUP, WIDTH)).astype(np.float16)
    stored = {
        "qweight": _packed(values),
        "qzeros": _packed(np.full(scales.T.shape, 7)).T,  # one less than the zero
        "scales": scales,
        "g_idx": np.arange(WIDTH, dtype=np.int32) // GROUP,
    }
    return stored, scales


def write(folder, kind):
    """Returns the two folders."""
    random = np.random.default_rng(0)
    embeddings = random.normal(size=(VOCABULARY, WIDTH)).astype(np.float16)
    plain = {"model.embed_tokens.weight": embeddings, "lm_head.weight": embeddings[::-1] / 16}
    layers = [f"model.layers.{number}" for number in range(LAYERS)]
    norms = [f"{each}.{name}_layernorm" for each in layers for name in ("input", "post_attention")]
    plain |= {f"{name}.weight": np.ones(WIDTH, np.float16) for name in ("model.norm", *norms)}
    packed = dict(plain)
    for name in (f"{layer}.{matrix}" for layer in layers for matrix in _MATRICES):
        values = random.integers(1, 16, (WIDTH, WIDTH))  # inputs by outputs
        stored, scales = {"EXL2": _exl2, "GPTQ": _gptq}[kind](values, random)
        packed |= {f"{name}.{part}": tensor for part, tensor in stored.items()}
        plain[f"{name}.weight"] = ((values - 8) * scales.repeat(GROUP, 0)).T.astype(np.float16)
    return _save(folder / kind, packed), _save(folder / "fp16", plain)


def _save(folder, tensors):
    folder.mkdir()
    contiguous = {name: np.ascontiguousarray(each) for name, each in tensors.items()}
    save_file(contiguous, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(models.BPE({text: n for n, text in enumerate(byte_spellings())}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
