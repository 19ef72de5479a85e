// The page's state: which thread is open, and whether a run is under way.

import { call, events, threadPath } from "./api.js";
import { $, announce, button, duration, el, parse, pretty } from "./dom.js";
import { ThreadList, newThreadId, readThread } from "./threads.js";
import { Transcript } from "./transcript.js";
import { drawRun, isProfile } from "./waterfall.js";

const list = new ThreadList({ open: openThread, remove: deleteThread });
let about = null;
let threadId = null;
let transcript = new Transcript();
let running = null; // its AbortController
let paused = false;

function showView(view) {
  document.body.dataset.view = view;
  for (const tab of $("views").children) tab.ariaPressed = String(tab.dataset.view === view);
}

function refresh() {
  const busy = running !== null;
  $("send").hidden = $("new-thread").disabled = busy;
  $("stop").hidden = !busy;
  $("send").disabled = paused || !about;
  $("log").ariaBusy = String(busy);
  if (about?.chat) $("input").placeholder = paused ? "Answer above to go on" : "Send a message";
  list.draw(threadId, busy);
}

/** Follows new content, unless the reader has scrolled up. */
function following(change, always = false) {
  const pane = $("scroller");
  const atEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 80;
  change();
  if (atEnd || always) pane.scrollTop = pane.scrollHeight;
}

function notice(text, { failed = false, resumable = false } = {}) {
  const go = resumable && button("Continue", () => run("resume", {}), ".quiet");
  const node = el(failed ? "p.notice.problem" : "p.notice", { role: "alert" }, text, go);
  following(() => transcript.add(node), true);
}

const report = (error) => notice(error.message, { failed: true });

function ask(interrupts) {
  paused = interrupts.length > 0;
  const answer = (id, value) => {
    transcript.answering(id);
    run("resume", { answers: { [id]: value } });
  };
  following(() => transcript.ask(interrupts, answer), paused);
  // The form takes the focus, not its first button: a stray Enter must not approve a call.
  (transcript.firstForm ?? $("input")).focus({ preventScroll: true });
}

async function openThread(id) {
  const wanted = (threadId = id ?? newThreadId());
  history.replaceState(null, "", id ? `#${encodeURIComponent(id)}` : location.pathname);
  transcript = new Transcript();
  showView("chat");
  drawRun(null);
  const thread = id && (await readThread(id).catch(report));
  if (wanted !== threadId) return;
  if (thread) {
    following(() => thread.messages.forEach((message) => transcript.message(message)), true);
    drawRun({ usage: thread.usage });
    list.note(thread);
    if (thread.status === "unfinished") notice("The last run has not finished.", { resumable: true });
  }
  ask(thread?.interrupts ?? []);
  refresh();
}

async function deleteThread(id, title) {
  if (!confirm(`Delete “${title}”? This cannot be undone.`)) return;
  try {
    await call("DELETE", threadPath(id));
  } catch (error) {
    if (error.status !== 404) return report(error);
  }
  list.forget(id);
  if (id === threadId) return openThread(null);
  refresh();
  $("new-thread").focus();
}

/** Runs `work(signal)` as the one run under way, and returns its failure, if any. */
async function busy(work) {
  running = new AbortController();
  $("log").querySelectorAll(".notice").forEach((node) => node.remove());
  following(refresh); // which adds the dot below the last message
  announce("Running.");
  try {
    return void (await work(running.signal));
  } catch (error) {
    return error;
  }
}

async function run(route, body) {
  history.replaceState(null, "", `#${encodeURIComponent(threadId)}`);
  const started = performance.now();
  const summary = {};
  let output;
  const failure = await busy(async (signal) => {
    for await (const event of events(`${threadPath(threadId)}/${route}`, body, signal)) {
      if (event.type === "progress" && isProfile(event.data)) summary.profile = event.data;
      else following(() => transcript.event(event));
      output = event.output;
    }
  });
  summary.seconds = summary.profile?.duration ?? (performance.now() - started) / 1000;
  const stopped = failure?.name === "AbortError";
  if (stopped) await call("POST", `${threadPath(threadId)}/cancel`).catch(() => {});
  const thread = await readThread(threadId).catch(() => null);
  if (thread) list.note(thread);
  if (failure) transcript.interrupted();
  running = null;
  ask(thread?.interrupts ?? output?.additional_kwargs.interrupts ?? []);
  if (failure) {
    const resumable = thread?.status === "unfinished";
    notice(stopped ? "Stopped." : failure.message, { failed: !stopped, resumable });
  } else {
    following(() => transcript.add(footer({ ...summary, usage: output.usage_metadata })));
    announce(paused ? "The agent is waiting for your answer." : output.content);
  }
  refresh();
  return failure;
}

function footer(summary) {
  const { input_tokens, output_tokens } = summary.usage;
  const tokens = (input_tokens + output_tokens).toLocaleString();
  const label = `${duration(summary.seconds)} · ${tokens} tokens`;
  const open = () => {
    drawRun(summary);
    showView("run");
    $("run-pane").focus();
  };
  drawRun(summary);
  return Object.assign(button(label, open, ".quiet.footer"), { title: "Show this run" });
}

async function invoke(text) {
  const failure = await busy(async (signal) => {
    const { output } = await call("POST", "invoke", { input: parse(text) }, signal);
    following(() => transcript.add(el("pre.output", pretty(output))), true);
  });
  running = null;
  if (failure) notice(failure.name === "AbortError" ? "Stopped." : failure.message, { failed: true });
  refresh();
  return failure;
}

async function send(event) {
  event.preventDefault();
  const text = $("input").value;
  if (!about || running || paused || !text.trim()) return;
  $("input").value = "";
  let bubble;
  following(() => (bubble = transcript.say("human", text)), true);
  const failure = await (about.chat ? run("messages", { input: text }) : invoke(text));
  // A message that was refused, or never arrived, goes back into the box.
  const lost = failure?.status || ["SyntaxError", "TypeError"].includes(failure?.name);
  if (lost && !$("input").value) {
    $("input").value = text;
    bubble.remove();
  }
}

async function start() {
  about = await call("GET", "playground/about");
  $("name").textContent = about.name;
  document.title = `${about.name} · enfold playground`;
  if (about.chat) {
    await openThread(decodeURIComponent(location.hash.slice(1)) || null);
    await list.load(about.listing);
  } else {
    document.body.classList.add("function");
    $("input").placeholder = "The input, as JSON";
    const schema = el("pre", pretty(await call("GET", "input_schema")));
    $("welcome").replaceChildren(el("h2", "Call the function"), el("p", "Its input's schema:"), schema);
    $("input").focus();
  }
  refresh();
}

$("composer").onsubmit = send;
$("stop").onclick = () => running?.abort();
$("new-thread").onclick = () => openThread(null);
$("views").onclick = ({ target }) => target.dataset.view && showView(target.dataset.view);
$("input").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !$("login").open) running?.abort();
};
refresh();
start().catch(report);
