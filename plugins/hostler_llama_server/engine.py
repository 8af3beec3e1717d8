"""The relay to llama-server: its flags, and where it departs from OpenAI's API."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, fields
from typing import Any

from hostler_llama_cpp import sizes
from hostler_llama_server import Planned
from hostler_sdk import HostlerError, LoadSpec, OpenAIRelay, Sampling, common_length
from hostler_sdk.v1 import backend_pb2 as pb

_FLAGS = {  # by setting
    "gpu_layers": "--gpu-layers",
    "cpu_moe_layers": "--n-cpu-moe",
    "split_mode": "--split-mode",
    "cache_type_k": "--cache-type-k",
    "cache_type_v": "--cache-type-v",
    "flash_attention": "--flash-attn",
}
_PART_BYTES = 128
_SEEDS = 2**32 - 1  # the next would mean "at random"
# What its grammars enforce under every template and build. Where a model writes its arguments
# between tags, even a string's `enum` is not.
_ENFORCED = {"type", "properties", "required", "items", "additionalProperties"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema"}


class LlamaServer(OpenAIRelay):
    server_name = "llama-server"
    key_variable = "LLAMA_API_KEY"
    follows_schemas = True
    counts_tokens = True
    honours_cache_salt = True
    sampling_fields = frozenset(each.name for each in fields(Sampling))

    def __init__(self, spec: LoadSpec) -> None:
        super().__init__(spec)
        self._planned = spec.planned(Planned)

    def command(self) -> list[str]:
        spec, settings = self.spec, self.spec.settings
        planned = self._planned
        command = [planned.program, "--model", str(spec.path), "--host", str(self.socket)]
        command += ["--ctx-size", str(spec.context_size), "--threads", str(spec.threads)]
        # It shows progress, and notices a client's leaving, only between batches. A CPU gains
        # nothing from large ones.
        if "batch" in settings or not planned.gpus:
            command += ["--batch-size", str(sizes.batch_tokens(settings))]
        if "batch" in settings:
            command += ["--ubatch-size", str(sizes.batch_tokens(settings))]
        command += ["--jinja", "--no-prefill-assistant", "--no-webui", "--offline"]
        # Its cache in RAM knows no salts, and would give one client's prompt to another's slot.
        command += ["--cache-ram", "0"]
        for key, flag in _FLAGS.items():
            if (value := settings.get(key)) is not None:
                command += [flag, _spelt(key, value)]
        if planned.mmproj:
            command += ["--mmproj", planned.mmproj]
        if not planned.gpus:
            command += ["--device", "none", "--no-mmproj-offload"]
        if spec.chat_template:
            (self.folder / "template.jinja").write_text(spec.chat_template, encoding="utf-8")
            command += ["--chat-template-file", "template.jinja"]
        scaled = []
        for number, adapter in enumerate(planned.adapters):
            # By a link, since the flag splits at commas and colons.
            (link := self.folder / f"adapter{number}.gguf").symlink_to(adapter["path"])
            scaled.append(f"{link.name}:{adapter['scale']}")
        if scaled:
            command += ["--lora-scaled", ",".join(scaled)]
        return command

    async def start(self) -> None:
        _, manual = await asyncio.gather(super().start(), self._help())
        if b"--reasoning-budget-message" in manual:  # older builds pass over the field in silence
            self.thinking_budget_field = "thinking_budget_tokens"
        props = await self.get("/props")
        self.context_size = props["default_generation_settings"]["n_ctx"]
        self.concurrency = props["total_slots"]
        self._slots = ServerSlots(self.concurrency)
        self.sees = props.get("modalities", {}).get("vision", False)
        # It would leave the tools out of a prompt whose template has no place for them.
        self.calls_tools = props.get("chat_template_caps", {}).get("supports_tools", True)
        self.continues_answers = await self._continues_answers()
        self.placement = " and ".join(self._planned.gpus) or "CPU"
        self.spec.note(f"runs {self._planned.program}, build {props.get('build_info')}")

    async def _help(self) -> bytes:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            self._planned.program, "--help", stdout=pipe, stderr=pipe
        )
        return (await process.communicate())[0]

    async def _continues_answers(self) -> bool:
        """Older builds pass over the field, and end the turn."""
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
        body = {"messages": turns, "continue_final_message": True, "add_generation_prompt": False}
        try:
            return str((await self.post("/apply-template", body))["prompt"]).endswith("Well")
        except HostlerError:  # a template that takes no such chat
            return False

    def enforces(self, parameters: Any) -> bool:
        if not isinstance(parameters, dict):
            return isinstance(parameters, bool)
        if not parameters.keys() <= _ENFORCED | _ANNOTATIONS:
            return False
        properties = parameters.get("properties") or {}
        others = (parameters.get(key, True) for key in ("items", "additionalProperties"))
        return isinstance(properties, dict) and all(
            map(self.enforces, [*properties.values(), *others])
        )

    async def count_tokens(self, body: dict[str, Any]) -> int:
        rendered = await self.post("/apply-template", body) if "messages" in body else body
        text = {"content": rendered["prompt"], "add_special": True}
        return len((await self.post("/tokenize", text))["tokens"])

    @contextlib.asynccontextmanager
    async def sending(
        self, body: dict[str, Any], request: pb.GenerateRequest
    ) -> AsyncIterator[None]:
        async with self._slots.take(request.cache_salt, _parts_of(request)) as (slot, may_reuse):
            body |= {"id_slot": slot, "cache_prompt": may_reuse}
            yield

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


def _parts_of(request: pb.GenerateRequest) -> list[int]:
    """Hashes of a prompt's pieces in their order, to tell how much two prompts share."""
    parts = [each.SerializeToString() for each in (*request.chat.tools, *request.chat.messages)]
    text = request.prompt.encode() or b"".join(parts)
    return [hash(text[start : start + _PART_BYTES]) for start in range(0, len(text), _PART_BYTES)]


def _spelt(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "all" if key == "gpu_layers" and value < 0 else str(value)


@dataclass(eq=False)
class _Slot:
    id: int
    salt: str | None = None  # of the prompt that it holds; None if that is not known
    prompt: list[int] = field(default_factory=list)


class ServerSlots:
    """Chooses each request's slot. Left to itself, the server reuses any client's prompt."""

    def __init__(self, count: int) -> None:
        self._idle = [_Slot(number) for number in range(count)]  # least recently used first
        self._vacancies = asyncio.Semaphore(count)  # a cancelled request may not have ended yet

    @contextlib.asynccontextmanager
    async def take(self, salt: str, prompt: list[int]) -> AsyncIterator[tuple[int, bool]]:
        """A slot's id, and whether the request may reuse what that holds."""
        async with self._vacancies:
            slot = self._choose(salt, prompt)
            self._idle.remove(slot)
            may_reuse = slot.salt == salt
            # A request that is refused or cancelled may leave the old prompt there, or its own.
            slot.salt, slot.prompt = salt if may_reuse else None, prompt
            try:
                yield slot.id, may_reuse
                slot.salt = salt
            finally:
                self._idle.append(slot)

    def _choose(self, salt: str, prompt: list[int]) -> _Slot:
        """The slot of the conversation that the prompt goes on with, or else the stalest."""
        shared = {
            slot: common_length(slot.prompt, prompt) for slot in self._idle if slot.salt == salt
        }
        continued = [slot for slot, length in shared.items() if length >= len(slot.prompt) // 2]
        return max(continued, key=shared.__getitem__, default=self._idle[0])
