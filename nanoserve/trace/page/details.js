// The panel that describes the chosen request or block.

function requestDetails(request, blocks) {
  const progress = valueAt(request.progress, chosen.frame);
  if (!progress) return [element("h2", "", `Request ${request.id} has not arrived yet`)];
  const [status, length, computed] = progress;
  const tokens = counted(length, "token");
  const state = {
    running: `is running: ${computed} of ${tokens} computed`,
    waiting: `is waiting with ${tokens}, and holds no blocks`,
    ended: `has ended at ${tokens}, and holds no blocks`,
    failed: `ended with an error at ${tokens}, and holds no blocks`,
    aborted: `was aborted at ${tokens}, and holds no blocks`,
  }[status];
  const prompt = request.pieces.slice(0, request.promptLength).join("").replace(/^ /, "");
  const output = request.pieces.slice(request.promptLength, length).join("");
  const text = element("p", "text", ...spelled(prompt), element("span", "output", ...spelled(output)));
  text.dir = "auto";
  const parts = [element("h2", "", `Request ${request.id} ${state}`), text];
  for (const { title, nullReason, ids } of tablesNow(request)) {
    const row = element("div", "table");
    for (const id of ids) {
      const [name, colour] = id === NULL_BLOCK ? ["×", "blank"] : [id, blocks[id].status];
      row.append(painted(element("span", "", name), colour));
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
  return [
    element("h2", "", title),
    fillCard(element("div", ""), block),
    ...places.map((text) => element("p", "hint", text)),
    ...notesOn([block]),
  ];
}

function showDetails(blocks) {
  const [sheet, isOpen] = [byId("sheet"), chosen.request !== null || chosen.block !== null];
  let parts = [element("p", "hint", "Choose a request to light up its blocks, or choose a block.")];
  if (chosen.request) parts = requestDetails(chosen.request, blocks);
  if (chosen.block !== null) parts = blockDetails(blocks[chosen.block]);
  byId("details").replaceChildren(...parts);
  byId("close").hidden = !isOpen;
  sheet.classList.toggle("open", isOpen);
  // In a narrow window it covers the foot of the page, and scrolling must allow for that.
  const covered = getComputedStyle(sheet).position === "fixed" ? sheet.offsetHeight : 0;
  document.documentElement.style.setProperty("--covered", `${covered}px`);
}
