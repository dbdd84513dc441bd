// Adds live updates, charts and a few conveniences. Apart from the charts, every page is complete
// without this script.

import { drawCharts, follow, hasUnsentEdits, isEdited, showFilters } from "./live.js";
import { keepPlace } from "./place.js";

const isLive = "pulse" in document.querySelector("main").dataset;

// Filters apply as they change. That is done in place, because an arrow key changes a closed menu,
// and loading a page would take the focus from it.
function applyFilters(form) {
  // An update in place would overwrite what is typed in another form.
  if (isLive && !hasUnsentEdits()) showFilters(form);
  else form.requestSubmit();
}
document.addEventListener("change", ({ target }) => {
  if (target.matches("#filters select")) applyFilters(target.form);
});
// Empty fields stay out of the URL.
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.method !== "get") return;
  const filled = [...formData].filter(([, value]) => value);
  for (const name of new Set(formData.keys())) formData.delete(name);
  for (const [name, value] of filled) formData.append(name, value);
});
// A page that Back brings from the browser's cache has its fields as the reader left them.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  for (const form of document.querySelectorAll("form[autocomplete=off]")) {
    if (form.method === "get") form.reset();
  }
});

// CSS shows the tooltip on hover and on focus. Script is needed as well, because a tap does not
// always give focus, and because Escape must dismiss the tooltip.
function closePopups(except) {
  for (const popup of document.querySelectorAll(".popover[open], .tip.open")) {
    if (popup.contains(except)) continue;
    popup.classList.remove("open");
    popup.removeAttribute("open");
  }
}
document.addEventListener("pointerdown", ({ target }) => closePopups(target));
for (const type of ["click", "focusin", "pointerover"]) {
  document.addEventListener(type, ({ target }) => {
    const tip = target.closest(".tip");
    tip?.classList.remove("dismissed");
    if (type === "click") tip?.classList.add("open");
  });
}
document.addEventListener("focusout", ({ target }) => target.closest(".tip")?.classList.remove("open"));
document.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  document.querySelector(".popover[open] form")?.reset(); // An edit would go on holding updates.
  closePopups(null);
  document.querySelector(".tip")?.classList.add("dismissed");
});

const back = document.getElementById("back");
if (back && history.length > 1) {
  back.hidden = false;
  back.addEventListener("click", () => history.back());
}

// The reader may have made a choice before this script was loaded.
const changedMenu = [...document.querySelectorAll("#filters select")].find(isEdited);
if (changedMenu) applyFilters(changedMenu.form);

if (isLive) follow();
drawCharts();
if (document.querySelector("[data-decisions]")) import("./decisions.js");
keepPlace();
