// The chosen model's load report and output.

import { call, linesOf, pause } from "./api.js";
import { appendAndFollow, byId, element } from "./dom.js";

const KEPT_LINES = 2000;
let shownReport;
let following;

export function showReport({ report, error }) {
  const current = JSON.stringify([report, error]);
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
  byId("report").replaceChildren(...parts);
}

function describeAttempt({ backend, outcome, seconds, reason, remedy, notes, settings, stderr_tail }) {
  const time = outcome === "skipped" ? "" : ` in ${seconds.toFixed(1)} s`;
  const verdict = element("span", outcome, outcome + time);
  const item = element("li", "", element("p", "", element("b", "", backend), " ", verdict, reason && `: ${reason}`));
  const chosen = Object.entries(settings ?? {}).map(([key, value]) => `${key} ${JSON.stringify(value)}`);
  const remarks = [...notes, chosen.sort().join(", ")].filter(Boolean);
  if (remedy) item.append(element("p", "", remedy));
  item.append(...remarks.map((remark) => element("p", "quiet", remark)));
  if (stderr_tail) item.append(Object.assign(element("pre", "", stderr_tail), { tabIndex: 0 }));
  return item;
}

export async function followOutput(model) {
  following?.abort();
  const { signal } = (following = new AbortController());
  const box = byId("output");
  box.replaceChildren();
  while (!signal.aborted) {
    try {
      const response = await call(`admin/logs?${new URLSearchParams({ model, follow: true })}`, undefined, signal);
      box.replaceChildren(); // each connection starts from the oldest line
      for await (const lines of linesOf(response)) {
        appendAndFollow(box, ...lines.slice(-KEPT_LINES).map((line) => describeLine(JSON.parse(line))));
        while (box.childNodes.length > KEPT_LINES) box.firstChild.remove();
      }
    } catch {
      // The header says when the server cannot be reached.
    }
    await pause(2);
  }
}

function describeLine({ time, backend, text }) {
  const clock = new Date(time * 1000).toLocaleTimeString(undefined, { hour12: false });
  return element("div", "", element("span", "quiet", `${clock} ${backend} `), text);
}
