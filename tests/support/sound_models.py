"""Bark and MusicGen with random weights, and Kokoro's real weights with random voices."""

import json

import numpy as np

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
VOICES = ("af_heart", "bm_george")
BARK_VOICE = "v2/en_speaker_6"
_LETTERS = "abcdefghijklmnopqrstuvwxyz."


def _codec(**settings):
    import transformers

    shape = {"hidden_size": 16, "num_filters": 4, "num_lstm_layers": 1}
    return transformers.EncodecConfig(**shape, **settings)


def _with_codebooks(model):
    """They start as zeros, so that all codes would sound alike."""
    for name, buffer in model.named_buffers():
        if name.endswith("codebook.embed"):
            buffer.normal_()
    return model


def write_bark(folder, width=32, layers=1, tokens=20):
    import torch
    import transformers
    from transformers.models.bark import generation_configuration_bark as generation

    torch.manual_seed(0)
    shape = {"hidden_size": width, "num_layers": layers, "num_heads": 2}

    def stage(inputs, outputs):
        return shape | {"input_vocab_size": inputs, "output_vocab_size": outputs}

    config = transformers.BarkConfig(
        semantic_config=stage(129_600, 10_048),
        coarse_acoustics_config=stage(12_096, 12_096),
        fine_acoustics_config=stage(1056, 1056),
        codec_config=_codec(),
    )
    _with_codebooks(transformers.BarkModel(config)).save_pretrained(folder)
    stages = {
        "semantic_config": generation.BarkSemanticGenerationConfig(
            max_new_tokens=tokens, do_sample=True
        ),
        "coarse_acoustics_config": generation.BarkCoarseGenerationConfig(do_sample=True),
        "fine_acoustics_config": generation.BarkFineGenerationConfig(temperature=0.5),
    }
    settings = {name: each.to_dict() for name, each in stages.items()}
    settings |= {"sample_rate": 24_000, "codebook_size": 1024}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_LETTERS, *(f"##{c}" for c in _LETTERS)]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    tokenizer.save_pretrained(folder)
    (folder / "speaker_embeddings" / BARK_VOICE).parent.mkdir(parents=True)
    for part, size in (("semantic", 20), ("coarse", (2, 30)), ("fine", (8, 30))):
        codes = np.random.default_rng(0).integers(0, 1024, size)
        np.save(folder / f"speaker_embeddings/{BARK_VOICE}_{part}_prompt.npy", codes)
    return folder


def bark_voice(folder):
    parts = "semantic_prompt", "coarse_prompt", "fine_prompt"
    return {part: np.load(folder / f"speaker_embeddings/{BARK_VOICE}_{part}.npy") for part in parts}


def write_musicgen(folder, width=32, layers=1):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.MusicgenConfig(
        text_encoder=transformers.T5Config(vocab_size=32, d_model=32, d_kv=8, num_layers=1),
        audio_encoder=_codec(codebook_size=2048, target_bandwidths=[3.3]),
        decoder=transformers.MusicgenDecoderConfig(
            hidden_size=width, ffn_dim=4 * width, num_hidden_layers=layers, num_attention_heads=2
        ),
    )
    model = _with_codebooks(transformers.MusicgenForConditionalGeneration(config))
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, guidance_scale=3.0, pad_token_id=2048, decoder_start_token_id=2048
    )
    model.save_pretrained(folder)
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *_LETTERS)]
    transformers.T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained(folder)
    return folder


def write_kokoro(folder):
    """As its repository has it. The archive beside the folder is for the bare library."""
    from huggingface_hub import hf_hub_download

    for name in ("onnx", "voices"):
        (folder / name).mkdir(parents=True)
    for name in ("config.json", "onnx/model.onnx"):
        (folder / name).symlink_to(hf_hub_download(KOKORO, name))
    random = np.random.default_rng(0)
    styles = {name: random.normal(0, 0.1, (510, 1, 256)).astype(np.float32) for name in VOICES}
    for name, style in styles.items():
        style.tofile(folder / f"voices/{name}.bin")
    with (archive := folder.with_name("voices-v1.0.bin")).open("wb") as file:
        np.savez(file, **styles)
    return archive
