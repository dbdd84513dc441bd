// Keeps a live update from putting a decision's button where the reader is about to click. The forms
// themselves need no script.

const BUTTONS = ".call-buttons .button";
const CLEARANCE_PX = 24;
let pointer = null;
let pointedAt = null; // The id of the button that the reader has put the pointer on, if any.
let places = placesOfButtons();

function buttonUnderPointer() {
  if (!pointer) return undefined;
  return [...document.querySelectorAll(BUTTONS)].find((button) => {
    const { left, right, top, bottom } = button.getBoundingClientRect();
    return left <= pointer.x && pointer.x <= right && top <= pointer.y && pointer.y <= bottom;
  });
}

function placesOfButtons() {
  const place = (button) => [button.id, Math.round(button.getBoundingClientRect().top + scrollY)];
  return new Map([...document.querySelectorAll(BUTTONS)].map(place));
}

function notePointer({ clientX, clientY, target }) {
  pointer = { x: clientX, y: clientY };
  pointedAt = target.closest(BUTTONS)?.id;
}

function guardButtons() {
  const intruder = buttonUnderPointer();
  if (intruder && intruder.id !== pointedAt) {
    const row = intruder.parentElement;
    const overlap = pointer.y - intruder.getBoundingClientRect().top;
    const padding = parseFloat(getComputedStyle(row).paddingTop);
    row.style.paddingTop = `${padding + overlap + CLEARANCE_PX}px`;
  }

  // A finger has no position until it lands, so each button that has moved also waits a moment.
  const before = places;
  places = placesOfButtons();
  for (const [id, top] of places) {
    if (before.get(id) === top) continue;
    const button = document.getElementById(id);
    button.style.animationName = "none";
    button.getBoundingClientRect(); // Laying it out without its animation lets that start again.
    button.style.animationName = "";
  }
}

document.addEventListener("pointermove", notePointer);
document.addEventListener("pointerover", notePointer);
// An update corrects the scrolling after its event, and only then is it known what lies where.
document.addEventListener("updated", () => queueMicrotask(guardButtons));
