"""GGUFs with the shapes of popular models, quantised about as Q4_K_M is."""

import math
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.support.parrot import BOS, EOS, byte_spellings
from tests.support.random_gguf import TEMPLATE


class Model(NamedTuple):
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int
    context: int
    experts: int = 0
    used_experts: int = 0
    window: int = 0
    has_own_output: bool = True


MODELS = {
    "llama3.1-8b": Model("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072),
    "qwen3-14b": Model("qwen3", 40, 5120, 17408, 40, 8, 128, 151936, 40960),
    "gemma3-27b": Model("gemma3", 62, 5376, 21504, 32, 16, 128, 262208, 131072, 0, 0, 1024, False),
    "qwen3-30b-a3b": Model("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, 40960, 128, 8),
    "qwen3-32b": Model("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, 40960),
    "llama3.3-70b": Model("llama", 80, 8192, 28672, 64, 8, 128, 128256, 131072),
    "gpt-oss-120b": Model("gpt-oss", 36, 2880, 2880, 64, 8, 64, 201088, 131072, 128, 4, 128),
}
LLAMA_1B = Model("llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, has_own_output=False)


def _layer(model):
    width, inner, keys = model.width, model.heads * model.head, model.kv_heads * model.head
    outputs = {"attn_q": inner, "attn_k": keys, "attn_v": keys}
    shapes = {f"{name}.weight": (size, width) for name, size in outputs.items()}
    shapes |= {"attn_output.weight": (width, inner), "attn_norm.weight": (width,)}
    up, down = (model.feed_forward, width), (width, model.feed_forward)
    for name, shape in {"ffn_gate": up, "ffn_up": up, "ffn_down": down}.items():
        if model.experts:
            shapes[f"{name}_exps.weight"] = (model.experts, *shape)
        else:
            shapes[f"{name}.weight"] = shape
    if model.experts:
        shapes["ffn_gate_inp.weight"] = (model.experts, width)
    if model.architecture == "gpt-oss":
        shapes |= {name.replace("weight", "bias"): shape[:-1] for name, shape in shapes.items()}
        del shapes["attn_norm.bias"]
        return shapes | {
            "post_attention_norm.weight": (width,),
            "attn_sinks.weight": (model.heads,),
        }
    if model.architecture != "llama":
        shapes |= dict.fromkeys(("attn_q_norm.weight", "attn_k_norm.weight"), (model.head,))
    if model.architecture == "gemma3":
        shapes |= dict.fromkeys(("post_attention_norm.weight", "post_ffw_norm.weight"), (width,))
    return shapes | {"ffn_norm.weight": (width,)}


def _shapes(model):
    embeddings = ["token_embd.weight", *["output.weight"] * model.has_own_output]
    shapes = dict.fromkeys(embeddings, (model.vocabulary, model.width))
    for number in range(model.layers):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in _layer(model).items()}
    return shapes | {"output_norm.weight": (model.width,)}


def _is_a_matrix(name, shape):
    return len(shape) > 1 and name.endswith("weight") and "gate_inp" not in name


def _type_of(name, shape):
    if not _is_a_matrix(name, shape):
        return Type.F32
    if shape[-1] % 256:
        return Type.MXFP4 if "exps" in name else Type.Q8_0
    is_in_an_even_layer = name.startswith("blk.") and int(name.split(".")[1]) % 2 == 0
    is_finer = is_in_an_even_layer and ("ffn_down" in name or "attn_v" in name)
    return Type.Q6_K if is_finer or name == "output.weight" else Type.Q4_K


def _writer(path, model):
    file = gguf.GGUFWriter(path, model.architecture)
    keys = {
        "block_count": model.layers,
        "context_length": model.context,
        "embedding_length": model.width,
        "feed_forward_length": model.feed_forward,
        "vocab_size": model.vocabulary,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head,
        "attention.value_length": model.head,
        "attention.sliding_window": model.window,
        "expert_count": model.experts,
        "expert_used_count": model.used_experts,
        "expert_feed_forward_length": model.feed_forward if model.experts else 0,
    }
    for name, value in keys.items():
        if value:
            file.add_uint32(f"{model.architecture}.{name}", value)
    file.add_layer_norm_rms_eps(1e-6)
    return file


def write_sparse(path, model):
    """Only its header takes any disk."""
    file, size = _writer(path, model), 0
    file.add_tokenizer_model("none")
    for name, shape in _shapes(model).items():
        kind = _type_of(name, shape)
        stored = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        file.add_tensor_info(name, shape, np.dtype(np.float32), stored, kind)
        size += stored + file.data_alignment
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_ti_data_to_file()
    file.close()
    with path.open("r+b") as opened:
        opened.truncate(path.stat().st_size + size)
    return path


def write_random(path, model):
    """At Q8_0, to be timed. It writes made-up words, and never a lone byte or its end."""
    file, random = _writer(path, model), np.random.default_rng(0)
    first = [*byte_spellings(), BOS, EOS, "ĀĀ"]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2")
    file.add_token_list([*first, *(f"Ġw{n}" for n in range(model.vocabulary - len(first)))])
    file.add_token_merges(["Ā Ā"])
    file.add_bos_token_id(first.index(BOS))
    file.add_eos_token_id(first.index(EOS))
    file.add_chat_template(TEMPLATE)
    for name, shape in _shapes(model).items():
        if not _is_a_matrix(name, shape):
            file.add_tensor(name, np.ones(shape, np.float32))
            continue
        blocks = random.integers(0, 256, (shape[0], shape[1] // 32, 34), np.uint8)
        blocks[:, :, :2] = np.array([2e-4], np.float16).view(np.uint8)  # each block's scale
        if name == "token_embd.weight":  # it is the output too
            blocks[: len(first), :, :2] = np.array([2e-6], np.float16).view(np.uint8)
        file.add_tensor(name, blocks.reshape(shape[0], -1), raw_dtype=Type.Q8_0)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path
