// Keeps a page up to date: it polls the server's change marker, and when that changes it fetches the
// page again and changes what differs. The button in the top bar always says whether it is doing so.

import { morph } from "./morph.js";
import { holdPlace, pushEntry } from "./place.js";

const POLL_MS = 2000;
// A range such as "the last hour" moves even if the store does not change, so a page that is older
// than this is refreshed anyway.
const STALE_MS = 60_000;
// Arrow keys pass over several of a menu's values, and only the last is worth fetching.
const MENU_DELAY_MS = 150;
const FAILURES = { 401: "Sign in again", 503: "The store cannot be read" };

const main = document.querySelector("main");
const button = document.getElementById("live");
// This is the query that the page was fetched with. Back or Forward may have changed the address
// before this script was loaded.
let shownQuery = new URL(performance.getEntriesByType("navigation")[0].name).search;
let refreshedAt = Date.now();
let isPaused = false;
let failure = "";
// How many times the reader has changed a menu, and the last of those changes that is shown.
let choicesMade = 0;
let choicesShown = 0;

export async function drawCharts() {
  if (document.querySelector(".chart")) await (await import("./charts.js")).drawAll();
}

export function isEdited(field) {
  if (field.matches("select")) {
    const served = [...field.options].findLastIndex((option) => option.defaultSelected);
    return field.selectedIndex !== Math.max(served, 0);
  }
  if (field.matches("[type=checkbox], [type=radio]")) return field.checked !== field.defaultChecked;
  if (field.matches("textarea")) return field.value !== field.defaultValue;
  // A field of one line drops the line breaks of the value that it is given.
  return ![field.defaultValue, field.defaultValue.replace(/[\r\n]/g, "")].includes(field.value);
}

// The filter bar's menus are left out here and below, since a choice in one applies at once.
export function hasUnsentEdits() {
  return [...main.querySelectorAll("input, textarea, select:not(#filters *)")].some(isEdited);
}

// Returns the words that say why the page is not being updated, or "" if it is.
function reasonToHold() {
  if (isPaused) return "Paused";
  if (hasUnsentEdits() || main.querySelector("form:not(#filters) :focus")) return "Paused while you edit";
  if (!getSelection().isCollapsed) return "Paused while text is selected";
  return "";
}

function showState() {
  const state = failure || reasonToHold() || "Live";
  button.classList.toggle("failed", Boolean(failure));
  if (button.dataset.state === state) return;
  button.dataset.state = state;
  button.textContent = state;
}

async function fetchText(url) {
  const response = await fetch(url);
  if (!response.ok) throw Object.assign(new Error(url), { status: response.status });
  return response.text();
}

async function fetchPage(url) {
  const page = new DOMParser().parseFromString(await fetchText(url), "text/html");
  // DOMParser runs no script, so it makes elements of what is meant for a browser without one.
  for (const fallback of page.querySelectorAll("noscript")) fallback.remove();
  return page;
}

function filesOf(page) {
  const files = page.querySelectorAll("link[rel=stylesheet], script[type=module]");
  return [...files].map((file) => file.getAttribute("href") ?? file.getAttribute("src")).join();
}

function show(page) {
  // It has become another kind of page, as the welcome page does at the store's first call.
  if (filesOf(page) !== filesOf(document)) return location.reload();
  const focused = document.activeElement;
  document.title = page.title;
  morph(document.getElementById("pages"), page.getElementById("pages"));
  morph(main, page.querySelector("main"));
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  shownQuery = location.search;
  refreshedAt = Date.now();
  document.dispatchEvent(new Event("updated"));
  holdPlace();
  drawCharts();
}

// Shows the view that the filter bar's menus now name, and adds it to the browser's history.
export async function showFilters(form) {
  const choice = ++choicesMade;
  const url = new URL(form.action);
  url.search = new URLSearchParams(new FormData(form));
  await new Promise((resolve) => setTimeout(resolve, MENU_DELAY_MS));
  if (choice !== choicesMade) return;
  const page = await fetchPage(url).catch(() => null);
  if (choice !== choicesMade) return;
  choicesShown = choice;
  if (!page || hasUnsentEdits()) {
    form.reset(); // The browser shows what is wrong, and until then the menus match the figures.
    return location.assign(url);
  }
  pushEntry(url);
  show(page);
}

async function refreshIfChanged() {
  const choice = choicesMade;
  const isChanged = (await fetchText(main.dataset.pulseUrl)) !== main.dataset.pulse;
  if (!isChanged && Date.now() - refreshedAt < STALE_MS) return;
  const page = await fetchPage(location.href);
  // The reader may have begun to type, select or choose while the page was fetched.
  if (!reasonToHold() && choice === choicesMade) show(page);
}

async function poll() {
  if (document.hidden || reasonToHold() || choicesShown !== choicesMade) return;
  try {
    await refreshIfChanged();
    failure = "";
  } catch ({ status }) {
    failure = FAILURES[status] ?? (status ? `Update failed (${status})` : "Offline");
    // What the page shows is gone, and the server's own page says so.
    if ((status === 400 || status === 404) && !reasonToHold()) location.reload();
  }
  showState();
}

export async function follow() {
  let wake = () => {};
  button.hidden = false;
  button.addEventListener("click", () => {
    if (failure === FAILURES[401]) return location.reload();
    isPaused = !isPaused;
    failure = "";
    showState();
    wake();
  });
  for (const type of ["selectionchange", "focusin", "focusout", "input", "keyup", "updated"]) {
    document.addEventListener(type, showState);
  }
  document.addEventListener("visibilitychange", () => wake());
  // Back or Forward may lead to other filters than those shown. A link within the page changes only
  // the hash.
  const followAddress = () => {
    if (location.search !== shownQuery) location.reload();
  };
  addEventListener("popstate", followAddress);
  followAddress(); // The reader may have gone there before this script was loaded.

  for (let took = 0; ; ) {
    showState();
    await new Promise((resolve) => {
      wake = resolve;
      // A slow page is fetched less often, so that watching takes little from the agents.
      setTimeout(resolve, Math.max(POLL_MS, 5 * took));
    });
    const began = performance.now();
    await poll();
    took = performance.now() - began;
  }
}
