// Shows text in which nothing can hide: invisible and direction-changing characters are spelled out.

import { element } from "./dom.js";

// Controls, formats, private and unassigned characters, unusual spaces and whatever draws as nothing.
const INVISIBLE = /(?![ \n\t])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/gu;
const RUN_OF_INVISIBLE = new RegExp(`((?:${INVISIBLE.source})+)`, "u");

function hex(code) {
  return code.toString(16).toUpperCase().padStart(4, "0");
}

/** Returns the text with each invisible character written as in "[U+202E]". */
export function escapeInvisible(text) {
  return text.replace(INVISIBLE, (character) => `[U+${hex(character.codePointAt(0))}]`);
}

/** Returns what `escapeInvisible` does as nodes, with each escape highlighted. */
export function markInvisible(text) {
  const fragment = new DocumentFragment();
  text.split(RUN_OF_INVISIBLE).forEach((part, index) => {
    fragment.append(index % 2 ? element("mark", { title: "Invisible characters" }, escapeInvisible(part)) : part);
  });
  return fragment;
}

/** Returns JSON to edit, with invisible characters as escapes. */
export function editableJson(value) {
  const escape = (unit) => `\\u${hex(unit.charCodeAt(0))}`;
  return JSON.stringify(value, null, 2).replace(INVISIBLE, (character) => character.split("").map(escape).join(""));
}

/** Returns all of a call's arguments, with none cut short. */
export function argumentList(values) {
  if (values === null) return element("p.faint", {}, "The arguments were not a JSON object.");
  const list = element("dl.arguments");
  for (const [name, value] of Object.entries(values)) {
    const shown =
      typeof value === "string"
        ? element("q", { dir: "auto" }, markInvisible(value))
        : markInvisible(JSON.stringify(value, null, 2));
    list.append(element("dt", {}, markInvisible(name)), element("dd", {}, shown));
  }
  return list.hasChildNodes() ? list : element("p.faint", {}, "No arguments");
}
