// Conversations, in the browser's own database. Other tabs are told of each change.
//
// A conversation is { id, title, changed, revision, model, settings, messages }. Users keep these
// across releases, so a field may be added but never given another meaning.

const channel = new BroadcastChannel("hostler-conversations");
const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("hostler", 1);
  opening.onupgradeneeded = () => {
    // Titles are apart, so that listing them reads no pictures.
    for (const name of ["conversations", "titles"]) opening.result.createObjectStore(name, { keyPath: "id" });
  };
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function transact(mode, work) {
  const transaction = (await database).transaction(["conversations", "titles"], mode);
  const request = work(transaction.objectStore("conversations"), transaction.objectStore("titles"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const load = (id) => transact("readonly", (conversations) => conversations.get(id));

export async function listTitles() {
  const titles = await transact("readonly", (_, all) => all.getAll());
  return titles.sort((one, other) => other.changed - one.changed);
}

// Writes nothing, and returns false, if another tab has saved it since this one read it.
export async function save(conversation) {
  let isCurrent;
  await transact("readwrite", (conversations, titles) => {
    const asked = conversation.id;
    const reading = titles.get(asked);
    reading.onsuccess = () => {
      const { id, title, changed, revision = 0 } = conversation;
      isCurrent = id !== asked || (reading.result?.revision ?? 0) <= revision;
      if (!isCurrent || conversation.deleted) return;
      conversation.revision = revision + 1;
      titles.put({ id, title, changed, revision: conversation.revision });
      conversations.put(conversation);
    };
    return reading;
  });
  if (isCurrent) channel.postMessage(conversation.id);
  return isCurrent;
}

export async function remove(id) {
  await transact("readwrite", (conversations, titles) => {
    titles.delete(id);
    return conversations.delete(id);
  });
  channel.postMessage(id);
}

export function whenChangedElsewhere(listener) {
  channel.onmessage = (event) => listener(event.data);
}

// Small things: the last model and settings, and what has been typed but not sent.
export const recall = (name) => JSON.parse(localStorage.getItem(`hostler-${name}`));

export function remember(name, value) {
  if (value) localStorage.setItem(`hostler-${name}`, JSON.stringify(value));
  else localStorage.removeItem(`hostler-${name}`);
}
