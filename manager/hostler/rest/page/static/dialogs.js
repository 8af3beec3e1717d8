// The settings of a conversation, and renaming, exporting and deleting it.

import { bodyOf } from "./answer.js";
import { byId, element } from "./dom.js";
import { remember } from "./store.js";

export function setUpDialogs({ getConversation, save, remove }) {
  const fields = [...byId("settings").querySelectorAll("[name]")];
  byId("open-settings").addEventListener("click", () => {
    const { settings } = getConversation();
    for (const field of fields) {
      if (field.type === "checkbox") field.checked = Boolean(settings[field.name]);
      else field.value = settings[field.name] ?? "";
    }
    byId("settings").showModal();
  });
  // At each key, so that nothing is lost however the dialog closes.
  byId("settings").addEventListener("input", ({ target: field }) => {
    if (!field.validity.valid) return; // the last valid value stands
    const settings = { ...getConversation().settings, [field.name]: valueOf(field) };
    if (!(field.type === "checkbox" ? field.checked : field.value)) delete settings[field.name];
    remember("settings", (getConversation().settings = settings));
    save();
  });

  byId("open-manage").addEventListener("click", () => {
    byId("title").value = getConversation().title;
    byId("manage").showModal();
  });
  byId("title").addEventListener("input", () => {
    const conversation = getConversation();
    conversation.title = byId("title").value.trim() || conversation.title;
    save();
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
  if (field.type === "checkbox") return true;
  return field.type === "number" ? field.valueAsNumber : field.value;
}

function asMarkdown({ title, settings, messages }) {
  const parts = [`# ${title}`, ...(settings.system ? ["## System", settings.system] : [])];
  for (const { model = "You", pictures = [], reasoning, content, error } of messages) {
    const thought = reasoning && reasoning.trim().replace(/^/gm, "> ");
    parts.push(`## ${model}`, ...pictures.map((url) => `![](${url})`), thought, content, error);
  }
  return `${parts.filter(Boolean).join("\n\n")}\n`;
}

// As a body for /v1/chat/completions.
function asRequest({ model, settings, messages }) {
  return JSON.stringify({ model, ...bodyOf(messages, settings) }, null, 2);
}

function download(conversation, suffix, write) {
  const href = URL.createObjectURL(new Blob([write(conversation)]));
  Object.assign(element("a", ""), { href, download: `${conversation.title}.${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
