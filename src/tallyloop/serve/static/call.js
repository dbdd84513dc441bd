// The view of one tool call: its arguments, progress and result, and what its sub-agent does.

import { fileList } from "./attachments.js";
import { element } from "./dom.js";
import { argumentList, escapeInvisible } from "./invisible.js";

const PREVIEW_CHARS = 160;
const STATUSES = {
  queued: "Queued",
  running: "Running",
  waiting: "Waiting",
  paused: "Waiting",
  approved: "Approved",
  ok: "Done",
  error: "Failed",
  denied: "Denied",
  not_run: "Not run",
  unknown: "Outcome unknown",
};
const VERDICTS = { approved: "Approved", denied: "Denied", ok: "Result supplied", error: "Failure reported" };

export function callView(item) {
  const preview = element("span.preview");
  const badge = element("span.badge");
  const name = element("code.name", {}, escapeInvisible(item.call.name));
  const body = element("div.body");
  const details = element("details", {}, element("summary", {}, name, preview, badge), body);
  const bar = element("progress", { ariaLabel: "Progress" });
  const message = element("span", { dir: "auto" });
  const progress = element("p.progress", {}, bar, message);
  const thread = element("div.thread.subagent");
  const node = element("div.call", {}, details, progress, thread);
  let shownStatus = null;

  function update() {
    progress.hidden = !item.progress;
    if (item.progress) {
      const { done, total } = item.progress;
      message.textContent = item.progress.message;
      if (done !== null && total > 0) bar.value = done / total;
      else bar.removeAttribute("value");
    }
    const status = `${item.status} ${Boolean(item.result)}`;
    if (status === shownStatus) return;
    shownStatus = status;
    node.dataset.status = item.status;
    badge.textContent = STATUSES[item.status] ?? item.status;
    preview.textContent = previewOf(item.call.arguments);
    body.replaceChildren(...bodyOf(item));
  }
  return { node, thread, update };
}

function previewOf(values) {
  const pairs = Object.entries(values ?? {}).map(([name, value]) => `${name}: ${JSON.stringify(value)}`);
  return escapeInvisible(pairs.join(", ").slice(0, PREVIEW_CHARS));
}

function bodyOf({ call, decision, result }) {
  const nodes = [element("h3", {}, "Arguments"), argumentList(call.arguments)];
  if (decision) {
    const by = decision.by ? ` by ${escapeInvisible(decision.by)}` : "";
    nodes.push(element("p.note", {}, `${VERDICTS[decision.verdict] ?? decision.verdict}${by}`));
  }
  if (result) {
    const text = element("pre.result", { dir: "auto", tabIndex: 0, hidden: !result.text }, result.text);
    nodes.push(element("h3", {}, "Result"), text, fileList(result.attachments));
  }
  return nodes;
}
