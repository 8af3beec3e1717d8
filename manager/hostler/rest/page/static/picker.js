// The server's models as the chat sees them: which one answers, and which can hear or speak.

import { byId, setText } from "./dom.js";

let models;

export const chosenModel = () => byId("model").value;
export const can = (name, ability) => Boolean(models?.find((model) => model.id === name)?.capabilities.includes(ability));
export const onlyDraws = (name) => can(name, "draw") && !can(name, "chat");
export const modelThatCan = (ability) => models?.find((model) => model.capabilities.includes(ability))?.id;

// Returns whether they have changed.
export function noteModels(listing) {
  const changed = JSON.stringify(listing) !== JSON.stringify(models);
  models = listing;
  for (const ability of ["speak", "transcribe"]) byId("chat").classList.toggle(`can-${ability}`, Boolean(modelThatCan(ability)));
  return changed;
}

// Returns what to tell the user, if the conversation's own model has gone.
export function showModelOf(conversation) {
  if (!models) return "";
  const those = (ability) => models.filter((model) => model.capabilities.includes(ability)).map((model) => model.id);
  const names = [...those("chat"), ...those("draw").filter(onlyDraws)];
  const chosen = names.includes(conversation.model) ? conversation.model : names[0];
  const select = byId("model");
  // Making the options again would close the list under the user's hand.
  if (String([...select.options].map((option) => option.value)) !== String(names)) {
    select.replaceChildren(...names.map((name) => new Option(onlyDraws(name) ? `${name} (pictures)` : name, name)));
  }
  const isNews = select.value !== chosen;
  select.value = chosen ?? "";
  select.disabled = !chosen;
  byId("prompt").placeholder = onlyDraws(chosen) ? "Describe a picture" : "Message";
  byId("first-model").hidden = Boolean(chosen);
  setText(byId("why-no-model"), whyNone());
  byId("greeting").hidden = !chosen || !conversation.isEmpty;
  const isReplaced = isNews && chosen && !conversation.isEmpty && chosen !== conversation.model;
  return isReplaced ? `${conversation.model} cannot chat now, so ${chosen} is chosen.` : "";
}

function whyNone() {
  if (!models.length) return "This server has none yet. They come from Hugging Face, and then run on this machine.";
  const names = models.slice(0, 3).map((model) => model.id).join(", ") + (models.length > 3 ? " and more" : "");
  return `This server has ${names}, but none that can chat. Models shows what each is, or what is wrong with it.`;
}
