"""Image pipelines with random weights: tiny ones, and one with Stable Diffusion 1.5's shapes."""

import re

import diffusers
import peft
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import save_file

from tests.support.parrot import byte_spellings

_TINY_TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_TINY_TEXT |= {"num_attention_heads": 4}
_TINY_UNET = {
    "sample_size": 8,
    "block_out_channels": (32, 64),
    "layers_per_block": 1,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": 32,
}


def _tokenizer():
    spellings = list(byte_spellings())
    words = ["<|startoftext|>", "<|endoftext|>", *spellings, *(f"{s}</w>" for s in spellings)]
    vocabulary = {word: number for number, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def _text_encoder(**shape):
    config = transformers.CLIPTextConfig(bos_token_id=0, eos_token_id=1, **shape)
    return transformers.CLIPTextModel(config)


def _autoencoder(channels=(8, 8, 8, 8), **settings):
    return diffusers.AutoencoderKL(
        block_out_channels=channels,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        **{"norm_num_groups": 4, "sample_size": 64} | settings,
    )


def with_a_unet(**parts):
    torch.manual_seed(0)
    tiny = {
        "unet": diffusers.UNet2DConditionModel(**_TINY_UNET),
        "vae": _autoencoder(),
        "text_encoder": _text_encoder(vocab_size=514, **_TINY_TEXT),
        "tokenizer": _tokenizer(),
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        "safety_checker": None,
        "feature_extractor": None,
    }
    return diffusers.StableDiffusionPipeline(**tiny | parts, requires_safety_checker=False)


def full_sized():
    return with_a_unet(
        unet=diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        vae=_autoencoder(
            (128, 256, 512, 512), layers_per_block=2, norm_num_groups=32, sample_size=512
        ),
        text_encoder=_text_encoder(hidden_size=768, intermediate_size=3072, num_attention_heads=12),
    )


def withholding_everything():
    vision = _TINY_TEXT | {"image_size": 32, "patch_size": 16}
    config = transformers.CLIPConfig(text_config=_TINY_TEXT, vision_config=vision)
    checker = StableDiffusionSafetyChecker(config)
    checker.concept_embeds_weights.fill_(-2)
    processor = transformers.CLIPImageProcessor(size=32, crop_size=32)
    return with_a_unet(safety_checker=checker, feature_extractor=processor)


def with_a_transformer():
    torch.manual_seed(0)
    letters = [(letter, 0.0) for letter in ("<pad>", "</s>", "<unk>", *"▁abcdefghiklmnorstuw")]
    t5 = transformers.T5Config(vocab_size=32, d_model=32, d_kv=8, d_ff=32, num_layers=1)
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=32,
            pooled_projection_dim=32,
            axes_dims_rope=(4, 4, 8),
        ),
        vae=_autoencoder(shift_factor=0.1),
        text_encoder=_text_encoder(vocab_size=514, **_TINY_TEXT),
        tokenizer=_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=transformers.T5Tokenizer(vocab=letters, extra_ids=0),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def write_lora(path):
    pipeline = with_a_unet()
    config = peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False)
    pipeline.unet.add_adapter(config)
    weights = peft.get_peft_model_state_dict(pipeline.unet)
    pipeline.save_lora_weights(path.parent, weights, weight_name=path.name)


# From diffusers' names for `with_a_unet`'s tensors to those of the original checkpoints.
_UNET_NAMES = [
    (r"(resnets.\d).norm1", r"\1.in_layers.0"),
    (r"(resnets.\d).conv1", r"\1.in_layers.2"),
    (r"(resnets.\d).norm2", r"\1.out_layers.0"),
    (r"(resnets.\d).conv2", r"\1.out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
    (r"time_embedding.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    ("^conv_in", "input_blocks.0.0"),
    ("^conv_norm_out", "out.0"),
    ("^conv_out", "out.2"),
    (r"down_blocks.(\d).resnets.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.0"),
    ("down_blocks.0.attentions.0", "input_blocks.1.1"),
    ("down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
    (r"mid_block.resnets.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
    ("mid_block.attentions.0", "middle_block.1"),
    (r"up_blocks.(\d).resnets.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}.0"),
    (r"up_blocks.1.attentions.(\d)", lambda m: f"output_blocks.{2 + int(m[1])}.1"),
    ("up_blocks.0.upsamplers.0", "output_blocks.1.1"),
]
_VAE_NAMES = [
    ("conv_shortcut", "nin_shortcut"),
    ("conv_norm_out", "norm_out"),
    (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    ("mid_block.attentions.0", "mid.attn_1"),
    ("group_norm", "norm"),
    ("to_out.0", "proj_out"),
    ("to_([qkv])", r"\1"),
    (r"up_blocks.(\d)", lambda m: f"up.{3 - int(m[1])}"),
    ("down_blocks", "down"),
    ("resnets", "block"),
    ("samplers.0", "sample"),
]


def write_single_file(pipeline, path):
    tensors = {}
    for prefix, part, renamings in (
        ("model.diffusion_model", pipeline.unet, _UNET_NAMES),
        ("first_stage_model", pipeline.vae, _VAE_NAMES),
        ("cond_stage_model.transformer.text_model", pipeline.text_encoder, [("text_model.", "")]),
    ):
        for name, tensor in part.state_dict().items():
            renamed = name
            for pattern, replacement in renamings:
                renamed = re.sub(pattern, replacement, renamed)
            tensors[f"{prefix}.{renamed}"] = tensor
    save_file(tensors, path)
