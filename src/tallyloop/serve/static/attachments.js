// Reads the files that a user attaches, and shows those of messages and results.
// A file is `{name, media_type, data}`, with its data in base 64, as the server takes it.

import { element } from "./dom.js";
import { escapeInvisible } from "./invisible.js";

// The server has its own limits, which are lower by default. This one spares the browser.
const MAX_FILE_MEGABYTES = 32;
// An SVG is not among these, since it is a document that can hold scripts. It goes as text.
const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const PDF_TYPE = "application/pdf";
const UTF16_BY_MARK = { "255,254": "utf-16le", "254,255": "utf-16be" };
// The server adds a text file to its message's text, under this heading.
const FILE_HEADING = /\n\nAttached file ?([^\n]{0,200}):\n/;

/** Returns a browser's `File` as an attachment, or throws an error that says why it cannot be one. */
export async function readFile(file) {
  const name = escapeInvisible(file.name);
  if (file.size === 0) throw new Error(`${name} is empty.`);
  if (file.size > MAX_FILE_MEGABYTES * 2 ** 20) throw new Error(`${name} is larger than ${MAX_FILE_MEGABYTES} MB.`);
  const type = IMAGE_TYPES.includes(file.type) ? file.type : typeOf(new Uint8Array(await file.arrayBuffer()), file.type);
  if (!type) throw new Error(`${name} is not an image (PNG, JPEG, GIF or WebP), a PDF, or text in UTF-8 or UTF-16.`);
  return { name: file.name, media_type: type, data: await base64Of(file) };
}

/** Browsers know no type for most source files, so the content decides. Returns null for any other file. */
function typeOf(bytes, statedType) {
  if (statedType === PDF_TYPE || String.fromCharCode(...bytes.subarray(0, 5)) === "%PDF-") return PDF_TYPE;
  const encoding = UTF16_BY_MARK[bytes.subarray(0, 2).join()] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes).includes("\0") ? null : "text/plain";
  } catch {
    return null;
  }
}

function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** Returns what the user wrote in a stored message, and the text files that follow it. */
export function splitMessage(stored) {
  const [text, ...rest] = stored.split(FILE_HEADING);
  const files = [];
  for (let index = 0; index < rest.length; index += 2) {
    files.push({ name: rest[index] || "A file", content: rest[index + 1] });
  }
  return { text, files };
}

export function fileItem({ name, media_type: type, data, content }) {
  if (content !== undefined) {
    const summary = element("summary", {}, element("bdi", {}, escapeInvisible(name)));
    const text = element("pre.result", { dir: "auto", tabIndex: 0 }, content);
    return element("li.file", {}, element("details", {}, summary, text));
  }
  if (!IMAGE_TYPES.includes(type)) return element("li.file", {}, element("bdi", {}, escapeInvisible(name ?? type)));
  return element("li.picture", {}, element("img", { src: `data:${type};base64,${data}`, alt: name ?? "An image" }));
}

export function fileList(files) {
  return element("ul.files", {}, ...files.map(fileItem));
}
