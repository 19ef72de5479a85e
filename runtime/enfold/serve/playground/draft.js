// What has been typed and attached for one thread, and not yet sent.

import { storageKey } from "./api.js";
import { newId } from "./dom.js";

const IMAGES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/** `id` is that of the message to be. It changes with the content, so a repeat is never stored twice. */
export class Draft {
  files = []; // each with its `name`, and its `part` of a message
  #key;

  constructor(threadId) {
    this.#key = storageKey(`draft.${threadId}`);
    Object.assign(this, JSON.parse(sessionStorage.getItem(this.#key)) ?? { text: "", id: newId() });
  }

  get isEmpty() {
    return !this.text.trim() && !this.files.length;
  }

  set({ text = this.text, files = this.files, id = newId() }) {
    Object.assign(this, { text, files, id });
    sessionStorage.removeItem(this.#key);
    try {
      // Files are too large to keep, and without them this would be another message.
      if (text) sessionStorage.setItem(this.#key, JSON.stringify({ text, id: files.length ? newId() : id }));
    } catch {
      // The browser's storage is full. The draft still lasts until the page is left.
    }
  }

  /** Empties the draft, and gives what it had, also as a `message`. */
  take() {
    const { text, files, id } = this;
    this.set({ text: "", files: [] });
    const parts = [...(text.trim() ? [{ type: "text", text }] : []), ...files.map((file) => file.part)];
    return { text, files, id, message: { type: "human", id, content: files.length ? parts : text } };
  }

  /** Undoes `take`, and keeps what has been typed since. */
  putBack({ text, files, id }) {
    if (this.isEmpty) return this.set({ text, files, id });
    this.set({ text: [text, this.text].filter(Boolean).join("\n"), files: [...files, ...this.files] });
  }

  async attach(file, maxBytes) {
    const room = Math.floor((maxBytes * 3) / 4) - this.files.reduce((sum, { size }) => sum + size, 0);
    if (file.size > room) {
      throw new Error(`${file.name} is too large. This message has room for ${room.toLocaleString()} more bytes.`);
    }
    const url = await new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
      reader.readAsDataURL(file);
    });
    // The server tells a file's type by its name. Browsers know few types, and Windows calls CSV Excel.
    const part = IMAGES.includes(file.type)
      ? { type: "image_url", image_url: { url } }
      : { type: "file", file: { filename: file.name, file_data: url.split(",")[1] ?? "" } };
    this.set({ files: [...this.files, { name: file.name, size: file.size, part }] });
  }
}
