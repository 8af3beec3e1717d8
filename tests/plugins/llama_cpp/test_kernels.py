"""hostler's CPU kernels, against sums in float64, and each way of doing without them."""

import os
import shutil
import subprocess
import sys
from functools import partial

import gguf
import llama_cpp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from hostler_llama_cpp import kernels
from hostler_llama_cpp.kernels import building
from hostler_llama_cpp.kernels.check import (
    WEIGHT_TYPES,
    Attention,
    fewest_tokens,
    product,
    product_with_experts,
    quantised,
)
from tests.support.programs import ROOT

USABLE = building.usable_instruction_sets()
pytestmark = pytest.mark.skipif(not USABLE, reason="the kernels need Linux and AVX2")


@pytest.fixture(scope="module", params=USABLE)
def library(request, tmp_path_factory):
    llama_cpp.llama_backend_init()
    path = tmp_path_factory.mktemp("kernels") / "k.so"
    sanitiser = ["-fsanitize=address", "-O1"] if "ASAN_OPTIONS" in os.environ else []
    building.build(path, [*building.flags_for(request.param), *sanitiser])
    native = kernels.install(path)
    native.lanes = {"AVX2": 8, "AVX-512": 16}[request.param]
    yield native
    native.hostler_enable(False)


def as_stored(values, kind):
    return gguf.dequantize(quantised(values, kind), kind).astype(np.float64)


def assert_as_exact_as_ggml(library, compute, exact):
    for each in kernels.installed:  # an engine of another test may have left its own on
        each.hostler_enable(False)
    theirs, before = compute(), library.hostler_operations()
    library.hostler_enable(True)
    ours = compute()
    assert library.hostler_operations() == before + 1
    rounding = 1e-5 * np.abs(exact).max()
    assert np.abs(ours - exact).max() <= 2 * np.abs(theirs - exact).max() + rounding


def random_attention(random, lanes):
    pick = lambda *choices: choices[random.integers(len(choices))]  # noqa: E731
    normal = lambda *shape: random.standard_normal(shape, np.float32)  # noqa: E731
    kind = pick(Type.F16, Type.Q8_0)
    widths = (32, 64, 96, 128, 256) if kind == Type.Q8_0 else (lanes, 64, 64 + lanes, 80, 128, 256)
    width, slices, heads, group = (
        pick(*widths),
        pick(1, 1, 3),
        pick(1, 2, 3, 8, 12),
        pick(1, 2, 3, 4, 7, 8),
    )
    tokens, columns = pick(1, 1, 2, 3, 8, 17, 70), int(random.integers(1, 500))
    has_rows = random.random() < 0.3
    rows, stored = columns + 9 * has_rows, 1 if has_rows else slices
    # Some sequences share the cache. A token sees a window of its own sequence's earlier keys.
    sequences = pick(1, 1, 4)
    owners, own = (
        random.integers(sequences, size=columns),
        np.sort(random.integers(sequences, size=tokens)),
    )
    ages = np.arange(tokens)[:, None] + columns - tokens - np.arange(columns)
    is_seen = (ages >= 0) & (ages < pick(5, 100, 9999)) & (owners == own[:, None])
    is_seen = is_seen & (random.random((slices, 1, 1, columns)) < 0.9)
    cache_rows = None
    if has_rows:
        shuffled = np.array([random.permutation(rows)[:columns] for _ in range(slices)])
        cache_rows = np.where(is_seen.any((1, 2)), shuffled, -1).astype(np.int32)
    return Attention(
        normal(slices, tokens, heads * group, width) * pick(1, 1, 20),
        normal(stored, rows, heads, width),
        normal(stored, rows, heads, pick(width, width, 64)),
        np.where(is_seen, normal(*is_seen.shape) * pick(0, 0, 1), -np.inf).astype(np.float32),
        kind,
        pick(0, 0, 5),
        pick(None, normal(heads * group)),
        cache_rows,
    )


def exact_attention(case):
    _, _, heads, width = case.queries.shape
    keys, values = (
        np.repeat(as_stored(each, case.kind), heads // each.shape[2], 2)
        for each in (case.keys, case.values)
    )
    if case.cache_rows is not None:
        keys, values = keys[0][case.cache_rows], values[0][case.cache_rows]
    scores = case.queries.transpose(0, 2, 1, 3) @ keys.transpose(0, 2, 3, 1) / width**0.5
    scores = (np.tanh(scores / case.cap) * case.cap if case.cap else scores) + as_stored(
        case.mask, Type.F16
    )
    weights = np.exp(scores)  # float64 holds these without a shift
    total = weights.sum(-1, keepdims=True) + (
        0 if case.sinks is None else np.exp(case.sinks)[:, None, None]
    )
    return (weights / np.where(total, total, 1) @ values.transpose(0, 2, 1, 3)).transpose(
        0, 2, 1, 3
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_attention(library, seed):
    random = np.random.default_rng(seed)
    for _ in range(20):
        case, threads = random_attention(random, library.lanes), int(random.integers(1, 6))
        assert_as_exact_as_ggml(library, partial(case.compute, threads), exact_attention(case))


def random_width(random, kind):
    return 32 * random.integers(1, 20) if kind == Type.Q8_0 else 256 * random.integers(1, 4)


@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)
def test_random_products(library, kind):
    random = np.random.default_rng(kind)
    for count in (*range(fewest_tokens(kind, library), 14), 16, 17, 64, 70, 140):
        rows, width = 2 * library.lanes * random.integers(1, 20), random_width(random, kind)
        weights, tokens = (random.standard_normal((n, width), np.float32) for n in (rows, count))
        tokens *= random.choice([1e-6, 1, 1e4])
        exact = tokens.astype(np.float64) @ as_stored(weights, kind).T
        threads = int(random.integers(1, 6))
        assert_as_exact_as_ggml(library, partial(product, kind, weights, tokens, threads), exact)


@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)
def test_random_products_with_experts(library, kind):
    random = np.random.default_rng(kind)
    for count in (fewest_tokens(kind, library), 2, 3, 9, 40, 200):
        experts, chosen = random.integers(4, 9), random.integers(1, 4)
        rows, width = 2 * library.lanes * random.integers(1, 5), random_width(random, kind)
        weights = random.standard_normal((experts, rows, width), np.float32)
        tokens = random.standard_normal((count, random.choice([1, chosen]), width), np.float32)
        choices = np.array([random.permutation(experts + 1)[:chosen] - 1 for _ in tokens], np.int32)
        products = as_stored(weights, kind)[choices] @ tokens[..., None]
        exact = products[..., 0] * (choices >= 0)[..., None]
        threads = int(random.integers(1, 6))
        compute = partial(product_with_experts, kind, weights, tokens, choices, threads)
        assert_as_exact_as_ggml(library, compute, exact)


@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)
def test_the_largest_products_do_not_overflow(library, kind):
    # One weight in each 16 has the other sign, so that the rest get their type's largest value.
    weights = np.tile(np.float32([-1.01, *[1] * 15]), (32, 16))
    for sign in (1, -1):
        tokens = np.full((9, 256), sign, np.float32)
        exact = tokens @ as_stored(weights, kind).T
        library.hostler_enable(True)
        assert product(kind, weights, tokens, 1) == pytest.approx(exact, rel=1e-4)


def test_a_key_that_no_token_sees_may_be_rubbish(library):
    cache = np.ones((1, 64, 1, 64), np.float32)
    cache[0, 1::2] = np.nan
    mask = np.where(np.arange(64) % 2, -np.inf, 0).astype(np.float32)
    library.hostler_enable(True)
    for tokens in (1, 9):
        case = Attention(
            np.ones((1, tokens, 1, 64), np.float32), cache, cache, np.tile(mask, (1, 1, tokens, 1))
        )
        assert case.compute(2) == pytest.approx(1)


def test_one_requests_overflow_does_not_reach_another(library):
    keys = np.ones((1, 3, 1, 64), np.float32)
    values = keys * np.float32([1, np.inf, 1])[:, None, None]
    mask = np.float32([[[[0, -np.inf, 0], [-np.inf, 0, 0]]]])
    library.hostler_enable(True)
    result = Attention(np.ones((1, 2, 1, 64), np.float32), keys, values, mask).compute(1)
    assert result[0, :, 0, 0].tolist() == [1, np.inf]


LOAD = """
import sys
from pathlib import Path
import llama_cpp
from hostler_llama_cpp import kernels
from tests.support.engines import load_spec
llama_cpp.llama_print_system_info = lambda: b"AVX2 = 1"
spec = load_spec(Path("model"), Path("cache"), 64)
object.__setattr__(spec, "note", print)
{before}
name = kernels.activate(spec)
print(name, flush=True)
{after}
"""


@pytest.fixture
def load(tmp_path):
    """In a process of its own, with a copy of the plugin whose sources a test may spoil."""
    shutil.copytree(
        building.SOURCES.parent,
        tmp_path / "hostler_llama_cpp",
        ignore=shutil.ignore_patterns("__pycache__"),
    )

    def load(before="", after="", spoiled=None, **variables):
        if spoiled:
            source = tmp_path / "hostler_llama_cpp/kernels/eight_bit.h"
            text = source.read_text()
            assert spoiled[0] in text
            source.write_text(text.replace(*spoiled))
        variables = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"} | variables
        command = [sys.executable, "-c", LOAD.format(before=before, after=after)]
        return subprocess.run(
            command, env=variables, capture_output=True, text=True, check=False, cwd=tmp_path
        )

    return load


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"before": "spec.settings['kernels'] = False"}, "the config sets kernels: false"),
        ({"before": "llama_cpp.__version__ = '0.4.0'"}, "hostler's are made for llama-cpp-python"),
        ({"CXX": "no-such-compiler"}, "hostler's, which are faster, need a C++ compiler"),
        ({"before": "spec.settings['gpu_layers'] = -1"}, "the whole model is on the GPU"),
        ({"before": "kernels.amx.is_used = lambda: True"}, "hostler's have not been measured"),
        ({"before": "kernels.usable_instruction_sets = list"}, "hostler's need Linux and AVX2"),
        (
            {
                "before": "kernels.usable_instruction_sets = lambda: ['AVX2']\n"
                "llama_cpp.llama_print_system_info = lambda: b'AVX512 = 1'"
            },
            "hostler's have not been measured against its AVX-512 without VNNI",
        ),
        ({"CXX": "false"}, "hostler's do not compile"),
        (
            {"spoiled": ("result + first_row +", "result +")},
            "hostler's failed their check: a Q8_0 product for",
        ),
    ],
)
def test_the_report_says_why_they_are_not_used(load, change, reason):
    note, name = load(**change).stdout.splitlines()
    assert (f"uses llama.cpp's own kernels, since {reason}" in note, name) == (True, "")


def test_after_a_crash_in_one_the_next_process_does_without(load):
    multiply = "import numpy; from hostler_llama_cpp.kernels.check import product; product(8, *[numpy.ones((64, 32), 'f')] * 2, 1)"
    trap = "if (uses.size() == 64) __builtin_trap(); kept.resize("
    first = load(after=multiply, spoiled=("kept.resize(", trap))
    assert (first.stdout.startswith("uses hostler's kernels"), first.returncode < 0) == (True, True)
    second = load(after=multiply)
    assert ("hostler's have crashed" in second.stdout, second.returncode) == (True, 0)
