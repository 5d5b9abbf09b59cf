// The timeline: a ruler of steps, and a lane for each request. Its lanes are drawn only once.

/** Where in its column an event's dot goes, so that the dots of one step stand side by side. */
const dotOffset = (kind) => (trace.atCommit.includes(kind) ? 0.8 : kind === "evicted" ? 0.5 : 0.2);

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
      append(lanes.get(id).marks, kind, `M${frame + dotOffset(kind)} 0.2h0`);
    }
  });
  return lanes;
}

const sizeOf = (request, { purpose, size, start }) =>
  purpose === "verify" ? `${size}→${gainedAt(request, start).length}` : size;

function drawLane(request, { runs, marks }) {
  const boxes = new Map();
  const bar = (start, end) => box(start, end, 0.24, 0.72);
  request.progress.forEach(([frame, [status]], i) => {
    const end = request.progress[i + 1]?.[0] ?? frames.length;
    if (status === "waiting") append(boxes, "waiting", bar(frame, end));
  });
  for (const run of runs) append(boxes, run.purpose, bar(run.start, run.end));
  const picture = drawing(boxes);
  for (const [kind, pieces] of marks) {
    const size = numbered ? 8 : 5;
    for (const [colour, width] of [["panel", size + 2], [kind, size]]) {
      const stroke = `var(--${colour})`;
      picture.append(svg("path", { d: pieces.join(""), class: "mark", stroke, "stroke-width": width }));
    }
  }
  const sizes = numbered ? runs.map((run) => textAt(run.start, sizeOf(request, run))) : [];
  const lane = element("div", "lane", picture, ...sizes);
  lane.onclick = (click) => openChoice({ request, frame: frameUnder(click) });
  return lane;
}

function drawRows() {
  const lanes = gatherLanes();
  for (const request of requests) {
    const prompt = request.pieces.slice(0, Math.min(request.promptLength, 80)).join("");
    const toggle = () => openChoice({ request: chosen.request === request ? null : request });
    const label = button(toggle, element("b", "", `Request ${request.id} `), isolated(prompt));
    request.row = element("div", "strip", label, drawLane(request, lanes.get(request.id)));
    byId("rows").append(request.row);
  }
  byId("rows").classList.toggle("crowded", !numbered && requests.length > 8);
}

/** As many step numbers as have room, at round intervals. */
function drawTicks() {
  const column = columnWidth();
  const widest = widthOf(frames.at(-1).number);
  const needed = (widest + 10) / Math.max(column, 1e-3);
  const power = 10 ** Math.max(0, Math.floor(Math.log10(needed)));
  const every = [1, 2, 5, 10].map((n) => n * power).find((n) => n >= needed);
  const ticks = widthOf("start") + 4 <= column ? [textAt(0, "start")] : [];
  for (let frame = every; frame < frames.length; frame += every) {
    const roomOnRight = (frames.length - frame - 0.5) * column;
    if (roomOnRight >= widest / 2) ticks.push(textAt(frame, frames[frame].number));
  }
  byId("ticks").replaceChildren(...ticks);
}

function drawJumps() {
  const framesWith = new Map();
  frames.forEach(({ events }, frame) => {
    for (const [, kind] of events) append(framesWith, kind, frame);
  });
  for (const [kind, found] of framesWith) {
    const jump = () => openChoice({ frame: found.find((frame) => frame > chosen.frame) ?? found[0] });
    byId("jumps").append(button(jump, dot(kind), eventName(kind)));
  }
  byId("jumps").hidden = !framesWith.size;
}

function drawWorkLegend() {
  const purposes = new Set(frames.flatMap(({ chunks }) => chunks.map(([, purpose]) => purpose)));
  const kinds = new Set(frames.flatMap(({ events }) => events.map(([, kind]) => kind)));
  const numbers = purposes.has("verify")
    ? "4→3 means 4 tokens computed and 3 gained."
    : "Numbers are tokens computed.";
  byId("work-legend").append(
    ...[...purposes].map((purpose) => keyEntry(purpose, `${purpose}: ${trace.reasons[purpose]}`)),
    keyEntry("waiting", "waiting"),
    ...MARKED.filter((kind) => kinds.has(kind)).map((kind) => element("span", "", dot(kind), eventName(kind))),
    numbered ? element("span", "", numbers) : "",
  );
}

/** Scroll the timeline to the requests that ran in the chosen step, unless one is in sight. */
function followStep() {
  const rows = frames[chosen.frame].chunks.flatMap(([id]) => requestsById.get(id)?.row ?? []);
  const { top, bottom } = byId("rows").getBoundingClientRect();
  const edges = rows.map((row) => row.getBoundingClientRect());
  if (edges.length && !edges.some((edge) => edge.top >= top - 1 && edge.bottom <= bottom + 1)) {
    byId("rows").scrollTop += edges[0].top - top;
  }
}
