"""Describes one GPU to the supervisor, so that it plans for exllamav2."""

from types import SimpleNamespace


class NVMLError(Exception):
    pass


def __getattr__(name):
    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlSystemGetCudaDriverVersion": 13000,
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": 0,
        "nvmlDeviceGetUUID": "GPU-0",
        "nvmlDeviceGetName": "Pretend GPU",
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=24 * 2**30, free=23 * 2**30),
    }
    if name not in answers:
        raise AttributeError(name)
    return lambda *_: answers[name]
