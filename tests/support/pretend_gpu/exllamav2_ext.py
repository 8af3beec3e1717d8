"""Stands in for exllamav2's CUDA extension, for fp16 or 4-bit weights, and makes "cuda" mean the CPU.

The library itself runs unchanged. Importing this affects the importing thread's torch for good, so it is
for backend processes only.
"""

import contextlib
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode


def stloader_read(filename, offset, size, target):
    with Path(filename).open("rb") as file:
        file.seek(offset)
        target.view(-1).view(torch.uint8).copy_(
            torch.frombuffer(bytearray(file.read(size)), dtype=torch.uint8)
        )


def rms_norm(x, weight, output, epsilon):
    x = x.float()
    output.copy_(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon) * weight.float())


def rope_(x, sin, cos, past_length, heads, head_size, offsets, neox_style):
    assert neox_style
    values = x.view(x.shape[0], -1, heads, head_size)
    positions = torch.arange(values.shape[1])[None] + max(past_length, 0)
    if offsets.device.type != "meta":
        positions = positions + offsets.view(-1, 1)
    sin, cos = (table[0, 0][positions][:, :, None].float() for table in (sin, cos))
    first, second = values.float().chunk(2, -1)
    values.copy_(values.float() * cos + torch.cat((-second, first), -1) * sin)


def count_match(first, second, limit):
    length = min(limit, second.shape[-1])
    return int((first[0, :length] == second[0, :length]).cumprod(0).sum())


def cache_rotate(cache, order, buffer):
    pages = cache.view(-1, *buffer.shape[1:])
    pages[order.long()] = pages[order.long().roll(-1)]


def _nibbles(packed):
    shifts = torch.arange(0, 32, 4)[:, None]
    return (packed[:, None] >> shifts & 15).flatten(0, 1)


def make_q_matrix(weights, _order, _inverse, levels, largest, _groups, _map, zeros, scales, *_):
    """Its handle is the matrix itself. Groups are taken to be equal, and in order."""
    values = _nibbles(weights)
    if levels.device.type == "meta":  # GPTQ
        zeros = _nibbles(zeros.T).T + 1
    else:
        scales = (_nibbles(levels.T).T + 1) ** 2 * largest[:, None].float()
        zeros = torch.full_like(scales, 8)
    group = len(values) // len(scales)
    return (values - zeros.repeat_interleave(group, 0)) * scales.repeat_interleave(group, 0).float()


def tensor_remap(_, order):
    assert torch.equal(order, torch.arange(len(order), dtype=order.dtype))


tensor_remap_4bit = tensor_remap


def gemm_half_q_half(inputs, matrix, output, _):
    output.copy_(inputs.float() @ matrix)


def make_group_map(*_):
    return torch.zeros(1)


def make_q_attn(*_):
    """With no fused kernel, the library multiplies one matrix at a time."""


make_q_mlp = make_q_attn


def _to_cpu(value):
    return (
        "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value
    )


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {
            key: _to_cpu(value) for key, value in (kwargs or {}).items() if key != "pin_memory"
        }
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.to and isinstance(args[-1], int) and len(args) == 2:
            return args[0]
        if function is torch.device:
            return (
                torch.device("cpu")
                if args and isinstance(args[0], int)
                else function(*map(_to_cpu, args), **kwargs)
            )
        return function(*map(_to_cpu, args), **kwargs)


_CudaIsCpu().__enter__()
for _name in ("synchronize", "set_device", "set_stream", "Stream", "empty_cache"):
    setattr(torch.cuda, _name, lambda *_, **__: None)
torch.cuda.device = torch.cuda.stream = lambda _: contextlib.nullcontext()
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: 1
torch.cuda.memory_allocated = lambda _=None: 0
