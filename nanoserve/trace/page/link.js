// Keeps the choice in the page's address, as in #step=7&request=2, so that it can be shared.

const ADDRESS_DELAY = 350; // ms. Browsers limit how often a page may change its address.
const hasAddress = location.protocol !== "about:"; // in a notebook it has none
let addressTimer;

/** The choice that the address names. Whatever the trace does not have is left out. */
function linkedChoice() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const step = fields.get("step");
  const found = frames.findIndex(({ name }, frame) => (frame ? name : "start") === step);
  const block = trace.blocks.findIndex((_, id) => String(id) === fields.get("block"));
  return {
    frame: found < 0 ? 1 : found,
    request: block < 0 ? (requestsById.get(fields.get("request")) ?? null) : null,
    block: block < 0 ? null : block,
  };
}

function showLink() {
  const fields = new URLSearchParams({ step: chosen.frame ? frames[chosen.frame].name : "start" });
  if (chosen.request) fields.set("request", chosen.request.id);
  if (chosen.block !== null) fields.set("block", chosen.block);
  Object.assign(byId("link"), { href: `#${fields}`, textContent: "Copy link", hidden: !hasAddress });
  clearTimeout(addressTimer);
  if (hasAddress) addressTimer = setTimeout(writeAddress, ADDRESS_DELAY);
}

const writeAddress = () => history.replaceState(null, "", byId("link").href);

async function copyLink(click) {
  click.preventDefault();
  writeAddress();
  try {
    await navigator.clipboard.writeText(location.href);
    byId("link").textContent = "Link copied";
  } catch {
    byId("link").textContent = "Copy the address";
  }
}
