"""The relay to llama-server: its flags, and where it departs from OpenAI's API."""

import json
from dataclasses import fields
from typing import Any

from hostler_llama_cpp import sizes
from hostler_sdk import OpenAIRelay, Sampling
from hostler_sdk.v1 import backend_pb2 as pb

_FLAGS = {  # by setting
    "gpu_layers": "--gpu-layers",
    "cpu_moe_layers": "--n-cpu-moe",
    "cache_type_k": "--cache-type-k",
    "cache_type_v": "--cache-type-v",
    "flash_attention": "--flash-attn",
    "cache_ram_mib": "--cache-ram",
    "mmproj": "--mmproj",
}
_SEEDS = 2**32 - 1  # the next would mean "at random"


class LlamaServer(OpenAIRelay):
    server_name = "llama-server"
    key_variable = "LLAMA_API_KEY"
    follows_schemas = True
    sampling_fields = frozenset(each.name for each in fields(Sampling))

    def command(self) -> list[str]:
        spec, settings = self.spec, self.spec.settings
        command = [settings["program"], "--model", str(spec.path), "--host", str(self.socket)]
        command += ["--ctx-size", str(spec.context_size), "--threads", str(spec.threads)]
        # It shows progress, and notices a client's leaving, only between batches.
        command += ["--batch-size", str(sizes.BATCH_TOKENS)]
        command += ["--jinja", "--no-prefill-assistant", "--no-webui", "--offline"]
        for key, flag in _FLAGS.items():
            if (value := settings.get(key)) is not None:
                command += [flag, _spelt(key, value)]
        if not settings["gpus"]:
            command += ["--device", "none", "--no-mmproj-offload"]
        if spec.chat_template:
            (self.folder / "template.jinja").write_text(spec.chat_template, encoding="utf-8")
            command += ["--chat-template-file", "template.jinja"]
        if "lora_adapter" in settings:  # by a link, since the flag splits at commas and colons
            (self.folder / "adapter.gguf").symlink_to(settings["lora_adapter"])
            command += ["--lora-scaled", f"adapter.gguf:{settings['lora_scale']}"]
        return command

    async def start(self) -> None:
        await super().start()
        props = await self.get("/props")
        self.context_size = props["default_generation_settings"]["n_ctx"]
        self.concurrency = props["total_slots"]
        self.sees = props.get("modalities", {}).get("vision", False)
        # It would leave the tools out of a prompt whose template has no place for them.
        self.calls_tools = props.get("chat_template_caps", {}).get("supports_tools", True)
        self.placement = " and ".join(self.spec.settings["gpus"]) or "CPU"
        self.spec.note(f"runs {self.spec.settings['program']}, build {props.get('build_info')}")

    def adapt(self, body: dict[str, Any], request: pb.GenerateRequest) -> None:
        body["return_progress"] = True
        body["timings_per_token"] = bool(request.stop)  # the last event may never be read
        if "repetition_penalty" in body:
            body["repeat_penalty"] = body.pop("repetition_penalty")
        if "seed" in body:
            body["seed"] %= _SEEDS
        if name := request.chat.required_tool:  # it takes a named choice for "auto"
            body["tools"] = [each for each in body["tools"] if each["function"]["name"] == name]
            body["tool_choice"] = "required"
        if "prompt" in body and body.pop("response_format", None):
            body["json_schema"] = json.loads(request.constraint.json_schema)
        if request.constraint.HasField("grammar"):
            body["grammar"] = request.constraint.grammar
        else:
            super().adapt(body, request)


def _spelt(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "all" if key == "gpu_layers" and value < 0 else str(value)
