// How one message is shown, with what can be done to it.

import { button, copyButton, element, picture, setText } from "./dom.js";
import { Markdown } from "./markdown.js";
import { listenButton } from "./speech.js";
import { recall, remember } from "./store.js";

const ENDINGS = { length: "cut at the length limit", stopped: "stopped", interrupted: "unfinished", edited: "edited" };
// Drawing the conversation again keeps each node, and with it any focus and selection.
const views = new WeakMap();

const labelled = (node, ariaLabel) => Object.assign(node, { ariaLabel });

// `actions` has retry, edit, erase and choose.
export function viewOf(message, actions) {
  if (!views.has(message)) views.set(message, new (message.role === "user" ? QuestionView : AnswerView)(message, actions));
  return views.get(message);
}

class MessageView {
  #versions = [];
  #place = element("span", "");
  #earlier = labelled(button("‹", () => this.#step(-1)), "Previous version");
  #later = labelled(button("›", () => this.#step(1)), "Next version");
  #stepper = element("div", "versions", this.#earlier, this.#place, this.#later);
  #opener = button("Edit", () => this.#openEditor(this.message.content).focus());
  #gone = element("p", "quiet", "Deleted.");
  #shownFiles = 0;
  #editor;
  #isBusy = false;
  files = element("div", "pictures");
  body = element("div", "body");
  facts = element("span", "facts");

  constructor(message, actions, speaker, noun) {
    Object.assign(this, { message, actions });
    this.draftName = `edit-${message.id}`;
    this.onText = element("span", "", copyButton(`Copy the ${noun}`, () => message.content));
    const [again, erase] = [button("Retry", () => actions.retry(message)), button("Delete", () => actions.erase(message))];
    this.changes = element("span", "", this.#opener, again, labelled(erase, `Delete the ${noun}`));
    this.footer = element("footer", "", this.facts, this.#stepper, this.onText, this.changes);
    this.node = element("article", message.role, element("h2", "unseen", speaker), this.#gone, this.body, this.footer);
  }

  update() {
    const { pictures = [], documents = [], content, deleted } = this.message;
    this.#gone.hidden = !deleted;
    this.body.hidden = Boolean(deleted || this.#editor);
    this.onText.hidden = !content;
    if (this.#shownFiles === pictures.length + documents.length) return;
    this.#shownFiles = pictures.length + documents.length;
    const names = documents.map(({ name }) => element("span", "document", name));
    this.files.replaceChildren(...pictures.map((url, n) => picture(url, `Picture ${n + 1}`)), ...names);
  }

  // While an answer is being written, nothing else changes.
  offer(versions, isBusy) {
    [this.#versions, this.#isBusy] = [versions, isBusy];
    const position = versions.indexOf(this.message);
    this.#stepper.hidden = versions.length < 2;
    setText(this.#place, `${position + 1} / ${versions.length}`);
    this.#earlier.ariaDisabled = isBusy || position === 0;
    this.#later.ariaDisabled = isBusy || position === versions.length - 1;
    this.changes.hidden = Boolean(isBusy || this.message.deleted);
    // An edit is kept like a draft, so that no reload loses it.
    const draft = !this.#editor && recall(this.draftName);
    if (draft) this.#openEditor(draft);
  }

  #step(by) {
    const version = this.#versions[this.#versions.indexOf(this.message) + by];
    if (!version || this.#isBusy) return;
    this.actions.choose(version);
    const view = viewOf(version, this.actions);
    (by < 0 ? view.#earlier : view.#later).focus();
  }

  #openEditor(value) {
    const box = Object.assign(element("textarea", ""), { value, rows: 4, ariaLabel: "Edited message" });
    box.oninput = () => remember(this.draftName, box.value);
    box.onkeydown = (event) => (event.key === "Escape" && !event.isComposing ? cancel() : undefined);
    // Other tabs share the draft, and so its end.
    const follow = ({ key, newValue }) => key === `hostler-${this.draftName}` && (newValue ? (box.value = JSON.parse(newValue)) : close());
    addEventListener("storage", follow);
    const close = () => {
      removeEventListener("storage", follow);
      this.#editor.remove();
      this.#editor = null;
      this.body.hidden = this.footer.hidden = false;
    };
    const cancel = () => {
      if (box.value !== this.message.content && !confirm("Discard this edit?")) return;
      remember(this.draftName, null);
      close();
      this.#opener.focus();
    };
    const submit = async () => {
      const saved = !this.#isBusy && (box.value.trim() || this.#shownFiles) && this.actions.edit(this.message, box.value);
      if (!saved) return;
      close();
      if (await saved) remember(this.draftName, null);
    };
    const done = button(this.message.role === "user" ? "Send again" : "Save", submit, "primary");
    this.#editor = element("div", "editor", box, element("div", "row ends", button("Cancel", cancel, ""), done));
    this.node.append(this.#editor);
    this.body.hidden = this.footer.hidden = true;
    return box;
  }
}

class QuestionView extends MessageView {
  #said = element("div", "said");

  constructor(message, actions) {
    super(message, actions, "You", "question");
    this.body.append(this.files, this.#said);
  }

  update() {
    super.update();
    setText(this.#said, this.message.content);
  }

  showLeftOut(isLeftOut) {
    setText(this.facts, isLeftOut ? "The model does not see this." : "");
  }
}

class AnswerView extends MessageView {
  #thought = element("div", "verbatim");
  #shownThought = 0;
  #summary = element("summary", "");
  #thinking = element("details", "thinking", this.#summary, this.#thought);
  #markdown = new Markdown();
  #bar = labelled(element("progress", ""), "Progress");
  #doing = element("span", "");
  #waiting = element("p", "waiting row", this.#bar, this.#doing);
  #remark = element("p", "remark warning");
  #problem = element("p", "problem");

  constructor(message, actions) {
    super(message, actions, message.model, "answer");
    this.body.append(this.#thinking, this.#markdown.node, this.files, this.#waiting, this.#remark, this.#problem);
    this.onText.append(listenButton(() => message.content, (problem) => setText(this.#remark, problem)));
  }

  // `activity` is set for as long as the answer is on its way.
  update(activity) {
    super.update();
    const { content, reasoning = "", error, crash, ignored } = this.message;
    this.node.ariaBusy = Boolean(activity);
    this.#thinking.hidden = !reasoning;
    setText(this.#summary, activity && !content ? "Thinking…" : "Thinking");
    if (reasoning.length > this.#shownThought) this.#thought.append(reasoning.slice(this.#shownThought));
    this.#shownThought = reasoning.length;
    this.#markdown.show(content, !activity);

    this.#waiting.hidden = !activity?.text;
    setText(this.#doing, activity?.text ?? "");
    if (activity?.fraction === undefined) this.#bar.removeAttribute("value");
    else this.#bar.value = activity.fraction;
    const crashed = crash && `The backend crashed during this answer (${crash}), and was replaced.`;
    setText(this.#remark, [crashed, ignored && describeIgnored(ignored)].filter(Boolean).join(" "));
    setText(this.#problem, error ?? "");
    this.footer.classList.toggle("pending", Boolean(activity));
    if (!activity) setText(this.facts, this.#describe());
  }

  #describe() {
    const { model, backend, usage, timings, ending, seed } = this.message;
    const speed = usage && `${usage.completion_tokens} tokens, ${timings.tokens_per_second.toFixed(1)} a second`;
    return [backend ? `${model} on ${backend}` : model, speed, seed && `seed ${seed}`, ENDINGS[ending]].filter(Boolean).join(" · ");
  }
}

function describeIgnored(ignored) {
  const dropped = ignored.match(/messages\[:(\d+)\]/);
  return dropped ? `The model could not hold the first ${dropped[1]} messages.` : `The model did not get: ${ignored}.`;
}
