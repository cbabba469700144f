// Navigation, filters, commands and keyboard shortcuts.

const PAGE_SIZE = 25;
const EMPTY_MESSAGES = {
  suspects: "The audit found no suspects.",
  duplicates: "The audit found no duplicate classes.",
};

let view; // "suspects", "duplicates" or "classes"
let items = []; // the view's items that matched the filters when those were last changed
let cursor = 0; // the index of the selected item in `items`
let classOrder = { column: CLASS_COLUMNS[2], isDescending: true };

const isUndecided = (item) => !decisions.has(item.key);
const getPageStart = () => cursor - (cursor % PAGE_SIZE);

function showMessage(text) {
  getElement("message").textContent = getElement("message").title = text;
}

/** Apply the filters, and select the first undecided item. A name in double quotes must match exactly. */
function filterItems() {
  const query = getElement("search").value.trim();
  const status = view === "classes" ? "all" : getElement("status-filter").value;
  const [exactName, substring] = [/^"(.*)"$/s.exec(query)?.[1], query.toLowerCase()];
  const matchesName = (name) => (exactName ? name === exactName : name?.toLowerCase().includes(substring));
  items = audit[view].filter((item) => {
    const sampleName = view === "suspects" ? audit.samples[item.index].name : null;
    const matchesStatus = status === "all" || isUndecided(item) === (status === "undecided");
    return matchesStatus && [item.name, item.label, item.suggested, item.twin, sampleName].some(matchesName);
  });
  if (view === "classes") items = sortClasses(items, classOrder);
  cursor = Math.max(0, items.findIndex(isUndecided));
  render();
}

function showView(name, query = "") {
  view = name;
  showMessage("");
  getElement("search").value = query;
  getElement("status-filter").value = "all";
  filterItems();
  scrollToCursor();
}

function renderToolbar() {
  for (const button of document.querySelectorAll("[data-view]")) {
    button.setAttribute("aria-current", button.dataset.view === view);
  }
  Object.assign(getElement("progress"), { max: itemsByKey.size || 1, value: decisions.size });
  getElement("progress-text").textContent = `${formatCount(decisions.size)} of ${formatCount(itemsByKey.size)} decided`;
  getElement("undo").disabled = !undoSteps.length;
  const remainingCount = items.filter(isUndecided).length;
  getElement("accept-remaining").textContent = `Accept ${formatCount(remainingCount)} remaining`;
  getElement("accept-remaining").disabled = !remainingCount;
  getElement("accept-remaining").hidden = getElement("status-filter").hidden = view === "classes";
  const [start, end] = [getPageStart(), Math.min(items.length, getPageStart() + PAGE_SIZE)];
  const range = `${formatCount(start + 1)}–${formatCount(end)} of ${formatCount(items.length)}`;
  getElement("page-range").textContent = items.length ? range : "0 of 0";
  getElement("previous-page").disabled = start === 0;
  getElement("next-page").disabled = end === items.length;
}

function renderCards(pageItems, start) {
  const content = getElement("content");
  // Cards are only created when the page changes, because that decodes their images.
  if (pageItems.map(({ key }) => key).join() !== Array.from(content.children, ({ id }) => id).join()) {
    content.replaceChildren(...pageItems.map((item) => createCard(item, (action) => decideItem(item, action, false))));
  }
  pageItems.forEach((item, offset) => updateCard(content.children[offset], item, start + offset === cursor));
}

function render() {
  renderToolbar();
  const [content, start] = [getElement("content"), getPageStart()];
  const pageItems = items.slice(start, start + PAGE_SIZE);
  if (!items.length) {
    const text = audit[view].length ? "Nothing matches the filter." : EMPTY_MESSAGES[view];
    content.replaceChildren(createElement("p", { class: "empty" }, text));
  } else if (view === "classes") {
    content.replaceChildren(createClassTable(pageItems, classOrder, sortByColumn, showClassItems));
  } else {
    renderCards(pageItems, start);
  }
}

/** Select the card that was clicked or that received the focus, so that the shortcuts apply to it. */
function selectFocusedCard({ target }) {
  const index = items.indexOf(itemsByKey.get(target.closest("article")?.id));
  if (index < 0 || index === cursor) return;
  cursor = index;
  render();
}

function scrollToCursor() {
  const card = document.querySelector("article[aria-current=true]");
  card?.focus({ preventScroll: true });
  if (card && cursor > 0) card.scrollIntoView({ block: "center" });
  else scrollTo(0, 0);
}

function moveCursor(index) {
  cursor = Math.max(0, Math.min(index, items.length - 1));
  render();
  scrollToCursor();
}

function changePage(step) {
  const start = getPageStart() + step * PAGE_SIZE;
  if (start >= 0 && start < items.length) moveCursor(start);
}

function selectNextUndecided() {
  const index = items.findIndex((item, index) => index > cursor && isUndecided(item));
  if (index >= 0 || items.some(isUndecided)) moveCursor(index >= 0 ? index : items.findIndex(isUndecided));
  else showMessage("Every item in this list is decided.");
}

function sortByColumn(column) {
  classOrder = {
    column,
    isDescending: column === classOrder.column ? !classOrder.isDescending : Boolean(column.format),
  };
  filterItems();
  document.querySelector("[aria-sort] button").focus();
}

function showClassItems({ name, suspectCount, suggestedCount, duplicateCount }) {
  showView(duplicateCount && !(suspectCount + suggestedCount) ? "duplicates" : "suspects", `"${name}"`);
}

/** Record `action`, or clear the decision if it is null. A click must not scroll the page under the pointer. */
function decideItem(item, action, shouldAdvance) {
  function commitDecision(decision) {
    recordDecisions([[item.key, decision]]);
    const subject = isPair(item) ? `${item.label} and ${item.twin}` : `Sample ${item.index}`;
    showMessage(`${subject}: ${decision ? describeDecision(item, decision) : "undecided"}`);
    if (shouldAdvance) return moveCursor(items.indexOf(item) + 1);
    render();
    getElement(item.key).focus({ preventScroll: true });
  }
  if (action === "relabel") openRelabelDialog(item, (label) => commitDecision({ action, label }));
  else commitDecision(action && { action });
}

function decideSelectedItem(action) {
  const item = view === "classes" ? undefined : items[cursor];
  if (item && (action === null || getActions(item).includes(action))) decideItem(item, action, action !== null);
}

function acceptRemaining() {
  const remaining = items.filter(isUndecided);
  recordDecisions(remaining.map(({ key }) => [key, { action: "accept" }]));
  showMessage(`Accepted ${formatQuantity(remaining.length, "suggestion")}.`);
  render();
}

function undoLastStep() {
  const changed = revertLastStep();
  if (!changed.length) return;
  if (!items.includes(changed[0])) showView(isPair(changed[0]) ? "duplicates" : "suspects");
  moveCursor(items.indexOf(changed[0]));
  showMessage(`Undid ${formatQuantity(changed.length, "decision")}.`);
}

function exportDecisions() {
  const href = URL.createObjectURL(new Blob([serializeDecisions()], { type: "application/json" }));
  createElement("a", { href, download: "decisions.json" }).click();
  showMessage(`Exported ${formatQuantity(decisions.size, "decision")} for fastloss apply --decisions.`);
}

async function importDecisions({ target }) {
  const [file] = target.files;
  try {
    const entries = parseDecisions(await file.text());
    showError("");
    if (entries.length) recordDecisions(entries);
    showMessage(`Imported ${formatQuantity(entries.length, "decision")}.`);
    filterItems();
  } catch (error) {
    showError(`${file.name} cannot be imported: ${error.message}.`);
  }
  target.value = "";
}

const showHelp = () => getElement("help-dialog").showModal();

// Only these shortcuts repeat while their key is held.
const NAVIGATION_SHORTCUTS = {
  j: () => moveCursor(cursor + 1),
  k: () => moveCursor(cursor - 1),
  arrowdown: () => moveCursor(cursor + 1),
  arrowup: () => moveCursor(cursor - 1),
  n: selectNextUndecided,
};
const SHORTCUTS = {
  ...Object.fromEntries(
    Object.entries(ACTIONS).map(([action, { key }]) => [key.toLowerCase(), () => decideSelectedItem(action)]),
  ),
  c: () => decideSelectedItem(null),
  u: undoLastStep,
  e: exportDecisions,
  arrowleft: () => changePage(-1),
  arrowright: () => changePage(1),
  1: () => showView("suspects"),
  2: () => showView("duplicates"),
  3: () => showView("classes"),
  "/": () => getElement("search").focus(),
  "?": showHelp,
};

function handleKey(event) {
  const key = event.key.toLowerCase();
  if (event.defaultPrevented || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.target.matches("input, select")) {
    if (key === "enter") scrollToCursor();
    return;
  }
  const navigate = view === "classes" ? undefined : NAVIGATION_SHORTCUTS[key];
  const isUndoChord = key === "z" && !event.shiftKey;
  const command = event.ctrlKey || event.metaKey ? isUndoChord && undoLastStep : (navigate ?? SHORTCUTS[key]);
  if (!command) return;
  event.preventDefault();
  if (navigate || !event.repeat) command();
}

for (const button of document.querySelectorAll("[data-view]")) button.onclick = () => showView(button.dataset.view);
getElement("search").oninput = filterItems;
getElement("status-filter").onchange = () => {
  filterItems();
  scrollToCursor();
};
getElement("accept-remaining").onclick = acceptRemaining;
getElement("previous-page").onclick = () => changePage(-1);
getElement("next-page").onclick = () => changePage(1);
getElement("undo").onclick = undoLastStep;
getElement("export").onclick = exportDecisions;
getElement("import").onclick = () => getElement("import-file").click();
getElement("import-file").onchange = importDecisions;
getElement("help").onclick = showHelp;
getElement("content").addEventListener("focusin", selectFocusedCard);
addEventListener("keydown", handleKey);
// Another tab with the same audit has saved a decision.
addEventListener("storage", ({ key }) => {
  if (key !== STORAGE_KEY) return;
  loadDecisions();
  render();
});

history.scrollRestoration = "manual";
loadDecisions();
renderSummary();
showView(audit.suspects.some(isUndecided) || !audit.duplicates.some(isUndecided) ? "suspects" : "duplicates");
