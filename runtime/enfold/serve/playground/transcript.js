// The messages of a thread or a subagent: set from the server's history, and extended by events.

import { ToolCard, attachments, block, settled, textOf } from "./cards.js";
import { cached, el, pretty, setChildren, shown } from "./dom.js";
import { Prose } from "./markdown.js";
import { isApproval } from "./questions.js";

const STOP_REASONS = {
  length: "This reply was cut off at the model's token limit.",
  limit: "A limit ended the run before it had an answer.",
  moderation: "Moderation ended the run before it had an answer.",
  error: "The model failed, and this reply stands in for its answer.",
};

/** A subagent's messages may have no id. */
const idOf = (message) => message && (message.id ?? JSON.stringify([message.content, message.tool_calls]));

/** A hook that rewrites a message keeps its id. */
const keyOf = (message) => `${idOf(message)} ${textOf(message)}`;

/** A reply's reasoning and text, which arrive in pieces. */
class Reply {
  #reasoning = null;
  #prose = null;

  write(kind, text) {
    if (text && kind === "text") (this.#prose ??= new Prose()).append(text);
    if (text && kind === "reasoning") {
      this.#reasoning ??= el("details.reasoning", el("summary", "Reasoning"), el("p.text"));
      this.#reasoning.lastChild.append(text);
    }
  }

  get nodes() {
    return [this.#reasoning, this.#prose?.node].filter(Boolean);
  }
}

export class Transcript {
  node = el("div.transcript");
  cards = [];
  #thread = { messages: [], answers: [], interrupts: [], isOver: false };
  #streamed = null; // the reply under way
  #turn = null;
  #notes = []; // what only the events tell, each `after` the id of a message
  #nodes = new Map();
  #cards = new Map();

  /** Questions belong to the thread, so its transcript also gives them to the cards of a subagent. */
  constructor({ ofSubagent = false } = {}) {
    this.ofSubagent = ofSubagent;
  }

  show({ messages, answers, interrupts, turn, status }) {
    // The events of a running turn tell all of its replies and results, so those are left to them.
    const last = messages.findIndex(({ id }) => id === turn?.after);
    const end = !turn || (turn.after && last < 0) ? messages.length : last + 1;
    messages = messages.filter(({ type }, index) => index < end || !["ai", "tool"].includes(type));
    const isOver = !turn && status !== "paused";
    this.#thread = { messages, answers: [...answers], interrupts, isOver };
    for (const card of this.cards.flatMap((one) => one.family)) {
      if (!turn && card.activity === "running") card.activity = isOver ? "stopped" : null;
    }
    this.#draw();
  }

  add(message) {
    const { messages } = this.#thread;
    if (!messages.some((other) => keyOf(other) === keyOf(message))) messages.push(message);
    this.#draw();
  }

  answered(question, value) {
    this.#thread.answers.push({ question, value });
    this.#thread.interrupts = this.#thread.interrupts.filter(({ id }) => id !== question.id);
    this.#draw();
  }

  note(node) {
    this.#notes.push({ node, turn: this.#turn, after: idOf(this.#thread.messages.at(-1)) });
    this.#draw();
  }

  withdraw() {
    this.#streamed = null;
    this.#draw();
  }

  /** The cards of the calls that have begun and not ended. */
  get running() {
    return this.cards.filter((card) => card.activity === "running");
  }

  event(event) {
    // Providers repeat call ids across replies, so an event means the latest call with its id.
    const cardOf = (id) => this.cards.findLast((card) => card.call.id === id);
    switch (event.type) {
      case "turn": // Its events begin at its start, also if the page has seen some before.
        this.#notes = this.#notes.filter(({ turn }) => turn !== event.id);
        this.#turn = event.id;
        this.#thread.isOver = false;
        return this.withdraw();
      case "text":
      case "reasoning": {
        const reply = (this.#streamed ??= new Reply());
        reply.write(event.type, event.text);
        return reply.nodes.some((node) => !node.parentNode) && this.#draw();
      }
      case "withdrawn":
        return this.withdraw();
      case "reply":
        this.#nodesOf(event.message, this.#streamed);
        this.#streamed = null;
        return this.add(event.message);
      case "tool_start":
      case "tool_end": {
        const { call, result } = event;
        const card = cardOf(call.id);
        // A guard may hide a subagent's replies, so that only its calls are told.
        if (card?.call.name !== call.name) this.add({ type: "ai", content: "", tool_calls: [call] });
        Object.assign(cardOf(call.id), { activity: result ? null : "running", result });
        return this.#draw();
      }
      case "progress":
        return event.data !== null && this.#progress(event.data);
      case "subagent": {
        const [step, ...path] = event.path;
        const [name, ...id] = step.split(":");
        const card = cardOf(id.join(":"));
        if (!card) return;
        const work = cached(card.subagents, name, () => new Transcript({ ofSubagent: true }));
        work.event(path.length ? { ...event, path } : event.event);
        return card.draw(false);
      }
      case "end": {
        const { additional_kwargs: extras, response_metadata: outcome } = event.output;
        if (!this.#thread.messages.at(-1)?.response_metadata) this.note(incomplete(outcome));
        if ("parsed" in extras) this.note(block("Structured output", pretty(extras.parsed)));
        return this.withdraw();
      }
      case "error": // What has been streamed of a reply is not in the thread.
        return this.#streamed?.nodes.forEach((node) => node.classList.add("cut"));
    }
  }

  #progress(data) {
    const line = typeof data === "string" ? data : pretty(data, 0);
    const last = this.node.lastChild;
    if (last?.matches(".progress")) last.append(`\n${line}`);
    else this.note(el("p.text.progress", line));
  }

  /** Text that was `streamed` stands, because a hook may have rewritten it on its way here. */
  #nodesOf(message, streamed = null) {
    return cached(this.#nodes, keyOf(message), () => {
      if (message.type !== "ai") {
        return [el(`p.text.${message.type}`, { dir: "auto" }, textOf(message), ...attachments(message))];
      }
      const reply = streamed ?? new Reply();
      if (!streamed) {
        reply.write("reasoning", message.additional_kwargs?.reasoning_content);
        reply.write("text", textOf(message));
      }
      return [...reply.nodes, incomplete(message.response_metadata)];
    });
  }

  #draw() {
    const { messages, answers, interrupts, isOver } = this.#thread;
    const notes = Map.groupBy(this.#notes, (note) => note.after);
    const rows = [];
    let cards = [];
    for (const message of messages) {
      const row = { message, cards: [], nodes: [] };
      if (message.type === "tool") {
        Object.assign(cards.find(({ call }) => call.id === message.tool_call_id) ?? {}, { result: message });
      } else if (message.type === "ai") {
        const cardOf = (call) => cached(this.#cards, `${idOf(message)} ${call.id}`, () => new ToolCard(call));
        row.cards = cards = message.tool_calls.map(cardOf);
      }
      if (message.type !== "tool") row.nodes.push(...this.#nodesOf(message), ...row.cards.map(({ node }) => node));
      rows.push(row);
    }
    this.cards = rows.flatMap((row) => row.cards);

    const all = this.cards.flatMap((card) => card.family);
    if (!this.ofSubagent) this.#assign(rows, all, answers, interrupts);
    all.forEach((card) => card.draw(isOver));
    const after = (message) => (notes.get(idOf(message)) ?? []).map(({ node }) => node);
    const nodes = rows.flatMap((row) => [...row.nodes, ...after(row.message)]);
    setChildren(this.node, [...after(undefined), ...nodes, ...(this.#streamed?.nodes ?? [])]);
  }

  /** Gives each question to the card of its call, or else puts its answer below the message before it. */
  #assign(rows, cards, answers, interrupts) {
    const rowOf = ({ created_at: asked }) =>
      rows.findLast(({ message }) => message.type !== "tool" && message.created_at <= (asked ?? Infinity));
    const cardOf = (question) => {
      const { tool, tool_call_id: id } = isApproval(question) ? question.payload : {};
      const family = rowOf(question)?.cards.flatMap((card) => card.family);
      return family?.findLast(({ call }) => call.id === id && call.name === tool);
    };
    for (const card of cards) Object.assign(card, { answer: null, isAsking: false });
    for (const question of interrupts) Object.assign(cardOf(question) ?? {}, { isAsking: true });
    // Pruning erases what was asked.
    for (const answer of answers.filter(({ question }) => question.payload)) {
      const { question } = answer;
      const card = cardOf(question);
      const subject = isApproval(question) ? question.payload.tool : shown(question.payload);
      if (card) card.answer = answer;
      else rowOf(question)?.nodes.push(cached(this.#nodes, JSON.stringify(answer), () => settled(answer, subject)));
    }
  }
}

function incomplete(metadata) {
  return metadata?.stop_reason && el("p.incomplete", { role: "status" }, STOP_REASONS[metadata.stop_reason]);
}
