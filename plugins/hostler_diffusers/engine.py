"""Pictures and edits with a pipeline of diffusers."""

import itertools
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image

from hostler_diffusers import size_in
from hostler_diffusers.loading import load_pipeline, parameters_of
from hostler_diffusers.memory import TILE_SIDE, Planned
from hostler_sdk import HostlerError, ImageEngine, ImageRequest, LoadSpec

_USUAL_STRENGTH = 0.8
_ARGUMENTS = {  # by our names
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "negative_prompt": "negative_prompt",
    "clip_skip": "clip_skip",
    "strength": "strength",
    "image": "image",
    "mask": "mask_image",
}


class DiffusersEngine(ImageEngine):
    def __init__(self, spec: LoadSpec) -> None:
        super().__init__(spec)
        self._spec, self._planned = spec, spec.planned(Planned)
        self._pipeline = pipeline = load_pipeline(spec)
        self.usual_size = size_in(spec.settings["size"]) or (1024, 1024)
        # A transformer reads the latent picture in patches of two by two.
        patch = 2 if getattr(pipeline, "transformer", None) is not None else 1
        self.size_multiple = max(8, getattr(pipeline, "vae_scale_factor", 8) * patch)
        self._needs_a_mask = "mask_image" in parameters_of(pipeline) or _reads_a_mask(pipeline)
        self._vae = getattr(pipeline, "vae", None)
        if self._vae is not None and hasattr(self._vae, "tile_latent_min_size"):
            # Its own tiles may be as large as the whole picture.
            halvings = len(self._vae.config.block_out_channels) - 1
            self._vae.tile_sample_min_size = TILE_SIDE
            self._vae.tile_latent_min_size = TILE_SIDE >> halvings
        offload = spec.settings["offload"]
        on_gpu = "GPU" if offload == "none" else f"GPU, with {offload} waiting in RAM"
        self.placement = "CPU" if spec.settings["device"] == "cpu" else on_gpu

    def draw(self, request: ImageRequest) -> Image.Image:
        pipeline = self._pipeline_for(request)
        pipeline.set_progress_bar_config(disable=True)
        arguments = self._arguments(pipeline, request)
        _note_what_has_no_effect(pipeline, parameters_of(pipeline) | arguments, request)
        self._fit_in_memory(request)
        try:
            # A generator on the CPU gives the same noise on every device.
            generator = torch.Generator().manual_seed(request.seed)
            output = pipeline(**arguments, generator=generator, output_type="np")
        except ValueError as error:  # from its checks of the arguments
            raise HostlerError("invalid_request", f"The pipeline refuses this: {error}") from None
        return _picture_in(output, request)

    def _pipeline_for(self, request: ImageRequest) -> Any:
        if self._needs_a_mask and not request.mask:
            message = "This model only edits a part of a picture. Send an image and a mask."
            raise HostlerError("unsupported", message, param="mask")
        needed = "mask_image" if request.mask else "image"
        if request.image is None or needed in parameters_of(self._pipeline):
            return self._pipeline
        kind = "Inpainting" if request.mask else "Image2Image"
        try:
            return getattr(diffusers, f"AutoPipelineFor{kind}").from_pipe(self._pipeline)
        except ValueError:
            what = "edits with a mask" if request.mask else "edits"
            message = f"This model makes pictures from text, and does not support {what}."
            raise HostlerError("unsupported", message, param="image") from None

    def _arguments(self, pipeline: Any, request: ImageRequest) -> dict[str, Any]:
        takes = parameters_of(pipeline)
        arguments: dict[str, Any] = {"prompt": request.prompt}
        if "height" in takes:  # an edit without a mask may go by its picture
            arguments |= {"width": request.width, "height": request.height}
        # The pipelines for edits have defaults of their own, some of which change little.
        usual = {
            "strength": 1.0 if request.mask else _USUAL_STRENGTH,
            "guidance_scale": parameters_of(self._pipeline).get("guidance_scale"),
        }
        arguments |= {name: value for name, value in usual.items() if name in takes}
        for ours, theirs in _ARGUMENTS.items():
            asked = getattr(request, ours, None)
            value = self._spec.settings.get(ours) if asked is None else asked
            if value is not None and theirs in takes:
                arguments[theirs] = value
            elif value:
                message = f"{type(pipeline).__name__} does not support {ours}. Leave it out."
                raise HostlerError("unsupported", message, param=ours)
        given, done = takes | arguments, itertools.count(1)
        if "strength" in takes and not int(given["num_inference_steps"] * given["strength"]):
            message = "steps times strength is under 1, so nothing would be drawn. Raise either."
            raise HostlerError("invalid_request", message, param="strength")

        def on_step(*_: object) -> dict[str, Any]:
            steps = getattr(pipeline, "_num_timesteps", None) or given["num_inference_steps"]
            request.progress(min(next(done), steps), steps)
            return {}

        hook = next(filter(takes.__contains__, ("callback_on_step_end", "callback")), None)
        return arguments | ({hook: on_step} if hook else {})

    def _fit_in_memory(self, request: ImageRequest) -> None:
        """Memory is reserved for the usual size. Linux would kill the process for a larger one."""
        settings, planned = self._spec.settings, self._planned
        tiled, width = settings["tiled_decoding"], 4 if settings["dtype"] == "float32" else 2
        pixels = request.width * request.height
        if pixels > planned.pixels:
            on_cuda = settings["device"] == "cuda"
            free = torch.cuda.mem_get_info()[0] if on_cuda else self._spec.free_ram_bytes()
            tiled = tiled or planned.working_bytes(pixels, width, tiled=False) > free
            if not on_cuda and planned.working_bytes(pixels, width, tiled=True) > free:
                message = (
                    f"There is not enough free memory for {request.width}x{request.height}. "
                    "Ask for a smaller size, or reserve the memory with size in the model's config."
                )
                raise HostlerError("invalid_request", message, param="size")
        if self._vae is not None and hasattr(self._vae, "use_tiling"):
            self._vae.use_tiling = tiled


def _reads_a_mask(pipeline: Any) -> bool:
    """Such a UNet has channels for the noise, the picture and the mask."""
    unet = getattr(pipeline, "unet", None)
    return unet is not None and unet.config.in_channels == 2 * unet.config.out_channels + 1


def _note_what_has_no_effect(pipeline: Any, given: dict[str, Any], request: ImageRequest) -> None:
    contrast = given.get("true_cfg_scale", given.get("guidance_scale")) or 0
    if request.negative_prompt and contrast <= 1:
        request.ignore("negative_prompt")
    names = ("tokenizer_3", "tokenizer_2", "tokenizer")  # the last that it has reads the most
    tokenizer = next(filter(None, (getattr(pipeline, name, None) for name in names)), None)
    if tokenizer is None:
        return
    for field in ("prompt", "negative_prompt"):
        limit = given.get("max_sequence_length") or tokenizer.model_max_length
        if len(tokenizer(given.get(field) or "", verbose=False).input_ids) > limit:
            request.ignore(f"{field}[{limit}:]")


def _picture_in(output: Any, request: ImageRequest) -> Image.Image:
    flags = (getattr(output, name, None) for name in ("nsfw_content_detected", "nsfw_detected"))
    if any(any(each) for each in flags if each):
        message = "The model's safety checker withheld the picture. Change the prompt or the seed."
        raise HostlerError("invalid_request", message, param="prompt")
    values = output.images[0]
    if not np.isfinite(values).all():  # it would come out black
        message = "The model overflowed at this precision. Set dtype: float32 in its config."
        raise HostlerError("internal", message)
    picture = Image.fromarray((values * 255).round().astype(np.uint8))
    if picture.size != (request.width, request.height):
        request.ignore("size")
    return picture
