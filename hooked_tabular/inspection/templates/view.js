// The address holds the view. Controls only change the address, and all is drawn from it.
const CHOICES = {
  row: DATA.rows.map((row) => row.key),
  layer: LAYERS,
  head: HEADS,
  site: DATA.token_sites.map((site) => site.name),
  "site-head": SITE_HEADS,
};
// In a notebook the page has no address of its own, and must not fill the notebook's history.
const FRAMED = location.protocol === "about:";
let framedAddress = "";

function currentView() {
  const address = new URLSearchParams(FRAMED ? framedAddress : location.hash.slice(1));
  const view = {
    view: address.get("view") === "attention" && LAYERS.length ? "attention" : "why",
    columns: address.get("columns") === "all" ? "all" : "top",
  };
  for (const [id, names] of Object.entries(CHOICES)) {
    const found = names.indexOf(address.get(id));
    view[id] = found >= 0 ? found : id === "row" ? 0 : names.length - 1;
  }
  return view;
}

function go(changes) {
  const view = Object.entries({ ...currentView(), ...changes }).filter(([, value]) => value !== -1);
  const address = new URLSearchParams(view.map(([id, value]) => [id, CHOICES[id]?.[value] ?? value]));
  if (FRAMED) framedAddress = `${address}`;
  else history.pushState(null, "", `#${address}`);
  show();
}

function show() {
  const view = currentView();
  const [row, inside] = [DATA.rows[view.row], view.view === "attention"];
  showVerdict(row);
  for (const id of Object.keys(CHOICES)) $(id).selectedIndex = view[id];
  for (const part of document.querySelectorAll(".inside")) part.hidden = !inside;
  document.querySelector(".why").hidden = inside;
  [$("show-why").ariaPressed, $("show-inside").ariaPressed] = [!inside, inside];
  (inside ? showInside : showWhy)(row, view);
}

// Where a layer has attention within rows too, that follows the layer and the head.
function pick(layer, head) {
  const view = currentView();
  const inLayer = (site) => site?.layer === DATA.row_sites[layer].layer;
  const site = inLayer(DATA.token_sites[view.site]) ? view.site : DATA.token_sites.findIndex(inLayer);
  const follows = LINKED && site >= 0 && SITE_HEADS.length === HEADS.length;
  go({ layer, head, ...(follows && { site, "site-head": head }) });
}

function step(by) {
  go({ row: (currentView().row + by + DATA.rows.length) % DATA.rows.length });
}

function scope() {
  const { rows, classes } = DATA;
  const labelled = rows[0].truth !== null;
  const order = classes
    ? labelled ? ": wrong ones first, from the most confident down, then the least sure" : ", least sure first"
    : labelled ? ", largest errors first" : "";
  return `${rows.length} of ${count(DATA.n_test)} test rows${DATA.chosen ? "" : order}. ` +
    `The context has ${count(DATA.n_context)} rows.` +
    (rows[0].line === null ? "" : " A row is named by its id, and by its line in the file.") +
    (DATA.n_shown < DATA.columns.length
      ? ` Rows are shown with the first ${DATA.n_shown} of ${count(DATA.columns.length)} columns.`
      : "");
}

for (const [id, names] of Object.entries({ ...CHOICES, row: DATA.rows.map(summary) })) {
  $(id).append(...names.map((text, i) => new Option(text, i)));
  $(id).onchange = ["layer", "head"].includes(id)
    ? () => pick($("layer").selectedIndex, $("head").selectedIndex)
    : () => go({ [id]: $(id).selectedIndex });
}
$("previous").onclick = () => step(-1);
$("next").onclick = () => step(1);
$("show-why").onclick = () => go({ view: "why" });
$("show-inside").onclick = () => go({ view: "attention" });
$("more").onclick = () => go({ columns: currentView().columns === "all" ? "top" : "all" });
document.onkeydown = (event) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const modified = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  if (by && !modified && !event.target.closest("select, .scroll")) step(by);
};
$("show-inside").hidden = !LAYERS.length;
$("scope").textContent = scope();
window.onhashchange = window.onpageshow = show;
show();
