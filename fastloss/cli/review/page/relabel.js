// The dialog that selects a class for a suspect.

const MAX_CLASS_OPTIONS = 6;

/** Return the class names that contain `query`, best match first. The last option may be the name of a new class. */
function searchClassNames(query) {
  const lowercaseQuery = query.toLowerCase();
  const matches = [[], [], []];
  for (const { name } of audit.classes) {
    const offset = name.toLowerCase().indexOf(lowercaseQuery);
    if (offset >= 0) matches[name === query ? 0 : offset === 0 ? 1 : 2].push(name);
  }
  const names = matches.flat().slice(0, MAX_CLASS_OPTIONS);
  const isValidName = audit.hasIntegerLabels ? /^(0|[1-9]\d*)$/.test(query) : query !== "";
  return isValidName && !classesByName.has(query) ? [...names, query] : names;
}

function createClassOption(name, attributes) {
  const entry = classesByName.get(name);
  const detail = entry ? formatQuantity(entry.size, "sample") : "new class";
  const text = createElement("span", {}, createName(name), createMutedText(` · ${detail}`));
  return createElement("li", attributes, text, entry && audit.hasImages ? createFigures(entry.typical) : null);
}

/** Open the dialog, which calls `onSelect(name)` unless it is canceled. */
function openRelabelDialog(suspect, onSelect) {
  const [dialog, input] = [getElement("relabel-dialog"), getElement("class-search")];
  let names, activeIndex;

  function selectName(name) {
    dialog.close();
    onSelect(name);
  }

  function renderOptions() {
    const options = names.map((name, index) =>
      createClassOption(name, {
        id: `class-option-${index}`,
        role: "option",
        "aria-selected": index === activeIndex,
        click: () => selectName(name),
      }),
    );
    getElement("class-options").replaceChildren(...options);
    input.setAttribute("aria-activedescendant", options[activeIndex]?.id ?? "");
  }

  function updateOptions() {
    const query = input.value.trim();
    names = searchClassNames(query);
    // Enter alone must not select an arbitrary class, or create one from a typo.
    activeIndex = query && classesByName.has(names[0]) ? 0 : -1;
    renderOptions();
  }

  input.oninput = updateOptions;
  input.onkeydown = (event) => {
    if (event.isComposing || !["Enter", "ArrowDown", "ArrowUp"].includes(event.key)) return;
    event.preventDefault();
    if (event.key !== "Enter") {
      activeIndex = Math.min(names.length - 1, Math.max(0, activeIndex + (event.key === "ArrowDown" ? 1 : -1)));
      renderOptions();
    } else if (activeIndex >= 0) {
      selectName(names[activeIndex]);
    }
  };
  input.value = "";
  updateOptions();
  getElement("relabel-sample").replaceChildren(createComparison([createSuspectGroup(suspect)]));
  dialog.showModal();
  input.focus();
}
