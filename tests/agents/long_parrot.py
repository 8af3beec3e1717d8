"""A parrot for prompts of 20,000 words. It makes one call, and after any result gives its answer.

It works as tests/support/parrot.py does, with two savings. Its prompts are split into words and
pairs of letters, though it still speaks in bytes. And it has only a few heads, which read the
places back that are enough to tell every point of its lines from every other.
"""

import itertools
import json
import re
import string
from collections import Counter
from pydoc_data.topics import topics

import gguf
import numpy as np

from tests.support.parrot import BOS, EOS, byte_spellings

ANSWER = "DONE, AS ASKED."
_BEFORE_A_RESULT, _AFTER_A_RESULT = "<|turn|>assistant\n", "<|turn|>assistant again\n"
TEMPLATE = (
    "{% set seen = namespace(result=false) %}"
    "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|eos|>{% endif %}"
    "{% for m in messages %}"
    "<|turn|>{{ m.role }}{{ ' again' if seen.result and m.role == 'assistant' else '' }}\n"
    "{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}"
    "{{ '<tool_call>\\n' }}{{ c.function | tojson }}{{ '\\n</tool_call>' }}"
    "{% endfor %}<|eos|>"
    "{% if m.role == 'tool' %}{% set seen.result = true %}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "<|turn|>assistant{{ ' again\\n' if seen.result else '\\n' }}"
    "{% endif %}"
)
_CONTROL, _USER_DEFINED = [BOS, EOS, "<|turn|>"], ["<tool_call>", "</tool_call>"]
_MARKUP = _CONTROL + _USER_DEFINED
HEADS, REACH, BITS, HEAD, WIDTH = 3, 10, 15, 16, 96
# The residual holds this token's code, a constant, earlier tokens' codes, and the next token's.
ONE, HISTORY = BITS, BITS + 1
NEXT = HISTORY + HEADS * BITS


def _merges(spoken):
    """Pairs of texts to join, in order. None applies to what is `spoken`."""
    english = Counter(re.findall(r" [A-Za-z]+", " ".join(topics.values())))
    words = [word for word, _ in english.most_common(4000)]
    starts = [(word[:end], word[end]) for word in words for end in range(1, len(word))]
    pairs = itertools.product(string.ascii_lowercase, repeat=2)
    return [pair for pair in dict.fromkeys([*starts, *pairs]) if "".join(pair) not in spoken]


def _ids(text):
    ids = []
    for part in re.split(f"({'|'.join(map(re.escape, _MARKUP))})", text):
        ids += [256 + _MARKUP.index(part)] if part in _MARKUP else part.encode()
    return ids


def _rules(lines):
    """The places back to read, and the token that follows each sight of this token and those."""
    steps = []
    for cue, line in lines.items():
        ids = _ids(cue + line + EOS)
        steps += [(ids[:place], ids[place]) for place in range(len(_ids(cue)), len(ids))]
    for places in itertools.combinations(range(1, REACH + 1), HEADS):
        rules = {tuple(past[-1 - back] for back in (0, *places)): token for past, token in steps}
        if len(rules) == len(steps):
            return places, rules
    raise ValueError("The lines repeat themselves too much for so few heads.")


def _weights(places, rules, vocabulary):
    codes = np.where(np.arange(vocabulary)[:, None] >> np.arange(BITS) & 1, 1.0, -1.0)
    embedding, output = np.zeros((2, vocabulary, WIDTH))
    embedding[:, :BITS], embedding[:, ONE] = codes, 1
    output[:, NEXT : NEXT + BITS] = 9 * codes

    query, gather = np.zeros((HEADS, HEAD, WIDTH)), np.zeros((WIDTH, HEADS, HEAD))
    key, value = np.zeros((2, HEAD, WIDTH))
    key[::2, ONE], value[:BITS, :BITS] = 1, np.eye(BITS)
    for head, back in enumerate(places):
        angles = -back * 10000.0 ** (-np.arange(0, HEAD, 2) / HEAD)
        query[head, :, ONE] = 400 * np.stack([np.cos(angles), np.sin(angles)], 1).ravel()
        start = HISTORY + head * BITS
        gather[start : start + BITS, head, :BITS] = np.eye(BITS)

    units = -(-len(rules) // 32) * 32
    gate, up = np.zeros((2, units, WIDTH))
    down = np.zeros((WIDTH, units))
    for unit, ((current, *earlier), token) in enumerate(rules.items()):
        # Positive only if every bit matches.
        gate[unit, :BITS], gate[unit, HISTORY:NEXT] = codes[current], codes[earlier].ravel()
        gate[unit, ONE], up[unit, ONE] = 1 - (1 + HEADS) * BITS, 1
        down[NEXT : NEXT + BITS, unit] = codes[token]

    return {
        "token_embd": embedding,
        "output_norm": np.ones(WIDTH),
        "output": output,
        "blk.0.attn_norm": np.full(WIDTH, (HISTORY / WIDTH) ** 0.5),
        "blk.0.attn_q": query.reshape(-1, WIDTH),
        "blk.0.attn_k": key,
        "blk.0.attn_v": value,
        "blk.0.attn_output": gather.reshape(WIDTH, -1),
        "blk.0.ffn_norm": np.full(WIDTH, (NEXT / WIDTH) ** 0.5),
        "blk.0.ffn_gate": 20 * gate,
        "blk.0.ffn_up": up,
        "blk.0.ffn_down": down,
    }


def write(path, tool, arguments, context=65536):
    call = json.dumps({"name": tool, "arguments": arguments})
    lines = {_BEFORE_A_RESULT: f"<tool_call>\n{call}\n</tool_call>", _AFTER_A_RESULT: ANSWER}
    spellings = byte_spellings()
    merges = [
        [text.replace(" ", spellings[ord(" ")]) for text in pair]
        for pair in _merges("".join(cue + line for cue, line in lines.items()))
    ]
    tokens = [*spellings, *_MARKUP, *map("".join, merges)]
    types = [1] * 256 + [3] * len(_CONTROL) + [4] * len(_USER_DEFINED) + [1] * len(merges)
    tensors = _weights(*_rules(lines), len(tokens))

    file = gguf.GGUFWriter(path, "llama")
    file.add_block_count(1)
    file.add_context_length(context)
    file.add_embedding_length(WIDTH)
    file.add_feed_forward_length(len(tensors["blk.0.ffn_up"]))
    file.add_head_count(HEADS)
    file.add_head_count_kv(1)
    file.add_key_length(HEAD)
    file.add_value_length(HEAD)
    file.add_rope_dimension_count(HEAD)
    file.add_layer_norm_rms_eps(1e-9)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2")
    file.add_token_list(tokens)
    file.add_token_types(types)
    file.add_token_merges(list(map(" ".join, merges)))
    file.add_bos_token_id(tokens.index(BOS))
    file.add_eos_token_id(tokens.index(EOS))
    file.add_add_bos_token(False)
    file.add_chat_template(TEMPLATE)
    for name, tensor in tensors.items():
        file.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
