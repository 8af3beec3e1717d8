// The table of models, kept current, and the form for the API key.

import { ApiError, call, pause, setKey } from "./api.js";
import { followOutput, showReport } from "./details.js";
import { byId, element, setText } from "./dom.js";
import { promptModel } from "./prompt.js";

// Rows are changed in place, since making them again would take the keyboard's focus away.
const rows = new Map();
let chosen;

const isUp = ({ state }) => state !== "stopped" && state !== "failed";

function formatBytes(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

function makeRow(name) {
  const title = element("button", "", name);
  const action = element("button", "");
  const cells = ["", "", "", "number", "number", "number", "number"].map((kind) => element("td", kind));
  const heading = Object.assign(element("th", "", title), { scope: "row" });
  const row = { title, action, cells, node: element("tr", "", heading, ...cells, element("td", "", action)) };
  title.addEventListener("click", () => choose(name));
  action.addEventListener("click", () => act(name, isUp(row.model) ? "unload" : "load"));
  rows.set(name, row);
  return row;
}

function fillRow(row, model) {
  const { name, error, prefills: [prefill] } = (row.model = model);
  const progress = prefill ? { stage: "reading a prompt", fraction: prefill.done / prefill.tokens } : model.progress;
  const state = model.state === "stopped" && error ? "invalid" : model.state;
  const percent = progress?.fraction === undefined ? "" : ` ${Math.round(100 * progress.fraction)}%`;
  const fellBack = model.report?.attempts.some((each) => each.outcome === "failed" && each.backend !== model.backend);
  const [stateCell, ...cells] = row.cells;
  setText(stateCell, progress?.stage ? progress.stage + percent : state, state);
  [
    model.backend && model.backend + (fellBack ? " (fallback)" : ""),
    model.loaded?.placement ?? "",
    model.pid ? formatBytes(model.memory_bytes) : "",
    model.tokens_per_second ? model.tokens_per_second.toFixed(1) : "",
    isUp(model) ? model.active_requests : "",
    isUp(model) ? model.queued_requests : "",
  ].forEach((text, position) => setText(cells[position], text));
  setText(row.action, isUp(model) ? "Unload" : "Load");
  row.action.ariaLabel = `${row.action.textContent} ${name}`;
  row.title.ariaPressed = name === chosen;
}

function showModels(models) {
  const names = new Set(models.map((model) => model.name));
  for (const [name, row] of rows) {
    if (!names.has(name) && rows.delete(name)) row.node.remove();
  }
  models.forEach((model, position) => {
    const row = rows.get(model.name) ?? makeRow(model.name);
    const there = byId("models").children[position];
    if (there !== row.node) byId("models").insertBefore(row.node, there ?? null);
    fillRow(row, model);
  });
  byId("no-models").hidden = models.length > 0;
  byId("details").hidden = !models.length;
  if (names.has(chosen)) showReport(rows.get(chosen).model);
  else if (models.length) choose((models.find(isUp) ?? models[0]).name);
}

function choose(name) {
  if (name === chosen) return;
  chosen = name;
  for (const [each, row] of rows) row.title.ariaPressed = each === name;
  setText(document.querySelector(".chosen"), name);
  setText(byId("action-error"), "");
  showReport(rows.get(name).model);
  promptModel(name);
  followOutput(name);
}

async function act(name, verb) {
  choose(name);
  setText(byId("action-error"), "");
  try {
    await call(`admin/${verb}`, { model: name });
  } catch (error) {
    setText(byId("action-error"), error.message.split("\n")[0]); // the report has the rest
  }
  await refresh();
}

async function refresh() {
  try {
    showModels((await (await call("admin/models")).json()).models);
    setText(byId("connection"), "");
    byId("key-form").hidden = true;
    byId("overview").hidden = false;
  } catch (error) {
    const locked = error.code === "unauthenticated" || error.code === "forbidden";
    const message = error instanceof ApiError ? error.message : "The server does not answer. Trying again…";
    setText(byId("connection"), locked ? message.split(" Send it")[0] : message);
    if (locked && byId("key-form").hidden) {
      byId("key-form").hidden = false;
      byId("overview").hidden = byId("details").hidden = true;
      byId("key").focus();
    }
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  refresh();
});

for (;;) {
  if (!document.hidden) await refresh();
  await pause(1);
}
