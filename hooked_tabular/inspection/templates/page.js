const $ = (id) => document.getElementById(id);
const chosen = (id) => $(id).selectedIndex;
const numbers = (n) => [...Array(n).keys()];
const percent = (share) => `${(100 * share).toFixed(2)}%`;
// Plotly reads tags in its labels, and the table's text must stay text.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const DASHES = ["solid", "dash", "dot", "dashdot"];

const first = DATA.rows[0];
const nLayers = first.votes.length;
const headNames = (withMean) => [...numbers(withMean - 1).map(String), "mean"];
const heads = headNames(first.votes[0].length);
const linked = DATA.token_stage === "blocks";

function predicted(row) {
  if (DATA.classes) return DATA.classes[row.classes[0]];
  return String(Number(row.lens[0].at(-1).toPrecision(7)));
}

function draw(id, traces, layout) {
  const shared = {
    height: 330,
    margin: { l: 45, r: 10, t: 10, b: 40 },
    font: { family: "system-ui, sans-serif", size: 12 },
  };
  for (const axis of ["xaxis", "yaxis"]) {
    layout[axis] = { fixedrange: true, automargin: true, zeroline: false, ...layout[axis] };
  }
  const config = { displayModeBar: false, responsive: true };
  return Plotly.react(id, traces, { ...shared, ...layout }, config);
}

function drawLens(row, layer) {
  const x = numbers(nLayers + 1).map((depth) => depth - 1);
  const traces = row.lens.map((y, i) => {
    const style = DATA.classes ? row.classes[i] : 0;
    return {
      x, y,
      name: plain(DATA.classes ? DATA.classes[style] : "prediction"),
      mode: "lines+markers",
      line: { color: PALETTE[style % PALETTE.length], dash: DASHES[style % DASHES.length] },
    };
  });
  if (!DATA.classes && row.value !== null) {
    const line = { color: "black", dash: "dot" };
    traces.push({ x, y: x.map(() => row.value), name: "truth", mode: "lines", line });
  }
  const ticks = x.filter((i) => i < 0 || (nLayers > 12 ? i % 4 === 3 : true));
  return draw("lens", traces, {
    xaxis: {
      title: { text: "after layer" },
      tickvals: ticks,
      ticktext: ticks.map((i) => (i < 0 ? "start" : i)),
      tickangle: 0,
    },
    yaxis: DATA.classes
      ? { title: { text: "probability" }, range: [-0.03, 1.03] }
      : { title: { text: plain(DATA.target) } },
    showlegend: true,
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    shapes: [{
      type: "rect", x0: layer - 0.3, x1: layer + 0.3, yref: "paper", y0: 0, y1: 1,
      fillcolor: "#eef1f4", line: { width: 0 }, layer: "below",
    }],
  });
}

function drawVotes(row, layer, head) {
  $("votes-note").textContent = (DATA.classes
    ? `Its share of attention on context rows of the predicted class, ${predicted(row)}.`
    : "The context's targets, averaged by its attention.") + " Click a head to pick it.";
  const trace = {
    type: "heatmap",
    z: heads.map((_, h) => row.votes.map((byHead) => byHead[h])),
    colorscale: "Cividis",
    colorbar: { thickness: 12 },
    hovertemplate: "layer %{x}, head %{y}: %{z:.3g}<extra></extra>",
    ...(DATA.classes && { zmin: 0, zmax: 1 }),
  };
  return draw("votes", [trace], {
    xaxis: { title: { text: "layer" }, dtick: nLayers > 12 ? 4 : 1 },
    yaxis: {
      title: { text: "head" }, tickvals: numbers(heads.length), ticktext: heads, autorange: "reversed",
    },
    shapes: [{
      type: "rect", x0: layer - 0.5, x1: layer + 0.5, y0: head - 0.5, y1: head + 0.5,
      line: { color: PALETTE[4], width: 3 },
    }],
  });
}

function drawColumns(row) {
  const [site, head] = [chosen("column-site"), chosen("column-head")];
  const names = row.reads.index[site][head].map((token) => DATA.tokens[token]);
  const trace = {
    type: "bar",
    orientation: "h",
    x: row.reads.weight[site][head],
    y: numbers(names.length),
    hovertext: names.map(plain),
    hoverinfo: "text+x",
    marker: { color: PALETTE[0] },
  };
  const brief = (name) => (name.length > 36 ? `${name.slice(0, 18)}…${name.slice(-17)}` : name);
  return draw("columns", [trace], {
    height: Math.max(305, 14 * names.length + 50),
    xaxis: { title: { text: "weight" }, rangemode: "tozero" },
    yaxis: {
      tickvals: trace.y, ticktext: names.map(brief).map(plain), tickfont: { size: 11 },
      autorange: "reversed",
    },
  });
}

function listAttended(row, layer, head) {
  const [places, weights] = [row.attends.index[layer][head], row.attends.weight[layer][head]];
  $("attended").replaceChildren();
  const add = (tag, texts) => {
    const line = $("attended").insertRow();
    for (const text of texts) line.appendChild(document.createElement(tag)).textContent = text;
    return line;
  };
  add("th", ["weight", "row", DATA.target, ...DATA.columns]);
  add("td", ["test row", row.id, row.label ?? "?", ...row.cells]).className = "test";
  places.forEach((place, i) => {
    const { id, label, cells } = DATA.context[place];
    const filled = `${(100 * weights[i]) / (weights[0] || 1)}%`;
    add("td", [percent(weights[i]), id, label, ...cells]).cells[0].style.background =
      `linear-gradient(to right, #b8dcf3 ${filled}, transparent ${filled})`;
  });
  const total = weights.reduce((a, b) => a + b);
  $("attended-note").textContent =
    `At its label token. These ${places.length} of ${DATA.n_context} rows get ${percent(total)} of the ` +
    `weight${DATA.has_thinking ? "; thinking rows get some of the rest" : ""}.`;
}

async function update() {
  const [row, layer, head] = [DATA.rows[chosen("row")], chosen("layer"), chosen("head")];
  listAttended(row, layer, head);
  await Promise.all([drawLens(row, layer), drawVotes(row, layer, head), drawColumns(row)]);
}

function pick(layer, head) {
  [$("layer").selectedIndex, $("head").selectedIndex] = [layer, head];
  if (linked) {
    if (DATA.token_sites[chosen("column-site")].layer !== layer) {
      $("column-site").selectedIndex = DATA.token_sites.findIndex((site) => site.layer === layer);
    }
    $("column-head").selectedIndex = head;
  }
  return update();
}

function step(by) {
  $("row").selectedIndex = (chosen("row") + by + DATA.rows.length) % DATA.rows.length;
  update();
}

const options = {
  row: DATA.rows.map((row) =>
    `${row.id}: predicted ${predicted(row)}${row.label === null ? "" : `, is ${row.label}`}`),
  layer: numbers(nLayers),
  head: heads,
  "column-site": DATA.token_sites.map((site) => site.name),
  "column-head": headNames(first.reads.index[0].length),
};
for (const [id, texts] of Object.entries(options)) {
  $(id).append(...texts.map((text, i) => new Option(text, i)));
  $(id).onchange = ["layer", "head"].includes(id) ? () => pick(chosen("layer"), chosen("head")) : update;
}
$("column-site").selectedIndex = DATA.token_sites.length - 1;
$("column-head").selectedIndex = options["column-head"].length - 1;
$("previous").onclick = () => step(-1);
$("next").onclick = () => step(1);
$("scope").textContent =
  `${DATA.rows.length} of ${DATA.n_test} test rows, and ${DATA.n_context} context rows.` +
  (DATA.columns.length < DATA.n_columns
    ? ` The table below has the first ${DATA.columns.length} of ${DATA.n_columns} columns.`
    : "");
const nBars = first.reads.index[0][0].length;
$("columns-note").textContent = (linked
  ? "The label token's attention within its row"
  : "The attention of the CLS tokens, which build the row's one vector before the layers above") +
  (nBars < DATA.tokens.length ? `: the top ${nBars} of ${DATA.tokens.length} tokens.` : ".");

pick(nLayers - 1, heads.length - 1).then(() => {
  $("lens").on("plotly_click", ({ points }) => pick(Math.max(0, points[0].x), chosen("head")));
  $("votes").on("plotly_click", ({ points }) => pick(points[0].x, points[0].y));
});
