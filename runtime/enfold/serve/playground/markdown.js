// A reply's Markdown. The server parses it into a tree, so that no string ever becomes markup here.

import { call } from "./api.js";
import { el } from "./dom.js";

const MAX_CHARACTERS = 100_000; // in one request
const PAUSE_MS = 100; // between requests, while a reply streams
const stale = new Set();
let isRendering = false;

/** Text that may grow. It is shown as it is until the server has parsed it, or if that fails. */
export class Prose {
  node = el("div.ai.prose.plain", { dir: "auto" });
  text = "";

  append(piece) {
    this.text += piece;
    if (this.node.classList.contains("plain")) this.node.append(piece);
    stale.add(this);
    if (!isRendering) renderStale();
    return this;
  }

  show(tree) {
    this.node.classList.toggle("plain", !tree);
    this.node.replaceChildren(...(tree ? tree.map(build) : [this.text]));
  }
}

function build(node) {
  return typeof node === "string" ? node : el(node.tag, node.properties, ...node.children.map(build));
}

async function renderStale() {
  isRendering = true;
  await null; // The other replies of a history join this request.
  while (stale.size) {
    const batch = [];
    let room = MAX_CHARACTERS;
    for (const prose of stale) {
      if (prose.text.length > MAX_CHARACTERS) prose.show(null);
      else if ((room -= prose.text.length) >= 0) batch.push(prose);
      else break;
      stale.delete(prose);
    }
    const body = { texts: batch.map((prose) => prose.text.toWellFormed()) };
    const trees = batch.length ? await call("POST", "playground/markdown", { body }).catch(() => []) : [];
    batch.forEach((prose, index) => prose.show(trees[index]));
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  }
  isRendering = false;
}
