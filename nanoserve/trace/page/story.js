// The trace in words: what happened in the whole of it, and in the chosen step.

function drawFindings() {
  for (const [lead, text, frame] of trace.findings) {
    const link = button(() => openChoice({ frame }), `See step ${frames[frame].number}`);
    byId("findings").append(element("p", "", element("b", "", lead), ` ${text} `, frame ? link : ""));
  }
  byId("findings").hidden = !trace.findings.length;
}

const positions = (start, size) =>
  size === 1 ? `position ${start}` : `positions ${start}..${start + size - 1}`;

/** The drafts that a request's chunk checked, each marked as accepted or rejected. */
function draftsOf(id) {
  const [texts, accepted] = frames[chosen.frame].drafts[id] ?? [[]];
  const marked = texts.map((text, i) => {
    const [verdict, sign] = i < accepted ? ["accepted", "✓"] : ["rejected", "✗"];
    const made = element("span", `draft ${verdict}`, `${sign} `, isolated(text.trim() || "…"));
    return Object.assign(made, { title: verdict });
  });
  return marked.length ? [": ", ...marked] : [];
}

/** The text that a request gained in the chosen step. */
function gainOf(id) {
  const gained = requestsById.has(id) ? gainedAt(requestsById.get(id), chosen.frame) : [];
  const text = gained.join("");
  if (!gained.length) return [];
  return text ? [" → gains “", isolated(text.trim() || text), "”"] : [" → gains part of a character"];
}

function storyLine(id, mark, what, ...why) {
  const who = element("button", "", `request ${id}`);
  const cells = [who, element("b", "", mark, what), element("span", "", ...why)];
  const made = element("div", id === chosen.request?.id ? "chosen" : "", ...cells);
  who.dataset.request = id;
  who.dataset.what = what;
  made.onclick = () => openChoice({ request: requestsById.get(id) ?? null });
  return made;
}

function memorySentence({ held, shared, saved, held_after: after }) {
  const during = `${counted(held + shared, "block")} held during this step`;
  const saving = saved ? `, in place of ${held + shared + saved}` : "";
  return `Memory: ${during}${saving}${after === held + shared ? "" : `; ${after} after it`}.`;
}

function showStory() {
  const { headline, chunks, events, memory } = frames[chosen.frame];
  const eventLines = (late) =>
    events
      .filter(([, kind]) => trace.atCommit.includes(kind) === late)
      .sort((a, b) => (a[1] === "finished") - (b[1] === "finished"))
      .map(([id, kind, reason]) => storyLine(id, dot(kind), eventName(kind), reason));
  const chunkLines = chunks.map(([id, purpose, start, size]) => {
    const why = `${positions(start, size)}, ${trace.reasons[purpose]}`;
    return storyLine(id, swatch(purpose), purpose, why, ...draftsOf(id), ...gainOf(id));
  });
  byId("headline").textContent = headline || "The recording starts here";
  byId("step-memory").textContent = chosen.frame ? memorySentence(memory) : "";
  replaceLines([...eventLines(false), ...chunkLines, ...eventLines(true)]);
}

/** If a line had the focus, it passes to the new line that is most like it. */
function replaceLines(lines) {
  const story = byId("story");
  const hadFocus = story.contains(document.activeElement);
  const { request, what } = document.activeElement?.dataset ?? {};
  story.replaceChildren(...lines);
  if (!hadFocus) return;
  const buttons = lines.map((line) => line.firstChild);
  const own = buttons.filter(({ dataset }) => dataset.request === request);
  const next = own.find(({ dataset }) => dataset.what === what) ?? own[0] ?? buttons[0] ?? story;
  next.focus({ preventScroll: true });
}
