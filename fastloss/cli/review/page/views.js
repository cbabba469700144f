// The cards of suspects and of duplicate pairs, and the table of classes.

const ACTIONS = {
  accept: { key: "A", caption: "Accept" },
  reject: { key: "R", caption: "Reject" },
  relabel: { key: "L", caption: "Relabel" },
  drop: { key: "D", caption: "Drop" },
  swap: { key: "S", caption: "Use the other name" },
};

const isPair = (item) => "twin" in item;
const getActions = (item) => (isPair(item) ? ["accept", "reject", "swap"] : ["accept", "reject", "relabel", "drop"]);

/** Describe the effect of a decision on `item`. */
function describeDecision(item, { action, label }) {
  if (isPair(item)) {
    const otherName = item.suggested === item.label ? item.twin : item.label;
    return action === "reject" ? "Keep both classes" : `Merge as ${action === "swap" ? otherName : item.suggested}`;
  }
  if (action === "reject") return `Keep as ${item.label}`;
  const newLabel = action === "accept" ? item.suggested : label;
  return newLabel == null ? "Drop" : `Relabel to ${newLabel}`;
}

function listGroups(item) {
  if (isPair(item)) return [createClassGroup("Class", item.label), createClassGroup("Class", item.twin)];
  const outlierGroup = {
    heading: [createMutedText("Suggested "), "drop"],
    indices: [],
    placeholder: "The sample matches no class",
  };
  const suggestedGroup = item.suggested === null ? outlierGroup : createClassGroup("Suggested", item.suggested);
  return [createSuspectGroup(item), createClassGroup("Given", item.label), suggestedGroup];
}

function describeEvidence(item) {
  if (isPair(item)) return `Cosine ${item.cosine.toFixed(2)}`;
  if (item.probability === null) return `Score ${item.score.toFixed(2)}`;
  return `${item.probability > 0.99 ? "Over 99" : Math.round(100 * item.probability)}% likely mislabeled`;
}

/** Create the card of a suspect or a pair. Its buttons call `onAction(action)`, where null clears the decision. */
function createCard(item, onAction) {
  const buttons = getActions(item).map((action) => {
    const { key, caption } = ACTIONS[action];
    const attributes = { value: action, "aria-keyshortcuts": key, click: () => onAction(action) };
    return createElement("button", attributes, caption, createElement("kbd", { "aria-hidden": true }, key));
  });
  const clearButton = createElement("button", { class: "link", click: () => onAction(null) }, "Clear");
  const controls = createElement(
    "div",
    { class: "controls" },
    createElement("p", {}, describeEvidence(item)),
    buttons,
    createElement("p", { class: "decision" }, createName(""), clearButton),
  );
  const name = isPair(item) ? `Classes ${item.label} and ${item.twin}` : `Sample ${item.index}, given ${item.label}`;
  return createElement(
    "article",
    { id: item.key, tabindex: -1, "aria-label": name },
    createComparison(listGroups(item)),
    controls,
  );
}

/** Show the current decision on `item` in its card. */
function updateCard(card, item, isSelected) {
  const decision = decisions.get(item.key);
  card.setAttribute("aria-current", isSelected);
  if (decision) card.dataset.action = decision.action;
  else delete card.dataset.action;
  for (const button of card.querySelectorAll("button[value]")) {
    button.setAttribute("aria-pressed", button.value === decision?.action);
  }
  const [description, clearButton] = card.querySelector(".decision").children;
  const text = `${decision ? "" : "Suggestion: "}${describeDecision(item, decision ?? { action: "accept" })}`;
  if (description.textContent !== text) description.textContent = text;
  clearButton.hidden = !decision;
}

const CLASS_COLUMNS = [
  { title: "Class", getValue: (entry) => entry.name },
  { title: "Samples", getValue: (entry) => entry.size, format: formatCount },
  { title: "Suspects", getValue: (entry) => entry.suspectCount, format: formatCount },
  { title: "Suspect fraction", getValue: (entry) => entry.suspectCount / (entry.size || 1), format: formatPercentage },
  { title: "Suggested for", getValue: (entry) => entry.suggestedCount, format: formatCount },
  { title: "Duplicates", getValue: (entry) => entry.duplicateCount, format: formatCount },
];

function sortClasses(entries, { column, isDescending }) {
  const compare = column.format ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  return entries.toSorted((a, b) => (isDescending ? -1 : 1) * compare(column.getValue(a), column.getValue(b)));
}

function createClassTable(entries, order, onSort, onSelect) {
  const headers = CLASS_COLUMNS.map((column) => {
    const direction = order.isDescending ? "descending" : "ascending";
    return createElement(
      "th",
      { scope: "col", class: column.format ? "number" : null, "aria-sort": column === order.column ? direction : null },
      createElement("button", { class: "link", click: () => onSort(column) }, column.title),
    );
  });
  if (audit.hasImages) headers.push(createElement("th", { scope: "col" }, "Typical samples"));
  const rows = entries.map((entry) => {
    const link = createElement("button", { class: "link", click: () => onSelect(entry) }, createName(entry.name));
    return createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, link),
      CLASS_COLUMNS.slice(1).map(({ getValue, format }) =>
        createElement("td", { class: "number" }, format(getValue(entry))),
      ),
      audit.hasImages ? createElement("td", {}, createFigures(entry.typical)) : null,
    );
  });
  const head = createElement("thead", {}, createElement("tr", {}, headers));
  return createElement("table", { class: "classes" }, head, createElement("tbody", {}, rows));
}

function renderSummary() {
  const { sampleCount, classCount, suspectCount, outlierCount, pairCount, noiseRate, warning } = audit.summary;
  document.title = `Label review: ${audit.name}`;
  getElement("dataset-name").textContent = audit.name;
  const statistics = [
    ["Samples", formatCount(sampleCount)],
    ["Classes", formatCount(classCount)],
    ["Estimated wrong labels", noiseRate === null ? "unknown" : formatPercentage(noiseRate)],
    ["To relabel", formatCount(suspectCount - outlierCount)],
    ["To drop", formatCount(outlierCount)],
    ["Duplicate pairs", formatCount(pairCount)],
  ];
  for (const [term, value] of statistics) {
    getElement("summary").append(
      createElement("div", {}, createElement("dt", {}, term), createElement("dd", {}, value)),
    );
  }
  const notices = Object.entries({ suspects: suspectCount, duplicates: pairCount, classes: classCount })
    .filter(([name, count]) => audit[name].length < count)
    .map(
      ([name, count]) =>
        `This page shows ${formatCount(audit[name].length)} of the ${formatCount(count)} ${name}; ${name}.csv lists all.`,
    );
  if (warning) notices.unshift(`Warning: ${warning}.`);
  getElement("summary-notice").textContent = notices.join(" ");
  getElement("summary-notice").hidden = !notices.length;
}
