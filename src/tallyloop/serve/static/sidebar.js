// The list of earlier conversations, which on a narrow screen is a drawer.

import { request, withRetries } from "./api.js";
import { byId, element, setText } from "./dom.js";
import { escapeInvisible } from "./invisible.js";

const PAGE_SIZE = 30;
const STATUSES = { queued: "Queued", running: "Running", paused: "Waiting", failed: "Failed" };
const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

const list = byId("sessions");
const more = byId("more");
const rows = new Map();
let current = "";
// Where the next page starts. It is undefined until a page has come, and null after the last.
let next;
let reading = Promise.resolve();

export function linkTo(session) {
  return `#${new URLSearchParams({ session })}`;
}

export function markCurrent(session) {
  current = session;
  for (const [id, row] of rows) row.firstChild.ariaCurrent = id === current ? "page" : null;
}

/** Reads the first page again, and keeps the older ones that are shown. */
export function refreshSessions() {
  return inTurn(async () => {
    const page = await readPage({});
    const latest = page.sessions.map(rowFor);
    // Moving a row would take the focus from it, so only those that are out of place are moved.
    latest.forEach((row, index) => {
      if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
    });
    if (next === undefined || rows.size === latest.length) setNext(page.next);
  });
}

export function showOlder() {
  return inTurn(async () => {
    if (!next) return;
    const page = await readPage({ after: next });
    const older = page.sessions.map(rowFor);
    list.append(...older);
    older[0]?.firstChild.focus();
    setNext(page.next);
  });
}

/** Runs reads one after another, so that an old answer never lands on top of a newer one. */
function inTurn(read) {
  reading = reading.then(read, read);
  return reading;
}

function readPage(query) {
  return withRetries(() => request(`sessions?${new URLSearchParams({ limit: PAGE_SIZE, ...query })}`));
}

function setNext(cursor) {
  next = cursor;
  more.hidden = !next;
}

function rowFor({ id, title, status, updated_at: updatedAt }) {
  if (!rows.has(id)) {
    const parts = [element("span.title", { dir: "auto" }), element("time"), element("span.badge")];
    rows.set(id, element("li", {}, element("a", { href: linkTo(id) }, ...parts)));
  }
  const link = rows.get(id).firstChild;
  const [name, time, badge] = link.children;
  const updated = new Date(updatedAt);
  const isToday = updated.toDateString() === new Date().toDateString();
  setText(name, title || escapeInvisible(id));
  setText(time, (isToday ? TIME : DAY).format(updated));
  setText(badge, STATUSES[status] ?? "");
  link.dataset.status = status;
  link.ariaCurrent = id === current ? "page" : null;
  return rows.get(id);
}

function setDrawer(isOpen) {
  if (isOpen === document.body.classList.contains("drawer")) return;
  document.body.classList.toggle("drawer", isOpen);
  byId("main").inert = byId("skip").inert = isOpen;
  byId("open-sidebar").ariaExpanded = String(isOpen);
  byId(isOpen ? "close-sidebar" : "open-sidebar").focus();
}

byId("open-sidebar").onclick = () => setDrawer(true);
byId("close-sidebar").onclick = byId("backdrop").onclick = () => setDrawer(false);
byId("sidebar").onclick = (event) => {
  if (event.target.closest("a")) setDrawer(false);
};
addEventListener("keydown", (event) => {
  if (event.key === "Escape") setDrawer(false);
});
matchMedia("(max-width: 820px)").onchange = () => setDrawer(false);
