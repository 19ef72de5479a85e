// The conversation: drawn from a thread's history, and extended by a run's events.

import { $, button, el, laidOut, pretty, shown } from "./dom.js";
import { isApproval, questionForm } from "./questions.js";

const SHOWN_CHARACTERS = 20_000;
const STOP_REASONS = {
  length: "This reply was cut off at the model's token limit.",
  limit: "A limit ended the run before it had an answer.",
  moderation: "Moderation ended the run before it had an answer.",
  error: "The model failed, and this reply stands in for its answer.",
};

const partText = (part) => part.text ?? (part.file ? `[${part.file.filename || "file"}]` : "[image]");

export const textOf = ({ content }) => (typeof content === "string" ? content : content.map(partText).join("\n"));

function block(label, text) {
  const pre = el("pre", { tabIndex: 0 }, text.slice(0, SHOWN_CHARACTERS));
  const all = () => (pre.textContent = text) && more.remove();
  const more = text.length > SHOWN_CHARACTERS && button("Show all", all, ".quiet");
  return el("div.block", el("h3", label), pre, more);
}

class ToolCard {
  constructor(call) {
    this.badge = el("span.badge");
    this.body = el("div.body", block("Arguments", pretty(call.args)));
    const summary = el("summary", el("code", call.name), this.badge);
    this.node = el("details.tool", { open: true }, summary, this.body);
    this.mark("waiting");
  }

  mark(state) {
    this.node.dataset.state = this.badge.textContent = this.state = state;
  }

  finish(result) {
    this.body.querySelector(".result")?.remove();
    const shownResult = block("Result", laidOut(textOf(result)));
    shownResult.classList.add("result");
    this.body.append(shownResult);
    this.mark(result.status === "error" ? "failed" : "done");
  }
}

export class Transcript {
  #cards = new Map(); // of the latest reply, by call id: providers repeat ids across replies
  #forms = new Map();
  #draft = null;
  #stopReason = null; // of the latest reply

  constructor() {
    $("log").replaceChildren();
  }

  add(node) {
    $("log").append(node);
    return node;
  }

  say(role, text) {
    return this.add(el(`p.text.${role}`, { dir: "auto" }, text));
  }

  message(message) {
    if (message.type === "tool") return this.#cards.get(message.tool_call_id)?.finish(message);
    if (message.type !== "ai") return this.say(message.type, textOf(message));
    // Text that was streamed stands: a hook may have rewritten it on its way here.
    if (!this.#draft) {
      this.#write("reasoning", message.additional_kwargs.reasoning_content);
      this.#write("text", message.content);
    }
    this.#draft = null;
    this.#cards.clear();
    message.tool_calls.forEach((call) => this.#card(call));
    this.#incomplete(message);
  }

  event(event) {
    switch (event.type) {
      case "text":
      case "reasoning":
        return this.#write(event.type, event.text);
      case "withdrawn":
        return this.withdraw();
      case "reply":
        return this.message(event.message);
      case "tool_start":
        return this.#card(event.call).mark("running");
      case "tool_end":
        return this.#card(event.call).finish(event.result);
      case "progress":
        return this.say("progress", typeof event.data === "string" ? event.data : pretty(event.data, 0));
      case "subagent":
        if (event.event.type !== "tool_start") return;
        return this.say("progress", `${event.path.map((step) => step.split(":")[0]).join(" › ")}: ${event.event.call.name}`);
      case "end":
        if (!this.#stopReason) this.#incomplete(event.output);
        if ("parsed" in event.output.additional_kwargs) {
          this.add(block("Structured output", pretty(event.output.additional_kwargs.parsed)));
        }
    }
  }

  withdraw() {
    Object.values(this.#draft ?? {}).forEach((node) => node.remove());
    this.#draft = null;
  }

  /** The run stopped short. What it had streamed of a reply is not in the thread. */
  interrupted() {
    this.#draft?.text?.classList.add("cut");
    this.#draft = null;
    for (const card of this.#cards.values()) if (card.state === "running") card.mark("stopped");
  }

  /** Shows a form for each question, and keeps what has been typed into those still open. */
  ask(interrupts, answer) {
    const before = this.#forms;
    this.#forms = new Map();
    before.forEach((form) => form.remove());
    for (const interrupt of interrupts) {
      const { id, error, payload } = interrupt;
      const form = before.get(id) ?? questionForm(interrupt, (value) => answer(id, value));
      if (error) form.querySelector(".problem").textContent = shown(error);
      Object.assign(form, { disabled: false, hidden: false });
      this.#forms.set(id, this.add(form));
      if (isApproval(interrupt)) this.#cards.get(payload.tool_call_id)?.mark("needs approval");
    }
    if (!interrupts.length) return;
    for (const card of this.#cards.values()) if (card.state === "running") card.mark("waiting");
  }

  /** While the run goes on, the answered form is out of the way and the others are locked. */
  answering(id) {
    this.#forms.forEach((form, key) => Object.assign(form, { disabled: true, hidden: key === id }));
  }

  get firstForm() {
    return this.#forms.values().next().value;
  }

  #incomplete(message) {
    this.#stopReason = message.response_metadata?.stop_reason;
    if (this.#stopReason) this.add(el("p.incomplete", { role: "status" }, STOP_REASONS[this.#stopReason]));
  }

  #card(call) {
    if (!this.#cards.has(call.id)) {
      this.#cards.set(call.id, new ToolCard(call));
      this.add(this.#cards.get(call.id).node);
    }
    return this.#cards.get(call.id);
  }

  #write(kind, text) {
    if (!text) return;
    const draft = (this.#draft ??= {});
    if (kind === "text") return (draft.text ??= this.say("ai", "")).append(text);
    draft.reasoning ??= this.add(el("details.reasoning", el("summary", "Reasoning"), el("p.text")));
    draft.reasoning.lastChild.append(text);
  }
}
