"""A tiny GGUF that gives one fixed answer to any prompt, on any processor, under any template.

It is an ordinary one-layer Llama, so the real engine runs it. Its tokens are bytes, plus the markup
of the template and the answer, typed as llama.cpp's converter would type it. Attention head k reads
the token k places back. One feed-forward unit for each place in the answer recognises the text
before that place, and names the next token. So a prompt that ends with the answer's start is
continued from there. There are as many heads as it takes to tell every place from every other.
"""

import re
from pathlib import Path

import gguf
import numpy as np

ANSWER = "The capital of France is Paris."
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% endfor %}<|turn|>assistant\n"
)
BOS, EOS = "<|bos|>", "<|eos|>"
CONTROL = r"<\|[\w:▁-]+\|>|<｜[^<>\s]+｜>|\[/?[A-Z_]{4,}\]"
USER_DEFINED = r'</?think>|</?tool_call>|<\|\w+>|<\w+\|>|<\|"\|>'
BITS, HEAD, FEWEST_HEADS = 10, 16, 32
# The residual holds this token's code, a constant, earlier tokens' codes, and the next token's.
ONE, HISTORY = BITS, BITS + 1


def byte_spellings() -> list[str]:
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    return [chr(byte if byte in shown else 256 + hidden.index(byte)) for byte in range(256)]


def reach_for(answer: list[int]) -> int:
    """How many tokens back it must read: no run of so many comes twice."""
    reach = FEWEST_HEADS
    while True:
        runs = [tuple(answer[end - reach : end]) for end in range(reach, len(answer))]
        if len(set(runs)) == len(runs):
            return reach
        reach += 8


def weights(answer: list[int], vocabulary: int, reach: int) -> dict[str, np.ndarray]:
    next_code = HISTORY + reach * BITS
    width = -(-(next_code + BITS) // 32) * 32
    codes = np.where(np.arange(vocabulary)[:, None] >> np.arange(BITS) & 1, 1.0, -1.0)
    embedding, output = np.zeros((2, vocabulary, width))
    embedding[:, :BITS], embedding[:, ONE], output[:, next_code : next_code + BITS] = (
        codes,
        1,
        9 * codes,
    )

    query, key, value = (
        np.zeros((reach * HEAD, width)),
        np.zeros((HEAD, width)),
        np.zeros((HEAD, width)),
    )
    gather = np.zeros((width, reach * HEAD))
    key[::2, ONE], value[:BITS, :BITS] = 1, np.eye(BITS)
    for back in range(reach):
        angles = -back * 10000.0 ** (-np.arange(0, HEAD, 2) / HEAD)
        query[back * HEAD : (back + 1) * HEAD, ONE] = (
            400 * np.stack([np.cos(angles), np.sin(angles)], 1).ravel()
        )
        gather[HISTORY + back * BITS :, back * HEAD :][:BITS, :BITS] = np.eye(BITS)

    units = -(-len(answer) // 32) * 32
    gate, up, down = np.zeros((units, width)), np.zeros((units, width)), np.zeros((width, units))
    for place, token in enumerate(answer):
        before = answer[:place][::-1][:reach]
        gate[place, HISTORY:][: len(before) * BITS] = 20 * codes[before].ravel()
        gate[place, ONE], up[place, ONE] = 20 * (1 - len(before) * BITS), 1
        rivals = sum(
            answer[:shorter] == answer[place - shorter : place] for shorter in range(place)
        )
        down[next_code : next_code + BITS, place] = (
            codes[token] * 3.0**rivals
        )  # the longest match wins

    def undoing_norm(filled: int) -> np.ndarray:
        return np.full(width, (filled / width) ** 0.5)

    layer = {
        "attn_norm": undoing_norm(HISTORY),
        "attn_q": query,
        "attn_k": key,
        "attn_v": value,
        "attn_output": gather,
    }
    layer |= {"ffn_norm": undoing_norm(next_code), "ffn_gate": gate, "ffn_up": up, "ffn_down": down}
    whole = {"token_embd": embedding, "output_norm": np.ones(width), "output": output}
    return whole | {f"blk.0.{name}": tensor for name, tensor in layer.items()}


def write(
    path: Path,
    answer: str = ANSWER,
    *,
    template: str = TEMPLATE,
    add_bos: bool = False,
    context: int = 8192,
    splitter: str = "gpt-2",
) -> Path:
    markup = re.compile(f"{CONTROL}|{USER_DEFINED}")
    special = list(dict.fromkeys([BOS, EOS, *markup.findall(template + answer)]))
    tokens = [*byte_spellings(), *special, "ĀĀ"]  # llama.cpp wants at least one merge
    types = [1] * 256 + [4 if re.fullmatch(USER_DEFINED, each) else 3 for each in special] + [1]
    ids = []
    for part in re.split(f"({markup.pattern})", answer):
        ids += [tokens.index(part)] if part in special else part.encode()
    ids.append(tokens.index(EOS))
    reach = reach_for(ids)
    tensors = weights(ids, len(tokens), reach)

    file = gguf.GGUFWriter(path, "llama")
    shape = {
        "block_count": 1,
        "context_length": context,
        "embedding_length": len(tensors["output_norm"]),
        "rope.dimension_count": HEAD,
    }
    shape |= {"feed_forward_length": len(tensors["blk.0.ffn_up"]), "attention.head_count": reach}
    shape |= {
        "attention.head_count_kv": 1,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
    }
    for name, number in shape.items():
        file.add_uint32(f"llama.{name}", number)
    file.add_layer_norm_rms_eps(1e-9)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre(splitter)
    file.add_token_list(tokens)
    file.add_token_types(types)
    file.add_token_merges(["Ā Ā"])
    file.add_bos_token_id(tokens.index(BOS))
    file.add_eos_token_id(tokens.index(EOS))
    file.add_add_bos_token(add_bos)
    file.add_chat_template(template)
    for name, tensor in tensors.items():
        file.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path
