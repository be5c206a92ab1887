// A chart for each metric, with a line for each run. A chart is drawn when it scrolls into view.

const TOPICS = [
  ["Learning", /^(val\/(accuracy|loss|margin)|train\/(reward|accuracy|margin|entropy|response_length))$/],
  ["Responses", /^train\/(reward|response_length|truncated|no_signal|staleness|engine_retries)/],
  ["Updates", /^train\//],
  ["Validation", /^val\//],
  ["Speed and memory", /^(perf|time)\//],
  ["GPUs", /^gpu\//],
  ["Other", /^/],
];
const FIRST = ["val/accuracy", "val/loss", "train/reward", "train/loss", "train/entropy", "train/response_length"];
const FEW_POINTS = 12; // which are marked, and never smoothed

/** An exponential mean that does not lean towards 0 at its start. */
function smoothed(values, weight) {
  let total = 0, share = 0;
  return values.map((value) => {
    total = total * weight + value;
    share = share * weight + 1;
    return total / share;
  });
}

function pointsOf(run, key) {
  const values = run.curves[key] ?? [], byTime = byId("against").value === "time", xs = [], ys = [];
  let minutes = 0;
  values.forEach((value, index) => {
    minutes += ((run.curves["time/step"]?.[index] ?? 0) * run.stride) / 60;
    if (value == null) return;
    xs.push(byTime ? minutes : run.steps[index]);
    ys.push(value);
  });
  return [xs, ys];
}

function axis(options) {
  const style = getComputedStyle(document.body), read = (name) => style.getPropertyValue(name);
  const values = (_, ticks) => ticks.map(figure);
  const grid = { stroke: read("--line"), width: 1 };
  return { stroke: read("--muted"), font: "11px system-ui", grid, ticks: { show: false }, values, ...options };
}

function draw(card, key, runs) {
  const weight = Number(byId("smoothing").value), tables = [], series = [{}];
  runs.forEach((run, index) => {
    const [xs, ys] = pointsOf(run, key), few = ys.length <= FEW_POINTS, line = { spanGaps: true, points: { show: false } };
    const isRaw = few || !weight || key.startsWith("val/");
    tables.push([xs, ys, isRaw ? ys : smoothed(ys, weight)]);
    series.push({ ...line, stroke: `${colour(index)}38`, width: 1, show: !isRaw });
    series.push({ ...line, stroke: colour(index), width: 2, points: { show: few, size: 6, fill: colour(index) } });
  });

  // The figures beside the title are the logged ones, at the cursor or else at the end.
  function read(plot) {
    const at = plot.cursor.idx, x = at == null ? Infinity : plot.data[0][at];
    const values = tables.map(([xs, ys]) => ys[xs.findLastIndex((own) => own <= x)]);
    card.querySelector(".reading").replaceChildren(
      element("span.muted", at == null ? "" : `at ${figure(x)}`),
      ...values.map((value, index) => element("span", runs.length > 1 && dot(index), figure(value))),
    );
  }

  const wholeSteps = byId("against").value === "step";
  const incrs = wholeSteps ? [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power)) : undefined;
  const options = {
    width: card.clientWidth - 28,
    height: 184,
    series,
    legend: { show: false },
    scales: { x: { time: false } },
    axes: [axis({ size: 26, ...(incrs && { incrs }) }), axis({ size: 52 })],
    cursor: { y: false, points: { show: false }, sync: { key: "curves" } },
    hooks: { ready: [read], setCursor: [read] },
  };
  card.plot?.destroy();
  card.plot = new uPlot(options, uPlot.join(tables), card);
}

function showCurves(runs) {
  const place = (key) => (FIRST.indexOf(key) + 1 || FIRST.length + 1);
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort((a, b) => place(a) - place(b));
  // An RL loss says little, and a reward model's rewards come without an accuracy.
  const leads = (key) =>
    (key === "train/loss" && !keys.includes("train/reward")) || (key === "val/reward" && !keys.includes("val/accuracy"));
  const topicOf = (key) => (leads(key) ? TOPICS[0] : TOPICS.find(([, pattern]) => pattern.test(key)))[0];
  const watcher = new IntersectionObserver((entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      watcher.unobserve(target);
      draw(target, target.dataset.key, runs);
    }
  }, { rootMargin: "200px" });

  const cards = keys.map((key) => {
    const card = element("div.card.chart", element("header", element("h4", key), element("span.reading")));
    card.dataset.key = card.firstChild.firstChild.title = key;
    return card;
  });
  for (const [topic] of TOPICS) {
    const own = cards.filter((card) => topicOf(card.dataset.key) === topic);
    if (own.length) byId("charts").append(element("div", element("h3", topic), element("div.grid", own)));
  }

  function refresh() {
    const wanted = byId("metric").value.trim().toLowerCase();
    watcher.disconnect();
    for (const card of cards) {
      card.hidden = !card.dataset.key.toLowerCase().includes(wanted);
      watcher.observe(card);
    }
    for (const topic of byId("charts").children) topic.hidden = !topic.querySelector(".chart:not([hidden])");
  }
  byId("smoothing").value = runs.some((run) => run.steps.length > 500) ? 0.9 : 0.6;
  for (const id of ["smoothing", "against", "metric"]) byId(id).addEventListener("input", refresh);
  addEventListener("resize", refresh);
  refresh();
  if (!keys.length) byId("charts").append(element("p.muted", "No step has been logged yet."));
}
