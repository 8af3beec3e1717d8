// Conversations, in the browser's own database. Other tabs are told of each change.
//
// A conversation is { id, title, changed, model, settings, chosen }. A message is a record of its own,
// so two tabs never write over each other: conversation.js says how they make a tree. Users keep these
// across releases, so a field may be added but never given another meaning.

const STORES = ["conversations", "messages", "attachments"];
const UNSAVED = "unsaved-";
const channel = new BroadcastChannel("hostler-conversations");
const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
const PATIENCE_MS = 1500;

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("hostler", 2);
  opening.onupgradeneeded = ({ oldVersion }) => upgrade(opening.result, opening.transaction, oldVersion);
  opening.onerror = () => reject(opening.error);
  opening.onsuccess = () => {
    opening.result.onversionchange = () => opening.result.close(); // a later release wants it
    resolve(opening.result);
  };
});

// All or nothing of this happens, since it is one transaction.
async function upgrade(opened, transaction, oldVersion) {
  const messages = opened.createObjectStore("messages", { keyPath: "id" });
  messages.createIndex("conversation", "conversation");
  opened.createObjectStore("attachments");
  if (!oldVersion) return opened.createObjectStore("conversations", { keyPath: "id" });
  // Version 1 had a conversation's messages in a list, and its title apart.
  opened.deleteObjectStore("titles");
  const conversations = transaction.objectStore("conversations");
  for (const id of await result(conversations.getAllKeys())) {
    const { messages: listed, ...conversation } = await result(conversations.get(id));
    conversations.put({ ...conversation, chosen: {} });
    listed.forEach((message, n) => {
      const parent = n ? `${id}-${n - 1}` : "";
      messages.put({ ...message, id: `${id}-${n}`, conversation: id, parent, created: n, revision: 1 });
    });
  }
}

async function transact(mode, work) {
  const transaction = (await database).transaction(STORES, mode);
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const working = work(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
  return (await Promise.all([working, ended]))[0];
}

async function change(id, work) {
  await transact("readwrite", work);
  channel.postMessage(id);
}

export async function load(id) {
  await recovered;
  return transact("readonly", async ({ conversations, messages }) => {
    const about = await result(conversations.get(id));
    return about && { about, messages: await result(messages.index("conversation").getAll(id)) };
  });
}

export async function listTitles() {
  const all = await transact("readonly", ({ conversations }) => result(conversations.getAll()));
  return all.sort((one, other) => other.changed - one.changed);
}

// Only the given fields change. Nothing brings back what has been deleted, unless it `isNew`.
export function save(id, fields, changed = [], isNew = false) {
  return change(id, async ({ conversations, messages }) => {
    const stored = await result(conversations.get(id));
    if (!stored && !isNew) return;
    conversations.put({ ...stored, ...fields, id, chosen: { ...stored?.chosen, ...fields.chosen } });
    for (const message of changed) {
      const before = await result(messages.get(message.id));
      if (!before?.deleted && (message.deleted || !(before?.revision > message.revision))) messages.put(message);
    }
  });
}

export function remove(id) {
  remember(`draft-${id}`, null);
  return change(id, async ({ conversations, messages, attachments }) => {
    conversations.delete(id);
    attachments.delete(`draft-${id}`);
    for (const key of await result(messages.index("conversation").getAllKeys(id))) {
      messages.delete(key);
      remember(`edit-${key}`, null);
    }
  });
}

// What waits beside a draft.
export const attachmentsOf = async (draft) =>
  (await transact("readonly", ({ attachments }) => result(attachments.get(draft)))) ?? [];

export const keepAttachments = (draft, files) =>
  change(draft, ({ attachments }) => (files.length ? attachments.put(files, draft) : attachments.delete(draft)));

export function whenChangedElsewhere(listener) {
  channel.addEventListener("message", (event) => listener(event.data));
}

// An older page in another tab holds up the upgrade. Only the first tab that waits would get an event for it.
export function whileBlocked(listener) {
  const timer = setTimeout(() => listener(true), PATIENCE_MS);
  const end = () => (clearTimeout(timer), listener(false));
  database.then(end, end);
}

// Small things: the last model and settings, and what has been typed but not sent.
export const recall = (name) => JSON.parse(localStorage.getItem(`hostler-${name}`));

export function remember(name, value) {
  if (value) localStorage.setItem(`hostler-${name}`, JSON.stringify(value));
  else localStorage.removeItem(`hostler-${name}`);
}

// A tab that closes cannot wait for the database. This writes at once, and the next tab saves it.
export const rescue = (message) => remember(UNSAVED + message.id, { ...message, revision: message.revision + 1 });

async function recover() {
  for (const key of Object.keys(localStorage).filter((each) => each.startsWith(`hostler-${UNSAVED}`))) {
    const message = JSON.parse(localStorage.getItem(key));
    if (message) await save(message.conversation, {}, [message]);
    localStorage.removeItem(key);
  }
}

const recovered = recover().catch(() => {}); // the next load reports what is wrong with the database
