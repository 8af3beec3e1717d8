// The chat view: which conversation is open, and what is done to it.

import { newId } from "./api.js";
import { writeAnswer } from "./answer.js";
import { Composer } from "./composer.js";
import { setUpDialogs } from "./dialogs.js";
import { announce, byId, element, markCurrent, setText } from "./dom.js";
import { answerView, questionView } from "./messages.js";
import { followEnd } from "./scrolling.js";
import * as store from "./store.js";

const TITLE_LENGTH = 60;
const SAVE_SECONDS = 2;
// By conversation. An answer goes on while another conversation or view is shown.
const running = new Map();
const composer = new Composer({ send, stop });
let current = blank();
let models;
let lastAnswer; // the view of the open conversation's last message, if that is an answer

function blank() {
  const settings = store.recall("settings") ?? {};
  return { id: newId(), title: "", changed: 0, model: store.recall("model"), settings, messages: [] };
}

export const currentAddress = () => (current.messages.length ? `#chat/${current.id}` : "#chat");

export async function openChat(id) {
  showList(false);
  const isOpen = id ? id === current.id : !current.messages.length;
  if (!isOpen) {
    const known = running.get(id)?.conversation ?? (id && (await store.load(id).catch(complain)));
    current = known || blank();
  }
  composer.open(current.messages.length ? current.id : "new");
  if (!isOpen) followEnd();
  draw();
  drawList();
}

function complain(error) {
  composer.note(`This browser cannot keep the conversation (${error?.name}). Export it, or delete older ones.`);
}

async function save(conversation) {
  if (!conversation.messages.length || conversation.deleted) return;
  const { id } = conversation;
  const isStale = (await store.save(conversation).catch(complain)) === false;
  if (isStale && id === conversation.id) await saveAsCopy(conversation);
  drawList();
}

// Another tab has gone on with it, and neither may write over the other.
function saveAsCopy(conversation) {
  const run = running.get(conversation.id);
  running.delete(conversation.id);
  Object.assign(conversation, { id: newId(), title: `${conversation.title} (copy)` });
  if (run) running.set(conversation.id, run);
  if (conversation === current) {
    showAddress();
    composer.note("Another tab changed this conversation, so it goes on here as a copy.");
  }
  return save(conversation);
}

// Drawing.

function draw() {
  const busy = running.has(current.id);
  lastAnswer = undefined;
  const nodes = current.messages.map((message, position) => {
    if (message.role === "user") return questionView(message, busy ? null : editingOf(position));
    const isLast = position === current.messages.length - 1;
    const view = answerView(message, isLast && !busy ? retry : null);
    view.update(isLast && running.get(current.id)?.activity);
    if (isLast) lastAnswer = view;
    return view.node;
  });
  const wasEditing = document.activeElement?.closest(".editor");
  byId("messages").replaceChildren(...nodes);
  if (wasEditing) byId("messages").querySelector(".editor textarea")?.focus();
  byId("open-manage").disabled = !nodes.length;
  composer.setBusy(busy);
  drawModels();
}

// An edit is kept like a draft, so that no redraw or reload loses it.
function editingOf(position) {
  const name = `edit-${current.id}-${position}`;
  return { draft: store.recall(name), keep: (text) => store.remember(name, text), resend: (text) => edit(position, text) };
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

export function showChatModels(listing) {
  const changed = JSON.stringify(listing) !== JSON.stringify(models);
  models = listing;
  if (changed) drawModels();
}

function drawModels() {
  if (!models) return;
  const usable = models.filter((model) => model.capabilities.includes("chat"));
  const chosen = usable.find((model) => model.id === current.model) ?? usable[0];
  const names = usable.map((model) => model.id);
  const select = byId("model");
  // Making the options again would close the list under the user's hand.
  if (String([...select.options].map((option) => option.value)) !== String(names)) {
    select.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  select.value = chosen?.id ?? "";
  select.disabled = !chosen;
  if (chosen && current.messages.length && chosen.id !== current.model) {
    composer.note(`${current.model} cannot chat now, so ${chosen.id} is chosen.`);
  }
  composer.setSees(Boolean(chosen?.capabilities.includes("images")));
  byId("first-model").hidden = Boolean(chosen);
  byId("greeting").hidden = !chosen || current.messages.length > 0;
}

// Asking.

function chosenModel() {
  if (!byId("model").value) composer.note("There is no model to chat with yet. Your message stays here.");
  return byId("model").value;
}

function send(content, pictures) {
  if (!chosenModel()) return false;
  current.title ||= [...content.trim().replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("") || "A picture";
  current.messages.push({ role: "user", content, pictures });
  answer();
  return true;
}

function retry() {
  if (!chosenModel()) return;
  answer(current.messages.pop());
}

// Later questions would be lost, so then the edit starts a copy of the conversation.
function edit(position, content) {
  if (!chosenModel()) return;
  editingOf(position).keep(null);
  const messages = [...current.messages.slice(0, position), { ...current.messages[position], content }];
  const hasLaterQuestions = current.messages.slice(position + 1).some((each) => each.role === "user");
  if (hasLaterQuestions) current = { ...current, id: newId(), title: `${current.title} (edited)` };
  current.messages = messages;
  answer();
}

// `replaced` comes back if this answer ends with no text.
async function answer(replaced) {
  const conversation = Object.assign(current, { model: byId("model").value, changed: Date.now() });
  const earlier = [...conversation.messages];
  const message = { role: "assistant", model: conversation.model, content: "", reasoning: "", ending: "interrupted" };
  composer.note("");
  const run = { conversation, stopper: new AbortController(), activity: { text: "Waiting…" } };
  conversation.messages.push(message);
  running.set(conversation.id, run);
  showAddress();
  followEnd();
  draw();
  composer.focus();
  save(conversation);

  const saving = setInterval(() => save(conversation), SAVE_SECONDS * 1000);
  await writeAnswer(message, earlier, conversation.settings, run.stopper.signal, (activity) => {
    run.activity = activity;
    if (conversation === current) lastAnswer.update(activity);
  });
  clearInterval(saving);
  running.delete(conversation.id);
  if (replaced?.content && !message.content) {
    conversation.messages = [...earlier, replaced];
    if (conversation === current) composer.note(message.error ?? "");
  }
  if (conversation === current) {
    draw();
    announce(message.error ?? `${message.model}: ${message.content}`);
  }
  save(conversation);
}

function showAddress() {
  if (!byId("chat").hidden) history.replaceState(null, "", currentAddress());
  byId("to-chat").href = currentAddress();
  composer.rename(current.id);
}

// The controls around the conversation.

byId("model").addEventListener("change", () => {
  store.remember("model", (current.model = byId("model").value));
  setText(byId("chat-note"), "");
  drawModels();
  save(current);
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
  store.remember(`draft-${conversation.id}`, null);
  conversation.messages.forEach((_, position) => store.remember(`edit-${conversation.id}-${position}`, null));
}

setUpDialogs({
  getConversation: () => current,
  save: () => save(current),
  async remove() {
    abandon(current);
    await store.remove(current.id).catch(complain);
    startAnew();
  },
});

store.whenChangedElsewhere(async (id) => {
  drawList();
  const open = () => running.get(id)?.conversation ?? (id === current.id && current);
  const stored = open() && (await store.load(id));
  if (!open()) return;
  if (!stored) {
    abandon(open());
    if (id !== current.id) return;
    await openChat();
    if (!byId("chat").hidden) startAnew();
    composer.note("That conversation was deleted in another tab.");
  } else if (!running.has(id) && stored.revision > (current.revision ?? 0)) {
    current = stored;
    draw();
  }
});

addEventListener("pagehide", () => running.forEach(({ conversation }) => save(conversation)));
