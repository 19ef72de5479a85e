// The list of recent threads. Where the server lists none, the browser remembers its own ids.

import { base, call, threadPath } from "./api.js";
import { $, button, el } from "./dom.js";
import { textOf } from "./transcript.js";

const SHOWN = 30;
const PAGES = 5;
const idsKey = `enfold.threads:${base.pathname}`;
const remembered = () => JSON.parse(localStorage.getItem(idsKey) ?? "[]");

export function newThreadId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** The thread, or null if there is none. */
export const readThread = (id) =>
  call("GET", threadPath(id)).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

export class ThreadList {
  #threads = new Map();

  constructor({ open, remove }) {
    Object.assign(this, { open, remove });
  }

  async load(listing) {
    const ids = listing ? await this.#listed() : remembered();
    const reads = await Promise.allSettled(ids.map(readThread));
    reads.forEach((read) => read.value && this.note(read.value));
  }

  async #listed() {
    const found = [];
    for (let page = 0, after = ""; page < PAGES && after !== null; page++) {
      const reply = await call("GET", `threads?limit=1000&after=${encodeURIComponent(after)}`);
      found.push(...reply.threads);
      after = reply.next;
    }
    return newest(found).map((thread) => thread.id);
  }

  note({ id, status, updated_at, messages }) {
    const first = messages.find((message) => message.type === "human");
    const title = (first && textOf(first).trim().slice(0, 80)) || id;
    this.#threads.set(id, { id, status, updated_at, title });
    this.#remember([id, ...remembered().filter((other) => other !== id)]);
  }

  forget(id) {
    this.#threads.delete(id);
    this.#remember(remembered().filter((other) => other !== id));
  }

  #remember(ids) {
    localStorage.setItem(idsKey, JSON.stringify(ids.slice(0, SHOWN)));
  }

  draw(current, busy) {
    const rows = newest([...this.#threads.values()]).map(({ id, title, status, updated_at }) => {
      const style = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
      const time = new Date(updated_at * 1000).toLocaleString(undefined, style);
      const detail = el("small", time, status !== "done" && el("b", ` · ${status}`));
      const open = button(el("span", { dir: "auto" }, title), () => this.open(id), ".open");
      const remove = button("×", () => this.remove(id, title), ".remove");
      open.append(detail);
      open.ariaCurrent = String(id === current);
      remove.ariaLabel = remove.title = `Delete ${title}`;
      open.disabled = remove.disabled = busy;
      return el("li", open, remove);
    });
    $("threads").replaceChildren(...(rows.length ? rows : [el("li.empty", "No threads yet.")]));
  }
}

const newest = (threads) => threads.sort((a, b) => b.updated_at - a.updated_at).slice(0, SHOWN);
