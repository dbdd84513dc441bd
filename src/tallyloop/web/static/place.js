// Keeps the reader's place through updates, images that load late, reloads and Back.
//
// A browser remembers a place as a distance from the top, which is wrong once anything above it has
// changed height, and only some browsers make up for that. So the place is kept here instead, as
// the ids of a few elements in view and how far each is from the top of the window.

const MARKS = 5; // The later ones stand in for the first if an update removes it.
// What is inside these can move while the page does not.
const MOVING = ".scroll *, pre *, .chart *, .tip *, .popover *";

let marks = [];
let knownScroll = 0;
let entry = ""; // The name of the history entry that is shown

const topOf = (element) => element.getBoundingClientRect().top;

// Returns the first elements that start in the window, or else the last that starts above it.
function pickMarks() {
  if (scrollY === 0) return [];
  const inView = [];
  let above = [];
  for (const element of document.querySelectorAll("main, main [id]")) {
    if (!element.checkVisibility() || element.matches(MOVING)) continue;
    const mark = { id: element.id, top: topOf(element) };
    if (mark.top < 0) above = [mark];
    else if (mark.top < innerHeight) inView.push(mark);
    if (mark.top >= innerHeight || inView.length === MARKS) break;
  }
  return [...inView, ...above];
}

// Scrolls by as much as the content in view has been pushed since the last call.
export function holdPlace() {
  let scrolled = scrollY - knownScroll;
  // A reader cannot reach the very end by scrolling up, so the page has shrunk under them.
  const isAtEnd = scrollY >= document.documentElement.scrollHeight - innerHeight - 1;
  if (scrolled < 0 && isAtEnd && scrollY > 0) scrolled = 0;

  const mark = marks.find(({ id }) => document.getElementById(id)?.checkVisibility());
  if (mark && Math.abs(scrolled) < innerHeight) {
    const moved = topOf(document.getElementById(mark.id)) - mark.top;
    if (Math.abs(moved) >= 1 && Math.abs(moved + scrolled) >= 1) scrollBy(0, moved + scrolled);
  }
  knownScroll = scrollY;
  if (scrolled || !mark) marks = pickMarks();
}

function save() {
  const details = [...document.querySelectorAll("main details[id]")];
  const open = Object.fromEntries(details.map(({ id, open }) => [id, open]));
  sessionStorage.setItem(entry, JSON.stringify({ marks, open }));
}

// Names the history entry if it is new, and otherwise returns to where the reader left it.
function enter() {
  entry = history.state?.entry ?? `place ${Date.now()} ${Math.random()}`;
  history.replaceState({ entry }, "");
  const saved = JSON.parse(sessionStorage.getItem(entry));
  if (!saved) return;
  for (const [id, open] of Object.entries(saved.open)) {
    document.getElementById(id)?.toggleAttribute("open", open);
  }
  scrollTo(0, 0);
  knownScroll = 0;
  marks = saved.marks;
  holdPlace();
}

// Adds an entry to the browser's history, for a view that is shown without loading a page.
export function pushEntry(url) {
  save();
  history.pushState(null, "", url);
  enter();
}

export function keepPlace() {
  enter(); // If the reader has turned storage off, this throws, and the browser keeps the place.
  document.documentElement.style.overflowAnchor = "none"; // Two corrections would add up.
  history.scrollRestoration = "manual";
  addEventListener("scroll", holdPlace, { passive: true });
  new ResizeObserver(holdPlace).observe(document.querySelector("main"));
  // What the reader opens or closes must grow or shrink below their pointer, and not above it.
  document.addEventListener("click", ({ target }) => {
    const details = target.closest("summary")?.parentElement;
    if (!details || scrollY === 0) return;
    holdPlace();
    const holder = details.closest(`[id]:not(${MOVING})`);
    marks = [{ id: holder.id, top: topOf(holder) }];
  });
  addEventListener("pagehide", () => {
    holdPlace(); // The last scroll may not have had its event yet.
    save();
  });
  addEventListener("popstate", () => {
    save();
    marks = [];
    enter();
  });
}
