// What both views are built from. The table's text only ever becomes a text node.
const $ = (id) => document.getElementById(id);
const numbers = (n) => [...Array(n).keys()];
const count = (n) => n.toLocaleString("en");
const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;
const LONG_TEXT = 160;

function element(tag, children, className = "") {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...[children].flat());
  return made;
}

function signed(value) {
  const size = Math.abs(value);
  if (Number.isNaN(size)) return "undefined";
  const digits = size === Infinity ? "∞" : size < 100 ? size.toPrecision(3) : size.toFixed(0);
  return size === 0 ? "0" : `${value > 0 ? "+" : "−"}${digits}`;
}

// A quantity, with enough digits to show a thousandth of `step`.
function quantity(value, step = value) {
  const decimals = 3 - Math.floor(Math.log10(Math.abs(step) || 1));
  return decimals > 20 ? value.toPrecision(4) : value.toFixed(Math.max(0, decimals));
}

function prediction(row) {
  if (DATA.classes) return DATA.classes[row.prediction];
  const moves = row.lens[0].map((value) => Math.abs(value - row.prediction));
  return quantity(row.prediction, Math.min(Math.abs(row.prediction), 10 * Math.max(...moves)));
}

// A long text opens on a click, or on Enter.
function readable(text) {
  if (text.length <= LONG_TEXT) return text;
  const start = element("span", `${[...text].slice(0, 60).join("")}…`);
  return element("details", [element("summary", start), text]);
}

function addLine(table, tag, contents) {
  const line = table.insertRow();
  line.append(...contents.map((content) => element(tag, element("div", content, "text"))));
  return line;
}

// The text, over a bar whose length is this share of the largest. A negative one is orange.
function bar(text, share, pale = false) {
  const colour = share < 0 ? (pale ? "#fbe6d6" : "#f3b48a") : pale ? "#dfeef8" : "#94c9ec";
  const end = percent(Math.min(1, Math.abs(share)) || 0);
  const made = element("span", text, "bar");
  made.style.background = `linear-gradient(to right, ${colour} ${end}, transparent ${end})`;
  return made;
}

const largest = (values) => Math.max(...values.map(Math.abs).filter(Number.isFinite), 0) || 1;
const place = (row) => (row.line === null ? row.id : `${row.id} (line ${row.line})`);

// The test row, and under it these context rows, each led by its bar.
function listRows(table, heading, row, places, bars) {
  table.replaceChildren();
  const names = DATA.columns.slice(0, DATA.n_shown).map((name, j) =>
    DATA.dropped.includes(j) ? [name, element("small", "dropped")] : name);
  addLine(table, "th", [heading, "row", DATA.target, ...names]);
  const add = (first, one) =>
    addLine(table, "td", [first, place(one), one.label ?? "?", ...one.cells.map(readable)]);
  add("test row", row).className = "test";
  places.forEach((at, i) => add(bars[i], DATA.context[at]));
  for (const line of table.rows) {
    for (const j of DATA.dropped) line.cells[j + 3]?.classList.add("dropped");
  }
}
