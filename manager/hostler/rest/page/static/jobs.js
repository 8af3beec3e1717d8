// Pulls and installs, and what a model still needs. They belong to the server, so every tab sees them.

import { call, explain, fetchJson } from "./api.js";
import { announce, button, byId, element, formatBytes, setChildren, setText } from "./dom.js";

const rows = new Map();
let model; // whose needs are shown, beside those of what was just pulled
let removable = [];
let onChange;

export const whenJobsChange = (listener) => (onChange = listener);
export const isRemovable = (name) => removable.includes(name);

export function placeJobs(place) {
  if (byId("jobs-box").parentNode !== place) place.prepend(byId("jobs-box"));
}

export const startJob = (kind, name) => act("start", kind, name);

async function act(verb, kind, name) {
  try {
    await call(`page/admin/jobs/${verb}`, { body: { kind, name } });
    setText(byId("jobs-error"), "");
    await refreshJobs(model);
  } catch (error) {
    setText(byId("jobs-error"), error.needsKey ? "That needs the admin key. Enter it under Models." : explain(error));
  }
  byId("jobs-box").scrollIntoView({ block: "nearest" });
}

export async function refreshJobs(ofModel) {
  model = ofModel;
  const state = await fetchJson(`page/admin/jobs?${new URLSearchParams({ model: model ?? "" })}`);
  removable = state.removable;
  const installing = state.jobs.filter((job) => job.kind === "install" && job.state === "running");
  const needs = state.needs.filter((need) => !installing.some((job) => job.name === need.install));
  // In the chat, a job that has gone well needs no more room.
  const jobs = state.jobs.filter((job) => job.state !== "done" || byId("chat").hidden);
  const hadFocus = byId("jobs").contains(document.activeElement);
  setChildren(byId("jobs"), [...needs.map(drawNeed), ...jobs.map(drawJob)]);
  if (hadFocus && !byId("jobs").contains(document.activeElement)) byId("jobs").querySelector("button")?.focus();
  for (const job of state.jobs) noteState(job);
}

function rowOf(key, make) {
  if (!rows.has(key)) rows.set(key, make());
  return rows.get(key);
}

function drawNeed({ model: name, install, text }) {
  return rowOf(`need ${name} ${install}`, () => {
    announce(text);
    const start = Object.assign(button("Install", () => startJob("install", install), "primary"), { ariaLabel: `Install for ${name}` });
    return element("li", "row", element("p", "", text), start);
  });
}

function drawJob({ kind, name, state, text, done_bytes, total_bytes }) {
  const row = rowOf(`${kind} ${name}`, () => {
    const title = `${kind === "pull" ? "Pull" : "Install"} of ${name}`;
    const parts = {
      bar: Object.assign(element("progress", ""), { ariaLabel: title }),
      said: element("p", ""),
      cancel: button("Cancel", () => act("cancel", kind, name), ""),
      again: button("Try again", () => startJob(kind, name), ""),
      dismiss: button("Dismiss", () => act("dismiss", kind, name)),
    };
    const about = element("div", "", element("b", "", title), parts.bar, parts.said);
    return { ...parts, node: element("li", "row", about, parts.cancel, parts.again, parts.dismiss) };
  });
  const isRunning = state === "running";
  const bytes = total_bytes ? `${formatBytes(done_bytes)} of ${formatBytes(total_bytes)}` : "";
  const words = {
    running: text || bytes || "Starting…",
    done: "Done.",
    cancelled: `Cancelled${bytes && ` at ${bytes}`}. Trying again goes on from there.`,
    failed: text,
  };
  setText(row.said, words[state], { failed: "failed", done: "ready" }[state] ?? "quiet");
  if (total_bytes) row.bar.value = done_bytes / total_bytes;
  row.bar.hidden = !isRunning;
  row.cancel.hidden = !isRunning || kind !== "pull";
  row.again.hidden = isRunning || state === "done";
  row.dismiss.hidden = isRunning;
  return row.node;
}

const states = new Map();

function noteState({ kind, name, state }) {
  const before = states.get(`${kind} ${name}`);
  states.set(`${kind} ${name}`, state);
  if (before !== "running" || state === "running") return;
  announce(`The ${kind} of ${name}: ${state}`);
  onChange();
}
