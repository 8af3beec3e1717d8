// Asks the server for one answer, and writes it into its message as it comes.

import { ApiError, call, explain, fetchJson, linesOf, newId, pause } from "./api.js";
import { percent } from "./dom.js";
import { onlyDraws } from "./picker.js";

const PROGRESS_SECONDS = 0.5;

// `show` is told what the machine is doing, at each change: { text, fraction }, or {} while it writes.
// It marks the questions that are to be left out from now on, and returns those.
export async function writeAnswer(message, earlier, ...rest) {
  const waiting = earlier.slice(earlier.findLastIndex(isAnswered) + 1).filter((each) => each.role === "user");
  const [question, others] = [waiting.at(-1), waiting.slice(0, -1).filter((each) => !each.refused)];
  const mark = (questions) => questions.map((each) => Object.assign(each, { refused: true }));
  if (!(await isRefused(message, earlier, ...rest)) || !question) return [];
  // A question that got no answer goes with the next, and may be what is wrong with that.
  const without = earlier.filter((each) => !others.includes(each));
  if (others.length && !(await isRefused(message, without, ...rest))) return message.error ? [] : mark(others);
  message.error += "\nThe model will not see that message. Go on, change it, or choose another model and press Retry.";
  return mark([question]);
}

const isAnswered = (message) => message?.role === "assistant" && Boolean(message.content || message.pictures?.length);
export const isLeftOut = (message, next) => Boolean(message.refused && next && !isAnswered(next));

async function isRefused(message, earlier, settings, signal, show) {
  Object.assign(message, { ending: "interrupted", error: undefined });
  let code;
  const id = newId();
  const watch = new Watch(message, id, show);
  try {
    const draws = onlyDraws(message.model);
    const [path, body] = draws ? drawingOf(earlier) : ["v1/chat/completions", chatOf(earlier, settings)];
    const response = await call(path, { body: { ...body, model: message.model, stream: true }, signal, headers: { "X-Request-Id": id } });
    const header = (name) => decodeURIComponent(response.headers.get(name) ?? "");
    Object.assign(message, { backend: header("X-Hostler-Backend"), ignored: header("X-Hostler-Ignored") });
    if (draws) await readPicture(response, message, (activity) => watch.writing(activity, Infinity));
    else await read(response, message, () => (message.content || message.reasoning) && watch.writing({}, Date.now()));
  } catch (error) {
    message.ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) [message.error, code] = [explain(error), error.code];
  }
  await watch.end();
  return REFUSALS.includes(code) && !message.content;
}

const REFUSALS = ["invalid_request", "unsupported", "context_length_exceeded", "request_too_large"];

const chatOf = (messages, settings) => ({ truncate: true, ...bodyOf(messages, settings), stream_options: { include_usage: true } });

export function bodyOf(messages, { system, ...sampling }) {
  const turns = system ? [{ role: "system", parts: [textPart(system)] }] : [];
  messages.forEach((message, position) => {
    const parts = isLeftOut(message, messages[position + 1]) ? [] : partsOf(message);
    if (!parts.length) return;
    // Many templates want the two to take turns, and the user to begin.
    if (turns.at(-1)?.role === message.role) turns.at(-1).parts.push(textPart("\n\n"), ...parts);
    else if (message.role === "user" || turns.at(-1)?.role === "user") turns.push({ role: message.role, parts });
  });
  const contentOf = (parts) => (parts.every((part) => part.type === "text") ? parts.map((part) => part.text).join("") : parts);
  return { ...sampling, messages: turns.map(({ role, parts }) => ({ role, content: contentOf(parts) })) };
}

const textPart = (text) => ({ type: "text", text });

function partsOf({ role, content, pictures = [], documents = [] }) {
  const files = documents.map(({ name, url }) => ({ type: "file", file: { filename: name, file_data: url } }));
  const images = role === "user" ? pictures.map((url) => ({ type: "image_url", image_url: { url } })) : [];
  return [...files, ...images, ...(content ? [textPart(content)] : [])];
}

function drawingOf(messages) {
  const { content = "", pictures = [], documents = [] } = messages.findLast((each) => each.role === "user") ?? {};
  if (documents.length) throw new ApiError({ code: "unsupported", message: "This model makes pictures, and reads no document." });
  const body = { prompt: content, progress: true, response_format: "url" };
  return pictures.length ? ["v1/images/edits", { ...body, images: pictures.map((url) => ({ image_url: url })) }] : ["v1/images/generations", body];
}

async function readPicture(response, message, show) {
  for await (const lines of linesOf(response)) {
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const { error, url, seed, step, steps, hostler_ignored } = JSON.parse(line.slice("data: ".length));
      if (error) throw new ApiError(error);
      if (url) return Object.assign(message, { pictures: [url], seed, ending: "stop", ignored: hostler_ignored?.join(", ") });
      show({ text: `Drawing: step ${step} of ${steps}`, fraction: step / steps });
    }
  }
  throw new Error("the stream ended early");
}

async function read(response, message, changed) {
  for await (const lines of linesOf(response)) {
    for (const data of lines.map((line) => line.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const { error, choices, usage, timings, hostler_ignored } = JSON.parse(data);
      if (error) throw new ApiError(error);
      if (hostler_ignored) message.ignored = hostler_ignored.join(", ");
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

  // A drawing reports its own steps, however far apart.
  writing(activity, time) {
    this.#lastText = time;
    this.show(activity);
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
