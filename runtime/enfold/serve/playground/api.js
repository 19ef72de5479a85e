// Calls to the routes, which stand one level above the playground.

import { $, parse } from "./dom.js";

export const base = new URL("..", location.href);
export const storageKey = (name) => `enfold.${name}:${base.pathname}`;
const tokenKey = storageKey("token");

/** An error has a `status` only if the server has answered. */
const refusal = (message, status) => Object.assign(new Error(message), { status });

function unreachable(error) {
  throw error?.name === "AbortError" ? error : new Error("The server cannot be reached.");
}

async function request(method, path, { body, signal, key } = {}) {
  for (;;) {
    const token = sessionStorage.getItem(tokenKey);
    const headers = { "content-type": "application/json" };
    if (token) headers.authorization = `Bearer ${token}`;
    if (key) headers["idempotency-key"] = key;
    const options = { method, headers, signal, body: JSON.stringify(body) };
    const response = await fetch(new URL(path, base), options).catch(unreachable);
    if (response.ok) return response;
    if (response.status !== 401) {
      const problem = await response.json().catch(() => ({}));
      const detail = typeof problem.detail === "string" && problem.detail;
      throw refusal(problem.message || detail || `The server answered ${response.status}.`, response.status);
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

export async function call(method, path, options) {
  const response = await request(method, path, options);
  return parse(await response.text().catch(unreachable));
}

export const threadPath = (id) => `threads/${encodeURIComponent(id)}`;

/** The thread, or null if there is none. */
export async function readThread(id, signal) {
  if (/^\.\.?$|\//.test(id)) return null; // Such an id would name another route.
  try {
    return await call("GET", threadPath(id), { signal });
  } catch (error) {
    if (error.status === 404 || error.status === 422) return null;
    throw error;
  }
}

/** A turn's events, up to its `end` or `error`. A refusal throws, as does a stream that is cut short. */
export async function* events(method, path, options) {
  const response = await request(method, path, options);
  if (response.status === 204) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read().catch(unreachable)).done; ) {
    const frames = (pending + read.value).split("\n\n");
    pending = frames.pop();
    for (const frame of frames) {
      const field = (name) => frame.split("\n").find((line) => line.startsWith(name))?.slice(name.length);
      const type = field("event: ");
      if (!type) continue;
      const data = parse(field("data: "));
      // An error without an id has ended no turn.
      if (type === "error" && !field("id: ")) throw refusal(data.message, data.status_code);
      yield { ...data, type };
      if (type === "end" || type === "error") return;
    }
  }
  unreachable();
}
