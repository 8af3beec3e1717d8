// The settings of a conversation, and renaming, exporting and deleting it.

import { bodyOf } from "./answer.js";
import { byId, element } from "./dom.js";
import { remember } from "./store.js";

export function setUpDialogs({ getConversation, change, remove }) {
  const fields = [...byId("settings").querySelectorAll("[name]")];
  byId("open-settings").addEventListener("click", () => {
    const { settings } = getConversation();
    for (const field of fields) {
      if (field.type === "checkbox") field.checked = settings[field.name] ?? field.defaultChecked;
      else field.value = settings[field.name] ?? "";
    }
    byId("settings").showModal();
  });
  // At each key, so that nothing is lost however the dialog closes.
  byId("settings").addEventListener("input", ({ target: field }) => {
    if (!field.validity.valid) return; // the last valid value stands
    const settings = { ...getConversation().settings, [field.name]: valueOf(field) };
    if (field.type !== "checkbox" && !field.value) delete settings[field.name];
    remember("settings", settings);
    change({ settings });
  });

  byId("open-manage").addEventListener("click", () => {
    byId("title").value = getConversation().title;
    byId("manage").showModal();
  });
  byId("title").addEventListener("input", () => {
    change({ title: byId("title").value.trim() || getConversation().title });
  });

  byId("export-markdown").addEventListener("click", () => download(getConversation(), "md", asMarkdown));
  byId("export-json").addEventListener("click", () => download(getConversation(), "json", asRequest));
  byId("delete-chat").addEventListener("click", () => {
    if (!confirm(`Delete "${getConversation().title}"? This cannot be undone.`)) return;
    remove();
    byId("manage").close();
  });
}

function valueOf(field) {
  if (field.type === "checkbox") return field.checked;
  return field.type === "number" ? field.valueAsNumber : field.value;
}

// An export has the versions that are shown.
const messagesOf = (conversation) => conversation.messagesUpTo(conversation.path().at(-1)?.message.id);

function asMarkdown(conversation) {
  const { title, settings } = conversation;
  const parts = [`# ${title}`, ...(settings.system ? ["## System", closed(settings.system)] : [])];
  for (const { model = "You", pictures = [], documents = [], reasoning, content, error } of messagesOf(conversation)) {
    const thought = reasoning && reasoning.trim().replace(/^/gm, "> ");
    const files = [...documents.map(({ name, url }) => `[${name}](${url})`), ...pictures.map((url) => `![](${url})`)];
    parts.push(`## ${model}`, ...files, thought, closed(content), error);
  }
  return `${parts.filter(Boolean).join("\n\n")}\n`;
}

// A block of code that is left open would take in the rest of the file.
function closed(text) {
  let open;
  for (const [, indent, fence, rest] of text.matchAll(/^( *)(`{3,}(?![^\n]*`)|~{3,})(.*)$/gm)) {
    if (!open) open = { indent, fence };
    else if (fence.startsWith(open.fence) && !rest.trim()) open = null;
  }
  return open ? `${text.replace(/\n$/, "")}\n${open.indent}${open.fence}` : text;
}

// As a body for /v1/chat/completions.
function asRequest(conversation) {
  return JSON.stringify({ model: conversation.model, ...bodyOf(messagesOf(conversation), conversation.settings) }, null, 2);
}

function download(conversation, suffix, write) {
  const href = URL.createObjectURL(new Blob([write(conversation)]));
  Object.assign(element("a", ""), { href, download: `${conversation.title}.${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
