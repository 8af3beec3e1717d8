// The table of models.

import { call, explain, fetchJson } from "./api.js";
import { describeCrash, refreshOutput, showReport } from "./details.js";
import { button, byId, element, formatBytes, once, percent, setText } from "./dom.js";
import { isRemovable, refreshJobs } from "./jobs.js";

const COLUMNS = [...byId("table").tHead.rows[0].cells].slice(2, -1);
// Rows are changed in place, since making them again would take the keyboard's focus away.
const rows = new Map();
let chosen;

const isUp = ({ state }) => state !== "stopped" && state !== "failed";

function makeRow(name) {
  const title = button(name, () => choose(name).then(showTheReport), "");
  const toggle = button("", once(() => act(name, isUp(row.model) ? "unload" : "load")), "");
  const remove = button("Remove", once(() => confirm(`Remove ${name} from the server?`) && act(name, "remove")), "");
  remove.ariaLabel = `Remove ${name}`;
  const [state, crash] = [element("span", ""), element("div", "crash failed")];
  const cells = COLUMNS.map((column) => {
    const cell = element("td", column.className);
    cell.dataset.label = column.textContent;
    return cell;
  });
  const heading = Object.assign(element("th", "", title), { scope: "row" });
  const actions = element("td", "actions", toggle, remove);
  const node = element("tr", "", heading, element("td", "", state, crash), ...cells, actions);
  const row = { title, toggle, remove, state, crash, cells, node: Object.assign(node, { role: "row" }) };
  rows.set(name, row);
  return row;
}

function fillRow(row, model) {
  const { name, error, prefills: [prefill] } = (row.model = model);
  const progress = prefill ? { stage: "reading a prompt", fraction: prefill.done / prefill.tokens } : model.progress;
  const state = (row.lastState = model.state === "stopped" && error ? "invalid" : model.state);
  const fellBack = model.report?.attempts.some((each) => each.outcome === "failed" && each.backend !== model.backend);
  setText(row.state, progress?.stage ? progress.stage + percent(progress.fraction) : state, state);
  setText(row.crash, describeCrash(model));
  [
    model.backend && model.backend + (fellBack ? " (fallback)" : ""),
    model.loaded?.placement ?? "",
    model.pid ? formatBytes(model.memory_bytes) : "",
    model.tokens_per_second ? model.tokens_per_second.toFixed(1) : "",
    isUp(model) ? model.active_requests : "",
    isUp(model) ? model.queued_requests : "",
  ].forEach((text, position) => setText(row.cells[position], text));
  setText(row.toggle, isUp(model) ? "Unload" : "Load");
  row.toggle.ariaLabel = `${row.toggle.textContent} ${name}`;
  row.title.ariaPressed = name === chosen;
  row.remove.hidden = !isRemovable(name);
}

export async function refreshModels() {
  const [{ models }] = await Promise.all([fetchJson("admin/models"), refreshJobs(chosen)]);
  const names = new Set(models.map((model) => model.name));
  for (const [name, row] of rows) {
    if (!names.has(name) && rows.delete(name)) row.node.remove();
  }
  if (!names.has(chosen)) chosen = (models.find(isUp) ?? models.find((model) => !model.error) ?? models[0])?.name;
  models.forEach((model, position) => {
    const row = rows.get(model.name) ?? makeRow(model.name);
    const there = byId("models").children[position];
    if (there !== row.node) byId("models").insertBefore(row.node, there ?? null);
    fillRow(row, model);
  });
  byId("table").classList.remove("old");
  byId("no-models").hidden = models.length > 0;
  for (const id of ["table", "report-card", "output-card"]) byId(id).hidden = !models.length;
  if (models.length) await showChosen();
}

export function markOld() {
  byId("table").classList.add("old");
  for (const { state, lastState } of rows.values()) setText(state, `unknown (was ${lastState})`, "unknown");
}

function choose(name) {
  chosen = name;
  for (const [each, row] of rows) row.title.ariaPressed = each === name;
  setText(byId("action-error"), "");
  return showChosen();
}

const showTheReport = () => byId("report-card").scrollIntoView({ block: "start" });

async function showChosen() {
  setText(document.querySelector(".chosen"), chosen);
  showReport(rows.get(chosen).model);
  await refreshOutput(chosen);
}

async function act(name, verb) {
  choose(name);
  try {
    await call(`admin/${verb}`, { body: { model: name } });
    await refreshModels();
  } catch (error) {
    setText(byId("action-error"), explain(error).split("\n")[0]); // the report has the rest
    await refreshModels().catch(() => {});
    showTheReport();
  }
}
