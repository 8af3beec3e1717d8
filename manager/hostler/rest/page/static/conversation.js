// One conversation: a tree of messages, of which one path is shown.
//
// Messages with one parent are versions of each other, so a retry or an edit replaces nothing. A
// deleted message stays as an empty link, which holds the later ones.

import { newId } from "./api.js";
import * as store from "./store.js";

const TITLE_LENGTH = 60;

export class Conversation {
  #messages = new Map();
  #unsaved = new Set();
  #isNew = true;
  deleted = false;

  constructor(about) {
    Object.assign(this, { title: "", chosen: {} }, about);
  }

  static blank() {
    return new Conversation({ id: newId(), model: store.recall("model"), settings: store.recall("settings") ?? {} });
  }

  static async load(id) {
    const conversation = new Conversation({ id });
    return (await conversation.refresh()) ? conversation : null;
  }

  get isEmpty() {
    return !this.#messages.size;
  }

  // Takes in what other tabs have done, but keeps to the versions that this one shows.
  async refresh() {
    const stored = await store.load(this.id);
    if (!stored) return false;
    this.#isNew = false;
    Object.assign(this, stored.about, { chosen: { ...stored.about.chosen, ...this.chosen } });
    for (const message of stored.messages) {
      const known = this.#messages.get(message.id);
      const isNewer = message.deleted || message.revision > known?.revision;
      if (!known) this.#messages.set(message.id, message);
      else if (isNewer && !known.deleted) Object.assign(known, message);
    }
    return true;
  }

  // Each step is { message, versions }.
  path() {
    const children = this.#childrenByParent();
    const steps = [];
    for (let parent = ""; children.has(parent); parent = steps.at(-1).message.id) {
      const versions = children.get(parent);
      const message = versions.find((each) => each.id === this.chosen[parent]) ?? versions.at(-1);
      this.chosen[parent] = message.id;
      steps.push({ message, versions });
    }
    return steps;
  }

  // Without the deleted messages that lead to no other.
  #childrenByParent() {
    const children = new Map();
    const listed = new Set();
    for (const kept of [...this.#messages.values()].filter((each) => !each.deleted)) {
      for (let each = kept; each && !listed.has(each); each = this.#messages.get(each.parent)) {
        listed.add(each);
        children.set(each.parent, [...(children.get(each.parent) ?? []), each]);
      }
    }
    for (const versions of children.values()) versions.sort((one, other) => one.created - other.created);
    return children;
  }

  // From the first up to that one.
  messagesUpTo(id) {
    const messages = [];
    for (let each = this.#messages.get(id); each; each = this.#messages.get(each.parent)) messages.unshift(each);
    return messages.filter((each) => !each.deleted);
  }

  add(parent, fields) {
    const message = { ...fields, id: newId(), conversation: this.id, parent, created: Date.now(), revision: 0 };
    this.#messages.set(message.id, message);
    this.chosen[parent] = message.id;
    this.title ||= [...message.content.trim().replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("") || "A file";
    return message;
  }

  choose(message) {
    this.chosen[message.parent] = message.id;
    return this.#save({ chosen: { [message.parent]: message.id } });
  }

  erase(message) {
    Object.assign(message, { deleted: true, content: "", reasoning: "", pictures: [], documents: [], error: "" });
    store.remember(`edit-${message.id}`, null);
    return this.keep(message);
  }

  async keep(...messages) {
    const added = messages.filter((each) => each.revision++ === 0);
    const chosen = Object.fromEntries(added.map((each) => [each.parent, each.id]));
    for (const message of messages) this.#unsaved.add(message);
    await this.#save(added.length ? { chosen, changed: Date.now(), model: this.model } : {}, messages);
    for (const message of messages) this.#unsaved.delete(message);
  }

  set(fields) {
    Object.assign(this, fields);
    return this.#save(fields);
  }

  async #save(fields, messages) {
    if (this.isEmpty || this.deleted) return;
    const { title, model, settings } = this;
    const isNew = this.#isNew;
    await store.save(this.id, isNew ? { title, model, settings, changed: Date.now(), ...fields } : fields, messages, isNew);
    this.#isNew = false;
  }

  // For when the tab closes.
  rescue(beingWritten) {
    for (const message of new Set([beingWritten, ...this.#unsaved])) if (message) store.rescue(message);
  }
}
