// What every part of the page builds with. Text only ever enters it as text nodes.

const COLOURS = ["#3b6fe0", "#e8802a", "#1fa37c", "#c850b4", "#8a6ae0", "#d4a90f", "#25a8c9", "#d9534f", "#7d9a2e"];
const colour = (index) => COLOURS[index % COLOURS.length];
const byId = (id) => document.getElementById(id);

/** `what` is a tag with its classes, such as "div.card.chart". */
function element(what, ...children) {
  const [tag, ...classes] = what.split(".");
  const node = document.createElement(tag);
  node.className = classes.join(" ").trim();
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

function dot(index) {
  const node = element("span.dot");
  node.style.background = colour(index);
  return node;
}

/** `more` asks for so many more digits than usual. */
function figure(value, more = 0) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e4) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 + more });
  if (size && size < 1e-3) return Number(value.toPrecision(3 + more)).toExponential();
  return String(Number(value.toPrecision(4 + more)));
}

/** The labels of an axis, with as many digits as tell them apart. */
function tickLabels(ticks) {
  for (let more = 0; ; more++) {
    const labels = ticks.map((tick) => figure(tick, more));
    if (more === 4 || new Set(labels).size === labels.length) return labels;
  }
}

function duration(seconds) {
  if (seconds < 120) return `${Number(seconds.toPrecision(3))} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** Give a node these children, and leave alone those that it has already, which keeps their selection and focus. */
function arrange(node, children) {
  for (const child of [...node.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, index) => {
    if (node.children[index] !== child) node.insertBefore(child, node.children[index] ?? null);
  });
}

/** Like `arrange` for nodes that were just built. Each takes the place of the old one only if it looks different. */
function redraw(node, children) {
  const isAlike = (child, index) => node.children[index]?.isEqualNode(child);
  arrange(node, children.map((child, index) => (isAlike(child, index) ? node.children[index] : child)));
}
