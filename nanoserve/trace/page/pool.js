// The pool after the chosen step: a card for each block, or a small square if there are many.

const MOST_CARDS = 64;
const MOST_EMPTY_SLOTS = 16; // more are counted, and not drawn
const STATUSES = {
  held: "held by one request",
  shared: "shared by several",
  cached: "cached: free, but still findable",
  blank: "blank",
};
const usesCards = trace.blocks.length <= MOST_CARDS;

const isLit = (block) =>
  block.id === chosen.block || block.holders.some(({ request }) => request === chosen.request);

/** Neighbouring tokens get different tints. The text takes the direction of its own script. */
function slotsRow(block) {
  const row = Object.assign(element("span", "slots"), { dir: "auto" });
  const texts = slotsOf(block);
  let shown = 0;
  for (const text of texts) row.append(element("span", text && shown++ % 2 ? "other" : "", ...spelled(text)));
  const empty = (block.holders[0]?.table.perBlock ?? texts.length) - texts.length;
  if (empty > MOST_EMPTY_SLOTS) row.append(" ", isolated(`+ ${empty} empty`));
  else for (let i = 0; i < empty; i++) row.append(element("span", "empty"));
  return row;
}

function ownerOf({ holders, status, content }) {
  const ids = holders.map(({ request }) => request.id);
  if (ids.length) return ids.length > 3 ? counted(ids.length, "request") : `request ${ids.join(" + ")}`;
  return content?.request_id === undefined ? status : `left by request ${content.request_id}`;
}

/** How the block changed hands in this step. A victim's block can be given up and evicted in one step. */
function lossNote({ losses, holders, content }) {
  if (!losses.length) return "";
  const { loser, kind } = losses.at(-1);
  const owner = holders[0]?.request.id ?? content?.request_id;
  const taken = owner === undefined || owner === loser ? "overwritten" : `taken from request ${loser}`;
  const text = {
    evicted: taken,
    preempted: `given up by request ${loser}`,
    released: `released by request ${loser}`,
    compressed: `given up by request ${loser}`,
    host_hit: "back from host memory",
    disk_hit: "back from disk",
  }[kind];
  return element("span", "loss", dot(kind), text);
}

function fillCard(card, block) {
  const packed = block.holders.length && block.holders[0].table.packed !== null;
  const name = element("b", "", `Block ${block.id}${packed ? ", packed" : ""}`);
  const head = element("span", "", name, element("span", "", ownerOf(block)));
  card.className = `card ${block.status}`;
  card.replaceChildren(head, slotsRow(block), lossNote(block));
  return painted(card, block.status);
}

const side = trace.blocks.length > 4000 ? 6 : trace.blocks.length > 600 ? 11 : 20; // of a square
const squaresAcross = () => Math.max(1, Math.floor((byId("pool").offsetWidth - 18) / side));

function squares(blocks) {
  const across = squaresAcross();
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
    if (id < blocks.length) openChoice({ block: id });
  };
  return canvas;
}

/** The cards are made once and filled anew at each step, so that the focus stays on them. */
function drawPool() {
  byId("pool-legend").append(...Object.entries(STATUSES).map((pair) => keyEntry(...pair)));
  byId("picker").hidden = usesCards;
  if (usesCards) {
    const cards = trace.blocks.map((_, id) => button(() => openChoice({ block: id })));
    byId("pool").append(element("div", "cards", ...cards));
  }
  byId("block-id").max = trace.blocks.length - 1;
  byId("block-id").oninput = ({ target }) => {
    openChoice({ block: target.value && target.validity.valid ? target.valueAsNumber : null });
    byId("block-message").textContent = target.validity.valid ? "" : whyNotShown(target.valueAsNumber);
  };
}

function whyNotShown(id) {
  const inPool = Number.isInteger(id) && id >= 0 && id < trace.numBlocks;
  if (inPool) return `Block ${id} stays blank: this trace uses only blocks 0 to ${trace.blocks.length - 1}.`;
  return `There is no such block. The pool has blocks 0 to ${trace.numBlocks - 1}.`;
}

/** Scroll the pool to the chosen block. */
function followBlock() {
  const pool = byId("pool");
  if (usesCards) return bringIntoSight(pool, [pool.querySelectorAll("button")[chosen.block]]);
  const top = Math.floor(chosen.block / squaresAcross()) * side;
  pool.scrollTop = Math.max(top + side - pool.clientHeight, Math.min(top, pool.scrollTop));
}

/** The notes that explain the signs in these blocks' slots. */
function notesOn(blocks) {
  const { survivor, cut } = trace.signs;
  const texts = blocks.flatMap(slotsOf);
  const notes = [
    texts.includes(survivor) && trace.notes.survivor,
    texts.some((text) => text.includes(cut)) && trace.notes.cut,
  ];
  return notes.filter(Boolean).map((note) => element("p", "hint", note));
}

function showPool(blocks) {
  const when = chosen.frame ? `after step ${frames[chosen.frame].name}` : "at the start";
  byId("pool-title").textContent =
    `The pool ${when}: ${counted(trace.numBlocks, "block")} of ${trace.blockSize} tokens`;
  if (usesCards) {
    byId("pool").querySelectorAll("button").forEach((card, id) => {
      fillCard(card, blocks[id]).classList.toggle("lit", isLit(blocks[id]));
      card.setAttribute("aria-pressed", id === chosen.block);
    });
  } else {
    byId("pool").replaceChildren(squares(blocks));
    if (document.activeElement !== byId("block-id")) {
      byId("block-id").value = chosen.block ?? "";
      byId("block-message").textContent = "";
    }
  }
  const unused = trace.numBlocks - blocks.length;
  byId("pool-note").replaceChildren(
    ...(usesCards ? notesOn(blocks) : []),
    unused ? element("p", "", `Not shown: ${counted(unused, "block")} that this trace never uses.`) : "",
  );
}
