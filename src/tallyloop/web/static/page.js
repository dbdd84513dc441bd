// Adds live updates, charts and a few conveniences. Apart from the charts, every page is complete
// without this script.

const POLL_MS = 2000;
// A range such as "the last hour" moves even if the store does not change, so a page that is older
// than this is refreshed anyway.
const STALE_MS = 60_000;
const main = document.querySelector("main");

async function drawCharts() {
  if (document.querySelector(".chart")) await (await import("./charts.js")).drawAll();
}

// Filters apply as they change. Empty fields stay out of the URL.
document.addEventListener("change", ({ target }) => {
  if (target.matches("#filters select")) target.form.requestSubmit();
});
document.addEventListener("formdata", ({ formData }) => {
  for (const name of new Set(formData.keys())) {
    const values = formData.getAll(name).filter(Boolean);
    formData.delete(name);
    values.forEach((value) => formData.append(name, value));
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
  closePopups(null);
  document.querySelector(".tip")?.classList.add("dismissed");
});

const back = document.getElementById("back");
if (back && history.length > 1) {
  back.hidden = false;
  back.addEventListener("click", () => history.back());
}

// Put a fresh copy of a region in its place, keeping what the reader has opened, scrolled or focused.
function swap(region, fresh) {
  const twin = (element) => element.id && fresh.querySelector(`#${CSS.escape(element.id)}`);
  const focused = region.contains(document.activeElement) && document.activeElement;
  const scrollers = (root) => [...root.querySelectorAll("pre, .scroll")];
  const scrolled = scrollers(region).map((box) => [box.scrollLeft, box.scrollTop]);
  for (const details of region.querySelectorAll("details")) twin(details)?.toggleAttribute("open", details.open);
  for (const chart of region.querySelectorAll(".chart")) {
    const successor = twin(chart);
    if (!successor) window.Plotly?.purge(chart);
    else {
      chart.dataset.chart = successor.dataset.chart;
      successor.replaceWith(chart);
    }
  }
  const tip = region.querySelector(".tip");
  if (tip) fresh.querySelector(".tip")?.setAttribute("class", tip.className);
  region.replaceWith(fresh);
  scrollers(fresh).forEach((box, place) => {
    const [left, top] = scrolled[place] ?? [0, 0];
    if (left || top) box.scrollTo(left, top);
  });
  if (focused) {
    const same = (link) => link.href === focused.href;
    const successor = twin(focused) || twin(focused.parentElement)?.querySelector("summary");
    (successor || [...fresh.querySelectorAll("a")].find(same))?.focus({ preventScroll: true });
  }
}

async function fetchText(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url}: ${response.status}`);
  return response.text();
}

// Poll the server's change marker, and refresh the `data-live` regions whenever it changes.
function follow(button) {
  const served = new Map([...main.querySelectorAll("[data-live]")].map((r) => [r.id, r.innerHTML]));
  let pulse = main.dataset.pulse;
  let refreshed = Date.now();
  let paused = false;

  function show(state) {
    button.dataset.state = paused ? "Paused" : state;
    button.textContent = button.dataset.state;
  }

  async function refresh() {
    const page = new DOMParser().parseFromString(await fetchText(location.href), "text/html");
    for (const fresh of page.querySelectorAll("[data-live]")) {
      if (!served.has(fresh.id)) return location.reload(); // The store has got its first call.
      if (served.get(fresh.id) === fresh.innerHTML) continue;
      served.set(fresh.id, fresh.innerHTML);
      swap(document.getElementById(fresh.id), fresh);
    }
    const menus = page.getElementById("filters");
    if (menus && !main.querySelector("#filters:focus-within, #filters:hover")) {
      document.getElementById("filters").replaceWith(menus);
    }
    pulse = page.querySelector("main").dataset.pulse;
    refreshed = Date.now();
    document.dispatchEvent(new Event("updated"));
    await drawCharts();
  }

  async function poll() {
    const began = performance.now();
    if (!paused && !document.hidden && getSelection().isCollapsed) {
      try {
        const changed = (await fetchText(main.dataset.pulseUrl)) !== pulse;
        if (changed || Date.now() - refreshed > STALE_MS) await refresh();
        show("Live");
      } catch {
        show("Offline");
      }
    }
    // A slow page is fetched less often, so that watching takes little from the agents.
    setTimeout(poll, Math.max(POLL_MS, 5 * (performance.now() - began)));
  }

  button.hidden = false;
  button.addEventListener("click", () => {
    paused = !paused;
    show("Live");
  });
  show("Live");
  setTimeout(poll, POLL_MS);
}

if (main.dataset.pulse) follow(document.getElementById("live"));
drawCharts();
