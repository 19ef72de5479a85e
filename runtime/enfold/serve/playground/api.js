// Calls to the routes, which stand one level above the playground.

import { $, parse } from "./dom.js";

export const base = new URL("..", location.href);
const tokenKey = `enfold.token:${base.pathname}`;

async function request(method, path, body, signal) {
  for (;;) {
    const token = sessionStorage.getItem(tokenKey);
    const headers = { "content-type": "application/json" };
    if (token) headers.authorization = `Bearer ${token}`;
    const options = { method, headers, signal, body: JSON.stringify(body) };
    const response = await fetch(new URL(path, base), options);
    if (response.ok) return response;
    if (response.status !== 401) {
      const problem = await response.json().catch(() => ({}));
      const detail = typeof problem.detail === "string" && problem.detail;
      const message = problem.message || detail || `The server answered ${response.status}.`;
      throw Object.assign(new Error(message), { status: response.status });
    }
    await logIn(token);
  }
}

let login = null;

function logIn(refused) {
  login ??= new Promise((resolve) => {
    const dialog = $("login");
    $("login-hint").textContent = refused
      ? "That token was refused. Try another."
      : "It is kept until you close this tab.";
    dialog.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(tokenKey, $("token").value);
      dialog.close();
    };
    dialog.onclose = () => {
      login = null;
      $("token").value = "";
      resolve();
    };
    dialog.showModal();
  });
  return login;
}

export async function call(method, path, body, signal) {
  return parse(await (await request(method, path, body, signal)).text());
}

export const threadPath = (id) => `threads/${encodeURIComponent(id)}`;

/** A run's events, up to and with `end`. A failure, or a stream that is cut short, throws. */
export async function* events(path, body, signal) {
  const response = await request("POST", path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done; ) {
    const frames = (pending + read.value).split("\n\n");
    pending = frames.pop();
    for (const frame of frames.filter((one) => one.startsWith("event: "))) {
      const data = parse(frame.slice(frame.indexOf("\ndata: ") + "\ndata: ".length));
      if (frame.startsWith("event: error\n")) throw new Error(data.message);
      yield data;
      if (data.type === "end") return;
    }
  }
  throw new Error("The connection closed before the run had ended.");
}
