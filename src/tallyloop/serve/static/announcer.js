// Tells a screen reader of whole replies and of what needs attention. Deltas would be only noise.

import { NEEDS } from "./decisions.js";
import { byId, element } from "./dom.js";
import { escapeInvisible } from "./invisible.js";
import { reasonFor } from "./transcript.js";

const MAX_CHARS = 1000;
const KEPT = 5;

export function announce(event) {
  const text = event.subagent ? "" : wordsFor(event);
  if (!text) return;
  const log = byId("announcer");
  const rest = text.length > MAX_CHARS ? "… The rest is in the conversation." : "";
  log.append(element("p", {}, text.slice(0, MAX_CHARS) + rest));
  if (log.children.length > KEPT) log.firstChild.remove();
}

function wordsFor(event) {
  switch (event.type) {
    case "reply":
      return event.text;
    case "tool_started":
      return `Running ${escapeInvisible(event.call.name)}.`;
    case "tool_waiting":
      return event.pending.map((call) => `${escapeInvisible(call.name)} ${NEEDS[call.wait]}.`).join(" ");
    case "run_stopped":
    case "submission_ended":
      return reasonFor(event);
    default:
      return "";
  }
}
