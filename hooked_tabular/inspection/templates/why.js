// The prediction, and the rows and columns that push for and against it.
const FEW_COLUMNS = 10;
const isWrong = (row) => Boolean(DATA.classes) && row.truth !== null && row.truth !== row.prediction;
const colourOf = (row, i) => PALETTE[DATA.classes.length <= PALETTE.length ? row.classes[i] : i];

function summary(row) {
  const mark = !DATA.classes || row.truth === null ? "" : isWrong(row) ? "✗ " : "✓ ";
  const chance = DATA.classes ? ` (${percent(row.chances[0])})` : "";
  const truth = row.truth === null ? "" : `, is ${row.label}`;
  return `${mark}${row.id}: predicted ${prediction(row)}${chance}${truth}`;
}

function showVerdict(row) {
  const parts = [`Row ${place(row)}: ${DATA.target} is predicted as `, element("b", prediction(row))];
  if (DATA.classes) parts.push(`, with probability ${percent(row.chances[0])}`);
  if (row.truth === null) parts.push(".");
  else if (!DATA.classes) parts.push(". It is ", element("b", row.label), ".");
  else if (isWrong(row)) parts.push(". ", element("b", `Wrong: it is ${row.label}.`, "wrong"));
  else parts.push(". That is right.");
  $("verdict").replaceChildren(...parts);
  $("chances").replaceChildren(...(row.classes ?? []).map((k, i) => {
    const swatch = element("i", [], "inside");
    swatch.style.background = colourOf(row, i);
    const text = `${DATA.classes[k]}: ${percent(row.chances[i])}`;
    const isTrue = k === row.truth;
    return element("li", [swatch, isTrue ? `${text} (true class)` : text], isTrue ? "true" : "");
  }));
}

const scoreName = (row) => (DATA.classes
  ? `the lead of “${prediction(row)}” over the next class, in logits`
  : `the predicted ${DATA.target}`);

function listPushes(row) {
  const { index, exact } = row.pushes;
  const [values, estimates] = [row.pushes.value.map(Number), row.pushes.estimate.map(Number)];
  const bars = values.map((value, i) => {
    const made = bar(`${signed(value)} ${exact[i] ? "✓" : "≈"}`, value / largest(values), !exact[i]);
    made.title = exact[i] ? `Exact. The gradient gave ${signed(estimates[i])}.` : "Estimated.";
    return made;
  });
  listRows($("pushes"), "influence", row, index, bars);
  $("pushes-note").textContent = `What each row adds to ${scoreName(row)}. ` + (DATA.classes
    ? `Rows with + push for “${prediction(row)}”, and rows with − against.`
    : "Rows with + push it up, and rows with − down.");
  const error = Number(row.pushes.error);
  $("agreement").textContent =
    "✓ is exact: the model was run without that row. ≈ is the gradient's estimate" +
    (Number.isNaN(error) ? "." : `, which was off by ${percent(error, 0)} on the exact rows.`) +
    (values.every(Number.isFinite) ? "" : " Without its only row, a class cannot be predicted: that is ∞.");
}

function listShares(row, view) {
  const { index, value, exact, from, to } = row.shares;
  const seen = numbers(index.length).filter((i) => !DATA.dropped.includes(index[i]));
  const top = seen.filter((i) => value[i] !== 0).slice(0, FEW_COLUMNS);
  const all = view.columns === "all";
  $("shares").replaceChildren();
  addLine($("shares"), "th", ["influence", "column", "this row", "typical"]);
  for (const i of (all ? seen : top).sort((a, b) => value[b] - value[a])) {
    const { typical, cells } = DATA.explained[index[i]];
    const first = bar(signed(value[i]), value[i] / largest(value));
    const texts = [cells[view.row], typical].map(readable);
    addLine($("shares"), "td", [first, DATA.columns[index[i]], ...texts]);
  }
  const [start, end] = [from, to].map((x) => (DATA.classes ? signed(x) : quantity(x, 10 * (to - from))));
  $("shares-note").textContent =
    `A typical row has the context's medians and commonest categories. For it, ${scoreName(row)}` +
    `${DATA.classes ? "," : ""} is ${start}, and for this row ${end}. ` +
    `${exact ? "Exact" : "Sampled"} Shapley values share out the difference; a typical cell gets 0.`;
  $("more").hidden = seen.length === top.length;
  $("more").textContent = all ? "Show fewer columns" : `Show ${seen.length} columns`;
}

function showWhy(row, view) {
  [$("pushes-part").hidden, $("shares-part").hidden] = [!row.pushes, !row.shares];
  if (row.pushes) listPushes(row);
  if (row.shares) listShares(row, view);
  $("reasons").textContent = DATA.reasons.map((reason) => `A part is left out. ${reason}`).join(" ");
  $("dropped").textContent = DATA.dropped.length
    ? `Dropped, so the model never sees them: ${DATA.dropped.map((j) => DATA.columns[j]).join(", ")}.`
    : "";
}
