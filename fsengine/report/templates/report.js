const getElement = (name) => document.getElementById(`the-${name}`);
const data = JSON.parse(getElement("data").textContent);
const formatCount = (number) => number.toLocaleString("en");
const makeElement = (tag, className, textContent) => Object.assign(document.createElement(tag), { className, textContent });

// Add <wbr> after underscores; otherwise a browser breaks long_names_like_this in mid-word.
function insertWordBreaks(root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const longNodes = [];
  while (walker.nextNode()) if (/\S{14}/.test(walker.currentNode.data)) longNodes.push(walker.currentNode);
  for (const node of longNodes.filter((node) => !node.parentElement.closest("pre, select, noscript, .paper"))) {
    node.replaceWith(...node.data.split(/(?<=_)/).flatMap((part) => [document.createElement("wbr"), part]).slice(1));
  }
}
for (const part of document.querySelectorAll("header, main")) insertWordBreaks(part);

// The path: choosing a size shows its list.
if (getElement("size")) {
  const points = [...document.querySelectorAll("#the-path .point")];
  const selectedSubset = data.subsets[getElement("size").selectedIndex];
  const selectSize = (index) => {
    const list = data.subsets[(getElement("size").selectedIndex = index)];
    points.forEach((point, k) => point.classList.toggle("current", k === index));
    const items = list.map((k, position) => `${position ? "" : "["}${data.literals[k]}${position < list.length - 1 ? "," : "]"}`);
    getElement("list").replaceChildren(...items.flatMap((item) => [" ", makeElement("span", "", item)]).slice(1), items.length ? "" : "[]");
    const parts = [["adds", list, new Set(selectedSubset)], ["drops", selectedSubset, new Set(list)]]
      .map(([verb, subset, reference]) => [verb, subset.filter((k) => !reference.has(k)).map((k) => data.names[k])])
      .filter(([, names]) => names.length)
      .map(([verb, names]) => `${verb} ${names.length > 6 ? `${formatCount(names.length)} columns` : names.join(", ")}`);
    const change = parts.length ? ` Beside the answer, this list ${parts.join(" and ")}.` : "";
    getElement("difference").textContent = (getElement("size").options[index].dataset.score ?? "") + change;
    getElement("copy").textContent = "Copy";
  };
  getElement("size").onchange = () => selectSize(getElement("size").selectedIndex);
  document.querySelector("#the-path .plot")?.addEventListener("click", (event) => {
    const boxes = points.map((point) => point.getBoundingClientRect());
    const distances = boxes.map((box) => Math.abs(box.x + box.width / 2 - event.clientX));
    selectSize(distances.indexOf(Math.min(...distances)));
  });
  getElement("copy").onclick = () => {
    // Unlike navigator.clipboard, this also works on a page that is served without TLS.
    getSelection().selectAllChildren(getElement("list"));
    if (document.execCommand("copy")) getElement("copy").textContent = "Copied";
  };
  selectSize(getElement("size").selectedIndex);
}

// The columns. Only visible unselected rows get DOM elements, so 100,000 columns stay responsive.
const INITIAL_ROW_COUNT = 12;
const PAGE_ROW_COUNT = 200;
// So "garage type" finds Garage_Type and GarageType, and "prénom" finds prenom.
const normalizeText = (text) => text.normalize("NFKD").toLowerCase().replace(/[\p{M}\s_.\-]/gu, "");
const makeRow = (name, text, fields) => ({ name, key: normalizeText(name), text: normalizeText(text), ...fields });
const selected = [...document.querySelectorAll("#the-selected tbody tr")].map((element) =>
  makeRow(element.dataset.name, `selected ${element.textContent}`, { element }),
);
const unselected = data.unselected.map(([name, verdict, reason]) => makeRow(name, `${name} ${verdict} ${reason}`, { verdict, reason }));
const filters = [...document.querySelectorAll("button[data-verdict]")];
let verdict = null;
let limit = INITIAL_ROW_COUNT;
let linked = null;

function getRowElement(row) {
  if (!row.element) {
    row.element = document.createElement("tr");
    const [name, tag] = [makeElement("td", "column", ""), makeElement("td", "verdict", "")];
    name.append(makeElement("span", "name", row.name));
    tag.appendChild(makeElement("span", "tag", row.verdict)).dataset.kind = row.verdict;
    row.element.append(name, tag, makeElement("td", "why", row.reason));
    insertWordBreaks(row.element);
  }
  return row.element;
}

function renderRows() {
  const words = getElement("search").value.split(/\s+/).map(normalizeText).filter(Boolean);
  const phrase = words.join("");
  const isMatch = (row) => words.every((word) => row.text.includes(word));
  const getRank = (row) => (row.key === phrase ? 0 : row.key.includes(phrase) ? 1 : 2);
  const hits = unselected.filter(isMatch);
  const filtered = hits.filter((row) => !verdict || row.verdict === verdict).sort((a, b) => getRank(a) - getRank(b));
  const visible = filtered.filter((row, k) => k < limit || row === linked);
  for (const row of selected) row.element.classList.toggle("filtered", !isMatch(row));
  const selectedCount = selected.filter(isMatch).length;
  getElement("selected")?.classList.toggle("filtered", !selectedCount);
  const total = formatCount(selected.length + unselected.length);
  getElement("count").textContent = words.length ? `${formatCount(selectedCount + hits.length)} of ${total} columns match.` : "";
  if (!unselected.length) return;
  getElement("left-out").classList.toggle("filtered", !hits.length);
  getElement("left-out").querySelector("tbody").replaceChildren(...visible.map(getRowElement));
  const hiddenCount = filtered.length - visible.length;
  getElement("rest").hidden = !hiddenCount;
  getElement("rest").textContent = hiddenCount > PAGE_ROW_COUNT ? `Show ${PAGE_ROW_COUNT} more of ${formatCount(hiddenCount)}` : `Show ${hiddenCount} more`;
  for (const button of filters) {
    button.setAttribute("aria-pressed", button.dataset.verdict === verdict);
    button.lastChild.textContent = formatCount(hits.filter((row) => row.verdict === button.dataset.verdict).length);
  }
}

// report.html#age scrolls to that column. A name may contain a % that is not a percent-encoding.
function followFragment() {
  const raw = location.hash.slice(1);
  const name = new URLSearchParams(`name=${raw.replace(/[&+]/g, encodeURIComponent)}`).get("name");
  const rows = [...selected, ...unselected];
  linked?.element.classList.remove("linked");
  linked = raw ? (rows.find((row) => row.name === name) ?? rows.find((row) => row.name === raw || row.key === normalizeText(name))) : null;
  const isSearch = raw && !linked && !document.getElementById(name);
  if (linked || isSearch) [verdict, getElement("search").value] = [null, isSearch ? name : ""];
  renderRows();
  linked?.element.classList.add("linked");
  (isSearch ? getElement("columns") : linked?.element)?.scrollIntoView({ block: isSearch ? "start" : "center" });
}

for (const button of filters) {
  button.onclick = () => {
    verdict = verdict === button.dataset.verdict ? null : button.dataset.verdict;
    renderRows();
  };
}
getElement("rest")?.addEventListener("click", () => {
  limit += PAGE_ROW_COUNT;
  renderRows();
});
getElement("search").oninput = () => {
  [verdict, limit] = [null, INITIAL_ROW_COUNT];
  renderRows();
};
addEventListener("hashchange", followFragment);
followFragment();

addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open])");
  for (const details of closed) details.open = true;
  addEventListener("afterprint", () => closed.forEach((details) => (details.open = false)), { once: true });
});
