// The chat view: which conversation is open, and what is done to it.

import { isLeftOut, writeAnswer } from "./answer.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { setUpDialogs } from "./dialogs.js";
import { announce, byId, element, markCurrent, setChildren } from "./dom.js";
import { viewOf } from "./messages.js";
import { can, chosenModel, onlyDraws, showModelOf } from "./picker.js";
import { followEnd } from "./scrolling.js";
import * as store from "./store.js";

const SAVE_SECONDS = 1;
// By conversation. An answer goes on while another conversation or view is shown.
const running = new Map();
const composer = new Composer({ send, stop });
let current = Conversation.blank();
let wanted; // the id of the conversation that was last asked for

export const currentAddress = () => (current.isEmpty ? "#chat" : `#chat/${current.id}`);

export async function openChat(id) {
  showList(false);
  wanted = id;
  const isOpen = id ? id === current.id : current.isEmpty;
  if (!isOpen) {
    composer.open(id || "new"); // at once, since the load may have to wait
    const known = running.get(id)?.conversation ?? (id && (await Conversation.load(id).catch(complain)));
    if (wanted !== id) return;
    current = known || Conversation.blank();
  }
  composer.open(current.isEmpty ? "new" : current.id);
  if (!isOpen) followEnd();
  draw();
  drawList();
}

function complain(error) {
  composer.note(`This browser cannot keep the conversation (${error?.name}). Export it, or delete older ones.`);
}

// Resolves to whether it was saved.
const saving = (work) => work.then(drawList).then(() => true, complain);

// Drawing.

const actions = { retry, edit, erase, choose };

function draw() {
  const run = running.get(current.id);
  const steps = current.path().filter(({ message, versions }) => !message.deleted || versions.length > 1);
  const nodes = steps.map(({ message, versions }, position) => {
    const view = viewOf(message, actions);
    view.update(run?.message === message && run.activity);
    if (message.role === "user") view.showLeftOut(isLeftOut(message, steps[position + 1]?.message));
    view.offer(versions, Boolean(run));
    return view.node;
  });
  setChildren(byId("messages"), nodes);
  byId("open-manage").disabled = current.isEmpty;
  composer.setBusy(Boolean(run));
  drawModel();
}

export function drawModel() {
  const replaced = showModelOf(current);
  if (replaced) composer.note(replaced);
  composer.setSees(can(chosenModel(), "images") || onlyDraws(chosenModel()));
}

async function drawList() {
  const titles = await store.listTitles().catch(() => []);
  const links = titles.map(({ id, title }) => {
    const link = Object.assign(element("a", "", title), { href: `#chat/${id}`, onclick: () => showList(false) });
    markCurrent(link, id === current.id);
    return element("li", "", link);
  });
  const list = byId("chat-list");
  const fresh = element("ul", "", ...links);
  if (fresh.innerHTML === list.innerHTML) return;
  const focused = list.contains(document.activeElement) && document.activeElement.href;
  list.replaceChildren(...links);
  [...list.querySelectorAll("a")].find((link) => link.href === focused)?.focus();
}

function showList(shown) {
  byId("chat").classList.toggle("listing", shown);
  byId("show-chats").ariaExpanded = shown;
}

// Asking. `send` and `edit` give nothing if they refuse, and otherwise a promise that it was saved.

function hasModel() {
  if (!chosenModel()) composer.note("There is no model to chat with yet. Your message stays here.");
  return Boolean(chosenModel());
}

function send(content, attachments) {
  if (!hasModel()) return;
  const question = current.add(current.path().at(-1)?.message.id ?? "", { role: "user", content, ...attachments });
  return answer(question.id, [question]);
}

function retry(message) {
  if (hasModel()) answer(message.role === "user" ? message.id : message.parent);
}

function edit(message, content) {
  const { role, pictures, documents, model } = message;
  if (role === "user" && !hasModel()) return;
  const shown = current.messagesUpTo(current.path().at(-1).message.id);
  const version = current.add(message.parent, { role, pictures, documents, content });
  if (role === "user") return answer(version.id, [version]);
  // The conversation goes on after the edited answer as it did after the old one.
  const chain = [Object.assign(version, { model, reasoning: "", ending: "edited" })];
  for (const later of shown.slice(shown.indexOf(message) + 1)) chain.push(current.add(chain.at(-1).id, later));
  const saved = saving(current.keep(...chain));
  draw();
  composer.focus();
  return saved;
}

function erase(message) {
  if (!confirm("Delete this message? Its other versions, and the later messages, stay.")) return;
  saving(current.erase(message));
  draw();
  composer.focus();
}

function choose(version) {
  saving(current.choose(version));
  draw();
}

function answer(parent, questions = []) {
  const conversation = Object.assign(current, { model: chosenModel() });
  const before = conversation.path().find(({ message }) => message.parent === parent)?.message;
  const fields = { role: "assistant", model: conversation.model, content: "", reasoning: "", ending: "interrupted" };
  const message = conversation.add(parent, fields);
  const run = { conversation, message, stopper: new AbortController(), activity: { text: "Waiting…" } };
  running.set(conversation.id, run);
  composer.note("");
  showAddress();
  followEnd();
  draw();
  composer.focus();
  const saved = saving(conversation.keep(...questions, message));
  write(run, before);
  return saved;
}

// The version `before` is shown again if this one ends with nothing.
async function write(run, before) {
  const { conversation, message } = run;
  const timer = setInterval(() => saving(conversation.keep(message)), SAVE_SECONDS * 1000);
  const earlier = conversation.messagesUpTo(message.parent);
  const refused = await writeAnswer(message, earlier, conversation.settings, run.stopper.signal, (activity) => {
    run.activity = activity;
    if (conversation === current) viewOf(message, actions).update(activity);
  });
  clearInterval(timer);
  running.delete(conversation.id);
  const { content, reasoning, pictures, error } = message;
  const isNoBetter = (before?.content || before?.pictures?.length) && !(content || reasoning || pictures?.length);
  saving(isNoBetter || message.deleted ? conversation.erase(message) : conversation.keep(message));
  if (refused.length) saving(conversation.keep(...refused));
  if (isNoBetter) saving(conversation.choose(before));
  if (conversation !== current) return;
  if (isNoBetter) composer.note(error ?? "");
  draw();
  announce(error ?? `${message.model}: ${content || (pictures?.length ? "A picture" : "")}`);
}

function showAddress() {
  if (!byId("chat").hidden) history.replaceState(null, "", currentAddress());
  byId("to-chat").href = currentAddress();
  composer.rename((wanted = current.id));
}

// The controls around the conversation.

byId("model").addEventListener("change", () => {
  store.remember("model", chosenModel());
  saving(current.set({ model: chosenModel() }));
  composer.note("");
  drawModel();
});

function startAnew() {
  showList(false);
  location.hash = "#chat";
  composer.focus();
}

byId("new-chat").addEventListener("click", startAnew);
byId("show-chats").addEventListener("click", () => showList(!byId("chat").classList.contains("listing")));

addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || document.querySelector("dialog[open]") || byId("chat").hidden) return;
  if (byId("chat").classList.contains("listing")) showList(false);
  else stop();
});

function stop() {
  running.get(current.id)?.stopper.abort();
}

function abandon(conversation) {
  conversation.deleted = true;
  running.get(conversation.id)?.stopper.abort();
}

setUpDialogs({
  getConversation: () => current,
  change: (fields) => saving(current.set(fields)),
  async remove() {
    abandon(current);
    await saving(store.remove(current.id));
    startAnew();
  },
});

store.whileBlocked((isBlocked) => {
  byId("blocked").hidden = !isBlocked;
  byId("composer").inert = isBlocked;
});

store.whenChangedElsewhere(async (id) => {
  drawList();
  const run = running.get(id);
  const open = run?.conversation ?? (id === current.id && current);
  if (!open) return;
  const isThere = await open.refresh();
  if (run?.message.deleted) run.stopper.abort();
  if (!isThere) abandon(open);
  if (open !== current) return;
  if (isThere) return draw();
  await openChat();
  if (!byId("chat").hidden) startAnew();
  composer.note("That conversation was deleted in another tab.");
});

addEventListener("pagehide", () => {
  for (const { conversation, message } of running.values()) conversation.rescue(message);
  current.rescue();
});
