// The box to type in, and the pictures that wait to be sent.

import { button, byId, setText } from "./dom.js";
import { picture } from "./messages.js";
import { recall, remember } from "./store.js";

const box = byId("prompt");
const TYPES = byId("files").accept.split(",");
const hasKeyboard = matchMedia("(hover: hover)").matches; // on a phone, Enter is the only way to a new line

export class Composer {
  #name; // of the draft
  #picturesByDraft = new Map();
  #busy = false;
  #sees = false;

  // `send` returns whether it has taken the message.
  constructor({ send, stop }) {
    const submit = () => {
      if (this.#busy || !(box.value.trim() || this.#pictures.length)) return;
      this.note("");
      const draft = this.#name;
      if (!send(box.value, this.#pictures)) return;
      this.#picturesByDraft.delete(draft);
      remember(draft, null);
      box.value = "";
      this.#draw();
    };
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#busy) stop();
      else submit();
    });
    // A double click's second half would land on Stop.
    byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
      event.preventDefault();
      submit();
    });
    box.addEventListener("input", () => {
      this.#fitText();
      remember(this.#name, box.value);
    });
    this.#takePictures();
  }

  get #pictures() {
    return this.#picturesByDraft.get(this.#name) ?? [];
  }

  open(conversation) {
    if (this.#name === `draft-${conversation}`) return;
    this.rename(conversation);
    box.value = recall(this.#name) ?? "";
    this.note("");
    this.#draw();
    this.focus();
  }

  rename(conversation) {
    this.#name = `draft-${conversation}`;
  }

  focus() {
    if (hasKeyboard) box.focus();
  }

  note(text) {
    setText(byId("chat-note"), text);
  }

  setBusy(busy) {
    this.#busy = busy;
    setText(byId("send"), busy ? "Stop" : "Send");
  }

  setSees(sees) {
    this.#sees = sees;
    byId("attach").hidden = !sees;
  }

  #fitText() {
    box.style.height = "auto";
    if (box.value) box.style.height = `${box.scrollHeight}px`;
  }

  #draw() {
    const removers = this.#pictures.map((url, position) => {
      const remove = () => {
        this.#picturesByDraft.set(this.#name, this.#pictures.toSpliced(position, 1));
        this.#draw();
        box.focus();
      };
      return Object.assign(button(picture(url, `Remove picture ${position + 1}`), remove, ""), { title: "Remove" });
    });
    byId("attached").replaceChildren(...removers);
    this.#fitText();
  }

  #takePictures() {
    const [files, area] = [byId("files"), byId("conversation")];
    byId("attach").addEventListener("click", () => files.click());
    files.addEventListener("change", () => {
      this.#add([...files.files]);
      files.value = "";
    });
    box.addEventListener("paste", (event) => {
      // Office programs copy a picture of the text beside the text.
      if (!event.clipboardData.getData("text/plain")) this.#add([...event.clipboardData.files]);
    });
    // On the whole page: a file that lands beside the conversation would replace the page.
    addEventListener("dragover", (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      area.classList.add("dropping");
    });
    addEventListener("dragleave", () => area.classList.remove("dropping"));
    addEventListener("drop", (event) => {
      area.classList.remove("dropping");
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#add([...event.dataTransfer.files]);
    });
  }

  async #add(files) {
    if (!files.length) return;
    this.note(this.#sees ? "" : "This model takes text only. Choose one that sees pictures.");
    for (const file of this.#sees ? files : []) {
      // Not every system has a type for HEIC.
      const isPicture = TYPES.some((type) => type === file.type || file.name.toLowerCase().endsWith(type));
      const url = isPicture && (await asDataUrl(file));
      if (url) this.#picturesByDraft.set(this.#name, [...this.#pictures, url]);
      else this.note(`${file.name} is not a PNG, JPEG, WebP, GIF, HEIC, AVIF, BMP or TIFF picture that can be read.`);
    }
    this.#draw();
  }
}

function asDataUrl(file) {
  return new Promise((resolve) => {
    const reader = Object.assign(new FileReader(), { onloadend: () => resolve(reader.result) });
    reader.readAsDataURL(file);
  });
}
