// The page around a conversation. The address says which thread is open.

import { call, storageKey, threadPath } from "./api.js";
import { Conversation } from "./conversation.js";
import { $, button, cached, el, isComposing, newId, pretty, setChildren } from "./dom.js";
import { FunctionCalls } from "./function.js";
import { ThreadList } from "./threads.js";
import { drawRun } from "./waterfall.js";

// A thread that is left goes on being followed, for its waterfall. But a browser has only six
// connections to a server.
const BACKGROUND_STREAMS = 2;
const newThreadKey = storageKey("new");
const conversations = new Map();
const fileButtons = new WeakMap();
let about, list, current;
let isAtEnd = true;

function showView(view) {
  document.body.dataset.view = view;
  for (const tab of $("views").children) tab.ariaPressed = String(tab.dataset.view === view);
}

function draw() {
  const { draft } = current;
  if ($("input").value !== draft.text) $("input").value = draft.text;
  setChildren($("attached"), draft.files.map((file) => cached(fileButtons, file, () => fileButton(file))));
  setChildren($("log"), current.nodes);
  $("log").ariaBusy = String(current.isBusy);
  $("stop").hidden = !current.turn;
  $("send").disabled = !current.takesMessage;
  if (!about.chat) return;
  $("input").placeholder = current.isPaused ? "Answer above to go on" : "Send a message";
  drawRun(current.run);
}

function fileButton(file) {
  const remove = () => {
    current.draft.set({ files: current.draft.files.filter((other) => other !== file) });
    draw();
  };
  return Object.assign(button(`${file.name} ×`, remove), { ariaLabel: `Remove ${file.name}` });
}

function changed(conversation, { showsRun } = {}) {
  const { id, thread, turn, isNew, firstMessage } = conversation;
  if (!isNew && sessionStorage.getItem(newThreadKey) === id) {
    sessionStorage.removeItem(newThreadKey);
    if (conversation === current) history.replaceState(null, "", `#${id}`);
  }
  if (thread) list.note({ ...thread, turn });
  else if (turn) list.note({ id, turn, updated_at: Date.now() / 1000, metadata: {}, messages: [firstMessage] });
  else if (thread === null) list.forget(id);
  if (conversation === current) draw();
  if (showsRun) {
    showView("run");
    $("run-pane").focus();
  }
}

function addressedId() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1);
  }
}

function openAddress() {
  const isNew = !addressedId();
  // The new thread keeps its id until it exists, and with that its draft.
  if (isNew && !sessionStorage.getItem(newThreadKey)) sessionStorage.setItem(newThreadKey, newId());
  const id = addressedId() || sessionStorage.getItem(newThreadKey);
  if (current) current.isOpen = false;
  current = cached(conversations, id, () => {
    const conversation = new Conversation(id, { isNew, changed: (what) => changed(conversation, what) });
    return conversation;
  });
  current.isOpen = isAtEnd = true;
  const followed = [...conversations.values()].filter((one) => one !== current && one.isStreaming && one.turn);
  followed.slice(0, -BACKGROUND_STREAMS).forEach((one) => one.release());
  showView("chat");
  draw();
  list.draw(id);
  $("input").focus();
  current.refresh();
}

async function deleteThread(id, title) {
  if (!confirm(`Delete “${title}”? This cannot be undone.`)) return;
  try {
    await call("DELETE", threadPath(id));
  } catch (error) {
    if (error.status !== 404) return current.report(error);
  }
  conversations.get(id)?.release();
  conversations.get(id)?.draft.take();
  conversations.delete(id);
  list.forget(id);
  if (id !== current.id) return $("new-thread").focus();
  history.replaceState(null, "", location.pathname);
  openAddress();
}

function send(event) {
  event.preventDefault();
  if (!current.takesMessage || current.draft.isEmpty) return;
  isAtEnd = true;
  current.send();
  $("input").focus();
}

async function attach(files) {
  const conversation = current;
  for (const file of files) {
    try {
      await conversation.draft.attach(file, about.max_body_bytes);
    } catch (error) {
      conversation.report(error);
    }
  }
  draw();
}

function takeFiles(event) {
  const { files } = event.clipboardData ?? event.dataTransfer;
  // Office programs copy a picture of the text along with it.
  if (!files.length || event.clipboardData?.getData("text/plain")) return;
  event.preventDefault();
  attach([...files]);
}

function startChat() {
  list = new ThreadList({ listing: about.listing, remove: deleteThread });
  $("new-thread").onclick = () => (location.hash ? (location.hash = "") : openAddress());
  $("threads-pane").onclick = ({ target }) => target.closest("a") && showView("chat");
  $("attach").onclick = () => $("files").click();
  $("files").onchange = () => {
    attach([...$("files").files]);
    $("files").value = "";
  };
  $("input").onpaste = document.ondrop = takeFiles;
  document.ondragover = (event) => event.dataTransfer.types.includes("Files") && event.preventDefault();
  window.onhashchange = openAddress;
  window.onfocus = document.onvisibilitychange = () => {
    if (document.hidden) return;
    current.refresh();
    list.load();
  };
  openAddress();
  list.load();
}

async function startFunction() {
  document.body.classList.add("function");
  $("input").placeholder = "The input, as JSON";
  current = new FunctionCalls(draw);
  draw();
  $("input").focus();
  const schema = el("pre", pretty(await call("GET", "input_schema")));
  $("welcome").replaceChildren(el("h2", "Call the function"), el("p", "Its input's schema:"), schema);
}

async function start() {
  about = await call("GET", "playground/about");
  $("name").textContent = about.name;
  document.title = `${about.name} · enfold playground`;
  $("input").disabled = false;
  $("input").oninput = () => current.draft.set({ text: $("input").value });
  $("input").onkeydown = (event) => {
    if (event.key === "Enter" && !event.shiftKey && !isComposing(event)) send(event);
  };
  $("composer").onsubmit = send;
  $("stop").onclick = () => current.stop();
  document.onkeydown = (event) => {
    if (event.key === "Escape" && !isComposing(event) && !$("login").open) current.stop();
  };
  await (about.chat ? startChat() : startFunction());
}

// The pane follows new content, unless the reader has scrolled up.
const pane = $("scroller");
let lastTop = 0;
pane.onscroll = () => {
  const isNearEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40;
  isAtEnd = isNearEnd || (isAtEnd && pane.scrollTop >= lastTop);
  lastTop = pane.scrollTop;
};
const follower = new ResizeObserver(() => isAtEnd && (pane.scrollTop = pane.scrollHeight));
follower.observe($("log"));
follower.observe(pane);

$("views").onclick = ({ target }) => target.dataset.view && showView(target.dataset.view);
start().catch((error) => $("welcome").replaceChildren(el("p.problem", { role: "alert" }, error.message)));
