// Small parts that every panel uses. Text reaches the page as text nodes, never as markup.

const MARKED = ["cache_hit", "host_hit", "disk_hit", "preempted", "evicted", "released", "compressed"];

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function button(onclick, ...children) {
  return Object.assign(element("button", "", ...children), { onclick });
}

const ESCAPES = /((?:\\(?:[nrt]|x[\da-f]{2}|u[\da-f]{4}))+)/; // as spelling.py writes them

/** A user's text as nodes. An escape such as \n reads from left to right, even beside Arabic. */
function spelled(text) {
  const escape = (part) => Object.assign(element("bdi", "", part), { dir: "ltr" });
  return text.split(ESCAPES).map((part, i) => (i % 2 ? escape(part) : part));
}

/** A user's text, which takes its own direction and cannot reorder the words around it. */
const isolated = (text) => element("bdi", "", ...spelled(text));

function painted(made, colour) {
  made.style.background = `var(--${colour})`;
  return made;
}

const swatch = (colour) => painted(element("i", `swatch ${colour}`), colour);
const dot = (kind) => (MARKED.includes(kind) ? painted(element("i", "swatch dot"), kind) : "");
const keyEntry = (colour, text) => element("span", "", swatch(colour), text);
const eventName = (kind) => kind.replace("_", " ");
const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);

function bytes(count) {
  const power = Math.min(3, Math.floor(Math.log2(count || 1) / 10));
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function append(map, key, item) {
  if (!map.has(key)) map.set(key, []);
  map.get(key).push(item);
}

// A lane has a column for each frame. In its drawing, x counts frames and y runs from 0 down to 1.

const MOST_NUMBERED = 40; // with more steps, columns are not told apart, and have no numbers
const numbered = frames.length <= MOST_NUMBERED;
const gap = numbered ? 0.03 : 0;
const box = (start, end, top, height) => `M${start + gap} ${top}H${end - gap}v${height}H${start + gap}z`;

function svg(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/** `boxes` maps a colour to pieces of a path. With one path a colour, their number hardly matters. */
function drawing(boxes) {
  const viewBox = `0 0 ${frames.length} 1`;
  const made = svg("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": true });
  for (const [colour, pieces] of boxes) {
    made.append(svg("path", { d: pieces.join(""), class: colour, fill: `var(--${colour})` }));
  }
  return made;
}

function textAt(frame, text) {
  const made = element("span", "", text);
  made.style.left = `${(100 * (frame + 0.5)) / frames.length}%`;
  return made;
}

function frameUnder(click) {
  const { left, width } = click.currentTarget.getBoundingClientRect();
  return Math.floor(((click.clientX - left) / width) * frames.length);
}

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `12px ${getComputedStyle(document.body).fontFamily}`; // as in a lane
const widthOf = (text) => ruler.measureText(text).width;
const columnWidth = () => byId("ticks").clientWidth / frames.length;

/** Hide the numbers of each lane that has one too wide for its column. */
function fitNumbers() {
  const room = columnWidth() - 1;
  for (const lane of document.querySelectorAll(".lane")) {
    const numbers = [...lane.querySelectorAll("span:not(.scale)")];
    const fit = numbers.every((number) => widthOf(number.textContent) <= room);
    for (const number of numbers) number.hidden = !fit;
  }
}
