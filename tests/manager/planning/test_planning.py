"""Plans, eviction and limits, for described hardware."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from hostler import hardware
from hostler.backends.environments import Environment
from hostler.catalog.models.config import LoadSettings
from hostler.planning.capabilities import expected_capabilities
from hostler.planning.eviction import Footprint, Resident, choose_victims
from hostler.planning.planner import make_plan, plan_for_context
from hostler_sdk.shared.cgroups import free_ram_bytes
from tests.support.plans import CONFIG, GIB, PLUGINS, card, facts, machine
from tests.support.server import run_cli


def plan(kind="GGUF", on=None, quantization="F16", metadata=CONFIG, plugins=PLUGINS, **settings):
    model = facts(kind, quantization, metadata)
    return make_plan(model, LoadSettings(**settings), plugins, on or machine())


def first_attempt(*arguments, **options):
    return plan(*arguments, **options).candidates[0].attempts[0]


def order(result):
    return [candidate.backend.name for candidate in result.candidates]


def steps(result):
    return [
        (each.settings["gpu_layers"], each.context_size) for each in result.candidates[0].attempts
    ]


@pytest.fixture
def gpu_builds(monkeypatch):
    monkeypatch.setattr("hostler_llama_cpp.descriptor.has_gpu_build", lambda _: True)
    monkeypatch.setattr(
        "hostler_transformers._accelerator",
        lambda found, _: "cuda" if found.gpus else None,
    )


@pytest.fixture
def cpu_builds(monkeypatch):
    monkeypatch.setattr("hostler_llama_cpp.descriptor.has_gpu_build", lambda _: False)


@pytest.mark.usefixtures("gpu_builds")
@pytest.mark.parametrize(
    ("kind", "vram", "expected"),
    [
        ("GGUF", 0, ["llama-cpp", "transformers"]),
        ("safetensors", 0, ["llama-cpp", "transformers"]),
        ("safetensors", 80, ["llama-cpp", "exllamav2", "transformers"]),
        ("EXL2", 24, ["exllamav2"]),
        ("EXL2", 0, []),
        ("EXL3", 24, []),
    ],
)
def test_only_compatible_backends_are_tried_best_first(kind, vram, expected):
    assert order(plan(kind, machine(vram=vram))) == expected


@pytest.mark.usefixtures("cpu_builds")
def test_a_gpu_engine_goes_before_a_cpu_only_llama_cpp():
    unlisted = machine(gpus=(card(80, listed_by=()),))
    assert order(plan("safetensors", unlisted))[0] == "exllamav2"


def test_skips_give_their_reasons():
    assert {name: skip.reason for name, skip in plan("EXL2").skipped.items()} == {
        "diffusers": "does not read EXL2",
        "kokoro": "does not read EXL2",
        "exllamav2": "no CUDA device",
        "llama-cpp": "does not read EXL2",
        **dict.fromkeys(
            ("llama-server", "piper", "transformers", "vllm", "whisper"),
            "does not read EXL2",
        ),
    }
    eight_bit = plan("GPTQ", machine(vram=24), "8-bit").skipped
    assert "4-bit" in eight_bit["exllamav2"].reason
    assert (
        eight_bit["transformers"].remedy == "hostler backends install transformers --with gptqmodel"
    )
    assert "allow_pickle" in plan("pickle").skipped["transformers"].remedy
    assert order(plan("pickle", options={"transformers": {"allow_pickle": True}})) == [
        "transformers"
    ]
    assert (
        "NewForCausalLM"
        in plan("EXL2", machine(vram=24), metadata={"architectures": ["NewForCausalLM"]})
        .skipped["exllamav2"]
        .reason
    )


def test_the_configs_backend_goes_first_and_fallback_false_pins_it():
    assert order(plan(backends=("transformers",))) == ["transformers", "llama-cpp"]
    assert order(plan(backends=("transformers",), fallback=False)) == ["transformers"]
    assert order(plan(backends=("mlx",), fallback=False)) == []
    assert order(plan(fallback=False)) == ["llama-cpp"]


def test_a_backend_that_is_not_installed_is_a_warning():
    result = plan(backends=("mlx", "llama"))
    assert order(result) == ["llama-cpp", "transformers"]
    assert "mlx is not installed" in result.warnings[0]


@pytest.mark.usefixtures("gpu_builds")
def test_steps_down_to_a_few_layers_fewer_then_to_the_cpu_then_to_a_smaller_context():
    tried = steps(plan(on=machine(vram=24)))
    assert tried[:6] == [(layers, 8192) for layers in (-1, 36, 30, 20, 10, 0)]
    assert (tried[6], tried[-1]) == ((-1, 4096), (0, 2048))
    (layers, context), *_ = steps(small := plan(on=machine(vram=6)))
    assert (20 < layers < 27, context) == (True, 8192)
    assert 5.2 * GIB < small.candidates[0].attempts[0].vram_bytes <= 5.5 * GIB


@pytest.mark.usefixtures("gpu_builds")
def test_the_configs_values_are_never_stepped_down():
    options = {"llama-cpp": {"gpu_layers": 30}}
    assert steps(plan(on=machine(vram=24), context_size=6000, options=options)) == [(30, 6000)]


@pytest.mark.usefixtures("cpu_builds")
@pytest.mark.parametrize(("ram", "limit"), [(128, 131072), (24, 65536), (14, 24576), (10, 0)])
def test_a_context_grows_as_far_as_training_and_memory_allow_and_reserves_only_its_start(
    ram, limit
):
    on = machine(ram)
    attempt = first_attempt(on=on)
    assert (attempt.context_size, attempt.max_context_size) == (8192, limit)
    assert attempt.ram_bytes == first_attempt(on=on, context_size=8192).ram_bytes
    assert expected_capabilities(facts(), LoadSettings(), PLUGINS, on).context_size == (
        limit or 8192
    )


@pytest.mark.usefixtures("gpu_builds")
def test_on_a_gpu_a_context_grows_within_its_memory_and_past_it_with_a_new_load():
    attempt = first_attempt(on=machine(vram=16))
    assert (attempt.planned.growth_limit, attempt.max_context_size) == (32768, 131072)


@pytest.mark.usefixtures("cpu_builds")
@pytest.mark.parametrize("size", [4096, 16384, -1])
def test_a_context_from_the_config_never_grows(size):
    assert first_attempt(context_size=size).max_context_size == 0


@pytest.mark.usefixtures("cpu_builds")
def test_a_backend_that_cannot_grow_offers_what_it_starts_with():
    model, settings = facts("safetensors"), LoadSettings(backends=("transformers",))
    assert expected_capabilities(model, settings, PLUGINS, machine()).context_size == 8192


@pytest.mark.usefixtures("cpu_builds")
@pytest.mark.parametrize(
    ("kind", "metadata", "limit"),
    [
        ("safetensors", CONFIG | {"model_type": "mistral", "sliding_window": 20000}, 20000),
        ("GGUF", {"llama.rope.scaling.original_context_length": 32768}, 32768),
        ("GGUF", {"llama.rope.scaling.original_context_length": 4096}, 131072),
        (
            "GGUF",
            {
                "llama.rope.scaling.original_context_length": 32768,
                "llama.rope.scaling.type": "yarn",
            },
            131072,
        ),
    ],
)
def test_a_context_stops_growing_where_the_model_would_be_computed_wrongly(kind, metadata, limit):
    assert first_attempt(kind, metadata=metadata).planned.growth_limit == limit


@pytest.mark.usefixtures("cpu_builds")
def test_checkpoints_are_in_the_estimate_and_shrink_where_memory_is_short():
    window, plain = {"llama.attention.sliding_window": 1024}, first_attempt()
    roomy = first_attempt(metadata=window)
    assert roomy.ram_bytes - plain.ram_bytes == roomy.planned.checkpoint_bytes == GIB
    tight = first_attempt(metadata=window, on=machine(10))
    assert tight.context_size == 8192
    assert 0 < tight.planned.checkpoint_bytes < GIB // 2


def warning_for(layers, **more):
    return " ".join(
        plan(options={"llama-cpp": {"gpu_layers": layers}}, **more)
        .candidates[0]
        .attempts[0]
        .warnings
    )


@pytest.mark.usefixtures("gpu_builds")
def test_one_gpu_layer_of_41_warns():
    assert all(
        part in warning_for(1, on=machine(vram=24))
        for part in ("1 of 41", "CPU speed", "Remove gpu_layers")
    )
    assert warning_for(41, on=machine(vram=24)) == ""


@pytest.mark.usefixtures("cpu_builds")
def test_gpu_layers_on_a_cpu_only_build_warns():
    assert all(
        part in warning_for(22) for part in ("gpu_layers: 22", "CPU speed", "llama-cpp --gpu")
    )


def test_advice_names_the_pip_of_a_private_environment():
    private = {"transformers": Environment(Path("/private"), PLUGINS.get("transformers"))}
    advice = replace(PLUGINS, environments=private).with_its_pip("transformers", "pip install x")
    assert advice == "/private/bin/python -m pip install x"


@pytest.mark.usefixtures("cpu_builds")
@pytest.mark.parametrize(
    "on", [machine(gpus=(card(24, listed_by=()),)), machine(unlisted_gpus=("AMD",))]
)
def test_an_unused_gpu_names_the_one_command_unless_the_config_wants_the_cpu(on):
    command = "hostler backends install llama-cpp --gpu"
    assert command in first_attempt(on=on).warnings[0]
    assert command in PLUGINS.get("llama-cpp").advice(on)
    assert warning_for(0, on=on) == ""


@pytest.mark.usefixtures("gpu_builds")
def test_experts_leave_the_gpu_before_whole_layers_do():
    model = replace(facts(), size_bytes=40 * GIB, expert_bytes=36 * GIB)

    def first(vram):
        result = make_plan(model, LoadSettings(), PLUGINS, machine(vram=vram))
        attempt = result.candidates[0].attempts[0]
        assert attempt.vram_bytes <= vram * GIB
        return attempt.settings["gpu_layers"], attempt.settings.get("cpu_moe_layers", 0)

    assert [first(vram) for vram in (48, 24, 8)] == [(-1, 0), (-1, 21), (-1, 38)]
    layers, without_experts = first(4)
    assert (10 < layers < 30, without_experts) == (True, 40)


@pytest.mark.usefixtures("gpu_builds")
def test_main_gpu_is_planned_with_its_own_memory_alone():
    on = machine(gpus=(card(24, "Large"), card(6, "Small")))

    def on_gpu(number):
        return plan(on=on, options={"llama-cpp": {"main_gpu": number}})

    assert steps(on_gpu(0))[0] == (-1, 8192)
    assert 20 < steps(on_gpu(1))[0][0] < 27
    assert "1 (Small)" in on_gpu(2).skipped["llama-cpp"].remedy


@pytest.mark.usefixtures("gpu_builds")
def test_a_gpu_that_shares_the_ram_keeps_to_its_limit_and_counts_in_both():
    attempt = first_attempt(on=machine(ram=16, gpus=(card(6, kind="metal", shares_ram=True),)))
    assert 20 < attempt.settings["gpu_layers"] < 30
    assert (attempt.ram_bytes > 9 * GIB, attempt.vram_bytes <= 6 * GIB) == (True, True)


def test_an_absurd_context_is_refused_with_the_figures_unless_overridden():
    skip = plan(context_size=10**7).skipped["llama-cpp"]
    assert all(
        part in skip.reason for part in ("1.5 TiB of KV cache", "10000000", "128.0 GiB is free")
    )
    assert "check_memory: false" in skip.remedy
    assert order(plan(context_size=10**7, check_memory=False))[0] == "llama-cpp"


def cgroup(root, line, files):
    for name, text in {
        "proc/self/cgroup": line,
        **{f"sys/fs/cgroup/{key}": value for key, value in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return hardware.probe(root)


@pytest.mark.parametrize(
    ("line", "files", "threads"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "150000 100000"}, 1),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "400000 100000"}, 4),
        (
            "3:cpu,cpuacct:/box",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cpu_quota_limits_threads_on_a_large_host(tmp_path, monkeypatch, line, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert cgroup(tmp_path, line, files).threads == threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_affinity_limits_threads(tmp_path, gguf):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert "with threads: 1\n" in run_cli(tmp_path, "doctor", gguf).stdout
    finally:
        os.sched_setaffinity(0, allowed)


def test_file_cache_in_a_cgroup_is_not_use(tmp_path, gguf):
    from hostler.catalog.models.inspection import inspect

    def backends(cache):
        files = {
            "memory.max": str(GIB),
            "memory.current": str(950 * 2**20),
            "memory.stat": f"inactive_file {cache * 2**20}",
        }
        return order(
            make_plan(inspect(gguf), LoadSettings(), PLUGINS, cgroup(tmp_path, "0::/", files))
        )

    assert (backends(800), backends(0)) == (["llama-cpp"], [])


def resident(name, ram, last_used, **more):
    return Resident(name, Footprint(ram), last_used, **more)


@pytest.mark.parametrize(
    ("residents", "need", "max_loaded", "expected"),
    [
        ([resident("a", 4, 1), resident("b", 4, 2)], 2, 0, ""),
        ([resident("a", 4, 2), resident("b", 4, 1)], 4, 0, "b"),
        ([resident("a", 1, 2), resident("b", 1, 1)], 1, 2, "b"),
        ([resident("a", 1, 1), resident("b", 8, 2)], 5, 0, "b"),
        ([resident("a", 4, 1), resident("b", 4, 2)], 9, 0, "ab"),
        ([resident("a", 4, 1, pinned=True), resident("b", 4, 2)], 4, 0, "b"),
        ([resident("a", 4, 1, busy=True), resident("b", 4, 2)], 4, 0, "b"),
        ([resident("a", 4, 1), resident("b", 4, 2, leaving=True)], 4, 0, "b"),
        ([resident("a", 1, 1, pinned=True)], 1, 1, None),
    ],
)
def test_eviction(residents, need, max_loaded, expected):
    victims = choose_victims(residents, Footprint(need), Footprint(10), max_loaded)
    assert (victims if victims is None else "".join(each.name for each in victims)) == expected


@pytest.mark.parametrize(("limit", "free"), [("max", 4 * GIB), (str(3 * GIB), 2 * GIB)])
def test_an_engine_is_told_the_ram_that_is_free_within_its_cgroup(tmp_path, limit, free):
    files = {
        "proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {4 * 2**20} kB",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": limit,
        "sys/fs/cgroup/memory.current": str(GIB),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_ram_bytes(tmp_path) == free


def test_no_fallback_loses_an_option_that_changes_the_answer():
    def planned(key, value):
        return plan(options={"llama-cpp": {key: value}}, shared_options=frozenset({key}))

    assert "transformers" in order(planned("mmap", True))
    assert "transformers" in order(planned("rope_freq_base", 0))
    result = planned("rope_freq_base", 1e6)
    assert order(result) == ["llama-cpp"]
    assert result.skipped["transformers"].reason == "does not apply the config's rope_freq_base"


def test_a_bert_cross_encoders_gguf_is_refused():
    def planned(segments):
        metadata = {"tokenizer.ggml.token_type_count": segments}
        model = replace(facts(), task="rerank", architecture="bert", metadata=metadata)
        return make_plan(model, LoadSettings(), PLUGINS, machine())

    assert order(planned(1)) == ["llama-cpp"]
    assert "safetensors" in planned(2).skipped["llama-cpp"].remedy


@pytest.mark.usefixtures("gpu_builds")
def test_settings_that_llama_cpp_cannot_use_are_mended_with_a_warning():
    options = {"llama-cpp": {"batch": 8192, "split_mode": "row"}}
    on = machine(gpus=(card(24, "One"), card(24, "Two")))
    attempt = first_attempt(on=on, context_size=1024, options=options)
    assert (attempt.settings["batch"], "split_mode" in attempt.settings) == (1024, False)
    assert [each[:22] for each in attempt.warnings] == [
        "batch is taken as 1024",
        "This llama.cpp cannot ",
    ]


@pytest.mark.usefixtures("cpu_builds")
def test_no_longer_context_is_planned_past_a_window_that_the_converter_leaves_out():
    model = facts(
        "safetensors", metadata=CONFIG | {"model_type": "mistral", "sliding_window": 8192}
    )
    assert not plan_for_context(
        16384, "llama-cpp", model, LoadSettings(), PLUGINS, machine()
    ).candidates
