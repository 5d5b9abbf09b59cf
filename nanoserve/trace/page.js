// Draws what recorder.py wrote. The timeline and the plots are drawn once, with one SVG path for
// each colour, so their size hardly matters. Choosing a step redraws only the panels below them.
// Text reaches the page as text nodes, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const trace = JSON.parse(byId("data").textContent);
const { frames, requests } = trace;
const requestsById = new Map(requests.map((request) => [request.id, request]));

const NULL_BLOCK = -1;
const MOST_CARDS = 64; // a pool with more blocks in use is drawn as small squares
const MOST_NUMBERED = 40; // with more steps, a column has no room for a number
const MARKED = ["cache_hit", "preempted", "evicted", "released", "compressed"];
const STATUSES = {
  held: "held by one request",
  shared: "shared by several",
  cached: "cached: free, but still findable",
  blank: "blank",
};

const chosen = { frame: 0, request: null, block: null };

// Small parts

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function painted(made, colour) {
  made.style.background = `var(--${colour})`;
  return made;
}

const swatch = (colour) => painted(element("i", "swatch"), colour);
const dot = (kind) => (MARKED.includes(kind) ? painted(element("i", "swatch dot"), kind) : "");
const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const span = (start, size) =>
  size === 1 ? `position ${start}` : `positions ${start}..${start + size - 1}`;

function bytes(count) {
  const power = Math.min(3, Math.floor(Math.log2(count || 1) / 10));
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function append(map, key, item) {
  if (!map.has(key)) map.set(key, []);
  map.get(key).push(item);
}

/** A track's value at a frame: its last change at or before that frame, if there is one. */
function valueAt(track, frame) {
  let [low, high] = [0, track.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (track[middle][0] <= frame) low = middle + 1;
    else high = middle;
  }
  return track[low - 1]?.[1];
}

// The timeline and the plots. In a lane, x counts frames and y runs from 0 down to 1.

const numbered = frames.length <= MOST_NUMBERED;
const box = (x, width, top, height) => `M${x} ${top}h${width}v${height}h${-width}z`;

function svg(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/** `boxes` and `marks` map a colour to pieces of a path. */
function drawing(boxes, marks = new Map()) {
  const made = svg("svg", { viewBox: `0 0 ${frames.length} 1`, preserveAspectRatio: "none" });
  for (const [colour, pieces] of boxes) {
    made.append(svg("path", { d: pieces.join(""), fill: `var(--${colour})` }));
  }
  for (const [colour, pieces] of marks) {
    const [d, size] = [pieces.join(""), numbered ? 9 : 5];
    made.append(svg("path", { d, class: "mark", stroke: "#fff", "stroke-width": size + 2 }));
    made.append(svg("path", { d, class: "mark", stroke: `var(--${colour})`, "stroke-width": size }));
  }
  return made;
}

function textAt(frame, text) {
  const made = element("span", "", text);
  made.style.left = `${(100 * (frame + 0.5)) / frames.length}%`;
  return made;
}

/** For each request, its stretches of consecutive frames with the same purpose, and its events. */
function gatherLanes() {
  const lanes = new Map(requests.map(({ id }) => [id, { runs: [], marks: new Map() }]));
  frames.forEach(({ chunks, events }, frame) => {
    for (const [id, purpose, , size] of chunks) {
      const runs = lanes.get(id)?.runs ?? [];
      const last = runs.at(-1);
      if (!numbered && last?.purpose === purpose && last.end === frame) last.end += 1;
      else runs.push({ purpose, size, start: frame, end: frame + 1 });
    }
    for (const [id, kind] of events) {
      if (!MARKED.includes(kind) || !lanes.has(id)) continue;
      const x = frame + (trace.atCommit.includes(kind) ? 0.82 : 0.18);
      const y = kind === "evicted" ? 0.7 : 0.3; // lower, to clear a cache hit in the same step
      append(lanes.get(id).marks, kind, `M${x} ${y}h0`);
    }
  });
  return lanes;
}

/** The pieces of text that a request gained in a step. */
function gainedAt({ progress, pieces, promptLength }, frame) {
  const lengthAt = (at) => valueAt(progress, at)?.[1] ?? promptLength;
  return pieces.slice(lengthAt(frame - 1), lengthAt(frame));
}

const sizeOf = (request, { purpose, size, start }) =>
  purpose === "verify" ? `${size}→${gainedAt(request, start).length}` : size;

function drawRows() {
  const lanes = gatherLanes();
  const gap = numbered ? 0.03 : 0;
  const bar = (start, end) => box(start + gap, end - start - 2 * gap, 0.1, 0.8);
  for (const request of requests) {
    const { runs, marks } = lanes.get(request.id);
    const boxes = new Map();
    request.progress.forEach(([frame, [status]], i) => {
      const end = request.progress[i + 1]?.[0] ?? frames.length;
      if (status === "waiting") append(boxes, "waiting", bar(frame, end));
    });
    for (const run of runs) append(boxes, run.purpose, bar(run.start, run.end));
    const sizes = numbered ? runs.map((run) => textAt(run.start, sizeOf(request, run))) : [];
    const prompt = request.pieces.slice(0, Math.min(request.promptLength, 40)).join("");
    const label = element("button", "", element("b", "", `Request ${request.id} `), prompt);
    const lane = element("div", "lane", drawing(boxes, marks), ...sizes);
    label.onclick = () => choose({ request: chosen.request === request ? null : request });
    lane.onclick = (click) => choose({ request, frame: frameUnder(click) });
    request.row = element("div", "strip", label, lane);
    byId("rows").append(request.row);
  }
  byId("rows").classList.toggle("crowded", !numbered && requests.length > 8);
}

function frameUnder(click) {
  const { left, width } = click.currentTarget.getBoundingClientRect();
  return Math.floor(((click.clientX - left) / width) * frames.length);
}

/** `stacks` has, for each frame, an amount for each colour. */
function drawPlot(id, stacks, limit, limitName) {
  const peak = stacks.reduce((most, stack) => Math.max(most, total(stack)), 1);
  const top = peak * 4 < limit ? peak : limit; // a distant limit would flatten the plot
  const boxes = new Map();
  stacks.forEach((stack, frame) => {
    let y = 1;
    for (const [colour, amount] of Object.entries(stack)) {
      y -= amount / top;
      if (amount) append(boxes, colour, box(frame, 1, y, amount / top));
    }
  });
  const scale = element("span", "", `${top === limit ? limitName : "peak"} ${top}`);
  byId(id).append(drawing(boxes), scale);
  byId(id).onclick = (click) => choose({ frame: frameUnder(click) });
}

const total = (stack) => Object.values(stack).reduce((sum, amount) => sum + amount, 0);

function spending({ chunks }) {
  const spent = { decode: 0 };
  for (const [, purpose, , size] of chunks) spent[purpose] = (spent[purpose] ?? 0) + size;
  return spent;
}

function drawControls() {
  const every = Math.ceil(frames.length / (numbered ? 32 : 12));
  for (let frame = 0; frame < frames.length; frame += every) {
    byId("ticks").append(textAt(frame, frame ? frames[frame].number : numbered ? "start" : ""));
  }
  const framesWith = new Map();
  frames.forEach(({ events }, frame) => {
    for (const [, kind] of events) append(framesWith, kind, frame);
  });
  for (const [kind, found] of framesWith) {
    const button = element("button", "", dot(kind), kind);
    button.onclick = () => choose({ frame: found.find((f) => f > chosen.frame) ?? found[0] });
    byId("jumps").append(button);
  }
  byId("slider").max = frames.length - 1;
  byId("slider").oninput = (input) => choose({ frame: input.target.valueAsNumber });
  byId("back").onclick = () => choose({ frame: chosen.frame - 1 });
  byId("forward").onclick = () => choose({ frame: chosen.frame + 1 });
  document.onkeydown = onKey;
}

function onKey(press) {
  const stride = press.shiftKey ? 10 : 1;
  const change = {
    ArrowLeft: { frame: chosen.frame - stride },
    ArrowRight: { frame: chosen.frame + stride },
    Home: { frame: 0 },
    End: { frame: frames.length - 1 },
    Escape: { request: null, block: null },
  }[press.key];
  if (!change || press.altKey || press.ctrlKey || press.metaKey) return;
  press.preventDefault(); // or a slider with the focus would move as well
  choose(change);
}

function drawLegends(spent) {
  const used = Object.entries(trace.reasons).filter(([purpose]) => spent.some((s) => s[purpose]));
  const entry = (colour, text) => element("span", "", swatch(colour), text);
  const verifies = used.some(([purpose]) => purpose === "verify");
  const numbers = `Numbers are tokens computed${verifies ? " → tokens gained" : ""}. `;
  byId("work-legend").append(
    ...used.map(([purpose, reason]) => entry(purpose, `${purpose}: ${reason}`)),
    entry("waiting", "waiting"),
    element("span", "", `${numbered ? numbers : ""}Dots are events.`),
  );
  byId("pool-legend").append(...Object.entries(STATUSES).map((pair) => entry(...pair)));
}

// The chosen step

/** The text that a request gained in the chosen step. */
function gain(id) {
  const gained = requestsById.has(id) ? gainedAt(requestsById.get(id), chosen.frame) : [];
  return gained.length ? ` → “${gained.join("").trim()}”` : "";
}

function showStory() {
  const { headline, chunks, events, remarks } = frames[chosen.frame];
  const line = (id, mark, what, why) => {
    const cells = [element("span", "", `request ${id}`), element("b", "", mark, what)];
    const made = element("div", id === chosen.request?.id ? "chosen" : "", ...cells);
    made.append(element("span", "", why));
    made.onclick = () => choose({ request: requestsById.get(id) ?? null });
    return made;
  };
  const eventLines = (late) =>
    events
      .filter(([, kind]) => trace.atCommit.includes(kind) === late)
      .sort((a, b) => (a[1] === "finished") - (b[1] === "finished"))
      .map(([id, kind, reason]) => line(id, dot(kind), kind, reason));
  const chunkLines = chunks.map(([id, purpose, start, size]) => {
    const why = `${span(start, size)}, ${trace.reasons[purpose]}${remarks[id] ?? ""}${gain(id)}`;
    return line(id, swatch(purpose), purpose, why);
  });
  byId("headline").textContent = headline || "The recording starts here";
  byId("story").replaceChildren(...eventLines(false), ...chunkLines, ...eventLines(true));
}

/** A request's block tables at the chosen frame. `Table` in tables.py explains the fields. */
function tablesNow(request) {
  return (valueAt(request.tables, chosen.frame) ?? []).map(
    ([title, nullReason, ids, perBlock, survivors, dropped, packed]) =>
      ({ title, nullReason, ids, perBlock, survivors, dropped, packed }),
  );
}

/** Every block that the trace ever uses, as it stands at the chosen frame. */
function blocksNow() {
  const blocks = trace.blocks.map((track, id) => {
    const [status, refs, hits, content] = valueAt(track, chosen.frame) ?? ["blank", 0, 0];
    return { id, status, refs, hits, content, holders: [] };
  });
  for (const request of requests) {
    for (const table of tablesNow(request)) {
      table.ids.forEach((id, depth) => {
        if (id !== NULL_BLOCK) blocks[id].holders.push({ request, table, depth });
      });
    }
  }
  return blocks;
}

const isLit = (block) =>
  block.id === chosen.block || block.holders.some(({ request }) => request === chosen.request);

/** The text in each filled slot. Slots filled by compression have none: it differs by head. */
function slotTexts(block) {
  if (!block.holders.length) return block.status === "cached" ? trace.contents[block.content] : [];
  const { request, table, depth } = block.holders[0];
  const [, , computed] = valueAt(request.progress, chosen.frame);
  const end = Math.min((depth + 1) * table.perBlock, table.packed ?? computed - table.dropped);
  const texts = [];
  for (let slot = depth * table.perBlock; slot < end; slot++) {
    texts.push(slot < table.survivors ? trace.survivor : request.pieces[slot + table.dropped]);
  }
  return texts;
}

function card(block) {
  const slots = element("span", "slots");
  const texts = slotTexts(block);
  for (const text of texts) slots.append(element("span", "", text.trim() || (text ? "␣" : "…")));
  const { perBlock = texts.length, packed = null } = block.holders[0]?.table ?? {};
  const empty = perBlock - texts.length;
  if (empty > 16) slots.append(`${empty} empty`);
  else for (let i = 0; i < empty; i++) slots.append(element("span", "empty"));

  const ids = block.holders.map(({ request }) => request.id);
  const names = ids.length > 3 ? counted(ids.length, "request") : `request ${ids.join(" + ")}`;
  const owner = element("span", "", ids.length ? names : block.status);
  const name = `Block ${block.id}${packed === null ? "" : ", packed"}`;
  const head = element("span", "", element("b", "", name), owner);
  const made = element("button", `card ${block.status}${isLit(block) ? " lit" : ""}`, head, slots);
  made.onclick = () => choose({ block: block.id });
  return painted(made, block.status);
}

function squares(blocks) {
  const side = blocks.length > 4000 ? 6 : blocks.length > 600 ? 11 : 20;
  const across = Math.max(1, Math.floor((byId("pool").offsetWidth - 18) / side));
  const [width, height] = [across * side, Math.ceil(blocks.length / across) * side];
  const canvas = element("canvas", "");
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  canvas.style.width = `${width}px`;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const style = getComputedStyle(document.documentElement);
  const colourOf = (block) => (isLit(block) ? "ink" : block.status.replace("blank", "unused"));
  const byColour = new Map();
  for (const block of blocks) append(byColour, colourOf(block), block.id);
  for (const [colour, ids] of byColour) {
    pen.fillStyle = style.getPropertyValue(`--${colour}`);
    for (const id of ids) {
      pen.fillRect((id % across) * side, Math.floor(id / across) * side, side - 1, side - 1);
    }
  }
  canvas.onclick = ({ offsetX, offsetY }) => {
    const id = Math.floor(offsetY / side) * across + Math.floor(offsetX / side);
    if (id < blocks.length) choose({ block: id });
  };
  return canvas;
}

function showPool(blocks) {
  const { number, memory } = frames[chosen.frame];
  const when = chosen.frame ? `after step ${number}` : "at the start";
  const unused = trace.numBlocks - blocks.length;
  const compressed = blocks.some((block) => block.holders[0]?.table.survivors);
  byId("pool-title").textContent =
    `The pool ${when}: ${counted(trace.numBlocks, "block")} of ${trace.blockSize} tokens`;
  byId("pool").classList.toggle("dimmed", blocks.some(isLit));
  byId("pool").replaceChildren(
    blocks.length > MOST_CARDS ? squares(blocks) : element("div", "cards", ...blocks.map(card)),
  );
  byId("pool-note").textContent =
    (compressed ? `${trace.notes.survivor} ` : "") +
    (unused ? `Not shown: ${counted(unused, "block")} that this trace never uses.` : "");

  const spent = total(spending(frames[chosen.frame]));
  const held = memory.held + memory.shared;
  const figure = (name, text) => [element("b", "", name), element("br", ""), text];
  byId("budget-now").replaceChildren(...figure("Token budget", `${spent} of ${trace.budget} spent`));
  byId("memory-now").replaceChildren(
    ...figure(
      "KV blocks after the step",
      `${held} held (${bytes(held * trace.blockBytes)}), ${memory.cached} cached`,
    ),
  );
}

function requestDetails(request, blocks) {
  const progress = valueAt(request.progress, chosen.frame);
  if (!progress) return [element("h2", "", `Request ${request.id} has not arrived yet`)];
  const [status, length, computed] = progress;
  const state = {
    running: `is running: ${computed} of ${counted(length, "token")} computed`,
    waiting: `is waiting with ${counted(length, "token")}, and holds no blocks`,
    ended: `has ended at ${counted(length, "token")}, and holds no blocks`,
    aborted: `was aborted at ${counted(length, "token")}, and holds no blocks`,
  }[status];
  const prompt = request.pieces.slice(0, request.promptLength).join("");
  const output = request.pieces.slice(request.promptLength, length).join("");
  const parts = [
    element("h2", "", `Request ${request.id} ${state}`),
    element("p", "", prompt, element("span", "output", output)),
  ];
  for (const { title, nullReason, ids } of tablesNow(request)) {
    const row = element("div", "table");
    for (const id of ids) {
      const [text, colour] = id === NULL_BLOCK ? ["×", "blank"] : [id, blocks[id].status];
      row.append(painted(element("span", "", text), colour));
    }
    parts.push(element("p", "hint", ids.includes(NULL_BLOCK) ? `${title} (×: ${nullReason})` : title), row);
  }
  return parts;
}

function blockDetails(block) {
  const counts = `${counted(block.refs, "ref")}, ${counted(block.hits, "cache hit")}`;
  const title = `Block ${block.id} is ${block.status}${block.status === "blank" ? "" : `: ${counts}`}`;
  const places = block.holders.map(
    ({ request, table, depth }) => `Request ${request.id}: entry ${depth} of its ${table.title.toLowerCase()}`,
  );
  if (block.refs && !places.length) places.push(trace.notes.noTable);
  return [element("h2", "", title), card(block), ...places.map((text) => element("p", "hint", text))];
}

function showDetails(blocks) {
  let parts = [element("p", "hint", "Click a request to light up its blocks, or click a block.")];
  if (chosen.request) parts = requestDetails(chosen.request, blocks);
  if (chosen.block !== null) parts = blockDetails(blocks[chosen.block]);
  byId("details").replaceChildren(...parts);
}

/** Scroll the timeline to the requests that ran in the chosen step, unless one is in sight. */
function followStep() {
  const rows = frames[chosen.frame].chunks.flatMap(([id]) => requestsById.get(id)?.row ?? []);
  const top = byId("ruler").getBoundingClientRect().bottom;
  const bottom = byId("plots").getBoundingClientRect().top;
  const edges = rows.map((row) => row.getBoundingClientRect());
  if (edges.length && !edges.some((edge) => edge.top >= top - 1 && edge.bottom <= bottom + 1)) {
    byId("timeline").scrollTop += edges[0].top - top;
  }
}

/** Change the frame, the request or the block. Choosing a request clears the block, and vice versa. */
function choose(change) {
  chosen.request?.row.classList.remove("chosen");
  if ("request" in change || "block" in change) Object.assign(chosen, { request: null, block: null });
  Object.assign(chosen, change);
  chosen.frame = Math.max(0, Math.min(frames.length - 1, chosen.frame));
  if ("frame" in change && !("request" in change)) followStep();
  chosen.request?.row.classList.add("chosen");

  byId("slider").value = chosen.frame;
  byId("cursor").style.transform = `translateX(${100 * chosen.frame}%)`;
  byId("position").textContent = chosen.frame
    ? `Step ${frames[chosen.frame].number} of ${frames.at(-1).number}`
    : "Start";
  const blocks = blocksNow();
  showPool(blocks);
  showStory();
  showDetails(blocks);
}

function start() {
  document.title = byId("title").textContent = `nanoserve · ${trace.title}`;
  byId("about").textContent = trace.about.trim();
  byId("strips").style.setProperty("--column", `${100 / frames.length}%`);
  const spent = frames.map(spending);
  const memory = frames.map(({ memory: { shared, held, cached } }) => ({ shared, held, cached }));
  drawControls();
  drawRows();
  drawPlot("budget", spent, trace.budget, "budget");
  drawPlot("memory", memory, trace.numBlocks, "pool");
  drawLegends(spent);
  window.onresize = () => choose({});
  choose({ frame: 1 });
}

start();
