// The table of tensors. Only one page of rows is ever in the document, so its size does not matter.

const PAGE_ROWS = 15;

function readTensors() {
  const { texts, rows } = embedded("table");
  return rows.map(([bytes, ...places]) => {
    const cells = places.map((place) => texts[place]);
    const [card, name, layer, kind, dtype, dimensions, action, reason] = cells;
    return { bytes, card, name, layer, kind, dtype, dimensions, action, reason, text: cells.join("\n").toLowerCase() };
  });
}

function tensorRow(tensor, withCard) {
  const note = (text) => element("small", "", text);
  // A long name breaks best after a slash.
  const name = tensor.name.split(/(?<=\/)/).flatMap((part) => [part, document.createElement("wbr")]);
  const place = [withCard && tensor.card, !tensor.name.includes(tensor.layer) && tensor.layer].filter(Boolean);
  return element(
    "tr",
    "",
    element("td", "", element("span", "mono", ...name), note(place.join(", "))),
    element("td", "word", tensor.kind),
    element("td", "", tensor.dimensions),
    element("td", "number", formatSize(tensor.bytes), note(tensor.dtype)),
    element("td", "", element("span", `tag ${tensor.action}`, tensor.action)),
    element("td", "", tensor.reason),
  );
}

function setUpTable(tensors) {
  const [search, actions, body, count, previous, next] = ["search", "actions", "rows", "count", "previous", "next"].map(
    (id) => document.getElementById(id),
  );
  const sorters = document.querySelectorAll("[data-sort]");
  const severalCards = tensors.some((tensor) => tensor.card !== tensors[0].card);
  const collator = new Intl.Collator("en", { numeric: true });
  const number = (value) => value.toLocaleString("en");
  let [action, first] = ["all", 0];

  function show(firstRow) {
    first = firstRow;
    const words = search.value.toLowerCase().split(/\s+/);
    const found = tensors.filter((tensor) => words.every((word) => tensor.text.includes(word)));
    const having = (name) => found.filter((tensor) => name === "all" || tensor.action === name);
    for (const button of actions.children) {
      button.textContent = `${button.value} ${number(having(button.value).length)}`;
      button.setAttribute("aria-pressed", button.value === action);
    }
    const chosen = having(action);
    const page = chosen.slice(first, first + PAGE_ROWS);
    const bytes = chosen.reduce((sum, tensor) => sum + tensor.bytes, 0);
    body.replaceChildren(...page.map((tensor) => tensorRow(tensor, severalCards)));
    count.textContent = chosen.length
      ? `${number(first + 1)} to ${number(first + page.length)} of ${number(chosen.length)}, ${formatSize(bytes)} in all`
      : "No tensor matches.";
    previous.disabled = first === 0;
    next.disabled = first + PAGE_ROWS >= chosen.length;
  }

  function sort(key, sign) {
    const compare = key === "bytes" ? (a, b) => a - b : collator.compare;
    tensors.sort((a, b) => sign * compare(a[key], b[key]));
    for (const { dataset, parentElement } of sorters) {
      parentElement.ariaSort = dataset.sort !== key ? null : sign > 0 ? "ascending" : "descending";
    }
    show(0);
  }

  for (const name of new Set(["all", ...tensors.map((tensor) => tensor.action).sort().reverse()])) {
    const button = Object.assign(element("button", ""), { type: "button", value: name });
    button.addEventListener("click", () => {
      action = name;
      show(0);
    });
    actions.append(button);
  }
  for (const button of sorters) {
    button.addEventListener("click", () => {
      const sign = { ascending: -1, descending: 1 }[button.parentElement.ariaSort];
      sort(button.dataset.sort, sign ?? (button.dataset.sort === "bytes" ? -1 : 1));
    });
  }
  for (const link of document.querySelectorAll("[data-search]")) {
    link.addEventListener("click", () => {
      [search.value, action] = [link.dataset.search, "all"];
      show(0);
    });
  }
  search.addEventListener("input", () => show(0));
  previous.addEventListener("click", () => show(first - PAGE_ROWS));
  next.addEventListener("click", () => show(first + PAGE_ROWS));
  sort("bytes", -1);
}

if (document.getElementById("tensors")) setUpTable(readTensors());
