// The reviewer's decisions: undo, persistence in localStorage, and the file that `fastloss apply` reads.

const DECISIONS_FORMAT = 1;
const MAX_UNDO_STEPS = 500;
const STORAGE_KEY = `fastloss-review-${audit.id}`;

for (const suspect of audit.suspects) suspect.key = `sample-${suspect.index}`;
for (const pair of audit.duplicates) pair.key = `pair-${pair.index}`;
const itemsByKey = new Map([...audit.suspects, ...audit.duplicates].map((item) => [item.key, item]));

let decisions = new Map(); // {action, label} by item key; only "relabel" has a label
let undoSteps = []; // each step lists [key, previous decision or null]

function accessStorage(callback) {
  try {
    callback(localStorage);
  } catch (error) {
    showError(
      `This browser cannot save your progress (${error.name}). Export the decisions before you close the page.`,
    );
  }
}

function loadDecisions() {
  accessStorage((storage) => {
    const saved = JSON.parse(storage.getItem(STORAGE_KEY));
    if (saved) [decisions, undoSteps] = [new Map(saved.decisions), saved.undoSteps];
  });
}

function writeDecisions(entries) {
  for (const [key, decision] of entries) {
    if (decision) decisions.set(key, decision);
    else decisions.delete(key);
  }
  accessStorage((storage) => storage.setItem(STORAGE_KEY, JSON.stringify({ decisions: [...decisions], undoSteps })));
}

/** Record [key, decision] entries as one undo step. A null decision makes the item undecided. */
function recordDecisions(entries) {
  undoSteps = [...undoSteps, entries.map(([key]) => [key, decisions.get(key) ?? null])].slice(-MAX_UNDO_STEPS);
  writeDecisions(entries);
}

/** Revert the last step, and return the items that it changed. */
function revertLastStep() {
  const entries = undoSteps.pop() ?? [];
  writeDecisions(entries);
  return entries.map(([key]) => itemsByKey.get(key));
}

function serializeDecisions() {
  const listDecisions = (items) =>
    items.filter(({ key }) => decisions.has(key)).map(({ key, index }) => ({ index, ...decisions.get(key) }));
  const [suspects, duplicates] = [audit.suspects, audit.duplicates].map(listDecisions);
  return JSON.stringify({ format: DECISIONS_FORMAT, audit: audit.id, suspects, duplicates }, null, 1);
}

/** Return the [key, decision] entries of an exported file. Throws if it does not belong to this audit. */
function parseDecisions(text) {
  const file = JSON.parse(text);
  if (file?.format !== DECISIONS_FORMAT) throw new Error("it was not exported from a review page");
  if (file.audit !== audit.id) throw new Error(`it belongs to audit ${file.audit}, but this is audit ${audit.id}`);
  const parseEntries = (entries, prefix, actions) =>
    entries.map(({ index, action, label }) => {
      const key = `${prefix}-${index}`;
      if (!itemsByKey.has(key) || !actions.includes(action) || (action === "relabel" && typeof label !== "string")) {
        throw new Error(`its decision for ${prefix} ${index} is invalid`);
      }
      return [key, { action, label }];
    });
  return [
    ...parseEntries(file.suspects, "sample", ["accept", "reject", "relabel", "drop"]),
    ...parseEntries(file.duplicates, "pair", ["accept", "reject", "swap"]),
  ];
}
