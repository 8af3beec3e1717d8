// A model's text as Markdown. The server parses and sanitises it, a block at a time.
//
// While an answer grows, only its last blocks are sent and drawn again. Until the server has
// answered, and whenever it does not, the text is shown as it is.

import { ApiError, fetchJson, pause } from "./api.js";
import { copyButton, element } from "./dom.js";

const SHORTEST_PAUSE_SECONDS = 0.1;
const PATIENCE_MS = 1500;
const missed = new Set(); // redraws that failed for want of the server or of a key

export function drawMissedMarkdown() {
  const redraws = [...missed];
  missed.clear();
  for (const redraw of redraws) redraw();
}

export class Markdown {
  #blocks = element("div", "markdown");
  #verbatim = element("div", "verbatim");
  node = element("div", "answer", this.#blocks, this.#verbatim);
  #html = []; // of each child of #blocks
  #text = "";
  #complete = false;
  #drawn = 0; // how much of the text the blocks show
  #settled = { length: 0, blocks: 0 }; // what more text cannot change
  #working = false;
  #late = false;
  #redraw = () => this.#working || this.#work();

  show(text, complete) {
    if (text === this.#text && complete === this.#complete) return;
    const isFromHistory = complete && !this.#text;
    this.#text = text;
    this.#complete = complete;
    if (this.#late || isFromHistory) this.#showRest();
    if (text || this.#drawn) this.#redraw();
  }

  #showRest() {
    this.#verbatim.textContent = this.#text.slice(this.#drawn);
  }

  async #work() {
    this.#working = true;
    let text, complete;
    while (text !== this.#text || complete !== this.#complete) {
      [text, complete] = [this.#text, this.#complete];
      const began = performance.now();
      await this.#draw(text, complete);
      // A long block takes the server a while, and the model needs the processor more.
      if (!complete) await pause(Math.min(2, Math.max(SHORTEST_PAUSE_SECONDS, (performance.now() - began) / 250)));
    }
    this.#working = false;
  }

  async #draw(text, complete) {
    // At the end all of it is sent, since a link may be defined below its use.
    const from = complete ? { length: 0, blocks: 0 } : this.#settled;
    const impatience = setTimeout(() => this.#beLate(), PATIENCE_MS);
    try {
      const { blocks, settled } = await fetchJson("page/markdown", { body: { text: text.slice(from.length), complete } });
      this.#replace(from.blocks, blocks);
      this.#settled = { length: from.length + settled.length, blocks: from.blocks + settled.blocks };
      [this.#drawn, this.#late] = [text.length, false];
      this.#verbatim.textContent = "";
    } catch (error) {
      if (!(error instanceof ApiError) || error.needsKey) missed.add(this.#redraw);
      this.#beLate();
    }
    clearTimeout(impatience);
  }

  #beLate() {
    this.#late = true;
    this.#showRest();
  }

  // Blocks that are as they were stay, and with them any selection.
  #replace(first, blocks) {
    const children = this.#blocks.children;
    blocks.forEach((html, offset) => {
      const position = first + offset;
      if (this.#html[position] === html) return;
      this.#html[position] = html;
      if (children[position]) patch(children[position], blockOf(html));
      else this.#blocks.append(blockOf(html));
    });
    this.#html.length = first + blocks.length;
    while (children.length > this.#html.length) this.#blocks.lastChild.remove();
  }
}

// Makes `node` like `fresh`. Text that only grows is added to, which keeps a selection in it.
function patch(node, fresh) {
  if (node.nodeName !== fresh.nodeName || (node.nodeType !== Node.TEXT_NODE && !node.cloneNode().isEqualNode(fresh.cloneNode()))) {
    return node.replaceWith(fresh);
  }
  if (node.nodeName === "BUTTON") return;
  if (node.nodeType === Node.TEXT_NODE) {
    let same = 0;
    while (same < node.length && node.data[same] === fresh.data[same]) same++;
    return node.replaceData(same, node.length - same, fresh.data.slice(same));
  }
  const [own, others] = [[...node.childNodes], [...fresh.childNodes]];
  others.forEach((other, position) => (own[position] ? patch(own[position], other) : node.append(other)));
  for (const extra of own.slice(others.length)) extra.remove();
}

// A formula is copied as its source.
addEventListener("copy", (event) => {
  const selection = getSelection();
  if (!selection.rangeCount || event.target.matches?.("textarea, input")) return;
  const range = selection.getRangeAt(0).cloneRange();
  const formulaAt = (node) => (node.closest ? node : node.parentElement)?.closest("[data-source]");
  const [first, last] = [formulaAt(range.startContainer), formulaAt(range.endContainer)];
  if (first) range.setStartBefore(first);
  if (last) range.setEndAfter(last);
  const copied = element("div", "unseen", range.cloneContents());
  const formulas = copied.querySelectorAll("[data-source]");
  if (!formulas.length) return;
  for (const formula of formulas) formula.replaceWith(element("span", "verbatim", formula.dataset.source));
  event.clipboardData.setData("text/plain", document.body.appendChild(copied).innerText);
  copied.remove();
  event.preventDefault();
});

function blockOf(html) {
  const block = Object.assign(element("div", ""), { innerHTML: html });
  for (const scrolls of block.querySelectorAll("pre, table")) scrolls.tabIndex = 0;
  for (const pre of block.querySelectorAll("pre")) {
    const language = pre.firstChild?.dataset?.language ?? "";
    const copy = copyButton("Copy the code", () => copy.closest(".code").querySelector("pre").textContent);
    const bar = element("div", "", element("span", "", language), copy);
    const frame = element("div", "code", bar);
    pre.replaceWith(frame);
    frame.append(pre);
  }
  return block;
}
