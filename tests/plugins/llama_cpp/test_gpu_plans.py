"""Plans for popular models on common machines, held against llama.cpp's own sums and fitting."""

import json
import os
import sys
from dataclasses import asdict

import pytest

from hostler.backends.queries import EngineQueries
from hostler.catalog.models.config import LoadSettings
from hostler.catalog.models.inspection import inspect
from hostler.hardware import described
from hostler.planning.planner import plan_for_context
from tests.support import cards, popular
from tests.support.plans import GIB, PLUGINS, machine
from tests.support.programs import ROOT, run
from tests.support.server import run_cli

pytestmark = pytest.mark.families

AGENT = 32768
MACHINES = {  # their GPUs, their GiB of RAM, and the models that they cannot hold
    "8GiB": (32, {"llama3.3-70b", "gpt-oss-120b"}),
    "12GiB": (64, set()),
    "24GiB": (64, set()),
    "24GiB,12GiB": (64, set()),
    "2x24GiB": (64, set()),
    "4x24GiB": (128, set()),
    "48GiB:shared": (64, {"gpt-oss-120b"}),
    "96GiB:shared": (32, set()),  # a Strix Halo whose firmware has set most of its memory aside
}
MEASURE = EngineQueries(PLUGINS).measure


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("popular")
    for name, model in popular.MODELS.items():
        popular.write_sparse(folder / f"{name}.gguf", model)
    return folder


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    site = cards.install(tmp_path_factory.mktemp("cards"))
    library = cards.install_fitting(site)

    def figures(gpus, jobs):
        sizes = [(-1 if gpu.shares_ram else 1) * (gpu.total_bytes >> 20) for gpu in gpus]
        variables = {"PYTHONPATH": f"{site}:{ROOT}", "PRETEND_CARDS": " ".join(map(str, sizes))}
        command = sys.executable, "-m", "tests.support.cards.accounts", library
        return json.loads(run(*command, input=json.dumps(jobs), env=os.environ | variables))

    return figures


@pytest.mark.parametrize("context", [8192, AGENT])
@pytest.mark.parametrize("gpus", MACHINES)
def test_a_plan_fits_each_card_and_fills_it_as_llama_cpp_would(files, account, gpus, context):
    ram, too_large = MACHINES[gpus]
    hardware = described.with_gpus(machine(ram), gpus, ["llama-cpp"])
    attempts = {}
    for name in popular.MODELS:
        question = inspect(files / f"{name}.gguf"), LoadSettings(), PLUGINS, hardware, MEASURE
        if found := plan_for_context(context, "llama-cpp", *question).candidates:
            attempts[name] = found[0].best
    assert attempts.keys() >= popular.MODELS.keys() - too_large
    jobs = [
        (str(files / f"{name}.gguf"), context, {**each.settings, **asdict(each.planned)})
        for name, each in attempts.items()
    ]
    for (name, attempt), real in zip(attempts.items(), account(hardware.gpus, jobs), strict=True):
        left = [
            gpu.free_bytes - taken for gpu, taken in zip(hardware.gpus, real["taken"], strict=True)
        ]
        share = real["weights"] / real["fitted_weights"]
        print(f"{gpus} {context} {name}: {share:.3f} of its fitting, {min(left) >> 20} MiB left")
        assert min(left) >= 0.75 * GIB, name
        assert share >= 0.9, name
        assert attempt.max_context_size >= AGENT or name in too_large, name


def test_doctor_plans_for_cards_that_are_not_there(files):
    def plan(*flags):
        return run_cli(files, "doctor", "qwen3-30b-a3b", *flags)

    printed = plan("--gpus", "12GiB, 8 GB", "--ram", "32G", "--json").stdout
    first = json.loads(printed)["attempts"][0]
    assert [round(each / GIB) for each in first["vram_bytes"]] == [11, 7]
    assert (first["max_context_size"], sum(first["settings"]["tensor_split"])) == (40960, 49)
    assert "GiB + " in plan("--gpus", "2x24GiB").stdout
    refused = plan("--gpus", "8GiB", "--ram", "4GiB", "--json")
    assert (refused.returncode, json.loads(refused.stdout)["attempts"]) == (1, [])
    for wrong in ("24", "24GiB,", "RTX 3090", "0x8GiB", "24MiB", "17x8GiB", "8GiB:shared,8GiB", ""):
        result = plan("--gpus", wrong)
        assert (result.returncode, "--gpus" in result.stderr, result.stdout) == (2, True, "")
