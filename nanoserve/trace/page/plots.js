// The plots under the timeline: the tokens that each step computed, and the blocks that it used.

const LOWEST_NUMBERED = 13; // pixels; a lower bar has no room for its number

/** The tokens that a step computed, by purpose. */
function spending({ chunks }) {
  const spent = { decode: 0 };
  for (const [, purpose, , size] of chunks) spent[purpose] = (spent[purpose] ?? 0) + size;
  return spent;
}

/** `stacks` has, for each frame, an amount for each colour. `limit` is drawn if it is near. */
function drawPlot(id, stacks, { limit, limitName, withNumbers = false }) {
  const lane = byId(id);
  const peak = stacks.reduce((most, stack) => Math.max(most, total(Object.values(stack))), 1);
  const showsLimit = peak * 1.25 >= limit; // a distant limit would flatten the plot
  const top = showsLimit ? Math.max(peak, limit) : peak;
  const [boxes, numbers, pixels] = [new Map(), [], lane.clientHeight];
  stacks.forEach((stack, frame) => {
    let y = 1;
    for (const [colour, amount] of Object.entries(stack)) {
      const height = amount / top;
      y -= height;
      if (amount) append(boxes, colour, box(frame, frame + 1, y, height));
      if (withNumbers && numbered && height * pixels >= LOWEST_NUMBERED) {
        const number = Object.assign(textAt(frame, amount), { className: colour });
        number.style.bottom = `${100 * (1 - y - height / 2)}%`;
        numbers.push(number);
      }
    }
  });
  const picture = drawing(boxes);
  if (showsLimit) {
    picture.append(svg("path", { d: `M0 ${1 - limit / top}H${frames.length}`, class: "limit" }));
    byId(`${id}-legend`).append(element("span", "", element("i", "swatch limit"), limitName));
  }
  lane.append(picture, ...numbers, element("span", "scale", top.toLocaleString("en")));
  lane.classList.toggle("numbered", numbered);
  lane.onclick = (click) => openChoice({ frame: frameUnder(click) });
}

function drawPlots() {
  const pool = { limit: trace.numBlocks, limitName: "the whole pool" };
  const held = frames.map(({ memory: { shared, held, saved } }) => ({ shared, held, saved }));
  drawPlot("budget", frames.map(spending), { limit: trace.budget, limitName: "the whole budget" });
  drawPlot("memory", held, { ...pool, withNumbers: true });
  drawPlot("cached", frames.map(({ memory: { cached } }) => ({ cached })), pool);
  const names = {
    held: "held by one request",
    shared: "shared by several",
    saved: trace.savers.length ? `saved by ${trace.savers.join(" and ")}` : "saved",
  };
  const used = Object.entries(names).filter(([colour]) => held.some((stack) => stack[colour]));
  byId("memory-legend").prepend(...used.map((pair) => keyEntry(...pair)));
}

/** The chosen step's figures, beside each plot. */
function showFigures() {
  const { held, shared, saved, cached } = frames[chosen.frame].memory;
  const spent = total(Object.values(spending(frames[chosen.frame])));
  const figure = (id, mark, name, text) => byId(id).replaceChildren(mark, element("b", "", name), " ", text);
  const size = bytes((held + shared) * trace.blockBytes);
  const inUse = `${held + shared} of ${trace.numBlocks} (${size})${saved ? `, ${saved} saved` : ""}`;
  figure("budget-now", "", "Token budget", `${spent} of ${trace.budget} spent`);
  figure("memory-now", "", "Blocks held during the step", element("span", "figure", inUse));
  figure("cached-now", swatch("cached"), "Free but cached", counted(cached, "block"));
}
