// The trace in words: what happened in the whole of it, and in the chosen step.

function drawFindings() {
  for (const [lead, text, frame, kind] of trace.findings) {
    const link = button(() => openChoice({ frame }, kind), `See step ${frames[frame].name}`);
    byId("findings").append(element("p", "", element("b", "", lead), ` ${text} `, frame ? link : ""));
  }
  byId("findings").hidden = !trace.findings.length;
}

const positions = (start, size) =>
  size === 1 ? `position ${start}` : `positions ${start}..${start + size - 1}`;

/** A draft that has no text of its own is described. */
function draftText(text) {
  if (!text.replaceAll(trace.signs.cut, "")) return element("i", "", "part of a character");
  return text.trim() ? isolated(text.trim()) : element("i", "", "space");
}

/** What the signs on the chosen step's drafts mean. */
function draftKey() {
  const texts = Object.values(frames[chosen.frame].drafts).flatMap(([each]) => each);
  if (!texts.length) return "";
  const showsCut = texts.some((text) => text.includes(trace.signs.cut) && text.replaceAll(trace.signs.cut, ""));
  return `✓ is an accepted draft, and ✗ a rejected one. ${showsCut ? trace.notes.cutDraft : ""}`;
}

/** The drafts that a request's chunk checked, each marked as accepted or rejected. */
function draftsOf(id) {
  const [texts, accepted] = frames[chosen.frame].drafts[id] ?? [[]];
  const marked = texts.map((text, i) => {
    const [verdict, sign] = i < accepted ? ["accepted", "✓"] : ["rejected", "✗"];
    const made = element("span", `draft ${verdict}`, `${sign} `, draftText(text));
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
  who.tabIndex = -1;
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
  const chunkLines = chunks.map(([id, purpose, start, size], i) => {
    const why = `${positions(start, size)}, ${trace.reasons[purpose]}`;
    const goesOn = chunks[i + 1]?.[0] === id; // a chunk with two purposes has two lines
    return storyLine(id, swatch(purpose), purpose, why, ...draftsOf(id), ...(goesOn ? [] : gainOf(id)));
  });
  byId("headline").textContent = headline || "The recording starts here";
  byId("draft-key").textContent = draftKey();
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

/** The lines to keep in sight: the first event of this kind, or the one in use, or the chosen ones. */
function linesOfInterest(kind) {
  const lines = [...byId("story").children];
  const candidates = [
    lines.filter((line) => line.firstChild.dataset.what === eventName(kind)).slice(0, 1),
    lines.filter((line) => line.contains(document.activeElement) && (!chosen.request || line.matches(".chosen"))),
    lines.filter((line) => line.matches(".chosen")),
  ];
  return candidates.find((found) => found.length) ?? [];
}
