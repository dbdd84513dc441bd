// The cards on which waiting calls are approved, denied or given a result.

import { button, byId, element } from "./dom.js";
import { argumentList, editableJson, markInvisible } from "./invisible.js";
import { parseJson } from "./json.js";

export const NEEDS = {
  approval: "needs your approval",
  result: "needs a result from you",
  outcome: "started, and its outcome is unknown",
};

const cards = new Map();

/** Shows a card for each pending call. One that is already there keeps what was typed into it. */
export function drawDecisions(pending, decide) {
  for (const [id, card] of cards) {
    if (pending.has(id)) continue;
    // The focus does not go to the next card, where a second key press would approve it unread.
    if (card.contains(document.activeElement)) byId("scroller").focus({ preventScroll: true });
    card.remove();
    cards.delete(id);
  }
  for (const [id, call] of pending) {
    if (cards.has(id)) continue;
    cards.set(id, decisionCard(call, (decision) => decide({ call: id, ...decision })));
    byId("waiting").append(cards.get(id));
  }
}

function decisionCard(call, decide) {
  const heading = element("h2", {}, element("code.name", {}, markInvisible(call.name)), ` ${NEEDS[call.wait]}`);
  const form = element("form", { onsubmit: (event) => event.preventDefault() });
  const problem = element("p.problem", { role: "alert" });
  const card = element("section.decision", { ariaLabel: "Waiting call" }, heading);
  if (call.subagent) {
    const asker = call.caller ? `the sub-agent ${call.caller}` : "a sub-agent";
    card.append(element("p.note", {}, markInvisible(`Asked for by ${asker}`)));
  }
  card.append(argumentList(call.arguments), form, problem);

  /** Returns a button that sends what `decision` returns, or shows why that cannot be done. */
  function sender(label, decision, classes = "button.primary") {
    async function send(click) {
      // The second half of a double click may land on the next card, which has moved up.
      if (card.ariaBusy === "true" || click.detail > 1) return;
      card.ariaBusy = "true";
      problem.textContent = "";
      try {
        await decide(decision());
      } catch (error) {
        problem.textContent = error.message;
      }
      card.ariaBusy = "false";
    }
    return button(label, send, classes);
  }

  function show(fields, buttons) {
    const hadFocus = card.contains(document.activeElement);
    problem.textContent = "";
    form.replaceChildren(...fields, element("div.buttons", {}, ...buttons));
    if (hadFocus) form.querySelector("textarea, input, button:last-child").focus();
  }

  function showApproval() {
    const approve = sender("Approve", () => ({ approve: true }));
    show([], [approve, button("Edit", showEditor), button("Deny", showDenial)]);
  }

  function showEditor() {
    const value = editableJson(call.arguments ?? {});
    const rows = Math.min(value.split("\n").length + 1, 14);
    const field = element("textarea.code", { value, rows, spellcheck: false, autocapitalize: "off" });
    const approve = sender("Approve with edits", () => ({ approve: true, arguments: parseArguments(field.value) }));
    show([element("label", {}, "Arguments, as JSON", field)], [approve, button("Back", showFirst)]);
  }

  function showDenial() {
    const field = element("input", { dir: "auto" });
    const deny = sender("Deny", () => ({ approve: false, reason: field.value }), "button.danger");
    deny.type = "submit"; // Enter in the field then presses it.
    show([element("label", {}, "Reason, which the model reads (optional)", field)], [deny, button("Back", showFirst)]);
  }

  function showSupply() {
    const field = element("textarea", { rows: 2, dir: "auto" });
    const buttons = [
      sender("Send result", () => ({ result: field.value })),
      sender("Send as a failure", () => ({ result: field.value, error: true }), "button"),
    ];
    // A call that has already started cannot be denied.
    if (call.wait === "result") buttons.push(button("Deny", showDenial));
    show([element("label", {}, "Result", field)], buttons);
  }

  const showFirst = call.wait === "approval" ? showApproval : showSupply;
  showFirst();
  return card;
}

function parseArguments(text) {
  if (!text.trimStart().startsWith("{")) throw new Error("The arguments must be a JSON object, in braces.");
  try {
    return parseJson(text);
  } catch (error) {
    throw new Error(`The arguments are not valid JSON. ${error.message}`);
  }
}
