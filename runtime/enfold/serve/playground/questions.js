// The forms for a paused run: an approval, or any other question.

import { button, el, parse, pretty, shown } from "./dom.js";

const DECISIONS = {
  approve: { label: "Approve" },
  edit: { label: "Edit", field: "Arguments, as JSON", submit: "Run with these" },
  reject: { label: "Reject", field: "Reason (optional)", submit: "Reject the call" },
  respond: { label: "Respond", field: "What the tool should answer", submit: "Send as the result" },
};

export const isApproval = ({ payload }) =>
  payload?.type === "approval" && Array.isArray(payload.allowed_decisions);

/** `answer(value)` resumes the run. */
export function questionForm(interrupt, answer) {
  const form = el("fieldset.question", { tabIndex: -1 });
  const problem = el("p.problem", { role: "alert" }, interrupt.error);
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
  form.append(...parts(interrupt, editor, answer).filter(Boolean), problem);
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
