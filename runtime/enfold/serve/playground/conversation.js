// A view of one thread. It reads the thread, follows its turn if one is running, and reads it again.

import { call, events, readThread, threadPath } from "./api.js";
import { announce, button, duration, el, newId } from "./dom.js";
import { Draft } from "./draft.js";
import { Questions } from "./questions.js";
import { Transcript } from "./transcript.js";
import { isProfile } from "./waterfall.js";

const RETRY_MS = 1000;
const POLL_MS = 2000;
const EMPTY = { messages: [], answers: [], interrupts: [] };
const SEE_LOG = "The server's log has the error, under enfold.serve.";

export class Conversation {
  thread; // as last read; null if the server has none
  turn = null; // the id of the one that is running
  run = null; // the figures and the waterfall to show
  firstMessage = null; // which names a new thread until that has been read
  isOpen = false;
  isStreaming = false;
  #transcript = new Transcript();
  #questions = new Questions((question, value) => this.#answer(question, value));
  #notices = el("div.notices", { role: "alert" });
  nodes = [this.#transcript.node, this.#questions.node, this.#notices];
  #activity = new AbortController(); // There is one at a time, so an old read never undoes newer events.
  #timer = null;
  #sent = null; // a draft that the thread has yet to show
  #ended = null; // a run that was seen to end since the last read
  #problem = null; // why the last request or run failed
  #outage = null; // why the thread cannot be read

  /** `changed()` tells the page to draw itself. A thread that `isNew` is not expected to exist. */
  constructor(id, { isNew, changed }) {
    Object.assign(this, { id, isNew, changed, draft: new Draft(id), path: threadPath(id) });
  }

  get isBusy() {
    return this.isStreaming || this.turn !== null;
  }

  get isPaused() {
    return this.thread?.status === "paused" && !this.isBusy;
  }

  get takesMessage() {
    return (this.isNew || this.thread !== undefined) && !this.isBusy && !this.isPaused;
  }

  async refresh() {
    if (this.isStreaming) return;
    const signal = this.#begin();
    const started = performance.now();
    try {
      const thread = await readThread(this.id, signal);
      signal.throwIfAborted();
      this.#outage = null;
      this.#show(thread);
    } catch (error) {
      if (signal.aborted) return;
      this.#outage = error;
    }
    this.#draw();
    if (this.#outage || this.thread?.turn?.status === "waiting") return this.#refreshIn(RETRY_MS);
    if (this.turn && this.isOpen) return this.#follow("GET", `events?turn=${this.turn}`);
    // Another tab or a timer may change the thread. One that is slow to read is read less often.
    if (this.thread) this.#refreshIn(Math.max(POLL_MS, 20 * (performance.now() - started)));
  }

  /** Stops reading and following. The turn goes on in the server. */
  release() {
    this.#begin();
    this.isStreaming = false;
  }

  send() {
    const { message, id } = (this.#sent = this.draft.take());
    if (!this.thread) this.firstMessage = message;
    this.#transcript.add(message);
    this.#post("messages", { input: message }, { key: id });
  }

  async stop() {
    if (!this.turn) return;
    await call("POST", `${this.path}/cancel`, { body: { turn: this.turn } }).catch((error) => this.report(error));
  }

  report(error) {
    this.#problem = error;
    this.#draw();
  }

  #answer(question, value) {
    const accepted = () => {
      this.#transcript.answered(question, value);
      this.thread.interrupts = this.thread.interrupts.filter(({ id }) => id !== question.id);
    };
    this.#post("resume", { answers: { [question.id]: value } }, { accepted });
  }

  #post(route, body, options) {
    if (this.isBusy) return;
    this.#problem = null;
    announce("Running.");
    this.#follow("POST", route, { ...options, body: { ...body, stream: true } });
  }

  #begin() {
    clearTimeout(this.#timer);
    this.#activity.abort();
    this.#activity = new AbortController();
    return this.#activity.signal;
  }

  #refreshIn(delay) {
    this.#timer = setTimeout(() => this.isOpen && !document.hidden && this.refresh(), delay);
  }

  async #follow(method, route, { accepted, ...options } = {}) {
    const signal = this.#begin();
    const run = { started: method === "POST" ? performance.now() : undefined };
    this.isStreaming = true;
    this.#draw();
    try {
      for await (const event of events(method, `${this.path}/${route}`, { ...options, signal })) {
        if (event.type === "turn") {
          this.turn = run.turn = event.id;
          this.run = this.#problem = this.#outage = null;
          this.isNew = false;
          this.#draw();
        } else if (accepted && event.type !== "error") {
          accepted(); // Only now, because an answer that comes too late is refused within its turn.
          accepted = null;
          this.#draw();
        }
        if (event.type === "progress" && isProfile(event.data)) run.profile = event.data;
        else this.#transcript.event(event);
        if (event.type === "end" || event.type === "error") this.#end(run, event);
      }
    } catch (error) {
      if (signal.aborted) return;
      if (method === "POST" && !run.turn) this.#refused(error);
      else this.#outage = error;
    }
    this.isStreaming = false;
    if (this.#ended || method === "POST") return this.refresh();
    this.#draw();
    this.#refreshIn(RETRY_MS);
  }

  /** The request may have arrived all the same, so its message keeps its id for the next try. */
  #refused(error) {
    const unconfirmed = "The server did not confirm that. Try again: it will not count twice.";
    this.#problem = error.status ? error : new Error(unconfirmed);
    if (this.#sent) this.draft.putBack(this.#sent);
    this.#sent = null;
    this.#transcript.show(this.thread ?? EMPTY);
  }

  #end(run, event) {
    const elapsed = run.started && (performance.now() - run.started) / 1000;
    this.#ended = Object.assign(run, { seconds: run.profile?.duration ?? elapsed });
    if (event.type === "error") {
      run.failure = { message: this.#explain(event, run.profile), status: event.status_code };
      this.#problem = run.failure;
    } else {
      this.#sent = null;
      run.usage = event.output.usage_metadata;
      const isPaused = event.output.response_metadata.status === "paused";
      if (this.isOpen) announce(isPaused ? "The agent is waiting for your answer." : event.output.content);
    }
  }

  /** The server keeps an exception's text to itself, but the events show which call was under way. */
  #explain({ status_code: status, message }, profile) {
    if (status < 500) return message;
    if (status > 500) return `${message} ${SEE_LOG}`;
    const running = this.#transcript.running;
    const raised = ({ call }) => profile?.spans.some((span) => span.name === call.name && span.status === "error");
    const suspects = running.some(raised) ? running.filter(raised) : running;
    for (const card of suspects) card.activity = "failed";
    const names = [...new Set(suspects.map(({ call }) => call.name))].join(" or ");
    return `${names ? `The call to ${names}` : "The run"} failed. ${SEE_LOG}`;
  }

  #show(thread) {
    const ended = this.#ended;
    if (thread?.turn && thread.turn.id === ended?.turn) thread.turn = null;
    const hasChanged = thread?.updated_at !== this.thread?.updated_at;
    this.thread = thread;
    this.turn = thread?.turn?.id ?? null;
    this.isNew &&= !thread;
    this.#ended = null;
    this.#settleDrafts();
    this.#transcript.show(thread ?? EMPTY);
    if (ended) {
      this.run = ended;
      if (thread?.status === "cancelled") this.#problem = null;
      if (ended.seconds !== undefined) this.#transcript.note(this.#footer(ended));
    } else if (hasChanged) {
      this.run = thread && !thread.turn ? { usage: thread.usage } : null;
      // A conflict stays on show, because this change is what it was about.
      if (this.#problem?.status !== 409) this.#problem = null;
      this.#transcript.withdraw();
    }
  }

  /** The thread says whether a message has arrived: it is then in the history or in the box, not both. */
  #settleDrafts() {
    const has = ({ id }) => this.thread?.messages.some((message) => message.id === id);
    if (has(this.draft)) this.draft.take();
    if (!this.#sent || (this.turn && !has(this.#sent))) return;
    // Its old id would only get the failure of its turn again.
    if (!has(this.#sent)) this.draft.putBack({ ...this.#sent, id: newId() });
    this.#sent = null;
  }

  #footer(run) {
    const tokens = run.usage && `${run.usage.total_tokens.toLocaleString()} tokens`;
    const open = () => {
      this.run = run;
      this.changed({ showsRun: true });
    };
    const label = [duration(run.seconds), tokens].filter(Boolean).join(" · ");
    return Object.assign(button(label, open, ".quiet.footer"), { title: "Show this run" });
  }

  #draw() {
    this.#questions.show(this.thread?.interrupts ?? [], this.isBusy);
    const status = this.isBusy ? null : this.thread?.status;
    const halted = { cancelled: "Stopped.", unfinished: "The last run did not finish." }[status];
    const isMissing = this.thread === null && !this.isNew && !this.isBusy && !this.#problem;
    const goOn = halted && button("Continue", () => this.#post("resume", {}), ".quiet");
    const notices = [
      this.#problem && el("p.notice.problem", this.#problem.message, goOn),
      !this.#problem && halted && el("p.notice", halted, goOn),
      isMissing && el("p.notice", "This thread was not found. A message starts it anew."),
      this.#outage && el("p.notice", `${this.#outage.message} Reconnecting…`),
    ].filter(Boolean);
    if (notices.map((node) => node.textContent).join("") !== this.#notices.textContent) {
      this.#notices.replaceChildren(...notices);
    }
    this.changed();
  }
}
