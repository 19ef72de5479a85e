// The forms for a paused run: an approval, or any other question.

import { $, button, cached, el, parse, pretty, setChildren, shown } from "./dom.js";

const SETTLING_MS = 600; // longer than a double click

const DECISIONS = {
  approve: { label: "Approve" },
  edit: { label: "Edit", field: "Arguments, as JSON", submit: "Run with these" },
  reject: { label: "Reject", field: "Reason (optional)", submit: "Reject the call" },
  respond: { label: "Respond", field: "What the tool should answer", submit: "Send as the result" },
};

export const isApproval = ({ payload }) =>
  payload?.type === "approval" && Array.isArray(payload.allowed_decisions);

/** The forms of one thread. Each keeps what has been typed into it, whatever becomes of a request. */
export class Questions {
  node = el("div.questions", { role: "group", ariaLabel: "Questions" });
  #forms = new Map();
  #shownIds = "";
  #isBusy = false;
  #settling = null;

  /** `answer(interrupt, value)` resumes the run. */
  constructor(answer) {
    this.answer = answer;
    const hold = (event) => this.node.ariaDisabled === "true" && event.stopPropagation();
    this.node.addEventListener("click", hold, { capture: true });
  }

  show(interrupts, isBusy) {
    const forms = interrupts.map((one) => {
      const form = cached(this.#forms, one.id, () => questionForm(one, (value) => this.answer(one, value)));
      form.querySelector(".refused").textContent = one.error ?? "";
      return form;
    });
    setChildren(this.node, forms);
    const ids = interrupts.map((one) => one.id).join();
    if (ids !== this.#shownIds || isBusy !== this.#isBusy) this.#moved(forms[0]);
    this.#shownIds = ids;
    this.#isBusy = isBusy;
    this.#lock();
  }

  /** Another call's button may now be under the pointer, so a click that is on its way must not count. */
  #moved(firstForm) {
    clearTimeout(this.#settling);
    this.#settling = setTimeout(() => {
      this.#settling = null;
      this.#lock();
    }, SETTLING_MS);
    // Focus that has left with a form goes to the next form, and not to its button: a stray Enter
    // must not approve a call.
    if (this.node.isConnected && document.activeElement === document.body) {
      (firstForm ?? $("input")).focus({ preventScroll: true });
    }
  }

  #lock() {
    this.node.ariaDisabled = String(this.#isBusy || this.#settling !== null);
  }
}

function questionForm(interrupt, answer) {
  const form = el("fieldset.question", { tabIndex: -1 });
  const problem = el("p.problem", { role: "alert" });
  const refused = el("p.problem.refused", { role: "alert" });
  const editor = (label, text, submit, read, back) => {
    const field = el("textarea", { value: text, spellcheck: false });
    field.rows = Math.min(12, Math.max(2, text.split("\n").length));
    const send = () => {
      try {
        const value = read(field.value);
        problem.textContent = "";
        answer(value);
      } catch (error) {
        problem.textContent = `That is not JSON: ${error.message}`;
        field.focus();
      }
    };
    const actions = el("div.actions", button(submit, send, ".primary"), back && button("Back", back));
    return el("div", el("label", label, field), actions);
  };
  const parts = isApproval(interrupt) ? approval : question;
  form.append(...parts(interrupt, editor, answer).filter(Boolean), problem, refused);
  return form;
}

function approval({ payload }, editor, answer) {
  const controls = el("div");
  const choices = el("div.actions");
  const show = (node) => {
    controls.replaceChildren(node);
    node.querySelector("textarea, button").focus();
  };
  for (const type of payload.allowed_decisions.filter((one) => Object.hasOwn(DECISIONS, one))) {
    const { label, field, submit } = DECISIONS[type];
    const edits = type === "edit";
    const read = (text) => (edits ? { type, args: parse(text) } : { type, message: text });
    const open = () =>
      show(editor(field, edits ? pretty(payload.args) : "", submit, read, () => show(choices)));
    choices.append(field ? button(label, open) : button(label, () => answer({ type }), ".primary"));
  }
  const stuck = "This server allows none of the decisions that this call takes. It needs allow=[\"edits\"].";
  controls.append(choices.children.length ? choices : el("p.problem", stuck));
  const risk = payload.risk && el("p", `Risk: ${payload.risk}. ${payload.reason ?? ""}`);
  // The question's own arguments are shown: a hook may have changed those that the model gave.
  const call = el("pre", `${payload.tool} ${pretty(payload.args)}`);
  return [el("legend", shown(payload.description)), risk, call, controls];
}

function question({ payload, schema }, editor, answer) {
  const asked = [el("legend", "The agent asks"), el("p.text", { dir: "auto" }, shown(payload))];
  if (schema?.type === "boolean") {
    const yes = button("Yes", () => answer(true), ".primary");
    return [...asked, el("div.actions", yes, button("No", () => answer(false)))];
  }
  if (!schema || schema.type === "string") {
    return [...asked, editor("Your answer", "", "Answer", (text) => text)];
  }
  const form = el("details", el("summary", "The answer's schema"), el("pre", pretty(schema)));
  return [...asked, form, editor("Your answer, as JSON", "", "Answer", parse)];
}
