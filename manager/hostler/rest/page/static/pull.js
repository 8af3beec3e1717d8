// Pulling a model into the server's own folder.

import { ApiError, call, explain, linesOf } from "./api.js";
import { announce, button, byId, element, formatBytes, setText } from "./dom.js";

const rows = new Map(); // by the name that was asked for
let pulled;

export const whenPulled = (listener) => (pulled = listener);

export function placePullForm(place) {
  if (byId("pull-form").parentNode !== place) place.append(byId("pull-form"));
  byId("pull-form").hidden = false;
}

async function pull(model) {
  if (rows.get(model)?.ariaBusy === "true") return;
  const stopper = new AbortController();
  const bar = Object.assign(element("progress", ""), { ariaLabel: `Pulling ${model}` });
  const state = element("p", "quiet", "Asking the Hub…");
  const controls = element("div", "row", bar, button("Cancel", () => stopper.abort(), ""));
  const row = Object.assign(element("li", "", element("p", "", model), controls, state), { ariaBusy: true });
  rows.get(model)?.remove();
  rows.set(model, row);
  byId("pulls").append(row);
  try {
    await follow(await call("admin/pull", { body: { model }, signal: stopper.signal }), bar, state);
    setText(state, "Pulled.", "ready");
    await pulled();
  } catch (error) {
    if (stopper.signal.aborted) setText(state, "Cancelled. Pulling it again goes on from there.");
    else setText(state, error.needsKey ? "Pulling needs the admin key. Enter it under Models." : explain(error), "failed");
  }
  announce(`${model}: ${state.textContent}`);
  controls.remove();
  row.ariaBusy = false;
}

async function follow(response, bar, state) {
  for await (const lines of linesOf(response)) {
    for (const { error, finished, done_bytes, total_bytes } of lines.map((line) => JSON.parse(line))) {
      if (error) throw new ApiError(error);
      if (finished) return;
      if (total_bytes) bar.value = done_bytes / total_bytes;
      setText(state, `${formatBytes(done_bytes)} of ${formatBytes(total_bytes)}`);
    }
  }
  throw new Error("the stream ended early");
}

byId("pull-form").addEventListener("submit", (event) => {
  event.preventDefault();
  // People paste the address of a model's page.
  pull(byId("pull-name").value.trim().replace(/^(https?:\/\/)?(huggingface|hf)\.co\/|\/$/g, ""));
});
for (const suggestion of byId("suggestions").children) suggestion.onclick = () => pull(suggestion.value);
