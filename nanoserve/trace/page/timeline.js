// The timeline: a ruler of steps, and a lane for each request. Its lanes are drawn only once.

/** For each request, its stretches of consecutive frames with the same purpose, and its events. */
function gatherLanes() {
  const lanes = new Map(requests.map(({ id }) => [id, { runs: [], marks: new Map() }]));
  frames.forEach(({ chunks, events }, frame) => {
    for (const [id, purpose, , size] of chunks) {
      const runs = lanes.get(id)?.runs ?? [];
      const last = runs.at(-1);
      if (last?.end > frame) last.rest = { purpose, size }; // the same chunk goes on to new positions
      else if (!numbered && last?.purpose === purpose && last.end === frame && !last.rest) last.end += 1;
      else runs.push({ purpose, size, start: frame, end: frame + 1 });
    }
    for (const [id, kind] of events) {
      if (!MARKED.includes(kind) || !lanes.has(id)) continue;
      const { marks } = lanes.get(id);
      if (!marks.get(frame)?.includes(kind)) append(marks, frame, kind);
    }
  });
  return lanes;
}

const sizeOf = (request, { purpose, size, start, rest }) =>
  purpose === "verify" ? `${size}→${gainedAt(request, start).length}` : size + (rest?.size ?? 0);

/** A dot for each event. Those of one step stand side by side, however narrow its column is. */
function drawMarks(marks) {
  const picture = svg("svg", { class: "marks", "aria-hidden": true });
  const r = numbered ? 4.5 : 3;
  for (const [frame, kinds] of marks) {
    const cx = `${(100 * (frame + 0.5)) / frames.length}%`;
    kinds.forEach((kind, i) => {
      const transform = `translate(${(2 * i + 1 - kinds.length) * r})`;
      picture.append(svg("circle", { cx, cy: r + 1, r, transform, class: kind, fill: `var(--${kind})` }));
    });
  }
  return picture;
}

function drawLane(request, { runs, marks }) {
  const boxes = new Map();
  const bar = (start, end) => box(start, end, 0.24, 0.72);
  request.progress.forEach(([frame, [status]], i) => {
    const end = request.progress[i + 1]?.[0] ?? frames.length;
    if (status === "waiting") append(boxes, "waiting", bar(frame, end));
  });
  for (const { purpose, size, start, end, rest } of runs) {
    const split = rest && numbered ? end - rest.size / (size + rest.size) : end;
    append(boxes, purpose, bar(start, split < end ? split + gap : end));
    if (split < end) append(boxes, rest.purpose, bar(split - gap, end));
  }
  const sizes = numbered ? runs.map((run) => textAt(run.start, sizeOf(request, run))) : [];
  const lane = element("div", "lane", drawing(boxes), drawMarks(marks), ...sizes);
  lane.onclick = (click) => openChoice({ request, frame: frameUnder(click) });
  return lane;
}

function drawRows() {
  const lanes = gatherLanes();
  for (const request of requests) {
    const prompt = request.pieces.slice(0, Math.min(request.promptLength, 80)).join("");
    const toggle = () => openChoice({ request: chosen.request === request ? null : request });
    const label = button(toggle, element("b", "", `Request ${request.id} `), isolated(prompt));
    label.tabIndex = -1;
    request.row = element("div", "strip", label, drawLane(request, lanes.get(request.id)));
    byId("rows").append(request.row);
  }
  byId("rows").classList.toggle("crowded", !numbered && requests.length > 8);
}

/** As many step numbers as have room, at round intervals. */
function drawTicks() {
  const column = columnWidth();
  const longest = frames.reduce((most, { name }) => (name.length > most.length ? name : most), "");
  const widest = widthOf(longest);
  const needed = (widest + 10) / Math.max(column, 1e-3);
  const power = 10 ** Math.max(0, Math.floor(Math.log10(needed)));
  const every = [1, 2, 5, 10].map((n) => n * power).find((n) => n >= needed);
  const ticks = widthOf("start") + 4 <= column ? [textAt(0, "start")] : [];
  for (let frame = every; frame < frames.length; frame += every) {
    const roomOnRight = (frames.length - frame - 0.5) * column;
    if (roomOnRight >= widest / 2) ticks.push(textAt(frame, frames[frame].name));
  }
  byId("ticks").replaceChildren(...ticks);
}

function drawJumps() {
  const framesWith = new Map();
  frames.forEach(({ events }, frame) => {
    for (const [, kind] of events) append(framesWith, kind, frame);
  });
  for (const [kind, found] of framesWith) {
    const jump = () => openChoice({ frame: found.find((frame) => frame > chosen.frame) ?? found[0] }, kind);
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

/** The rows to keep in sight: the first with this kind of event, or the chosen one, or those that ran. */
function rowsOfInterest(kind) {
  const { chunks, events } = frames[chosen.frame];
  const rowsOf = (entries) => entries.flatMap(([id]) => requestsById.get(id)?.row ?? []);
  const candidates = [
    rowsOf(events.filter((event) => event[1] === kind)).slice(0, 1),
    chosen.request ? [chosen.request.row] : [],
    rowsOf(chunks),
  ];
  return candidates.find((found) => found.length) ?? [];
}
