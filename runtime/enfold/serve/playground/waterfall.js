// The run's pane: time, tokens, and the waterfall that a `Profiler` sends.

import { $, duration, el } from "./dom.js";

const STYLES = { hook: "hook", model: "model", tool: "tool-call" };

export const isProfile = (data) => data?.type === "profile" && Array.isArray(data.spans);

let drawn;

/** `run` has the `usage`. It has `seconds`, and maybe a `profile`, if this page saw it happen. */
export function drawRun(run) {
  if (run === drawn) return;
  drawn = run;
  const note = (text) => el("p.empty", text);
  if (!run) return $("run").replaceChildren(note("A run's time and tokens will appear here."));
  const { seconds, usage, profile } = run;
  const figure = (name, value) => el("div", el("dt", name), el("dd", value));
  const figures = el(
    "dl.figures",
    figure("Time", seconds === undefined ? "–" : duration(seconds)),
    figure("Input tokens", usage?.input_tokens.toLocaleString() ?? "–"),
    figure("Output tokens", usage?.output_tokens.toLocaleString() ?? "–"),
  );
  let missing = "For a waterfall, add Profiler() to the agent's middleware.";
  if (run.failure) missing = "This run ended without sending its timings.";
  if (seconds === undefined) missing = "Timings are not stored. The next run's will appear here.";
  $("run").replaceChildren(figures, ...(profile ? waterfall(profile) : [note(missing)]));
}

function waterfall({ spans, duration: total, dropped }) {
  const children = new Map([[null, []], ...spans.map((span) => [span.id, []])]);
  for (const span of spans) (children.get(span.parent) ?? children.get(null)).push(span);
  const rows = (parent, depth) =>
    children
      .get(parent)
      .flatMap((span) => [row(span, children.get(span.id), depth, total), ...rows(span.id, depth + 1)]);
  const titles = ["Step", "Timeline", "Own time"].map((name) => el("th", { scope: "col" }, name));
  const table = el("table.waterfall", el("thead", el("tr", ...titles)), el("tbody", ...rows(null, 0)));
  const key = el(
    "p.key",
    el("span.hook", "Middleware"),
    el("span.model", "Model"),
    el("span.tool-call", "Tool"),
    el("span.inside", "Waiting for inner layers"),
  );
  return [table, key, ...(dropped ? [el("p.empty", `${dropped} more steps were not recorded.`)] : [])];
}

/** A faint bar for the whole span, solid wherever none of its children is running. */
function row(span, children, depth, total) {
  const bar = (kind, from, to) => {
    const node = el(`span.${kind}`);
    node.style.left = `${(100 * from) / total}%`;
    node.style.width = `${(100 * (to - from)) / total}%`;
    return node;
  };
  const end = span.start + span.duration;
  const track = el("div.track", bar("whole", span.start, end));
  let from = span.start;
  for (const child of [...children, { start: end, duration: 0 }]) {
    if (child.start - from > total / 500 || !children.length) track.append(bar("own", from, child.start));
    from = Math.max(from, child.start + child.duration);
  }
  const dot = span.kind === "hook" ? span.name.lastIndexOf(".") : -1;
  const [name, hook] = dot < 0 ? [span.name, ""] : [span.name.slice(0, dot), span.name.slice(dot + 1)];
  const detail = span.status === "ok" ? hook : span.status;
  const label = el("th", { scope: "row" }, name, detail && el("small", detail));
  label.style.setProperty("--depth", depth);
  const title = `${span.name}: ${duration(span.duration)} in all, ${duration(span.own)} its own`;
  const style = `${STYLES[span.kind] ?? "other"}${span.status === "error" ? ".failed" : ""}`;
  return el(`tr.${style}`, { title }, label, el("td", track), el("td", duration(span.own)));
}
