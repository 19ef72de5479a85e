// Every element is made here. A string always becomes a text node, never markup.

export const $ = (id) => document.getElementById(id);

/** `el("p.note", {title: "..."}, "text", child)`. The properties are optional. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

export const button = (label, onclick, style = "") =>
  el(`button${style}`, { type: "button", onclick }, label);

/** Gives `parent` these children. One that stays is not moved, so it keeps its focus and selection. */
export function setChildren(parent, children) {
  const wanted = new Set(children.filter(Boolean));
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of wanted) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** What `map` has under `key`, which `make()` gives the first time. */
export function cached(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Whether an input method has taken the key. Safari tells only by the code. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** JSON to read. Characters that are invisible, or that reorder text, are spelt out. */
export function pretty(value, indent = 2) {
  const spell = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const text = JSON.stringify(value, null, indent) ?? "null";
  return text.replace(/\p{Cf}/gu, (mark) => mark.split("").map(spell).join(""));
}

export const shown = (value) => (typeof value === "string" ? value : pretty(value));

/** Parses JSON without rounding a long integer, such as an id in a call that awaits approval. */
export function parse(text) {
  return JSON.parse(text, (key, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context && JSON.rawJSON
      ? JSON.rawJSON(context.source)
      : value,
  );
}

/** Compact JSON is laid out on lines. Any other text stays as it is. */
export function laidOut(text) {
  try {
    const exact = (key, value, { source }) => (source ? JSON.rawJSON(source) : value);
    const value = JSON.parse(text, exact);
    return JSON.stringify(value) === text ? pretty(value) : text;
  } catch {
    return text;
  }
}

export function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  if (seconds >= 0.001) return `${(seconds * 1e3).toFixed(seconds >= 0.1 ? 0 : 1)} ms`;
  return `${Math.round(seconds * 1e6)} µs`;
}

/** Tells screen readers. */
export function announce(text) {
  $("status").textContent = text;
}
