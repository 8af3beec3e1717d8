// The box to try a prompt.

import { ApiError, call, linesOf } from "./api.js";
import { appendAndFollow, byId, element, setText } from "./dom.js";

const MAX_TOKENS = 1024;
let model;
let asking;

export function promptModel(name) {
  model = name;
  asking?.abort();
  byId("answer").replaceChildren();
  setText(byId("answer-note"), "");
}

async function ask(prompt, signal) {
  const { capabilities } = await (await call(`v1/models/${encodeURIComponent(model)}`, undefined, signal)).json();
  const [path, input] = capabilities.includes("chat")
    ? ["v1/chat/completions", { messages: [{ role: "user", content: prompt }] }]
    : ["v1/completions", { prompt }];
  const body = { model, ...input, max_tokens: MAX_TOKENS, stream: true, stream_options: { include_usage: true } };
  let summary = "";
  let cut = "";
  for await (const lines of linesOf(await call(path, body, signal))) {
    for (const data of lines.map((line) => line.replace(/^data: /, ""))) {
      if (data === "[DONE]") return summary + cut;
      const { error, choices, usage, timings } = JSON.parse(data);
      if (error) throw new ApiError(error);
      if (usage) summary = `${usage.completion_tokens} tokens, ${timings.tokens_per_second.toFixed(0)} a second`;
      for (const { delta, text, finish_reason } of choices) {
        if (delta?.reasoning_content) appendAndFollow(byId("answer"), element("i", "quiet", delta.reasoning_content));
        appendAndFollow(byId("answer"), delta?.content ?? text ?? "");
        if (finish_reason === "length") cut = "; cut at the length limit";
      }
    }
  }
  throw new Error("The connection ended in mid-answer.");
}

async function send() {
  const note = byId("answer-note");
  asking = new AbortController();
  byId("answer").replaceChildren();
  setText(byId("send"), "Stop");
  setText(note, "Answering…", "quiet");
  try {
    setText(note, await ask(byId("prompt").value, asking.signal));
  } catch (error) {
    setText(note, ...(asking.signal.aborted ? ["Stopped."] : [error.message, "failed"]));
  } finally {
    asking = undefined;
    setText(byId("send"), "Send");
  }
}

byId("prompt-form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!asking) send();
});

byId("send").addEventListener("click", (event) => {
  if (!asking) return;
  event.preventDefault();
  asking.abort();
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("prompt-form").requestSubmit();
});
