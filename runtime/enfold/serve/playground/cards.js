// A message's content, and the card of a tool call.

import { button, el, laidOut, pretty, shown } from "./dom.js";

const SHOWN_CHARACTERS = 20_000;
const DECIDED = { approve: "approved", edit: "edited", reject: "rejected", respond: "responded" };

const partsOf = ({ content }) => (typeof content === "string" ? [{ text: content }] : content);

export const textOf = (message) => partsOf(message).flatMap((part) => part.text ?? []).join("\n");

/** A message's images and files. An image by address is only named, so that nothing is fetched. */
export function attachments(message) {
  return partsOf(message).flatMap(({ image_url: image, file }) => {
    if (image?.url.startsWith("data:image/")) return el("img", { src: image.url, alt: "An attached image" });
    return image || file ? el("span.file", `[${image?.url ?? (file.filename || "file")}]`) : [];
  });
}

export function block(label, text, style = "", ...others) {
  const pre = el("pre", { tabIndex: 0 }, text.slice(0, SHOWN_CHARACTERS));
  const all = () => (pre.textContent = text) && more.remove();
  const more = text.length > SHOWN_CHARACTERS && button("Show all", all, ".quiet");
  return el(`div.block${style}`, el("h3", label), pre, more, ...others);
}

const decisionOf = (answer) => (answer.expired ? "expired" : (DECIDED[answer.value?.type] ?? "answered"));

/** How a question was settled, in a line. */
export function settled(answer, subject = "") {
  const { question, value, by } = answer;
  const decision = decisionOf(answer);
  const said = question.payload.type === "approval" ? (value?.message ?? (subject && value?.args)) : value;
  const how = `${decision[0].toUpperCase()}${decision.slice(1)}${by ? ` by ${by}` : ""}`;
  const text = said === "" || said === undefined ? how : `${how}: ${shown(said)}`;
  return el("p.text.decision", { dir: "auto" }, subject && `${subject} — `, text);
}

export class ToolCard {
  result = null;
  answer = null; // to the question of whether it may run
  isAsking = false;
  activity = null; // "running", "stopped" or "failed", as the events have told
  subagents = new Map(); // their transcripts, by name
  #badge = el("span.badge");
  #body = el("div.body");
  #drawn = null;

  constructor(call) {
    this.call = call;
    const summary = el("summary", el("code", call.name), this.#badge);
    this.node = el("details.tool", { open: true }, summary, this.#body);
  }

  /** This card, and those of its subagents. */
  get family() {
    return [this, ...[...this.subagents.values()].flatMap((work) => work.cards.flatMap((card) => card.family))];
  }

  /** `isOver` says that nothing will give the call a result, unless somebody goes on with the run. */
  draw(isOver) {
    const { answer, result } = this;
    const decision = answer && decisionOf(answer);
    const mayRun = !answer || decision === "approved" || decision === "edited";
    let state = this.activity ?? (isOver ? "no result" : "waiting");
    // A call that was stopped is closed with an error, though nothing went wrong in it.
    if (result?.status === "error" && state !== "stopped") state = "failed";
    if (result?.status === "success") state = "done";
    if (!mayRun || (decision && state === "waiting")) state = "";
    if (this.isAsking) state = "needs approval";
    this.node.dataset.state = state;
    this.#badge.textContent = this.isAsking ? state : [decision, state].filter(Boolean).join(" · ");

    const drawn = JSON.stringify([answer?.value, answer?.by, decision, result && textOf(result), this.subagents.size]);
    if (drawn !== this.#drawn) this.#body.replaceChildren(...this.#blocks(decision).filter(Boolean));
    this.#drawn = drawn;
  }

  #blocks(decision) {
    const { answer, result } = this;
    // A hook may have changed the model's arguments before the question was asked.
    const proposed = pretty(answer?.question.payload.args ?? this.call.args);
    const isEdited = decision === "edited";
    return [
      answer && settled(answer),
      isEdited && block("Proposed", proposed, ".cut"),
      block("Arguments", isEdited ? pretty(answer.value.args) : proposed, ".arguments"),
      ...[...this.subagents].map(([name, work]) => el("div.work", el("h3", `Subagent ${name}`), work.node)),
      result && block("Result", laidOut(textOf(result)), ".result", ...attachments(result)),
    ];
  }
}
