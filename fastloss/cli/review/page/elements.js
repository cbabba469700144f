// The audit's data, and the DOM elements that display it. Names are only ever inserted as text nodes.

const getElement = (id) => document.getElementById(id);
const audit = JSON.parse(getElement("audit-data").textContent);
const classesByName = new Map(audit.classes.map((entry) => [entry.name, entry]));
const thumbnails = new Map(); // base64 JPEG by sample index; null for an unreadable image

const formatCount = new Intl.NumberFormat("en").format;
const formatPercentage = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const formatQuantity = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Create an element. A function in `attributes` is an event listener; null attributes and children are omitted. */
function createElement(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child != null));
  return element;
}

const createName = (name) => createElement("span", { class: "name" }, name);
const createMutedText = (text) => createElement("span", { class: "muted" }, text);

function loadThumbnail(image) {
  const thumbnail = thumbnails.get(Number(image.dataset.index));
  if (thumbnail) image.src = `data:image/jpeg;base64,${thumbnail}`;
  else if (thumbnail === null) image.alt = "Unreadable image";
}

/** Register [index, thumbnail] entries. The scripts at the end of the page call this as they are parsed. */
function addThumbnails(entries) {
  for (const [index, thumbnail] of entries) thumbnails.set(index, thumbnail);
  document.querySelectorAll("img:not([src])").forEach(loadThumbnail);
}

function createFigure(index) {
  const { name } = audit.samples[index];
  const image = createElement("img", { alt: name, decoding: "async", "data-index": index });
  loadThumbnail(image);
  return createElement("figure", { title: name }, image, createElement("figcaption", {}, name.split(/[\\/]/).at(-1)));
}

const createFigures = (indices) => createElement("div", { class: "samples" }, indices.map(createFigure));

// A group is a heading with sample indices, and the text to show if there are none.

function createClassGroup(caption, name) {
  const { size, typical } = classesByName.get(name) ?? { size: 0, typical: [] };
  return {
    heading: [
      createMutedText(`${caption} `),
      createName(name),
      createElement("span", { class: "muted size" }, ` ${formatQuantity(size, "sample")}`),
    ],
    indices: typical,
    placeholder: "No typical sample to show",
  };
}

function createSuspectGroup({ index }) {
  return { heading: [createMutedText("Sample "), String(index)], indices: [index], isSuspect: true };
}

function createImageComparison(groups) {
  const panels = groups.map(({ heading, indices, placeholder }) =>
    createElement(
      "div",
      {},
      createElement("h2", {}, heading),
      indices.length ? createFigures(indices) : createMutedText(placeholder),
    ),
  );
  return createElement("div", { class: groups[0].isSuspect ? "comparison with-suspect" : "comparison" }, panels);
}

function createColumnComparison(groups) {
  const columns = ["index", ...audit.columns];
  const createCell = (text) => createElement("td", {}, createName(text));
  const bodies = groups.map(({ heading, indices, placeholder, isSuspect }) => {
    const rows = indices.map((index) => [String(index), ...audit.samples[index].cells].map(createCell));
    if (!rows.length) rows.push([createElement("td", { colspan: columns.length, class: "muted" }, placeholder)]);
    rows[0].unshift(createElement("th", { scope: "rowgroup", rowspan: rows.length }, heading));
    const rowElements = rows.map((cells) => createElement("tr", {}, cells));
    return createElement("tbody", { class: isSuspect ? "suspect" : null }, rowElements);
  });
  const headers = columns.map((name) => createElement("th", { scope: "col" }, createName(name)));
  const head = createElement("thead", {}, createElement("tr", {}, createElement("td", {}), headers));
  return createElement("div", { class: "columns" }, createElement("table", {}, head, bodies));
}

const createComparison = audit.hasImages ? createImageComparison : createColumnComparison;

function showError(text) {
  getElement("error").textContent = text;
  getElement("error").hidden = !text;
}
