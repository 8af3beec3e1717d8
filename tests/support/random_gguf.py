"""Tiny GGUFs with random weights, one for each kind of state that llama.cpp keeps.

Their tokens are bytes. Recurrent states decay slowly, so that a wrong one shows in the logits.
"""

import gguf
import numpy as np

from tests.support.parrot import BOS, EOS, byte_spellings

WIDTH, HEAD, HEADS, FEED_FORWARD = 64, 32, 2, 64
CONV, STATE, RANK = 4, 16, 4
WINDOW, EXPERTS = 32, 8
# Like a thinking model's, the prompt ends with text that the history leaves out.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: (hm)\n{% endif %}"
)
_ATTENTION_KEYS = {
    "feed_forward_length": FEED_FORWARD,
    "attention.head_count": HEADS,
    "attention.head_count_kv": 1,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "rope.dimension_count": HEAD,
}
# A shape stands for a random matrix, and a number for a norm of that width.
_FEED_FORWARD = {
    "ffn_gate.weight": (FEED_FORWARD, WIDTH),
    "ffn_up.weight": (FEED_FORWARD, WIDTH),
    "ffn_down.weight": (WIDTH, FEED_FORWARD),
}
_MIXTURE = {
    "ffn_norm.weight": WIDTH,
    "ffn_gate_inp.weight": (EXPERTS, WIDTH),
    **{name.replace(".", "_exps."): (EXPERTS, *shape) for name, shape in _FEED_FORWARD.items()},
}
_ATTENTION = {
    "attn_norm.weight": WIDTH,
    "attn_q.weight": (HEADS * HEAD, WIDTH),
    "attn_k.weight": (HEAD, WIDTH),
    "attn_v.weight": (HEAD, WIDTH),
    "attn_output.weight": (WIDTH, HEADS * HEAD),
}
_HEAD_NORMS = {"attn_q_norm.weight": HEAD, "attn_k_norm.weight": HEAD}


def _plain():
    """With one layer and one head, since it is given long prompts."""
    one_head = {"attn_q.weight": (HEAD, WIDTH), "attn_output.weight": (WIDTH, HEAD)}
    layer = _ATTENTION | _FEED_FORWARD | one_head | {"ffn_norm.weight": WIDTH}
    return "llama", _ATTENTION_KEYS | {"attention.head_count": 1}, [layer]


def _sliding_window():
    norms = {f"{name}_norm.weight": WIDTH for name in ("post_attention", "ffn", "post_ffw")}
    layer = _ATTENTION | _HEAD_NORMS | _FEED_FORWARD | norms
    keys = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}
    return "gemma3", _ATTENTION_KEYS | keys, [layer, layer]


def _recurrent():
    inner = 2 * WIDTH
    keys = {"feed_forward_length": 0, "attention.head_count": 0}
    keys |= {"ssm.conv_kernel": CONV, "ssm.inner_size": inner}
    keys |= {"ssm.state_size": STATE, "ssm.time_step_rank": RANK}
    layer = {
        "attn_norm.weight": WIDTH,
        "ssm_in.weight": (2 * inner, WIDTH),
        "ssm_conv1d.weight": (inner, CONV),
        "ssm_conv1d.bias": np.zeros(inner),
        "ssm_x.weight": (RANK + 2 * STATE, inner),
        "ssm_dt.weight": (inner, RANK),
        "ssm_dt.bias": np.full(inner, -2),
        "ssm_a": np.full((inner, STATE), -0.05),
        "ssm_d": inner,
        "ssm_out.weight": (WIDTH, inner),
    }
    return "mamba", keys, [layer, layer]


def _hybrid():
    inner = HEADS * HEAD
    keys = {"ssm.conv_kernel": CONV, "ssm.inner_size": inner, "ssm.state_size": HEAD}
    keys |= {"ssm.time_step_rank": HEADS, "ssm.group_count": HEADS}
    keys |= {"full_attention_interval": 2, "rope.dimension_sections": [6, 5, 5, 0]}
    common = _FEED_FORWARD | {"attn_norm.weight": WIDTH, "post_attention_norm.weight": WIDTH}
    delta_net = {
        "attn_qkv.weight": (3 * inner, WIDTH),
        "attn_gate.weight": (inner, WIDTH),
        "ssm_conv1d.weight": (3 * inner, CONV),
        "ssm_dt.bias": np.zeros(HEADS),
        "ssm_a": np.full(HEADS, -0.01),
        "ssm_alpha.weight": (HEADS, WIDTH),
        "ssm_beta.weight": (HEADS, WIDTH),
        "ssm_norm.weight": HEAD,
        "ssm_out.weight": (WIDTH, inner),
    }
    gated_attention = _ATTENTION | _HEAD_NORMS | {"attn_q.weight": (2 * inner, WIDTH)}
    return "qwen35", _ATTENTION_KEYS | keys, [common | delta_net, common | gated_attention]


def _experts():
    keys = {"expert_count": EXPERTS, "expert_used_count": 2}
    return "llama", _ATTENTION_KEYS | keys, [_ATTENTION | _MIXTURE, _ATTENTION | _MIXTURE]


def _latent_attention():
    latent, rope = 2 * HEAD, HEAD // 2
    keys = {"attention.key_length": latent + rope, "attention.value_length": latent}
    keys |= {"attention.key_length_mla": HEAD + rope, "attention.value_length_mla": HEAD}
    keys |= {"attention.q_lora_rank": 0, "attention.kv_lora_rank": latent}
    keys |= {"rope.dimension_count": rope, "expert_count": EXPERTS, "expert_used_count": 2}
    keys |= {"expert_feed_forward_length": FEED_FORWARD, "expert_shared_count": 1}
    layer = {
        "attn_norm.weight": WIDTH,
        "attn_q.weight": (HEADS * (HEAD + rope), WIDTH),
        "attn_kv_a_mqa.weight": (latent + rope, WIDTH),
        "attn_kv_a_norm.weight": latent,
        "attn_k_b.weight": (HEADS, latent, HEAD),
        "attn_v_b.weight": (HEADS, HEAD, latent),
        "attn_output.weight": (WIDTH, HEADS * HEAD),
    }
    shared = {name.replace(".", "_shexp."): shape for name, shape in _FEED_FORWARD.items()}
    return "deepseek2", _ATTENTION_KEYS | keys, [layer | _MIXTURE | shared]


KINDS = {
    "plain": _plain,
    "sliding_window": _sliding_window,
    "recurrent": _recurrent,
    "hybrid": _hybrid,
}
# Their state behaves as a plain model's does, but takes other memory.
_OTHER_KINDS = {"experts": _experts, "latent_attention": _latent_attention}


def _tensor(description, random):
    if isinstance(description, int):
        return np.ones(description)
    if isinstance(description, tuple):
        return random.normal(size=description) / description[-1] ** 0.5
    return description


def write(path, kind, *, context=32768, repeats=1):
    architecture, keys, layers = (KINDS | _OTHER_KINDS)[kind]()
    layers *= repeats
    tokens = [*byte_spellings(), BOS, EOS, "ĀĀ"]  # llama.cpp wants at least one merge
    file = gguf.GGUFWriter(path, architecture)
    sizes = {"block_count": len(layers), "context_length": context, "embedding_length": WIDTH}
    for name, value in (keys | sizes).items():
        add = file.add_array if isinstance(value, list) else file.add_uint32
        add(f"{architecture}.{name}", value)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2")
    file.add_token_list(tokens)
    file.add_token_types([1] * 256 + [3, 3, 1])
    file.add_token_merges(["Ā Ā"])
    file.add_bos_token_id(tokens.index(BOS))
    file.add_eos_token_id(tokens.index(EOS))
    file.add_add_bos_token(False)
    file.add_chat_template(TEMPLATE)

    tensors = {f"{name}.weight": (len(tokens), WIDTH) for name in ("token_embd", "output")}
    tensors["output_norm.weight"] = WIDTH
    for number, layer in enumerate(layers):
        tensors |= {f"blk.{number}.{name}": each for name, each in layer.items()}
    random = np.random.default_rng(0)
    for name, description in tensors.items():
        file.add_tensor(name, _tensor(description, random).astype(np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path
