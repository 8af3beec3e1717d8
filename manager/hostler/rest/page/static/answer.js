// Asks the server for one answer, and writes it into its message as it comes.

import { ApiError, call, explain, fetchJson, linesOf, newId, pause } from "./api.js";
import { percent } from "./dom.js";

const PROGRESS_SECONDS = 0.5;

// `show` is told what the machine is doing, at each change: { text, fraction }, or {} while it writes.
export async function writeAnswer(message, earlier, settings, signal, show) {
  const id = newId();
  const watch = new Watch(message, id, show);
  try {
    const body = { ...bodyOf(earlier, settings), model: message.model, stream: true, stream_options: { include_usage: true } };
    const response = await call("v1/chat/completions", { body, signal, headers: { "X-Request-Id": id } });
    message.backend = decodeURIComponent(response.headers.get("X-Hostler-Backend") ?? "");
    await read(response, message, () => (message.content || message.reasoning) && watch.writing());
  } catch (error) {
    message.ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) message.error = explain(error) + (REMEDIES[error.code] ?? "");
  }
  await watch.end();
}

const REMEDIES = {
  context_length_exceeded: "\nHere you can start a new chat, or in Settings leave out the oldest turns.",
};

export function bodyOf(messages, { system, ...sampling }) {
  // A question whose answer failed before its first word is sent again with the next.
  const turns = messages.filter((each) => each.role === "user" || each.content).map(turnOf);
  return { ...sampling, messages: [...(system ? [{ role: "system", content: system }] : []), ...turns] };
}

function turnOf({ role, content, pictures = [] }) {
  if (!pictures.length) return { role, content };
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }] };
}

async function read(response, message, changed) {
  for await (const lines of linesOf(response)) {
    for (const data of lines.map((line) => line.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const { error, choices, usage, timings } = JSON.parse(data);
      if (error) throw new ApiError(error);
      if (usage) Object.assign(message, { usage, timings });
      for (const { delta, finish_reason } of choices) {
        message.content += delta.content ?? "";
        message.reasoning += delta.reasoning_content ?? "";
        message.ending = finish_reason ?? message.ending;
      }
    }
    changed();
  }
  throw new Error("the stream ended early");
}

// Asks what the model is doing for as long as no text comes: at the start, and after a crash.
class Watch {
  #lastText = 0;
  #ended = false;
  #crashes;

  constructor(message, id, show) {
    this.message = message;
    this.path = `page/progress?${new URLSearchParams({ model: message.model, request: id })}`;
    this.show = show;
    this.#follow();
  }

  writing() {
    this.#lastText = Date.now();
    this.show({});
  }

  async #follow() {
    await this.#look();
    while (!this.#ended) {
      await pause(PROGRESS_SECONDS);
      const isSilent = () => !this.#ended && Date.now() - this.#lastText > 2000;
      const progress = isSilent() && (await this.#look());
      if (progress && isSilent()) this.show(activityOf(progress, this.#lastText > 0));
    }
  }

  async #look(seconds = 3) {
    const progress = await fetchJson(this.path, { signal: AbortSignal.timeout(seconds * 1000) }).catch(() => null);
    if (!progress) return null;
    this.#crashes ??= progress.crashes;
    if (progress.crashes > this.#crashes) this.message.crash = progress.last_crash;
    this.backend = progress.backend || this.backend;
    return progress;
  }

  async end() {
    this.#ended = true;
    if (!this.message.usage) return;
    await this.#look(1);
    this.message.backend ||= this.backend; // a slow load sends the headers before it is known
  }
}

function activityOf({ loading, stage, fraction, prefill, queued }, hasBegun) {
  if (loading) return { text: `Loading the model: ${stage || "planning"}${percent(fraction)}`, fraction };
  if (prefill) {
    const { done, tokens } = prefill;
    return { text: `Reading the prompt: ${done} of ${tokens} tokens`, fraction: done / tokens };
  }
  if (hasBegun) return {};
  return { text: queued ? `The model is busy, with ${queued} waiting…` : "Reading the prompt…" };
}
