// Stands in for a conversation where a function is served. It has no threads, and so no history.

import { call } from "./api.js";
import { el, parse, pretty } from "./dom.js";
import { Draft } from "./draft.js";

export class FunctionCalls {
  draft = new Draft("function");
  #log = el("div.transcript");
  nodes = [this.#log];
  turn = null; // the AbortController of the call under way

  constructor(changed) {
    this.changed = changed;
  }

  get isBusy() {
    return this.turn !== null;
  }

  get takesMessage() {
    return !this.isBusy;
  }

  async send() {
    const sent = this.draft.take();
    const bubble = el("p.text.human", sent.text);
    this.#log.querySelector(".notice")?.remove();
    this.#log.append(bubble);
    this.turn = new AbortController();
    this.changed();
    try {
      const { output } = await call("POST", "invoke", { body: { input: parse(sent.text) }, signal: this.turn.signal });
      this.#log.append(el("pre.output", pretty(output)));
    } catch (error) {
      bubble.remove();
      this.draft.putBack(sent);
      this.report(error.name === "AbortError" ? new Error("Stopped.") : error);
    }
    this.turn = null;
    this.changed();
  }

  stop() {
    this.turn?.abort();
  }

  report(error) {
    this.#log.append(el("p.notice.problem", { role: "alert" }, error.message));
  }
}
