"""YAML configs and the models folder."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from hostler.backends.discovery import discover
from hostler.catalog.catalog import Catalog
from tests.support import models
from tests.support.server import error_of, text_of

PLUGINS = discover()
CLEAN = "name: m\nbackend: llama-cpp\ncontext_size: 512\nparameters:\n  model: w.gguf\n  temperature: 0.2\n"


def entries(folder, **files):
    (folder / "w.gguf").touch()
    for name, content in files.items():
        (folder / name.replace("_", ".")).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
    return {entry.name: entry for entry in Catalog(folder, PLUGINS).entries()}


def config_of(folder, text):
    entry = entries(folder, m_yaml=text)["m"]
    assert not entry.error
    return entry.config


@pytest.mark.parametrize(
    "files",
    [
        {"m_yaml": "\ufeff" + CLEAN},
        {"m_yaml": CLEAN.replace("\n", "\r\n")},
        {"m_yaml": CLEAN.encode("utf-16")},
        {"other_yml": CLEAN},
        {"all_yaml": "- name: n\n  parameters: {model: w.gguf}\n- " + CLEAN.replace("\n", "\n  ")},
        {"all_yaml": f"---\nname: n\n---\n{CLEAN}---\n"},
        {"m_yaml": CLEAN, "empty_yaml": ""},
        {"m_yaml": CLEAN.replace("llama-cpp", "llama").replace("512", "'512'")},
        {"m_yaml": CLEAN, "m_yaml_bak": CLEAN, "_hidden_yaml": CLEAN},
        {
            "all_yaml": "- &base {name: n, backend: llama, context_size: 512}\n- <<: *base\n  name: m\n  parameters: {model: w.gguf, temperature: .2}"
        },
    ],
)
def test_variations_read_like_the_clean_form(tmp_path, files):
    found = entries(tmp_path, **files)
    entry, config = found["m"], found["m"].config
    assert (entry.error, entry.path, config.warnings) == ("", tmp_path / "w.gguf", ())
    assert (config.load.context_size, config.sampling) == (512, {"temperature": 0.2})
    assert PLUGINS.find(config.load.backends[0]).name == "llama-cpp"
    assert found.keys() <= {"m", "n", "w"}


def test_aliases():
    assert PLUGINS.find("exllama2").name == "exllamav2"


def test_strings_stay_as_typed(tmp_path):
    entry = entries(
        tmp_path, m_yaml="name: 1.10\nstopwords: [no, 007, null]\nparameters: {model: w.gguf}"
    )["1.10"]
    assert entry.config.stop == ("no", "007", "null")


@pytest.mark.parametrize(
    ("text", "line", "complaint"),
    [
        (CLEAN + "stopwords: [a\nthreads: 1\n", 8, "from line 7"),
        (CLEAN + "\tthreads: 1\n", 7, "not tabs"),
        (CLEAN.replace(": ", ":\N{NO-BREAK SPACE}", 1), 2, "Line 1 has a no-break space"),
        (CLEAN + "context_size: 9\n", 7, "on line 3"),
        (CLEAN + "threads: many\n", 7, "threads cannot be 'many'"),
        (CLEAN + "cache_type_k: q9\n", 7, "'q8_0'"),
        (
            CLEAN + "backend_options:\n  llama-cpp:\n    gpu_layers: all\n",
            9,
            "gpu_layers cannot be",
        ),
        (CLEAN + "chat_template: chatmll\n", 7, "chatml, llama3"),
        (CLEAN.encode() + b"# caf\xe9\n", 7, "UTF-8"),
        (CLEAN + "---\n" + CLEAN, 8, "m.yaml:1 and"),
        (CLEAN.replace("w.gguf", "gone.gguf"), 1, "gone.gguf does not exist"),
    ],
)
def test_mistakes_name_the_file_and_line_and_spare_other_models(tmp_path, text, line, complaint):
    found = entries(tmp_path, m_yaml=text, ok_yaml="parameters: {model: w.gguf}")
    assert f"m.yaml:{line}" in found["m"].error
    assert complaint in found["m"].error
    assert not found["ok"].error


def test_a_misspelt_key_warns_with_the_one_that_was_meant(tmp_path):
    (warning,) = config_of(tmp_path, CLEAN.replace("context_size", "contxt_size")).warnings
    assert "m.yaml:3" in warning
    assert "Did you mean context_size?" in warning


def test_a_misplaced_key_is_honoured_unless_it_is_also_in_its_place(tmp_path):
    config = config_of(tmp_path, CLEAN.replace("context_size: 512\n", "") + "  context_size: 99\n")
    assert config.load.context_size == 99
    assert "context_size belongs at the top level" in config.warnings[0]
    config = config_of(tmp_path, CLEAN + "  context_size: 99\n")
    assert config.load.context_size == 512
    assert "ignored" in config.warnings[0]


def test_keys_that_we_lack_get_one_warning_each(tmp_path):
    text = (
        CLEAN
        + "draft_model: p.gguf\ndescription: x\ntemplate:\n  chat: '{{.Input}}'\n  completion: '{{.Input}}'\n"
    )
    draft, template = config_of(tmp_path, text).warnings
    assert "draft_model is not supported: the main model runs alone" in draft
    assert "Go templates are not interpreted, so the model's own chat template is used" in template


def test_options_reach_their_backend_with_their_types(tmp_path):
    text = (
        CLEAN
        + "tensor_split: 3,1\nmmap: no\nflash_attention: on\nquantization: Q4_K_M\nbackend_options: {exllama2: {gpu_split: [9]}}"
    )
    assert config_of(tmp_path, text).load.options == {
        "llama-cpp": {
            "tensor_split": [3, 1],
            "mmap": False,
            "flash_attention": True,
            "quantization": "q4_k_m",
        },
        "llama-server": {"flash_attention": True},
        "onnx": {"quantization": "q4_k_m"},
        "exllamav2": {"gpu_split": [9]},
    }


def test_an_absolute_path_is_that_path(tmp_path):
    (tmp_path / "Mixtral").mkdir()
    assert (
        " /Mixtral does not exist"
        in entries(tmp_path, m_yaml="parameters: {model: /Mixtral}")["m"].error
    )


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("configs")


@given(st.integers(0, len(CLEAN)), st.text("-:[]{}&*!|>'\"%@`#?,\n\t \0<a1~", max_size=6))
def test_any_damage_gives_models_or_errors_that_name_the_file(scratch, position, noise):
    for entry in entries(scratch, m_yaml=CLEAN[:position] + noise + CLEAN[position:]).values():
        assert entry.path.name == "w.gguf" or "m.yaml:" in entry.error


def test_a_file_added_to_a_models_folder_is_noticed(tmp_path):
    folder = models.fake_folder(tmp_path / "m", {"a": (1,)})
    os.utime(folder, (0, 0))  # so that the change shows, however coarse the clock
    catalog = Catalog(tmp_path, PLUGINS)
    before = catalog.get("m")
    (folder / "README.md").touch()
    assert catalog.get("m").needs_same_process(before)
    os.utime(folder, (0, 0))
    (folder / "chat_template.jinja").touch()
    assert not catalog.get("m").needs_same_process(before)


def test_edits_and_new_files_apply_without_a_restart(server):
    model = server.script({"context_size": 100})
    config = server.folder / f"{model}.yaml"
    before = server.admin("load", model).json()
    config.write_text("context_size: 100\nparameters: {max_tokens: 2}")
    assert len(text_of(server.chat(model, max_tokens=None))) == 2
    assert server.status(model)["pid"] == before["pid"]
    config.write_text("context_size: 200")
    assert server.admin("load", model).json()["loaded"]["context_size"] == 200
    config.write_text("context_size: [")
    assert f"{model}.yaml:1" in error_of(server.chat(model), 422, "model_invalid")["message"]
    config.unlink()
    assert server.chat(model).status_code == 200


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{{ messages[0].content }}!", "hi!"),
        ("own.jinja", "file hi"),
        ("chatml", "<|im_start|>assistant"),
    ],
)
def test_chat_template_overrides_the_models_own(server, template, prompt):
    (server.folder / "own.jinja").write_text("file {{ messages[0].content }}")
    model = server.script({"chat_template": template})
    server.chat(model)
    assert prompt in server.wait_for("added", model=model)["line"]


def test_a_config_warning_is_logged_once_and_stays_in_the_report(server):
    model = server.script({"draft_model": "x"})
    for _ in range(2):
        assert "draft_model" in server.admin("load", model).json()["report"]["warnings"][0]
        server.admin("unload", model)
    server.wait_for(event="model unloaded", model=model, count=2)
    assert len(server.logged("draft_model", model=model)) == 1


def test_localais_gallery_configs_answer(start, tmp_path, gguf, outside_data):
    yaml = YAML()
    configs = yaml.load(outside_data / "localai-models.yaml")
    chat_configs = [
        each
        for each in configs
        if "chat" in each.get("known_usecases", ["chat"] * ("template" in each))
    ]
    for config in chat_configs:
        config["parameters"]["model"] = str(gguf)
        # Only so that the test is quick and fits small machines: some ask for a 6 GiB cache.
        config["context_size"] = min(config.get("context_size", 2048), 2048)
    yaml.dump(chat_configs, tmp_path / "gallery.yaml")
    server = start("--max-loaded", 1)
    for config in chat_configs:
        assert (
            text_of(server.chat(config["name"], models.FRANCE, temperature=0, max_tokens=2))
            == "The capital"
        )
    assert not server.logged("unknown key")
