// Reads what recorder.py wrote: the state of the requests and the blocks at any frame.
"use strict";

const trace = JSON.parse(document.getElementById("data").textContent);
const { frames, requests } = trace;
const requestsById = new Map(requests.map((request) => [request.id, request]));
const chosen = { frame: 0, request: null, block: null };

const NULL_BLOCK = -1;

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

/** The pieces of text that a request gained in a step. */
function gainedAt({ progress, pieces, promptLength }, frame) {
  const lengthAt = (at) => valueAt(progress, at)?.[1] ?? promptLength;
  return pieces.slice(lengthAt(frame - 1), lengthAt(frame));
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
    return { id, status, refs, hits, content, holders: [], losses: [] };
  });
  for (const request of requests) {
    for (const table of tablesNow(request)) {
      table.ids.forEach((id, depth) => {
        if (id !== NULL_BLOCK) blocks[id].holders.push({ request, table, depth });
      });
    }
  }
  for (const [loser, kind, ids] of frames[chosen.frame].losses) {
    for (const id of ids) blocks[id].losses.push({ loser, kind });
  }
  return blocks;
}

/** Some of a request's pieces, with cut characters marked, as in `Spelling.excerpt`. */
function excerpt({ pieces, cuts }, start, end) {
  const texts = pieces.slice(start, end);
  if (texts.length && start in cuts) texts[0] = trace.signs.cut + texts[0];
  if (texts.length && end in cuts) texts[texts.length - 1] += cuts[end] + trace.signs.cut;
  return texts;
}

/** The text in each filled slot. Slots filled by compression have none: it differs by head. */
function slotsOf({ holders, content }) {
  if (content?.texts) return content.texts;
  if (content) {
    const { request_id: id, start } = content;
    return excerpt(requestsById.get(id), start, start + trace.blockSize);
  }
  if (!holders.length) return [];
  const { request, table, depth } = holders[0];
  const [, , computed] = valueAt(request.progress, chosen.frame);
  const start = depth * table.perBlock;
  const filled = table.packed ?? computed - table.dropped;
  const end = Math.max(start, Math.min(start + table.perBlock, filled));
  const known = Math.min(end, Math.max(start, table.survivors));
  return [
    ...Array(known - start).fill(trace.signs.survivor),
    ...excerpt(request, known + table.dropped, end + table.dropped),
  ];
}
