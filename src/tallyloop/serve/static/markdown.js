// Shows Markdown that may still be growing. The server renders it, and this decides what to send.
//
// Blocks that can no longer change are rendered once. Only the last block is sent again, and once
// that is long, only when it has grown by a share of its length, so the work stays linear.

import { request, sleep, withRetries } from "./api.js";
import { element } from "./dom.js";

// These two are the server's limits for one request.
const MAX_CHARS = 100_000;
const MAX_TEXTS = 200;
const PAUSE_MS = 60;
const LONG_BLOCK_CHARS = 1000;
const LONG_BLOCK_GROWTH = 1.125;

// The Content-Security-Policy lets no other code turn a string into markup.
const policy = globalThis.trustedTypes?.createPolicy("markdown", { createHTML: (html) => html });

function parse(html) {
  const template = element("template", { innerHTML: policy?.createHTML(html) ?? html });
  for (const block of template.content.querySelectorAll("pre, table")) block.tabIndex = 0; // They scroll.
  return [...template.content.children];
}

export class Prose {
  node = element("div.prose");

  #settled = ""; // The source of the blocks that are rendered for good.
  #open = ""; // The source after that.
  #openNodes = [];
  #renderedLength = 0; // How much of `#open` those nodes were rendered from.
  #isWhole = false;
  #version = 0;

  append(text) {
    this.#open += text;
    if (this.#renderedLength > LONG_BLOCK_CHARS) this.#appendPlain(text);
    if (this.#renderedLength <= LONG_BLOCK_CHARS || this.#hasOutgrown()) schedule(this);
  }

  /** Shows the whole text, which need not be the sum of what was appended. */
  finish(text) {
    const isContinued = text.startsWith(this.#settled);
    if (!isContinued) this.#settled = "";
    this.#open = text.slice(this.#settled.length);
    this.#isWhole = true;
    this.#version += 1;
    if (!isContinued || !this.node.hasChildNodes()) {
      // The text can be read as it is until the server answers.
      this.#openNodes = text ? [element("p.plain", { dir: "auto" }, text)] : [];
      this.node.replaceChildren(...this.#openNodes);
    }
    if (text || this.#openNodes.length > 0) schedule(this);
  }

  /** Returns what to ask the server for, and the functions that show its answer or its refusal. */
  nextJob() {
    const version = this.#version;
    // A cut must not fall inside a surrogate pair.
    const text = this.#open.slice(0, MAX_CHARS).replace(/[\ud800-\udbff]$/, "");
    const whole = this.#isWhole && this.#open.length <= MAX_CHARS;
    const show = (rendered) => version === this.#version && this.#show(text, whole, rendered);
    const showPlain = () => this.#replaceOpen([element("p.plain", { dir: "auto" }, this.#open)]);
    return { text, whole, show, showPlain };
  }

  #show(text, whole, { settled, open, open_length: openLength }) {
    if (openLength === text.length && text.length >= MAX_CHARS - 1) {
      // One block fills a request. It is closed here, so that the next request can move on.
      [settled, open, openLength] = [open, "", 0];
    }
    const settledNodes = parse(settled);
    this.#replaceOpen([...settledNodes, ...parse(open)]);
    this.#openNodes = this.#openNodes.slice(settledNodes.length);
    this.#settled += text.slice(0, text.length - openLength);
    this.#open = this.#open.slice(text.length - openLength);
    this.#renderedLength = openLength;
    const unrendered = this.#open.slice(openLength);
    if (openLength > LONG_BLOCK_CHARS) this.#appendPlain(unrendered);
    if (this.#isWhole ? !whole : this.#hasOutgrown()) schedule(this);
  }

  #hasOutgrown() {
    const growth = this.#renderedLength > LONG_BLOCK_CHARS ? LONG_BLOCK_GROWTH : 1;
    return this.#open.length > this.#renderedLength * growth;
  }

  /** Nodes that would come out the same are kept, and with them the reader's selection. */
  #replaceOpen(nodes) {
    let same = 0;
    while (same < nodes.length && nodes[same].isEqualNode(this.#openNodes[same] ?? null)) same += 1;
    for (const node of this.#openNodes.slice(same)) node.remove();
    for (const node of nodes.slice(same)) this.node.append(node);
    this.#openNodes = [...this.#openNodes.slice(0, same), ...nodes.slice(same)];
  }

  #appendPlain(text) {
    let last = this.#openNodes.at(-1);
    while (last?.lastElementChild?.matches("pre > code, ul, ol, li, p")) last = last.lastElementChild;
    if (!last || !text) return;
    if (!last.lastChild?.matches?.("span.plain")) last.append(element("span.plain"));
    last.lastChild.append(text);
  }
}

const due = new Set();
let isRendering = false;

function schedule(prose) {
  due.add(prose);
  if (!isRendering) renderAll();
}

/** Keeps one request under way at a time, with as many texts as fit in it. */
async function renderAll() {
  isRendering = true;
  await sleep(0); // Lets the rest of this frame's texts join the request.
  while (due.size > 0) {
    const jobs = takeJobs();
    const body = { texts: jobs.map(({ text, whole }) => ({ text, whole })) };
    try {
      const { rendered } = await withRetries(() => request("markdown", { body }));
      jobs.forEach((job, index) => job.show(rendered[index]));
    } catch {
      for (const job of jobs) job.showPlain();
    }
    await sleep(PAUSE_MS);
  }
  isRendering = false;
}

/** The latest texts go first, since they are the ones in view. */
function takeJobs() {
  const jobs = [];
  let room = MAX_CHARS;
  for (const prose of [...due].reverse()) {
    const job = prose.nextJob();
    room -= job.text.length;
    if (room < 0 || jobs.length === MAX_TEXTS) break;
    due.delete(prose);
    if (prose.node.isConnected) jobs.push(job);
  }
  return jobs;
}
