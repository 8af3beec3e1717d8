"""Aliases, presets, imports and `show`."""

import json
import os

import pytest

from hostler.catalog.models.inspection import inspect
from tests.support import models, parrot
from tests.support.server import error_of, run_cli, text_of


def configure(folder, **configs):
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(json.dumps(config))


def test_presets_share_a_process_and_keep_their_own_settings(start, tmp_path):
    parrot.write(tmp_path / "weights.gguf")
    same = {"model": "weights.gguf"}
    configure(
        tmp_path,
        brief={"parameters": same | {"max_tokens": 3}, "aliases": ["claude-*", "gpt-4o"]},
        polite={"parameters": same, "system_prompt": "Be polite.", "aliases": ["claude-opus-*"]},
        small={"parameters": same, "context_size": 256},
    )
    server = start()

    def usage(model, content="hi"):
        return server.chat(model, content, max_tokens=None).json()["usage"]

    assert (
        usage("claude-haiku-5")["completion_tokens"]
        == usage("gpt-4o:latest")["completion_tokens"]
        == 3
    )
    assert usage("claude-opus-5")["completion_tokens"] > 3
    assert usage("polite")["prompt_tokens"] > usage("weights")["prompt_tokens"]
    own = [{"role": "system", "content": "x"}, {"role": "user", "content": "hi"}]
    assert usage("polite", own)["prompt_tokens"] == usage("weights", own)["prompt_tokens"]
    assert len(server.children()) == 1
    assert (server.status("polite")["shared_with"], server.status("polite")["state"]) == (
        "brief",
        "ready",
    )
    usage("small")
    assert len(server.children()) == 2

    parrot.write(tmp_path / "other.gguf", "Other.")
    configure(tmp_path, brief={"parameters": {"model": "other.gguf"}})
    assert text_of(server.chat("brief")) == "Other."
    assert text_of(server.chat("polite", max_tokens=None)) == parrot.ANSWER
    error_of(server.chat("claude-haiku-5"), 404, "model_not_found")


def test_truncate_in_a_config_and_the_error_that_names_it(server):
    configure(server.folder, cutting={"truncate": True, "parameters": {"model": "embedder"}})
    body = {"input": "word " * 1000}
    refused = server.http.post("/v1/embeddings", json=body | {"model": "embedder"})
    assert "model's config" in error_of(refused, 400, "context_length_exceeded")["message"]
    assert (
        server.http.post("/v1/embeddings", json=body | {"model": "cutting"}).json()["usage"][
            "prompt_tokens"
        ]
        == 256
    )


def test_show_gives_each_settings_source(tmp_path):
    parrot.write(
        tmp_path / "w.gguf",
        template=f"{parrot.TEMPLATE}{{# <|fim_prefix|><|fim_suffix|><|fim_middle|> #}}",
    )
    (tmp_path / "c.yaml").write_text("parameters:\n  model: w.gguf\n  top_k: 7\n")
    shown = json.loads(run_cli(tmp_path, "show", "c", "--json").stdout)
    assert shown["can"] == ["completion", "chat", "tools", "infill"]
    assert shown["settings"]["top_k"] == {"value": 7, "source": f"{tmp_path}/c.yaml:3"}
    assert shown["settings"]["top_p"] == {"value": 0.95, "source": "hostler's default"}
    assert "llama-cpp" in run_cli(tmp_path, "show", "c").stdout


@pytest.fixture
def studio(tmp_path):
    (repository := tmp_path / "home/.lmstudio/models/pub/Tiny-VL-GGUF").mkdir(parents=True)
    for name in ("Tiny-VL-Q4_K_M", "Tiny-VL-Q8_0", "mmproj-F16"):
        models.fake_gguf(repository / f"{name}.gguf", "clip" if "mmproj" in name else "llama")
    (tmp_path / "models").mkdir()
    return repository


def test_importing_lm_studios_models(tmp_path, studio):
    def cli(*arguments):
        return run_cli(tmp_path / "models", *arguments, HOME=tmp_path / "home")

    assert "hostler import lmstudio" in cli("list").stderr
    assert cli("import", "lmstudio").stdout == "tiny-vl@q4_k_m: imported\ntiny-vl@q8_0: imported\n"
    assert cli("import", "lmstudio").stdout.count("here already") == 2
    assert json.loads(cli("show", "tiny-vl@q8_0", "--json").stdout)["projector"] == str(
        studio / "mmproj-F16.gguf"
    )
    assert cli("rm", "tiny-vl@q8_0").returncode == 0
    assert [each["name"] for each in json.loads(cli("list", "--json").stdout)] == ["tiny-vl@q4_k_m"]
    assert len(os.listdir(studio)) == 3  # noqa: PTH208


def test_a_linked_lm_studio_folder_is_listed_and_two_folders_are_refused(tmp_path, studio):
    (tmp_path / "models/lms").symlink_to(studio.parents[1])
    assert "lms/pub/Tiny-VL-GGUF/Tiny-VL-Q8_0" in run_cli(tmp_path / "models", "list").stdout
    assert (
        "takes one folder"
        in run_cli(tmp_path, "list", "--models", tmp_path, "--models", studio).stderr
    )


def test_importing_the_hubs_cache(tmp_path, smol):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub" / smol.parents[1].name).symlink_to(smol.parents[1])
    result = run_cli(tmp_path / "models", "import", "huggingface", HF_HUB_CACHE=tmp_path / "hub")
    assert result.stdout == f"{models.SMOL}: imported\n"
    assert "safetensors" in run_cli(tmp_path / "models", "show", models.SMOL).stdout


def test_a_pipe_and_a_prompt_both_reach_the_model(server):
    def prompt_tokens(**more):
        return int(
            server.cli("run", "parrot", "Summarise", **more).stderr.split("[prompt: ")[1].split()[0]
        )

    assert prompt_tokens(stdin="\ufeffnotes\r\n") == prompt_tokens() + len("notes\n\n")


def test_a_task_that_no_backend_does_is_named(tmp_path):
    folder = models.fake_folder(
        tmp_path / "m", {"w": (2, 2)}, architectures=["ViTForImageClassification"]
    )
    assert inspect(folder).task == "classify pictures"
    error = run_cli(tmp_path, "run", "m", "hi").stderr
    assert "does not classify pictures" in error
    assert max(map(len, error.splitlines())) < 100


def test_labels_alone_make_no_reranker(tmp_path):
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "bert")
    writer.add_classifier_output_labels(["LABEL_0"])
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tensor("token_embd.weight", np.zeros((32, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert inspect(tmp_path / "m.gguf").task == "embed"


def test_an_import_that_the_user_has_built_on(tmp_path):
    def cli(*arguments):
        return run_cli(tmp_path / "models", *arguments)

    for folder in "xy":
        (tmp_path / folder).mkdir()
        parrot.write(tmp_path / folder / "m.gguf", f"{folder}!")
    cli("import", tmp_path / "x/m.gguf")
    assert "m: skipped" in cli("import", tmp_path / "y/m.gguf").stdout
    file = tmp_path / "models/m.yaml"
    preset = "stopwords: ['!']\n---\nname: mine\nparameters: {model: M}\n"
    file.write_text(file.read_text().replace("name: m\n", "name: M\n") + preset)
    assert cli("run", "Mine", "Hi").stdout == "x\n"
    assert "here already" in cli("import", tmp_path / "x/m.gguf").stdout
    assert "also defines mine" in cli("rm", "M").stderr
    assert file.exists()
