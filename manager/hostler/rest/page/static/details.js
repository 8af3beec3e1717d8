// The chosen model's load report and output.

import { call, linesOf } from "./api.js";
import { byId, element, formatClock } from "./dom.js";

const KEPT_LINES = 2000;
let shownReport;
let output = {};

export function describeCrash({ crashes, last_crash, last_crash_time }) {
  if (!last_crash) return "";
  const count = crashes > 1 ? ` ${crashes} times, last` : "";
  return `Crashed${count} at ${formatClock(last_crash_time * 1000)}: ${last_crash.reason}`;
}

export function showReport(model) {
  const { report, error, last_crash } = model;
  const current = JSON.stringify([report, error, last_crash, model.crashes]);
  if (current === shownReport) return;
  shownReport = current;
  const attempts = report?.attempts ?? [];
  const parts = [
    element("p", "quiet", report?.description ?? (error ? "" : "It has not been loaded yet.")),
    element("ol", "", ...attempts.map(describeAttempt)),
    ...(report?.warnings ?? []).map((warning) => element("p", "warning", `Warning: ${warning}`)),
  ];
  // After a walk through the plan, the error only repeats the attempts.
  if (error && !attempts.length) parts.push(element("p", "failed", error));
  if (last_crash) {
    const { remedy, stderr_tail } = last_crash;
    parts.unshift(element("p", "failed", describeCrash(model)), element("p", "", remedy), ...lastWords(stderr_tail));
  }
  byId("report").replaceChildren(...parts);
}

const lastWords = (text) => (text ? [Object.assign(element("pre", "", text), { tabIndex: 0 })] : []);

function describeAttempt({ backend, outcome, seconds, reason, remedy, notes, settings, stderr_tail }) {
  const time = outcome === "skipped" ? "" : ` in ${seconds.toFixed(1)} s`;
  const verdict = element("span", outcome, outcome + time);
  const item = element("li", "", element("p", "", element("b", "", backend), " ", verdict, reason && `: ${reason}`));
  const chosen = Object.entries(settings ?? {}).map(([key, value]) => `${key} ${JSON.stringify(value)}`);
  const remarks = [...notes, chosen.sort().join(", ")].filter(Boolean);
  if (remedy) item.append(element("p", "", remedy));
  item.append(...remarks.map((remark) => element("p", "quiet", remark)));
  item.append(...lastWords(stderr_tail));
  return item;
}

export async function refreshOutput(model) {
  const box = byId("output");
  if (output.model !== model) {
    output = { model, after: 0 };
    box.replaceChildren();
  }
  const asked = output;
  const lines = [];
  try {
    const response = await call(`admin/logs?${new URLSearchParams(asked)}`);
    for await (const some of linesOf(response)) lines.push(...some.map((line) => JSON.parse(line)));
  } catch {
    return; // the page says when the server cannot be reached
  }
  const fresh = lines.filter((line) => line.time > asked.after); // another call may have brought them
  if (asked !== output || !fresh.length) return;
  asked.after = fresh.at(-1).time;
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  box.append(...fresh.map(describeLine));
  while (box.childNodes.length > KEPT_LINES) box.firstChild.remove();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

function describeLine({ time, backend, text }) {
  return element("div", "", element("span", "quiet", `${formatClock(time * 1000)} ${backend} `), text);
}
