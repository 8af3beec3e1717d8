// The box to type in, and the files that wait to be sent. All tabs share a conversation's draft.

import { button, byId, element, picture, setText } from "./dom.js";
import { setUpDictation } from "./speech.js";
import { attachmentsOf, keepAttachments, recall, remember, whenChangedElsewhere } from "./store.js";

const LARGEST_BYTES = 32 * 2 ** 20;
const PICTURE = /\.(png|jpe?g|webp|gif|avif|bmp|tiff?|hei[cf])$/i; // not every system has a type for HEIC
const box = byId("prompt");
const hasKeyboard = matchMedia("(hover: hover)").matches; // on a phone, Enter is the only way to a new line

export class Composer {
  #name; // of the draft
  #files = []; // each is { name, url, isPicture }
  #busy = false;
  #sees = false;

  constructor({ send, stop }) {
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#busy) stop();
      else this.#submit(send);
    });
    // A double click's second half would land on Stop.
    byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
      event.preventDefault();
      this.#submit(send);
    });
    box.addEventListener("input", () => this.#keepText());
    addEventListener("storage", ({ key }) => key === `hostler-${this.#name}` && this.#showText());
    whenChangedElsewhere((name) => name === this.#name && this.#loadFiles());
    setUpDictation({
      note: (text) => this.note(text),
      insert: (text) => {
        box.value = [box.value, text].filter(Boolean).join(" ");
        this.#keepText();
        this.focus();
      },
    });
    this.#takeFiles();
  }

  // The draft is forgotten only once the message has been saved.
  async #submit(send) {
    const [draft, text, files] = [this.#name, box.value, this.#files];
    if (this.#busy || !(text.trim() || files.length)) return;
    const pictures = files.filter((each) => each.isPicture).map((each) => each.url);
    const documents = files.filter((each) => !each.isPicture).map(({ name, url }) => ({ name, url }));
    const saved = send(text, { pictures, documents });
    if (!saved) return;
    [box.value, this.#files] = ["", []];
    this.#draw();
    if (!(await saved)) return;
    if (recall(draft) === text) remember(draft, null);
    if (files.length) await keepAttachments(draft, draft === this.#name ? this.#files : []);
  }

  open(conversation) {
    if (this.#name === `draft-${conversation}`) return;
    this.rename(conversation);
    this.#files = [];
    this.note("");
    this.#showText();
    this.#loadFiles();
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
  }

  #keepText() {
    this.#fitText();
    remember(this.#name, box.value);
  }

  #showText() {
    box.value = recall(this.#name) ?? "";
    this.#fitText();
  }

  #fitText() {
    box.style.height = "auto";
    if (box.value) box.style.height = `${box.scrollHeight}px`;
  }

  async #loadFiles() {
    const name = this.#name;
    const files = await attachmentsOf(name).catch(() => []);
    if (name === this.#name) this.#files = files;
    this.#draw();
  }

  // They show once they are saved, so that what shows outlasts a reload.
  async #setFiles(files) {
    this.#files = files;
    await keepAttachments(this.#name, files).catch((error) => this.note(`A reload would lose these files (${error?.name}).`));
    this.#draw();
  }

  #draw() {
    const removers = this.#files.map((file, position) => {
      const remove = () => {
        this.#setFiles(this.#files.filter((each) => each !== file));
        box.focus();
      };
      const shown = file.isPicture ? picture(file.url, "") : element("span", "document", file.name);
      const ariaLabel = `Remove ${file.isPicture ? `picture ${position + 1}` : file.name}`;
      return Object.assign(button(shown, remove, ""), { title: "Remove", ariaLabel });
    });
    byId("attached").replaceChildren(...removers);
    this.#fitText();
  }

  #takeFiles() {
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
    if (files.length) this.note("");
    for (const file of files) {
      const { name, size, type } = file;
      const isPicture = PICTURE.test(name) || PICTURE.test(type.replace("/", "."));
      if (isPicture && !this.#sees) this.note("This model takes text only. Choose one that sees pictures.");
      else if (!size || size > LARGEST_BYTES) this.note(`${name} is ${size ? "over 32 MiB. Send a part of it" : "empty"}.`);
      else {
        const url = await asDataUrl(file);
        if (url) await this.#setFiles([...this.#files, { name, url, isPicture }]);
        else this.note(`${name} cannot be read.`);
      }
    }
  }
}

function asDataUrl(file) {
  return new Promise((resolve) => {
    const reader = Object.assign(new FileReader(), { onloadend: () => resolve(reader.result) });
    reader.readAsDataURL(file);
  });
}
