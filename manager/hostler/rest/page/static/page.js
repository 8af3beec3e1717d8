// Chooses the view, keeps it current, and says when the server needs a key or does not answer.

import { ApiError, anyKey, call, fetchJson, forgetKeys, keepKey, pause, whenKeysAreForgottenElsewhere } from "./api.js";
import { currentAddress, drawModel, openChat } from "./chat.js";
import { byId, formatClock, markCurrent, setText } from "./dom.js";
import { placeFinder, suggestIfShown } from "./finder.js";
import { placeJobs, refreshJobs, whenJobsChange } from "./jobs.js";
import { drawMissedMarkdown } from "./markdown.js";
import { markOld, refreshModels } from "./models.js";
import { chosenModel, noteModels } from "./picker.js";

const PATIENCE_SECONDS = 3;
const VIEWS = {
  chat: { node: byId("chat"), path: "v1/models", refresh: refreshChat, seconds: 2 },
  models: { node: byId("models-view"), path: "admin/models", refresh: refreshModels, seconds: 1 },
};
let view;
let lastHeard = Date.now();
let wrongKeys = 0;
let refusedKey; // it has no admin rights, so the chat does not ask with it for pulls and installs

async function refreshChat() {
  if (noteModels((await fetchJson("v1/models")).data)) drawModel();
  drawMissedMarkdown();
  if (refusedKey !== anyKey()) await refreshJobs(chosenModel()).catch((error) => error.needsKey && (refusedKey = anyKey()));
}

async function route() {
  const [name, id] = location.hash.slice(1).split("/");
  const previous = view;
  view = name === "models" ? VIEWS.models : VIEWS.chat;
  const inChat = view === VIEWS.chat;
  markCurrent(byId("to-chat"), inChat);
  markCurrent(byId("to-models"), !inChat);
  byId("show-chats").hidden = !inChat;
  placeFinder(byId(inChat ? "first-model" : "get-model"));
  placeJobs(byId(inChat ? "chat-jobs" : "models-jobs"));
  if (view !== previous) show(view.node);
  if (inChat) await openChat(id);
  byId("to-chat").href = currentAddress();
  await refresh();
}

function show(node) {
  for (const each of [VIEWS.chat.node, VIEWS.models.node, byId("key-form")]) each.hidden = each !== node;
}

async function refresh() {
  const asked = view;
  byId("forget-key").hidden = !anyKey();
  try {
    await asked.refresh();
    if (asked === view) show(asked.node);
    suggestIfShown();
  } catch (error) {
    if (error.needsKey && asked === view) askForKey(error);
  }
}

function askForKey(error) {
  if (!byId("key-form").hidden) return;
  const forAdmin = view === VIEWS.models;
  setText(byId("key-label"), forAdmin ? "Admin key" : "API key");
  setText(byId("key-reason"), error.code === "forbidden" ? error.message : "This server needs a key.");
  setText(byId("key-reply"), "");
  byId("remember-key").checked = false;
  wrongKeys = 0;
  show(byId("key-form"));
  byId("key").focus();
}

// A key is kept only once it has worked, so a mistyped admin key does not end the chat.
byId("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  setText(byId("key-reply"), "");
  try {
    await call(view.path, { key, signal: AbortSignal.timeout(30_000) });
    keepKey(view.path, key, byId("remember-key").checked);
    refusedKey = undefined;
    await refresh();
    if (view === VIEWS.chat) byId("prompt").focus();
  } catch (error) {
    const problem = error instanceof ApiError ? error.message.split(" Send it")[0] : "The server does not answer.";
    setText(byId("key-reply"), `Try ${++wrongKeys}: ${problem}`);
  }
});

byId("forget-key").addEventListener("click", () => {
  forgetKeys();
  refresh();
});

// Apart from the views' own calls, which may rightly be slow.
async function checkHealth() {
  try {
    await call("healthz", { signal: AbortSignal.timeout(PATIENCE_SECONDS * 1000) });
    lastHeard = Date.now();
    setText(byId("connection"), "");
  } catch {
    const since = formatClock(lastHeard);
    setText(byId("connection"), `The server has not answered since ${since}. What is shown is from then. Trying again…`);
    markOld();
  }
}

async function keepDoing(work, getSeconds) {
  for (;;) {
    await pause(getSeconds());
    if (!document.hidden) await work();
  }
}

addEventListener("hashchange", route);
document.addEventListener("visibilitychange", () => document.hidden || (checkHealth(), refresh()));
whenJobsChange(refresh);
whenKeysAreForgottenElsewhere(refresh);
byId("model").addEventListener("change", refresh);
route();
keepDoing(checkHealth, () => 1.5);
keepDoing(refresh, () => view.seconds);
