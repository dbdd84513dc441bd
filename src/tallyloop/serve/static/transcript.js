// Draws a conversation's items. Each has a view: a node, and a function that brings it up to date.

import { fileList, splitMessage } from "./attachments.js";
import { callView } from "./call.js";
import { button, element } from "./dom.js";
import { escapeInvisible } from "./invisible.js";
import { Prose } from "./markdown.js";
import { hostedUses, sourceItems } from "./sources.js";
import { costOf, tokensOf } from "./spending.js";

const VIEWS = { input: inputView, reply: replyView, call: callView, handoff: handoffView, ending: endingView };
const EARLY_STOPS = {
  max_tokens: "The answer reached the output limit and was cut off.",
  refusal: "The model declined to answer.",
  other: "The model stopped before it had finished.",
};

const views = new WeakMap();

/** Adds, updates or removes the nodes of items. `actions` has `retry` and `edit`. */
export function drawItems(root, items, actions) {
  for (const item of items) {
    if (item.isRemoved) {
      views.get(item)?.node.remove();
      continue;
    }
    if (!views.has(item)) {
      views.set(item, VIEWS[item.kind](item, actions));
      (views.get(item.parent)?.thread ?? root).append(views.get(item).node);
    }
    views.get(item).update?.();
  }
}

/** Returns a user's message, as both the transcript and the outbox show it. */
export function userMessage(text, files) {
  const bubble = element("p.bubble", { dir: "auto", hidden: !text }, text);
  return element("article.user", {}, element("h2.unseen", {}, "You"), fileList(files), bubble);
}

function inputView({ event }, actions) {
  const { text, files } = splitMessage(event.text);
  const node = userMessage(text, [...event.attachments, ...files]);
  if (event.steers) node.append(element("p.note", {}, "Sent during the run"));
  else node.append(button("Edit", () => actions.edit(event), "quiet.edit"));
  return { node };
}

/** Returns a function that passes on only those of an array's pieces that it has not yet seen. */
function newPieces(onText) {
  let seen = 0;
  return (pieces) => {
    if (pieces.length > seen) onText(pieces.slice(seen).join(""));
    seen = pieces.length;
  };
}

function replyView(item) {
  const prose = new Prose();
  const thought = element("p.plain", { dir: "auto" });
  const reasoning = element("details.reasoning", {}, element("summary", {}, "Reasoning"), thought);
  const calls = element("div.thread");
  const uses = element("div", { hidden: true });
  const sources = element("ol.sources", { ariaLabel: "Sources", hidden: true });
  const speaker = item.subagent ? "Sub-agent" : escapeInvisible(item.agent ?? "Assistant");
  const heading = element(item.agent ? "h2.speaker" : "h2.unseen", { dir: "auto" }, speaker);
  const node = element("article.reply", {}, heading, reasoning, uses, prose.node, sources, calls);
  const addText = newPieces((text) => prose.append(text));
  const addThought = newPieces((text) => thought.append(text));
  const addArguments = new Map();

  function updateDraft() {
    addText(item.text);
    addThought(item.thinking);
    for (const call of item.calls.values()) {
      if (!addArguments.has(call)) {
        const written = element("pre");
        calls.append(element("div.call.writing", {}, element("code.name", {}, escapeInvisible(call.name)), written));
        addArguments.set(call, newPieces((text) => written.append(text)));
      }
      addArguments.get(call)(call.text);
    }
  }

  function update() {
    if (item.isDraft) {
      updateDraft();
    } else {
      prose.finish(item.text.join(""));
      thought.textContent = item.thinking.join("");
      calls.replaceChildren();
      uses.replaceChildren(...hostedUses(item.hostedUses));
      sources.replaceChildren(...sourceItems(item.citations));
      for (const list of [uses, sources]) list.hidden = !list.hasChildNodes();
    }
    reasoning.hidden = !thought.hasChildNodes();
    node.ariaBusy = String(item.isDraft);
  }
  return { node, update };
}

function handoffView({ agent }) {
  return { node: element("p.handoff", {}, "Passed to ", element("bdi", {}, escapeInvisible(agent))) };
}

/** Says why a run or a submission has ended, unless it ended well. */
export function reasonFor(event) {
  if (event.status === "cancelled") return "Stopped.";
  if (event.blocked) return `Blocked: ${event.error}`;
  if (event.status === "failed") return event.error || "The run failed.";
  if (event.stop === "limit") return `The run reached a limit: ${event.limit}.`;
  return EARLY_STOPS[event.stop] ?? "";
}

function endingView(item, actions) {
  const { event } = item;
  const hasFailed = event.status === "failed";
  const canGoOn = (hasFailed && !event.blocked) || event.status === "cancelled";
  const retry = button(hasFailed ? "Retry" : "Continue", actions.retry);
  const node = element(event.status === "paused" ? "div.ending.paused" : "div.ending");
  if (reasonFor(event)) {
    const reason = element("p", { dir: "auto" }, reasonFor(event));
    node.append(element(hasFailed ? "div.notice.bad" : "div.notice", {}, reason, retry));
  }
  if (event.spent?.calls > 0) {
    const soFar = event.status === "paused" ? "So far: " : "";
    const cost = element("b", {}, costOf([event.spent]));
    node.append(element("p.spent", {}, `${soFar}${tokensOf(event.spent)} · `, cost));
  }
  return { node, update: () => (retry.hidden = !(canGoOn && item.isLatest)) };
}
