"""Pictures from tiny random pipelines. diffusers itself is the judge."""

import base64
import io
import json
import os
import re
import shutil
import signal

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from hostler.backends.discovery import discover
from hostler.catalog.downloads.sources import choose_files, parse_source
from hostler_sdk import Client
from hostler_sdk.v1 import backend_pb2 as pb
from tests.support import parrot, pipelines
from tests.support.hub import Hub
from tests.support.pictures import saved
from tests.support.server import Server, error_of, run_cli, text_of

pytestmark = pytest.mark.making

PROMPT = "a red kite"
ASKED = {"seed": 7, "steps": 3}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawing")
    pipelines.with_a_unet().save_pretrained(folder / "unet")
    pipelines.with_a_transformer().save_pretrained(folder / "flux")
    parrot.write(folder / "parrot.gguf")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--max-loaded", 2) as server:
        yield server


def configure(folder, name, model="unet", **keys):
    (folder / f"{name}.yaml").write_text(json.dumps({"parameters": {"model": model}, **keys}))
    return name


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data))))


def ours(server, model, size="64x64", **fields):
    reply = server.openai.images.generate(
        model=model, prompt=PROMPT, size=size, extra_body=ASKED | fields
    )
    return pixels(reply.data[0].b64_json)


def theirs(pipeline, seed=7, **arguments):
    arguments = {"num_inference_steps": 3, "width": 64, "height": 64, **arguments}
    generator = torch.Generator().manual_seed(seed)
    picture = np.asarray(pipeline(PROMPT, generator=generator, **arguments).images[0])
    assert picture.std() > 5
    return picture


def library(folder, name="unet", kind="Text2Image"):
    return getattr(diffusers, f"AutoPipelineFor{kind}").from_pretrained(folder / name)


def ask(server, model="unet", **fields):
    return server.http.post(
        "/v1/images/generations", json={"model": model, "prompt": PROMPT, **ASKED, **fields}
    )


@pytest.mark.parametrize("model", ["unet", "flux"])
def test_a_picture_is_the_librarys(server, folder, model):
    expected = theirs(library(folder, model), width=128)
    assert np.array_equal(ours(server, model, "128x64"), expected)


def test_each_option_reaches_the_pipeline(server, folder):
    expected = theirs(library(folder), guidance_scale=3, negative_prompt="fog")
    assert np.array_equal(ours(server, "unet", guidance=3, negative_prompt="fog"), expected)
    first, second = ask(server, n=2, response_format="url").json()["data"]
    kind, _, data = second["url"].partition(",")
    assert (kind, first["seed"], second["seed"]) == ("data:image/png;base64", 7, 8)
    assert np.array_equal(pixels(data), theirs(library(folder), seed=8))


@pytest.mark.parametrize("model", ["unet", "flux"])
def test_an_edit_is_the_librarys(server, folder, model):
    def edited(image, **files):
        reply = server.openai.images.edit(
            model=model, prompt=PROMPT, image=("a.png", saved(image)), extra_body=ASKED, **files
        )
        return pixels(reply.data[0].b64_json)

    usual = {"image": PHOTO, "guidance_scale": {"unet": 7.5, "flux": 3.5}[model]}
    expected = theirs(library(folder, model, "Image2Image"), strength=0.8, **usual)
    assert np.array_equal(edited(PHOTO), expected)
    white = Image.new("L", PHOTO.size)
    white.paste(255, (16, 16, 48, 40))
    clear = PHOTO.copy()
    clear.putalpha(white.point(lambda value: 255 - value))
    expected = theirs(library(folder, model, "Inpainting"), mask_image=white, strength=1, **usual)
    for mask in (clear, white):
        assert np.array_equal(edited(PHOTO, mask=("mask.png", saved(mask))), expected)


def test_a_lora(server, folder):
    pipelines.write_lora(lora := folder / ".loras/style.safetensors")
    pipeline = library(folder)
    pipeline.load_lora_weights(lora, adapter_name="style")
    pipeline.set_adapters("style", 0.5)
    styled = ours(server, configure(folder, "styled", lora_adapter=str(lora), lora_scale=0.5))
    assert np.array_equal(styled, theirs(pipeline))
    assert not np.array_equal(styled, theirs(library(folder)))
    misfit = configure(folder, "misfit", "flux", lora_adapter=str(lora))
    assert "does not fit" in ask(server, misfit).text


def test_a_single_file(server, folder):
    pipelines.write_single_file(library(folder), folder / "lone.safetensors")
    assert "base_pipeline" in ask(server, "lone").json()["error"]["message"]
    name = configure(folder, "based", "lone.safetensors", base_pipeline="unet")
    assert np.array_equal(ours(server, name), theirs(library(folder)))


def test_a_single_file_borrows_what_it_lacks_and_says_how_it_was_trained(server, folder):
    pipelines.write_single_file(library(folder), path := folder / "bare.safetensors")
    tensors = {name: each for name, each in load_file(path).items() if name.startswith("model.")}
    save_file(tensors | {"v_pred": torch.zeros(0)}, path, {"about": "An exploration" * 30_000})
    pipeline = library(folder)
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(
        pipeline.scheduler.config, prediction_type="v_prediction"
    )
    name = configure(folder, "borrowing", path.name, base_pipeline="unet")
    assert np.array_equal(ours(server, name), theirs(pipeline))


def test_a_model_for_inpainting_asks_for_a_mask(server, folder):
    unet = diffusers.UNet2DConditionModel.from_config(library(folder).unet.config, in_channels=9)
    pipelines.with_a_unet(unet=unet).save_pretrained(folder / "filler")
    assert error_of(ask(server, "filler"), 400, "unsupported")["param"] == "mask"


def test_a_large_picture_is_decoded_in_the_tiles_that_were_planned(server, folder):
    pipeline = library(folder)
    pipeline.vae.enable_tiling()
    pipeline.vae.tile_sample_min_size, pipeline.vae.tile_latent_min_size = 512, 64
    tiled = ours(server, configure(folder, "tiled", tiled_decoding=True), "768x64")
    assert np.array_equal(tiled, theirs(pipeline, width=768))


def test_a_pull_takes_the_file_that_is_named():
    files = ["model_index.json", "unet/config.json", "a.safetensors", "b.safetensors"]
    for name in ("some/kites:b", "hf.co/some/kites/blob/main/b.safetensors"):
        chosen = choose_files(parse_source(name), files, discover().backends)
        assert chosen == ("b.safetensors", ["b.safetensors"])


def test_a_config_of_localais(server, folder):
    own = {"pipeline_type": "StableDiffusionPipeline", "scheduler_type": "k_dpmpp_2m"}
    own |= {"cuda": False, "cfg_scale": 4, "enable_parameters": "negative_prompt"}
    name = configure(folder, "moved", backend="diffusers", step=4, f16=True, diffusers=own)
    pipeline = library(folder)
    pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(
        pipeline.scheduler.config, use_karras_sigmas=True
    )
    expected = theirs(pipeline, guidance_scale=4, num_inference_steps=4)
    assert np.array_equal(ours(server, name, steps=None), expected)
    for backend, instead in (("vall-e-x", "Kokoro"), ("petals", "Remove"), ("coqui", "examples")):
        assert instead in ask(server, configure(folder, "gone", backend=backend)).text


def test_a_kill_in_the_middle_ends_in_the_same_pictures(server):
    request = pb.DrawRequest(model="unet", prompt=PROMPT, steps=60, seed=1, n=2)
    with Client(server.grpc_address) as client:
        expected = [chunk.image for chunk in client.draw(request) if chunk.image]
        chunks, pid = client.draw(request), server.status("unet")["pid"]
        seen = []
        while not seen or seen[-1].index == 0:
            seen.append(next(chunks))
        os.kill(pid, signal.SIGKILL)
        seen += chunks
    assert [chunk.image for chunk in seen if chunk.image] == expected
    assert [chunk.done_steps for chunk in seen].count(1) == 3  # the second began twice


def test_a_client_that_leaves_stops_the_work(server):
    endless = pb.DrawRequest(model="unet", prompt=PROMPT, steps=200, n=10, width=512, height=512)
    with Client(server.grpc_address) as client:
        chunks = client.draw(endless)
        next(chunks)
        pid = server.status("unet")["pid"]
        chunks.close()
    assert (ask(server).status_code, server.status("unet")["pid"]) == (200, pid)


def test_the_wrong_kind_of_model_says_what_it_does(server):
    assert "generates text" in error_of(ask(server, "parrot"), 400, "unsupported")["message"]
    message = error_of(server.chat("unet"), 400, "unsupported")["message"]
    assert "makes pictures" in message


def test_a_chat_model_and_an_image_model_take_turns(folder):
    with Server(folder, "--max-loaded", 1) as small:
        for _ in range(2):
            text_of(small.chat("parrot"))
            assert ask(small).status_code == 200
        assert len(small.logged(event="model loaded")) == 4


@pytest.mark.parametrize(
    "fields",
    [{"size": "4096x64"}, {"size": "65x64"}, {"size": "big"}, {"steps": 201}, {"n": 11}],
    ids=str,
)
def test_what_is_past_a_limit_is_refused_before_a_load(server, folder, fields):
    name = configure(folder, "cold")
    assert error_of(ask(server, name, **fields), 400, "invalid_request")["param"] in fields
    assert server.status(name)["state"] == "stopped"


def test_what_has_no_effect_is_named(server):
    reply = ask(server, prompt="kite " * 30, guidance=1, negative_prompt="fog", quality="hd")
    ignored = reply.headers["x-hostler-ignored"]
    assert all(part in ignored for part in ("prompt[77:]", "negative_prompt", "quality"))


def test_a_blanked_picture_is_an_error(server, folder):
    pipelines.withholding_everything().save_pretrained(folder / "strict")
    assert "safety checker" in error_of(ask(server, "strict"), 400, "invalid_request")["message"]
    pipelines.write_single_file(library(folder), folder / "checked.safetensors")
    name = configure(folder, "rechecked", "checked.safetensors", base_pipeline="strict")
    assert "safety checker" in ask(server, name).text


def test_pickles_and_a_folders_own_code_need_consent(server, folder):
    pickled = shutil.copytree(folder / "unet", folder / "pickled")
    (pickled / "vae/diffusion_pytorch_model.safetensors").unlink()
    torch.save(library(folder).vae.state_dict(), pickled / "vae/diffusion_pytorch_model.bin")
    assert "allow_pickle" in ask(server, "pickled").text
    assert ask(server, configure(folder, "trusted", "pickled", allow_pickle=True)).is_success
    coded = shutil.copytree(folder / "unet", folder / "coded")
    (coded / "unet/diffusers.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    assert "trust_remote_code" in ask(server, "coded").text
    assert not (folder / "ran").exists()


def test_the_command_pulls_one_set_of_weights_and_draws(folder, tmp_path):
    pipeline = library(folder)
    pipeline.save_pretrained(source := tmp_path / ".source")
    pipelines.write_single_file(pipeline, source / "whole.safetensors")
    pipeline.to(torch.float16).save_pretrained(source, variant="fp16")
    (hub := Hub()).publish("some/kites", source)
    output = tmp_path / "kite.png"
    arguments = "draw", "some/kites", PROMPT, "--seed", 7, "--steps", 3, "--output", output
    result = run_cli(tmp_path, *arguments, HF_ENDPOINT=hub.url)
    hub.shutdown()
    assert result.returncode == 0, result.stderr
    shutil.rmtree(source)
    pulled = [file.name for file in tmp_path.rglob("*.safetensors")]
    assert [".fp16." in name for name in pulled] == [True] * 3
    assert np.array_equal(Image.open(output), theirs(pipeline.to(torch.float32)))


def test_the_command_edits_on_a_running_server(server, folder, tmp_path):
    PHOTO.save(photo := tmp_path / "photo.png")
    arguments = "--seed", 7, "--steps", 3, "--image", photo, "--output", tmp_path / "new.png"
    assert server.cli("draw", "unet", PROMPT, *arguments).returncode == 0
    expected = theirs(library(folder, kind="Image2Image"), image=PHOTO)
    assert np.array_equal(Image.open(tmp_path / "new.png"), expected)


def test_the_kit(folder):
    result = run_cli(folder, "plugin", "check", "diffusers", "--model", "unet", "--patience", 60)
    assert result.returncode == 0, result.stdout
    assert re.search("^ok +draw", result.stdout, re.MULTILINE)
