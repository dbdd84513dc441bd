// Makes a part of the page match a fresh copy of it, by changing only what differs. The elements
// that stay keep what a reader has done to them: focus, scrolling, and whether they are open.

// Returns what an element is known by in both copies. Those with equal keys are paired in order.
function keyOf(element) {
  let identity = "";
  if (element.id) identity = `#${element.id}`;
  else if (element.matches("tr")) identity = element.querySelector("a")?.getAttribute("href") ?? "";
  else if (element.matches("section")) identity = element.querySelector("[id]")?.id ?? "";
  else if (element.matches("option")) identity = element.value;
  else if (element.matches("input, select, textarea")) identity = element.name;
  else identity = element.classList[0] ?? "";
  return `${element.tagName} ${identity}`;
}

// Whether an attribute is set by the reader or by a script, and so is not the server's to change.
function isLocal(element, name) {
  return name === "open" || (name === "class" && element.matches(".tip"));
}

function copyAttributes(element, fresh) {
  for (const name of new Set([...element.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (isLocal(element, name) || value === element.getAttribute(name)) continue;
    if (value === null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

function discard(element) {
  for (const chart of element.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
  element.remove();
}

function copyChildren(parent, fresh) {
  // Each list is in reverse, so that `pop` gives the first element that is still unpaired.
  const unpaired = Map.groupBy([...parent.children].reverse(), keyOf);
  const wanted = [...fresh.childNodes].map((node) => {
    const twin = node instanceof Element && unpaired.get(keyOf(node))?.pop();
    if (!twin) return node;
    morph(twin, node);
    return twin;
  });
  // An element that is moved loses its scrolling, so whatever would be in its way goes first.
  const kept = new Set(wanted);
  for (const node of [...parent.childNodes]) {
    if (kept.has(node)) continue;
    if (node instanceof Element) discard(node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// This takes nodes from `fresh`, and resets each form that has changed.
export function morph(element, fresh) {
  if (element.isEqualNode(fresh)) return;
  if (element.matches(".chart")) {
    // Plotly owns the rest of it.
    element.dataset.chart = fresh.dataset.chart;
    return;
  }
  copyAttributes(element, fresh);
  copyChildren(element, fresh);
  if (element.matches("form")) element.reset();
}
