const byId = (id) => document.getElementById(id);
const fixed = (x) => (x === null || x === undefined ? "–" : x.toFixed(2));
const percent = (x) => `${Number((100 * x).toPrecision(2))}%`;
let current = UNITS[0];

// Users' text only ever goes into textContent.
function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text ?? "–", title: text ?? "", className });
}

function bar(text, share) {
  const cell = element("td", text, share < 0 ? "bar negative" : "bar");
  cell.style.setProperty("--share", `${100 * Math.abs(share)}%`);
  return cell;
}

function line(cells, className = "") {
  const row = element("tr", "", className);
  row.append(...cells);
  return row;
}

function showConcepts(unit) {
  const names = ["Concept", "Correlation", "Chance", "Mean when it fires", "Mean overall"];
  const lines = unit.concepts.map((concept) => {
    const means = [concept.when_firing, concept.overall].map((x) => element("td", x));
    const correlation = bar(fixed(concept.correlation), concept.correlation);
    const cells = [element("td", concept.name), correlation, element("td", fixed(concept.chance))];
    return line([...cells, ...means], Math.abs(concept.correlation) <= concept.chance ? "faint" : "");
  });
  byId("concepts").replaceChildren(line(names.map((name) => element("th", name, "about"))), ...lines);
}

function showRows(unit) {
  const keys = [...(MANY_TABLES ? ["table"] : []), "row", "role", "token", "label", "prediction"];
  const capital = (key) => key[0].toUpperCase() + key.slice(1);
  const lines = [];
  let heading = null;
  for (const row of unit.rows) {
    const edge = (i) => (i ? "" : "first");
    if (heading !== (heading = JSON.stringify(row.columns))) {
      const about = ["activation", ...keys].map((key) => element("th", capital(key), "about"));
      lines.push(line([...about, ...row.columns.map((name, i) => element("th", name, edge(i)))]));
    }
    const activation = bar(row.activation, row.activation / unit.rows[0].activation);
    const cells = row.cells.map((text, i) => element("td", text, `${edge(i)} ${row.own.includes(i) ? "own" : ""}`));
    lines.push(line([activation, ...keys.map((key) => element("td", row[key])), ...cells]));
  }
  byId("rows").replaceChildren(...lines);
}

function show(unit) {
  current = unit;
  byId("name").textContent = `${NOUN} ${unit.number}`;
  byId("frequency").textContent = `It is above zero on ${percent(unit.frequency)} of the vectors.`;
  showConcepts(unit);
  showRows(unit);
  for (const button of byId("units").children) button.setAttribute("aria-current", button.unit === unit);
}

function list() {
  const wanted = byId("find").value.trim().toLowerCase();
  const found = UNITS.map((unit) => {
    const named = !wanted || String(unit.number) === wanted;
    const concept = unit.concepts.find((one) => named || one.name.toLowerCase().includes(wanted));
    return { unit, concept, listed: named || concept };
  }).filter((one) => one.listed);
  const key = {
    correlation: (one) => -Math.abs(one.concept?.correlation ?? 0),
    frequency: (one) => -one.unit.frequency,
    number: (one) => one.unit.number,
  }[byId("order").value];
  found.sort((a, b) => key(a) - key(b));
  const buttons = found.map(({ unit, concept }) => {
    const button = Object.assign(element("button", ""), { unit, title: concept?.name ?? "", onclick: () => show(unit) });
    const parts = [unit.number, concept?.name, fixed(concept?.correlation), percent(unit.frequency)];
    button.append(...parts.map((text) => element("span", text)));
    return button;
  });
  byId("units").replaceChildren(...(buttons.length ? buttons : [element("p", "Nothing matches.", "note")]));
  show(found[0]?.unit ?? current);
}

byId("find").oninput = byId("order").onchange = list;
list();
