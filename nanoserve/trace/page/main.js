// Starts the page, and turns clicks and keys into a choice of frame, request or block.

let focusBefore = null; // what had the focus when the details opened

/**
 * Change the frame, the request or the block. Choosing a request clears the block, and vice versa.
 * The lists scroll to the choice, or to the step's events of this `kind`.
 */
function choose(change, kind = "") {
  chosen.request?.row.classList.remove("chosen");
  if ("request" in change || "block" in change) Object.assign(chosen, { request: null, block: null });
  Object.assign(chosen, change);
  chosen.frame = Math.max(0, Math.min(frames.length - 1, chosen.frame));
  chosen.request?.row.classList.add("chosen");

  const position = chosen.frame ? `Step ${frames[chosen.frame].name} of ${frames.at(-1).name}` : "Start";
  byId("position").textContent = position;
  byId("slider").value = chosen.frame;
  byId("slider").setAttribute("aria-valuetext", position);
  byId("timeline").style.setProperty("--frame", chosen.frame);
  const blocks = blocksNow();
  showFigures();
  showPool(blocks);
  showStory();
  showDetails(blocks);
  showLink();

  if (change.request?.row.hidden) clearSearch();
  const moved = "frame" in change || change.request;
  if (moved) bringIntoSight(byId("rows"), rowsOfInterest(kind));
  if (moved) bringIntoSight(byId("story"), linesOfInterest(kind));
  if (Number.isInteger(change.block)) followBlock();
  placeTabStop(byId("rows"));
  placeTabStop(byId("story"));
}

const reveal = (part) => part.scrollIntoView({ block: "nearest" });

/** Choose, and scroll no further than it takes to show the result. */
function openChoice(change, kind = "") {
  choose(change, kind);
  focusBefore = document.activeElement;
  const sheet = byId("sheet");
  if ("frame" in change) reveal(byId("step"));
  else if (getComputedStyle(sheet).position === "fixed") reveal(focusBefore === document.body ? sheet : focusBefore);
  else if (sheet.classList.contains("open")) reveal(sheet);
}

/** Go to the choice that the address names, and scroll the window to its request or block. */
function followLink() {
  choose(linkedChoice());
  if (chosen.request) reveal(chosen.request.row);
  if (chosen.block !== null) reveal(byId("sheet"));
}

function closeDetails() {
  const hadFocus = byId("sheet").contains(document.activeElement);
  choose({ request: null, block: null });
  if (hadFocus) (focusBefore?.isConnected && focusBefore !== document.body ? focusBefore : byId("story")).focus();
}

function onKey(press) {
  if (press.altKey || press.ctrlKey || press.metaKey) return;
  if (press.key === "Escape") return closeDetails();
  if (press.target.matches("#search, #block-id")) return; // there, these keys move the caret
  const stride = press.shiftKey ? 10 : 1;
  const frame = {
    ArrowLeft: chosen.frame - stride,
    ArrowRight: chosen.frame + stride,
    Home: 0,
    End: frames.length - 1,
  }[press.key];
  if (frame === undefined) return;
  press.preventDefault(); // or a slider with the focus would move as well
  choose({ frame });
}

function fitToWindow() {
  drawTicks();
  fitNumbers();
  choose({});
}

function start() {
  document.title = `nanoserve · ${trace.title}`;
  byId("title").append("nanoserve · ", isolated(trace.title));
  const words = trace.about.trim().split(/(\s+)/);
  byId("about").append(...words.map((word) => (word.startsWith("--") ? element("span", "flag", word) : word)));
  byId("timeline").style.setProperty("--column", `${100 / frames.length}%`);
  drawFindings();
  drawRows();
  drawSearch();
  drawWorkLegend();
  drawPlots();
  drawJumps();
  drawPool();

  byId("slider").max = frames.length - 1;
  byId("slider").oninput = (input) => choose({ frame: input.target.valueAsNumber });
  byId("back").onclick = () => choose({ frame: chosen.frame - 1 });
  byId("forward").onclick = () => choose({ frame: chosen.frame + 1 });
  byId("close").onclick = closeDetails;
  byId("link").onclick = copyLink;
  byId("rows").onkeydown = moveInList;
  byId("story").onkeydown = moveInList;
  document.onkeydown = onKey;
  window.onresize = fitToWindow;
  window.onhashchange = followLink;
  matchMedia("(prefers-color-scheme: dark)").onchange = () => choose({}); // repaints the squares

  followLink();
  fitToWindow();
}

/** A notebook may load the page before it gives it a size, and drawing needs one. */
function startWhenLaidOut() {
  if (document.body.clientWidth && innerWidth) return start();
  const observer = new ResizeObserver(() => {
    if (!document.body.clientWidth || !innerWidth) return;
    observer.disconnect();
    start();
  });
  observer.observe(document.body);
}

startWhenLaidOut();
