// The timeline and the step are lists that scroll, with a button at the start of each entry.
// Tab stops once in a list, and the up and down keys move within it.

const entriesOf = (list) => [...list.children].filter((entry) => !entry.hidden);

function isInSight(list, entry) {
  const outer = list.getBoundingClientRect();
  const inner = entry.getBoundingClientRect();
  return inner.top >= outer.top - 1 && inner.bottom <= outer.bottom + 1;
}

/** Unless one of these entries is in sight, scroll the list, and not the window, to the first. */
function bringIntoSight(list, entries) {
  const shown = entries.filter((entry) => !entry.hidden);
  if (!shown.length || shown.some((entry) => isInSight(list, entry))) return;
  list.scrollTop += shown[0].getBoundingClientRect().top - list.getBoundingClientRect().top;
}

/** Let Tab reach just one entry: the one with the focus, or a chosen one, or the first in sight. */
function placeTabStop(list) {
  const entries = entriesOf(list);
  const stop =
    entries.find((entry) => entry.contains(document.activeElement)) ??
    entries.find((entry) => entry.matches(".chosen")) ??
    entries.find((entry) => isInSight(list, entry)) ??
    entries[0];
  for (const old of list.querySelectorAll("[tabindex='0']")) old.tabIndex = -1;
  if (stop) stop.firstChild.tabIndex = 0;
}

function focusEntry(list, entry) {
  entry.firstChild.focus({ preventScroll: true });
  entry.scrollIntoView({ block: "nearest" });
  placeTabStop(list);
}

function moveInList(press) {
  const list = press.currentTarget;
  const entries = entriesOf(list);
  const stride = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10 }[press.key];
  if (!stride || !entries.length) return;
  press.preventDefault();
  const next = entries.findIndex((entry) => entry.contains(press.target)) + stride;
  focusEntry(list, entries[Math.max(0, Math.min(entries.length - 1, next))]);
}
