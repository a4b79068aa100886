// Attention and the logit lens. Plotly reads tags in its labels, so text is escaped for it.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const headNames = (withMean) => [...numbers(withMean - 1).map(String), "mean"];
const HEADS = headNames(DATA.rows[0].votes[0]?.length ?? 1);
const SITE_HEADS = headNames(DATA.rows[0].reads.index[0]?.length ?? 1);
const N_LAYERS = DATA.rows[0].lens[0].length - 1;
const ONE_EACH = DATA.row_sites.every((site, i) => site.layer === i);
const LAYERS = DATA.row_sites.map((site) => (ONE_EACH ? String(site.layer) : site.name));
const LINKED = DATA.token_stage === "blocks";

async function draw(id, traces, layout, onClick) {
  const shared = {
    height: 300,
    margin: { l: 45, r: 10, t: 10, b: 40 },
    font: { family: "system-ui, sans-serif", size: 12 },
    hoverlabel: { namelength: -1 },
    showlegend: false,
  };
  for (const axis of ["xaxis", "yaxis"]) {
    layout[axis] = { fixedrange: true, automargin: true, zeroline: false, ...layout[axis] };
  }
  const config = { displayModeBar: false, responsive: true };
  const chart = await Plotly.react(id, traces, { ...shared, ...layout }, config);
  chart.removeAllListeners("plotly_click");
  chart.on("plotly_click", ({ points }) => onClick(points[0]));
}

function drawLens(row, view) {
  const x = numbers(N_LAYERS + 1).map((depth) => depth - 1);
  const traces = row.lens.map((y, i) => {
    const isTrue = Boolean(DATA.classes) && row.classes[i] === row.truth;
    const name = DATA.classes ? DATA.classes[row.classes[i]] : "prediction";
    return {
      x, y,
      name: plain(isTrue ? `${name} (true class)` : name),
      mode: "lines+markers",
      line: { color: DATA.classes ? colourOf(row, i) : PALETTE[0], width: isTrue ? 4 : 1.5 },
      marker: isTrue ? { symbol: "diamond", size: 11 } : {},
    };
  });
  if (!DATA.classes && row.truth !== null) {
    const line = { color: "black", dash: "dot" };
    traces.push({ x, y: x.map(() => row.truth), name: "truth", mode: "lines", line });
  }
  const ticks = x.filter((i) => i < 0 || N_LAYERS <= 12 || i % 4 === 3);
  const { layer } = DATA.row_sites[view.layer];
  const layout = {
    xaxis: {
      title: { text: "after layer" },
      tickvals: ticks,
      ticktext: ticks.map((i) => (i < 0 ? "start" : i)),
      tickangle: 0,
    },
    yaxis: DATA.classes
      ? { title: { text: "probability" }, range: [-0.04, 1.04] }
      : { title: { text: "prediction" } },
    showlegend: !DATA.classes, // the classes are listed above, where no name is cut
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    shapes: [{
      type: "rect", x0: layer - 0.3, x1: layer + 0.3, yref: "paper", y0: 0, y1: 1,
      fillcolor: "#eef1f4", line: { width: 0 }, layer: "below",
    }],
  };
  draw("lens", traces, layout, (point) => {
    pick(Math.max(0, DATA.row_sites.findLastIndex((site) => site.layer <= point.x)), view.head);
  });
}

function drawVotes(row, { layer, head }) {
  $("votes-note").textContent = (DATA.classes
    ? `Its share of attention on context rows of the predicted class, ${prediction(row)}.`
    : "The context's targets, averaged by its attention.") + " Click a head to pick it.";
  const trace = {
    type: "heatmap",
    z: HEADS.map((_, h) => row.votes.map((byHead) => byHead[h])),
    text: HEADS.map((name) => LAYERS.map((one) => `layer ${one}, head ${name}`)),
    colorscale: "Cividis",
    colorbar: { thickness: 12 },
    hovertemplate: "%{text}: %{z:.3g}<extra></extra>",
    ...(DATA.classes && { zmin: 0, zmax: 1 }),
  };
  const ticks = numbers(LAYERS.length).filter((i) => LAYERS.length <= 12 || i % 4 === 0);
  const layout = {
    xaxis: { title: { text: "layer" }, tickvals: ticks, ticktext: ticks.map((i) => LAYERS[i]) },
    yaxis: {
      title: { text: "head" }, tickvals: numbers(HEADS.length), ticktext: HEADS, autorange: "reversed",
    },
    shapes: [{
      type: "rect", x0: layer - 0.5, x1: layer + 0.5, y0: head - 0.5, y1: head + 0.5,
      line: { color: PALETTE[4], width: 3 },
    }],
  };
  draw("votes", [trace], layout, (point) => pick(point.x, point.y));
}

function listAttended(row, { layer, head }) {
  const [places, weights] = [row.attends.index[layer][head], row.attends.weight[layer][head]];
  const bars = weights.map((weight) => bar(percent(weight, 2), weight / largest(weights)));
  listRows($("attended"), "weight", row, places, bars);
  const total = percent(weights.reduce((a, b) => a + b), 2);
  $("attended-note").textContent =
    `At its label token. These ${places.length} of ${count(DATA.n_context)} rows get ${total} of the ` +
    `weight${DATA.has_thinking ? "; thinking rows get some of the rest" : ""}.`;
}

function listReads(row, view) {
  const [tokens, weights] = ["index", "weight"].map((part) => row.reads[part][view.site][view["site-head"]]);
  $("reads").replaceChildren();
  addLine($("reads"), "th", ["weight", "the token's columns"]);
  tokens.forEach((token, i) => {
    const first = bar(percent(weights[i], 2), weights[i] / largest(weights));
    addLine($("reads"), "td", [first, DATA.tokens[token].map((name) => element("div", name))]);
  });
  $("reads-note").textContent = (LINKED
    ? "The label token's attention within its row"
    : "The attention of the CLS tokens, which build the row's one vector before the layers above") +
    (tokens.length < DATA.tokens.length ? `: the top ${tokens.length} of ${DATA.tokens.length} tokens.` : ".");
}

function showInside(row, view) {
  $("inside-note").textContent =
    "Attention shows where a head looks, which is often not what the prediction depends on." +
    (DATA.n_members > 1 ? ` This view is of the first of the estimator's ${DATA.n_members} members.` : "");
  drawLens(row, view);
  drawVotes(row, view);
  listAttended(row, view);
  $("reads-part").hidden = !DATA.token_sites.length;
  if (DATA.token_sites.length) listReads(row, view);
}
