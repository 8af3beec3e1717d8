// How one message is shown.

import { button, copyButton, element, setText } from "./dom.js";
import { Markdown } from "./markdown.js";

const ENDINGS = { length: "cut at the length limit", stopped: "stopped", interrupted: "unfinished" };
// What has been made for each answer, so that drawing the conversation again keeps its state.
const views = new WeakMap();

const heading = (text) => element("h2", "unseen", text);

export function picture(src, alt) {
  return Object.assign(element("img", ""), { src, alt });
}

// `editing` is { draft, keep, resend }. Without it, the question cannot be edited now.
export function questionView({ content, pictures = [] }, editing) {
  const said = element("div", "said", content);
  const shown = element("div", "pictures", ...pictures.map((url, n) => picture(url, `Picture ${n + 1}`)));
  const footer = element("footer", "", copyButton("Copy the question", () => content));
  const node = element("article", "user", heading("You"), shown, said, footer);
  const opener = button("Edit", () => startEditing(content).focus());
  if (editing) footer.append(opener);
  if (editing?.draft) startEditing(editing.draft);

  function startEditing(value) {
    const box = Object.assign(element("textarea", ""), { value, rows: 4, ariaLabel: "Edited message" });
    box.oninput = () => editing.keep(box.value);
    box.onkeydown = (event) => event.key === "Escape" && !event.isComposing ? cancel() : undefined;
    editing.keep(value);
    const cancel = () => {
      editing.keep(null);
      editor.remove();
      said.hidden = footer.hidden = false;
      opener.focus();
    };
    const submit = () => (box.value.trim() || pictures.length) && editing.resend(box.value);
    const buttons = element("div", "row ends", button("Cancel", cancel, ""), button("Send again", submit, "primary"));
    const editor = node.appendChild(element("div", "editor", box, buttons));
    said.hidden = footer.hidden = true;
    return box;
  }

  return node;
}

export function answerView(message, retry) {
  if (!views.has(message)) views.set(message, new AnswerView(message));
  return Object.assign(views.get(message), { retry });
}

class AnswerView {
  #thought = element("div", "verbatim");
  #shownThought = 0;
  #summary = element("summary", "");
  #thinking = element("details", "thinking", this.#summary, this.#thought);
  #markdown = new Markdown();
  #bar = Object.assign(element("progress", ""), { ariaLabel: "Progress" });
  #doing = element("span", "");
  #waiting = element("p", "waiting row", this.#bar, this.#doing);
  #remark = element("p", "remark warning");
  #problem = element("p", "problem");
  #footer = element("footer", "");

  constructor(message) {
    this.message = message;
    const parts = [this.#thinking, this.#markdown.node, this.#waiting, this.#remark, this.#problem, this.#footer];
    this.node = element("article", "assistant", heading(message.model), ...parts);
  }

  // `activity` is set for as long as the answer is on its way.
  update(activity) {
    const { content, reasoning, error, crash } = this.message;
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
    setText(this.#remark, crash ? `The backend crashed during this answer (${crash}), and was replaced.` : "");
    setText(this.#problem, error ?? "");
    if (!activity) this.#fillFooter();
  }

  #fillFooter() {
    const { model, backend, usage, timings, ending, content } = this.message;
    const speed = usage && `${usage.completion_tokens} tokens, ${timings.tokens_per_second.toFixed(1)} a second`;
    const facts = [backend ? `${model} on ${backend}` : model, speed, ENDINGS[ending]].filter(Boolean);
    this.#footer.replaceChildren(element("span", "", facts.join(" · ")));
    if (content) this.#footer.append(copyButton("Copy the answer", () => content));
    if (this.retry) this.#footer.append(button("Retry", this.retry));
  }
}
