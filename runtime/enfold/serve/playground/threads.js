// The lists of paused and of recent threads. Where the server lists none, the browser remembers ids.

import { call, readThread, storageKey } from "./api.js";
import { textOf } from "./cards.js";
import { $, button, cached, el, setChildren } from "./dom.js";

const PAGE = 30;
const POLL_MS = 3000; // while a thread is running
const REMEMBERED = 200; // and all that are paused
const idsKey = storageKey("threads");
const remembered = () => JSON.parse(localStorage.getItem(idsKey) ?? "[]");

export class ThreadList {
  #threads = new Map(); // by id, each with `status`, `running`, `updated_at` and `metadata`
  #titles = new Map(); // from the first messages
  #rows = new Map();
  #pages = 1;
  #hasMore = false;
  #loads = 0;
  #current = null;

  constructor({ listing, remove }) {
    Object.assign(this, { listing, remove });
    $("more").onclick = () => {
      this.#pages++;
      this.load();
    };
    const runsElsewhere = ({ id, running }) => running && id !== this.#current;
    setInterval(() => !document.hidden && [...this.#threads.values()].some(runsElsewhere) && this.load(), POLL_MS);
  }

  /** A list that cannot be loaded stays as it is. The open thread has the notice of an outage. */
  async load() {
    const load = ++this.#loads;
    if (this.listing) {
      const lists = await Promise.all([this.#listed(""), this.#listed("&status=paused")]).catch(() => null);
      if (!lists || load !== this.#loads) return;
      this.#threads = new Map(lists.flatMap((list) => list.threads).map((thread) => [thread.id, thread]));
      this.#hasMore = lists.some((list) => list.next);
      this.draw();
    }
    const isStale = (id) => !this.#titles.has(id) || (!this.listing && this.#threads.get(id)?.status !== "done");
    const ids = this.listing ? [...this.#threads.keys()] : remembered();
    // One at a time, which leaves the browser's few connections to the open thread.
    for (const id of ids.filter(isStale)) {
      const thread = await readThread(id).catch(() => undefined);
      if (load !== this.#loads) return;
      if (thread) this.note(thread);
    }
  }

  async #listed(filter) {
    const found = { threads: [], next: "" };
    for (let page = 0; page < this.#pages && found.next !== null; page++) {
      const after = encodeURIComponent(found.next);
      const reply = await call("GET", `threads?order=recent&limit=${PAGE}&after=${after}${filter}`);
      found.threads.push(...reply.threads);
      found.next = reply.next;
    }
    return found;
  }

  note({ id, status, turn, updated_at, metadata, messages }) {
    const first = messages.find((message) => message.type === "human");
    if (first || !turn) this.#titles.set(id, first && textOf(first).trim().slice(0, 80));
    const isNews = updated_at > (this.#threads.get(id)?.updated_at ?? Infinity);
    this.#threads.set(id, { id, status, running: Boolean(turn), updated_at, metadata });
    if (!this.listing && (isNews || !remembered().includes(id))) this.#remember([id, ...remembered()]);
    this.draw();
  }

  forget(id) {
    this.#threads.delete(id);
    this.#titles.delete(id);
    this.#remember(remembered().filter((other) => other !== id));
    this.draw();
  }

  #remember(ids) {
    const keeps = (id, index) => index < REMEMBERED || (this.#threads.get(id)?.status ?? "paused") === "paused";
    localStorage.setItem(idsKey, JSON.stringify([...new Set(ids)].filter(keeps)));
  }

  draw(current = this.#current) {
    this.#current = current;
    const threads = [...this.#threads.values()].sort((a, b) => b.updated_at - a.updated_at);
    const { paused = [], others = [] } = Object.groupBy(threads, ({ status, running }) =>
      status === "paused" && !running ? "paused" : "others",
    );
    const rows = (some) => some.map((thread) => this.#row(thread));
    setChildren($("paused"), rows(paused));
    setChildren($("threads"), threads.length ? rows(others) : [el("li.empty", "No threads yet.")]);
    $("waiting").hidden = !paused.length;
    $("more").hidden = !this.#hasMore;
  }

  /** A row is made once and then brought up to date, so that a click on it survives a change. */
  #row({ id, status, running, updated_at, metadata }) {
    const row = cached(this.#rows, id, () => {
      const detail = el("small", el("time"), el("b"));
      const open = el("a.open", { href: `#${encodeURIComponent(id)}` }, el("span", { dir: "auto" }), detail);
      return el("li", open, button("×", () => this.remove(id, open.firstChild.textContent), ".remove"));
    });
    const title = String(metadata.title || this.#titles.get(id) || id);
    const style = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
    const state = running ? "running" : status;
    row.querySelector("span").textContent = title;
    row.querySelector("time").textContent = new Date(updated_at * 1000).toLocaleString(undefined, style);
    row.querySelector("b").textContent = state === "done" ? "" : ` · ${state}`;
    row.firstChild.ariaCurrent = String(id === this.#current);
    row.lastChild.ariaLabel = row.lastChild.title = `Delete ${title}`;
    return row;
  }
}
