"""The real small model, and tiny random ones made for a test."""

import functools
import json
import shutil
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Each architecture and RoPE scaling that the converter knows, for `tiny_model`.
VARIANTS = [
    ("llama", {}),
    ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}),
    ("mistral", {"head_dim": 64}),
    (
        "qwen2",
        {
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 128,
            }
        },
    ),
    ("qwen2", {}),
    ("qwen3", {"head_dim": 64, "rope_theta": 1e6}),
]
SPM_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)


@functools.cache
def download(repository=SMOL):
    """File by file: snapshot_download lists a commit's tree, which not every mirror serves."""
    from huggingface_hub import constants, hf_hub_download, list_repo_files
    from huggingface_hub.utils import filter_repo_objects

    if constants.HF_HUB_OFFLINE:
        return Path(hf_hub_download(repository, "config.json")).parent
    wanted = ("*.json", "*.txt", "*.jinja", "model*.safetensors")
    names = filter_repo_objects(list_repo_files(repository), allow_patterns=wanted)
    paths = {name: Path(hf_hub_download(repository, name)) for name in names}
    return paths["config.json"].parent


def copy_with_config(source, target, **changes):
    """The same weights, linked, under a changed config.json."""
    target.mkdir()
    for file in source.iterdir():
        if file.name != "config.json":
            (target / file.name).symlink_to(file.resolve())
    config = json.loads((source / "config.json").read_text()) | changes
    (target / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if value is not None})
    )
    return target


def with_one_tile(source, target):
    """SmolVLM, told to look at a picture whole. Its own 17 tiles take a CPU half a minute."""
    copy_with_config(source, target)
    settings = json.loads((file := target / "preprocessor_config.json").read_text())
    file.unlink()
    file.write_text(
        json.dumps(settings | {"size": {"longest_edge": 512}, "do_image_splitting": False})
    )
    return target


def write_sentencepiece_tokenizer(folder):
    """A tokenizer.json in the style of Llama 2 and Mistral, trained on a few sentences. It adds a BOS."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    corpus = [
        "the quick brown fox jumps over the lazy dog, and then the dog sleeps",
        "Hello world 좋은 세계",
    ]
    trained.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=70, show_progress=False))
    learned = json.loads(trained.to_str())["model"]
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    merges = [tuple(merge) for merge in learned["merges"]]
    vocab = {text: token for token, text in enumerate(texts)}

    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    tokenizer.add_special_tokens(texts[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": SPM_TEMPLATE,
        **named,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def tiny_model(folder, kind="llama", **changes):
    """Random weights, large enough that attention matters, with the SentencePiece-style tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    shape |= {
        "num_key_value_heads": 2,
        "head_dim": 32,
        "vocab_size": 352,
        "max_position_embeddings": 512,
    }
    settings = shape | {"initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2} | changes
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if (
                weight.dim() == 1
            ):  # norms start as ones and biases as zeros, which would hide a mix-up
                weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    write_sentencepiece_tokenizer(folder)
    return model


def reciting_model(folder, text):
    """A model wired so that each token of `text` follows the one before it, after a chat prompt."""
    import torch

    model = tiny_model(folder, num_hidden_layers=1)
    tokenizer = write_sentencepiece_tokenizer(folder)
    answer = tokenizer.encode(text, add_special_tokens=False).ids
    chain = [tokenizer.encode("[/INST]").ids[-1], *answer, 2]
    assert len(set(chain)) == len(chain), "no token may repeat"
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(1 if "norm" in name else 0)
        for position, token in enumerate(chain[:-1]):
            model.model.embed_tokens.weight[token, position] = 1
            model.lm_head.weight[chain[position + 1], position] = 3
    model.save_pretrained(folder)
    return tokenizer.decode(answer), len(answer)


def link(source, target):
    target.symlink_to(source.resolve())
    return target


def cut_copy(source, target, length):
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer)
        writer.truncate(length)
    return target


def fake_gguf(path, architecture="llama", parts=1, fill=0):
    """A well-formed GGUF that no engine could run. Returns its files."""
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=0 if parts == 1 else 1)
    writer.add_block_count(parts)
    for number in range(parts):
        writer.add_tensor(f"blk.{number}.attn_q.weight", np.full((256, 256), fill, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def fake_folder(folder, shapes, file="model.safetensors", **config):
    """A model folder with empty tensors of these names and shapes."""
    import numpy as np
    from safetensors.numpy import save_file

    folder.mkdir(exist_ok=True)
    save_file({name: np.zeros(shape, np.float16) for name, shape in shapes.items()}, folder / file)
    basics = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(basics | config))
    return folder
