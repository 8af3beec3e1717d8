"""How much of a model goes on each GPU, and what that takes of each memory. Imports no engine."""

import bisect
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hostler_llama_cpp import sizes
from hostler_sdk import Gpu, Hardware, PlanRequest, Skip

ALL_LAYERS = -1
# Each GPU keeps as much free as llama.cpp's own fitting leaves. The driver takes about half of it.
_MARGIN_BYTES, _DRIVER_BYTES = 1024 * sizes.MIB, 512 * sizes.MIB
# After an out-of-memory error, so much of the first attempt stays on the GPU.
_STEPS_DOWN = (0.9, 0.75, 0.5, 0.25)
_BALANCING_STEPS = 4096
_LAYER = re.compile(r"blk\.(\d+)\.")
_EXPERTS = re.compile(r"\.ffn_\w+_(ch)?exps\.")


class Offload(NamedTuple):
    layers: int  # on the GPU; llama.cpp takes the last ones, and counts the output as a layer
    cpu_experts: int = 0  # so many of the first tensors of experts stay on the CPU


CPU = Offload(0)


class Placement(NamedTuple):
    offload: Offload
    ram: int
    vram: tuple[int, ...] = ()  # for each GPU
    split: tuple[int, ...] = ()  # each GPU's layers, where that is ours to choose
    cpu_moe_layers: int = 0
    cpu_tensors: tuple[str, ...] = ()  # those of the next layer's experts that stay there too
    gpu_share: float = 0  # of the weights


class _Experts(NamedTuple):
    layer: int
    name: str
    size: int


def layer_count(request: PlanRequest) -> int:
    return max(1, request.model.shape.layers) + 1


def gpus_of(backend: str, hardware: Hardware) -> list[int]:
    return [number for number, gpu in enumerate(hardware.gpus) if backend in gpu.listed_by]


def among_all(placement: Placement, used: list[int], hardware: Hardware) -> tuple[int, ...]:
    """Its VRAM on each of the machine's GPUs, of which it was planned for those `used`."""
    taken = dict(zip(used, placement.vram, strict=False))
    return tuple(taken.get(number, 0) for number in range(len(hardware.gpus)))


def mistake_in(options: Mapping[str, Any], gpus: Sequence[Gpu]) -> Skip | None:
    listing = ", ".join(f"{number} ({gpu.name})" for number, gpu in enumerate(gpus))
    shares = options.get("tensor_split", ())
    if gpus and (min(shares, default=0) < 0 or any(shares) != any(shares[: len(gpus)])):
        return Skip(f"tensor_split is {shares}", f"Give a share of 0 or more to each of {listing}.")
    if gpus and not any(shares) and options.get("main_gpu", 0) not in range(len(gpus)):
        return Skip(f"there is no main_gpu {options['main_gpu']}", f"Choose from {listing}.")
    return None


def placements(request: PlanRequest, context_size: int) -> list[Placement]:
    """As much on the GPUs as fits, then less in small steps, then the CPU."""
    asked = request.options.get("gpu_layers")
    if not request.hardware.gpus or asked == 0:
        return [on_cpu(request, context_size)]
    layout = Layout(request, context_size)
    if asked is not None:  # the config's values are never stepped down
        return [layout.place(layout.ladder[0])]
    return [*map(layout.place, layout.steps_down()), on_cpu(request, context_size)]


def best_placement(request: PlanRequest, context_size: int) -> Placement:
    if not request.hardware.gpus or "gpu_layers" in request.options:
        return placements(request, context_size)[0]
    layout = Layout(request, context_size)
    fitting = layout.fitting_part_of_the_ladder()
    return layout.place(fitting[0]) if fitting else on_cpu(request, context_size)


def with_context(request: PlanRequest, placement: Placement, context_size: int) -> Placement:
    """What it takes when the context grows while every layer stays where it is."""
    if placement.offload == CPU:
        return on_cpu(request, context_size)
    return Layout(request, context_size).place(placement.offload, placement.split)


def leaves_the_margin(request: PlanRequest, placement: Placement) -> bool:
    return all(
        not taken or taken + _MARGIN_BYTES - _DRIVER_BYTES <= gpu.free_bytes
        for gpu, taken in zip(request.hardware.gpus, placement.vram, strict=False)
    )


def on_cpu(request: PlanRequest, context_size: int) -> Placement:
    model = request.model
    ram = sizes.weight_bytes(model, request.options) + _adapter_bytes(request)
    ram += sizes.pool_bytes(request, context_size) + sizes.compute_bytes(request, context_size)
    return Placement(CPU, ram + sizes.projector_bytes(model) + sizes.process_bytes(model))


def _adapter_bytes(request: PlanRequest) -> int:
    return sum(adapter.path.stat().st_size for adapter in request.model.adapters)


class Layout:
    """A model's layers at one size of context, and the ways to spread them over the GPUs."""

    def __init__(self, request: PlanRequest, context_size: int) -> None:
        self._request, self._gpus = request, request.hardware.gpus
        self._count = layer_count(request)
        self._compute = sizes.compute_bytes(request, context_size)
        self._caches = [*sizes.pool_bytes_by_layer(request, context_size), 0]
        self._dense = [_adapter_bytes(request) // self._count] * self._count
        self._largest = [0] * self._count  # tensor of each layer
        self._experts: list[_Experts] = []
        self._input = 0  # the embeddings, which always stay on the CPU
        tensors = sizes.tensor_bytes(request)
        for name, size in tensors.items():
            self._add(name, size)
        if "output.weight" not in tensors:  # the GPU gets a copy of the embeddings for the output
            self._add("output.weight", tensors.get("token_embd.weight", 0))
        self._experts.sort()
        self.ladder = self._ladder()

    def _add(self, name: str, size: int) -> None:
        if "token_embd" in name:
            self._input += size
            return
        numbered = _LAYER.match(name)
        layer = min(int(numbered[1]), self._count - 1) if numbered else self._count - 1
        self._largest[layer] = max(self._largest[layer], size)
        if _EXPERTS.search(name):
            self._experts.append(_Experts(layer, name, size))
        else:
            self._dense[layer] += size

    def _ladder(self) -> list[Offload]:
        """From the most on the GPU to the least. Experts leave first: a token uses few of them."""
        options = self._request.options
        asked = sum(each.layer < options.get("cpu_moe_layers", 0) for each in self._experts)
        if "gpu_layers" in options:
            return [Offload(options["gpu_layers"], asked)]
        counts = [asked] if "cpu_moe_layers" in options else range(len(self._experts) + 1)
        whole = [Offload(ALL_LAYERS, count) for count in counts]
        return whole + [Offload(layers, counts[-1]) for layers in range(self._count - 1, 0, -1)]

    def fitting_part_of_the_ladder(self) -> list[Offload]:
        def fits(offload: Offload) -> bool:
            return leaves_the_margin(self._request, self.place(offload, self._fill(offload, 1)))

        # The first is tried apart, since it alone needs no room for weights that come from the CPU.
        first = 0 if fits(self.ladder[0]) else bisect.bisect_left(self.ladder, True, 1, key=fits)
        return self.ladder[first:]

    def steps_down(self) -> list[Offload]:
        def taken(offload: Offload) -> int:
            return sum(self._layers_on_gpu(offload))

        if not (ladder := self.fitting_part_of_the_ladder()):
            return []
        most = taken(ladder[0])
        rungs = (
            bisect.bisect_left(ladder, -share * most, key=lambda each: -taken(each))
            for share in _STEPS_DOWN
        )
        return [ladder[n] for n in sorted({0, *rungs}) if n < len(ladder)]

    def place(self, offload: Offload, split: tuple[int, ...] = ()) -> Placement:
        layers = self._layers_on_gpu(offload)
        split = split or self._balanced(offload)
        loads = self._loads(layers, split)
        first_used = next((n for n, load in enumerate(loads) if load), 0)
        vram = tuple(
            load + self._overhead(offload, is_first=n == first_used) if load else 0
            for n, load in enumerate(loads)
        )
        weights = sum(self._dense) + sum(each.size for each in self._experts)
        ram = self._input + weights + sum(self._caches) - sum(layers)
        ram += self._compute + sizes.process_bytes(self._request.model)
        for gpu, taken in zip(self._gpus, vram, strict=True):
            ram += max(0, taken - _DRIVER_BYTES - gpu.dedicated_bytes) if gpu.shares_ram else 0
        weights_on_gpu = sum(layers) - sum(self._caches[self._count - len(layers) :])
        return Placement(
            offload,
            ram,
            vram,
            split,
            *self._experts_on_cpu(offload),
            gpu_share=weights_on_gpu / max(1, weights),
        )

    def _layers_on_gpu(self, offload: Offload) -> list[int]:
        """The bytes that each of those layers has there."""
        layers = [dense + cache for dense, cache in zip(self._dense, self._caches, strict=True)]
        for experts in self._experts[offload.cpu_experts :]:
            layers[experts.layer] += experts.size
        return layers if offload.layers < 0 else layers[-offload.layers :]

    def _experts_on_cpu(self, offload: Offload) -> tuple[int, tuple[str, ...]]:
        left, offloaded = self._experts[: offload.cpu_experts], self._experts[offload.cpu_experts :]
        if not left:
            return 0, ()
        last = left[-1].layer
        if offloaded and offloaded[0].layer == last:
            return last, tuple(each.name for each in left if each.layer == last)
        return last + 1, ()

    def _overhead(self, offload: Offload, *, is_first: bool) -> int:
        """The first GPU also encodes pictures, and gets copies of the CPU's weights for prompts."""
        if not is_first:
            return _DRIVER_BYTES + self._compute
        cpu_layers = 0 if offload.layers < 0 else max(0, self._count - offload.layers)
        left = [each.size for each in self._experts[: offload.cpu_experts]]
        copy = max([*self._largest[:cpu_layers], *left], default=0)
        return _DRIVER_BYTES + self._compute + copy + sizes.projector_bytes(self._request.model)

    def _balanced(self, offload: Offload) -> tuple[int, ...]:
        """Each GPU is about as full as the others, so that the context has room to grow on all."""

        def last_keeps_to(steps: int) -> bool:
            share = steps / _BALANCING_STEPS
            split = self._fill(offload, share)
            load = self._loads(self._layers_on_gpu(offload), split)[-1]
            return load <= max(0, share * self._room(-1, offload, is_first=not any(split[:-1])))

        if not self._is_ours_to_split:
            return ()
        steps = bisect.bisect_left(range(_BALANCING_STEPS), True, key=last_keeps_to)
        return self._fill(offload, steps / _BALANCING_STEPS)

    def _fill(self, offload: Offload, share: float) -> tuple[int, ...]:
        """Each GPU in turn takes layers up to that share of its room. The last takes the rest."""
        if not self._is_ours_to_split:
            return ()
        layers, split = self._layers_on_gpu(offload), list[int]()
        for gpu in range(len(self._gpus) - 1):
            room = share * self._room(gpu, offload, is_first=not any(split))
            split.append(bisect.bisect(list(itertools.accumulate(layers[sum(split) :])), room))
        return *split, len(layers) - sum(split)

    def _room(self, gpu: int, offload: Offload, *, is_first: bool) -> int:
        free = self._gpus[gpu].free_bytes - _MARGIN_BYTES + _DRIVER_BYTES
        return free - self._overhead(offload, is_first=is_first)

    @property
    def _is_ours_to_split(self) -> bool:
        options = self._request.options
        by_layers = options.get("split_mode", "layer") == "layer"
        return len(self._gpus) > 1 and by_layers and not any(options.get("tensor_split", ()))

    def _loads(self, layers: list[int], split: Sequence[int]) -> list[int]:
        """Each GPU's bytes, as llama.cpp reads a tensor_split."""
        mode, asked = (self._request.options.get(key) for key in ("split_mode", "tensor_split"))
        usual = [1 if mode == "tensor" else 1 + gpu.free_bytes for gpu in self._gpus]
        shares = [*(split or asked or ()), *[0] * len(usual)][: len(usual)]
        shares = shares if sum(shares) > 0 else usual
        if mode in ("row", "tensor"):  # each has a part of every layer
            return [int(sum(layers) * share / sum(shares)) for share in shares]
        ends = [end / sum(shares) for end in itertools.accumulate(shares)]
        loads = [0] * len(shares)
        for number, size in enumerate(layers):
            loads[bisect.bisect(ends, number / len(layers))] += size
        return loads
