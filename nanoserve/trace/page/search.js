// Narrows the timeline to the requests with an id, or with some text in their prompt or output.

const MOST_WITHOUT_SEARCH = 4; // rows that fit the timeline, even on a phone

/** The requests that the search box names. Those with that id come first. */
function matchingRequests() {
  const query = byId("search").value.trim().toLowerCase();
  const wanted = query.replace(/^request\s+/, "");
  const named = requests.filter(({ id }) => id === wanted || id.startsWith(`${wanted}.`));
  const quoted = requests.filter(({ pieces }) => pieces.join("").toLowerCase().includes(query));
  return [...new Set([...named, ...quoted])];
}

function showMatches() {
  const found = new Set(matchingRequests());
  for (const request of requests) request.row.hidden = !found.has(request);
  const count = `${found.size.toLocaleString("en")} of ${counted(requests.length, "request")}`;
  const message = found.size ? `${count}. Enter chooses the next.` : "No request matches.";
  byId("matches").textContent = byId("search").value.trim() ? message : "";
  if (chosen.request) bringIntoSight(byId("rows"), [chosen.request.row]);
  placeTabStop(byId("rows"));
}

function clearSearch() {
  byId("search").value = "";
  showMatches();
}

function onSearchKey(press) {
  const found = press.key === "Enter" && !press.isComposing ? matchingRequests() : [];
  if (!found.length) return;
  choose({ request: found[(found.indexOf(chosen.request) + 1) % found.length] });
  reveal(chosen.request.row);
}

function drawSearch() {
  byId("finder").hidden = requests.length <= MOST_WITHOUT_SEARCH;
  byId("search").oninput = showMatches;
  byId("search").onkeydown = onSearchKey;
}
