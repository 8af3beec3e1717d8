"""Which quantisation of a model suits a machine, judged from its parameters alone."""

from hostler_sdk import Hardware

# Best first, with their bits for each weight. Below Q4_K_M the answers suffer.
BITS = {"Q8_0": 8.5, "Q6_K": 6.6, "Q5_K_M": 5.8, "Q4_K_M": 5.0, "Q3_K_M": 4.1}
USUAL = "Q4_K_M"
_RAM_SHARE = 0.8  # the system needs the rest
# A finer quantisation gains little, so it must leave room for a long context and other programs.
_GENEROUS_RAM_SHARE, _GENEROUS_VRAM_SHARE = 0.4, 0.8


def weight_bytes(parameters: float, quantization: str) -> int:
    return int(parameters * BITS[quantization] / 8)


def rough_memory(parameters: float, quantization: str) -> int:
    """With the process and the first context, which grow far more slowly than the weights."""
    return weight_bytes(parameters, quantization) + int(2**28 + 14_000 * parameters**0.5)


def memory_beside_the_ram(hardware: Hardware) -> int:
    return sum(gpu.dedicated_bytes if gpu.shares_ram else gpu.total_bytes for gpu in hardware.gpus)


def quantizations_that_fit(parameters: float, hardware: Hardware) -> list[str]:
    """Best first. It counts all memory, since a model is kept for longer than today's load."""
    vram = memory_beside_the_ram(hardware)
    generous = hardware.total_ram_bytes * _GENEROUS_RAM_SHARE
    if rough_memory(parameters, USUAL) <= vram:
        generous = vram * _GENEROUS_VRAM_SHARE
    elif vram:  # more of a smaller one is on the GPU
        generous = 0
    most = vram + hardware.total_ram_bytes * _RAM_SHARE
    return [
        name
        for name, bits in BITS.items()
        if rough_memory(parameters, name) <= (generous if bits > BITS[USUAL] else most)
    ]
