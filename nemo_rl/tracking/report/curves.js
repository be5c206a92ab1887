// A chart for each metric, with a line for each run. A chart is drawn when it scrolls into view.

const ABOUT_RESPONSES = /\/(response_length|truncated|no_signal|staleness|turns|timed_out|count$|\w+_(retries|timeouts|truncations)$)/;
const TOPICS = [
  ["Learning", (key, isRL) => (key.startsWith("val/") && !ABOUT_RESPONSES.test(key)) || isScore(key, isRL)],
  ["Responses", (key) => /^(train|val)\//.test(key) && (ABOUT_RESPONSES.test(key) || /^train\/(entropy$|reward_std$|env\/)/.test(key))],
  ["Updates", (key) => key.startsWith("train/")],
  ["Speed and memory", (key) => /^(perf|time)\//.test(key)],
  ["GPUs", (key) => key.startsWith("gpu/")],
  ["Other", () => true],
];
// Within a topic, metrics come in the order of the first of these that they match.
const ORDER = [
  /^val\/accuracy$/, /^val\/loss$/, /^val\/reward$/, /^val\/(?!.*(response_length|truncated|count))/,
  /^train\/reward$/, /^train\/reward\/[^/]+$/, /^train\/loss$/, /^train\/entropy$/, /^train\/response_length$/, /^train\//, /^/,
];
// That one of these never moves is the news about a run, so they keep their charts.
const NEVER_FOLDED = ["val/accuracy", "val/loss", "train/reward"];
const FEW_POINTS = 12; // which are marked, and never smoothed

/** Whether a metric of training is the score, or a part of it. An RL loss says little. */
function isScore(key, isRL) {
  if (/^train\/(reward|reward\/.+|env\/.+\/reward|raw_reward|length_penalty|teacher_kl|accuracy|margin)$/.test(key)) return true;
  return key === "train/loss" && !isRL;
}

/** An exponential mean that does not lean towards 0 at its start. */
function smoothed(values, weight) {
  let total = 0, share = 0;
  return values.map((value) => {
    total = total * weight + value;
    share = share * weight + 1;
    return total / share;
  });
}

/** The place on the x axis of each of a run's points. */
function positionsOf(run) {
  if (byId("against").value === "step") return run.steps;
  let minutes = 0;
  return run.steps.map((step, index) => {
    const steps = Math.min(run.stride, step - (run.steps[index - 1] ?? 0)); // the first and the last point may have fewer
    return (minutes += ((run.curves["time/step"]?.[index] ?? 0) * steps) / 60);
  });
}

/** A place on the x axis as text. A step is never rounded. */
const placeText = (x) => (byId("against").value === "step" ? x.toLocaleString("en") : figure(x));

function pointsOf(run, key) {
  const positions = positionsOf(run), xs = [], ys = [];
  (run.curves[key] ?? []).forEach((value, index) => {
    if (value == null) return;
    xs.push(positions[index]);
    ys.push(value);
  });
  return [xs, ys];
}

function positionOfStep(run, step) {
  if (byId("against").value === "step") return step;
  return positionsOf(run)[run.steps.findLastIndex((own) => own <= step)] ?? 0;
}

function axis(options) {
  const style = getComputedStyle(document.body), read = (name) => style.getPropertyValue(name);
  const values = (_, ticks) => tickLabels(ticks);
  const grid = { stroke: read("--line"), width: 1 };
  return { stroke: read("--muted"), font: "11px system-ui", grid, ticks: { show: false }, values, ...options };
}

function isConstant(key, runs) {
  const having = runs.filter((run) => key in run.curves);
  const isRepeated = (run) => run.curves[key].filter((value) => value != null).length > 1;
  return !NEVER_FOLDED.includes(key) && having.every((run) => key in run.constants) && having.some(isRepeated);
}

/** A reward of 0 or 1 says nothing that the accuracy does not. */
const repeatsAccuracy = (key, run) => key === "val/reward" && String(run.curves[key]) === String(run.curves["val/accuracy"]);

/** The section of the curves. What the reader has set, such as the zoom, outlasts `show`. */
class Curves {
  runs = [];
  cards = new Map(); // by key
  zoom = null; // the x range that all charts share, or null for all of it
  hasOwnSmoothing = false;

  constructor() {
    this.topics = TOPICS.map(([name]) => element("div", element("h3", name), element("div.grid")));
    byId("charts").append(...this.topics);
    this.watcher = new IntersectionObserver((entries) => {
      for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
        this.watcher.unobserve(target);
        this.draw(target);
      }
    }, { rootMargin: "200px" });

    byId("smoothing").addEventListener("input", () => {
      this.hasOwnSmoothing = true;
      this.refresh();
    });
    byId("metric").addEventListener("input", () => {
      byId("constants").open = byId("metric").value.trim() !== "";
      this.refresh();
    });
    byId("against").addEventListener("input", () => this.zoomTo(null));
    byId("unzoom").addEventListener("click", () => this.zoomTo(null));
    byId("charts").addEventListener("dblclick", () => this.zoomTo(null));
    addEventListener("resize", () => this.refresh());
  }

  show(runs) {
    this.runs = runs;
    if (!this.hasOwnSmoothing) byId("smoothing").value = runs.some((run) => run.steps.length > 500) ? 0.9 : 0.6;
    showResumes(runs);
    this.refresh();
  }

  zoomTo(range) {
    this.zoom = range;
    byId("unzoom").hidden = !range;
    byId("how-to-zoom").hidden = Boolean(range);
    this.refresh();
  }

  /** Sort the metrics that the search leaves into topics and constants, and have the charts drawn again. */
  refresh() {
    const all = [...new Set(this.runs.flatMap((run) => Object.keys(run.curves)))];
    const wanted = byId("metric").value.trim().toLowerCase(), isRL = all.includes("train/response_length");
    const place = (key) => ORDER.findIndex((pattern) => pattern.test(key));
    const isWanted = (key) => (wanted ? key.toLowerCase().includes(wanted) : !this.runs.every((run) => repeatsAccuracy(key, run)));
    const keys = all.filter(isWanted).sort((a, b) => place(a) - place(b));
    const constants = keys.filter((key) => isConstant(key, this.runs));
    const charted = keys.filter((key) => !constants.includes(key));

    this.watcher.disconnect();
    this.topics.forEach((topic, index) => {
      const own = charted.filter((key) => TOPICS.findIndex(([, has]) => has(key, isRL)) === index);
      const cards = own.map((key) => this.cardOf(key));
      arrange(topic.lastChild, cards);
      topic.hidden = !cards.length;
      for (const card of cards) this.watcher.observe(card);
    });
    this.showConstants([...constants].sort());
    byId("no-steps").hidden = all.length > 0;
  }

  cardOf(key) {
    if (!this.cards.has(key)) {
      const card = element("div.card.chart", element("header", element("h4", key), element("span.reading")));
      card.dataset.key = card.firstChild.firstChild.title = key;
      this.cards.set(key, card);
    }
    return this.cards.get(key);
  }

  showConstants(keys) {
    const values = (key) => this.runs.map((run, index) => element("b", this.runs.length > 1 && dot(index), figure(run.constants[key])));
    const fold = byId("constants");
    fold.hidden = !keys.length;
    fold.querySelector("summary").textContent = `${count(keys.length, "metric")} that never changed`;
    redraw(fold.querySelector("div"), keys.map((key) => element("p", element("code", key), values(key))));
  }

  /** All charts have one x range, so that a step is at the same place in each. */
  range() {
    const positions = this.runs.map(positionsOf).filter((own) => own.length);
    const resumes = this.runs.flatMap((run) => run.resumes.map((resume) => positionOfStep(run, resume.step)));
    const first = Math.min(...positions.map((own) => own[0]), ...resumes);
    const last = Math.max(...positions.map((own) => own.at(-1)));
    return this.zoom ?? [first, last > first ? last : first + 1];
  }

  draw(card) {
    const { runs } = this, { key } = card.dataset, range = this.range();
    const weight = Number(byId("smoothing").value), tables = [], series = [{}];
    runs.forEach((run, index) => {
      const [xs, ys] = pointsOf(run, key), few = ys.length <= FEW_POINTS, line = { spanGaps: true, points: { show: false } };
      const isRaw = few || !weight || key.startsWith("val/");
      tables.push([xs, ys, isRaw ? ys : smoothed(ys, weight)]);
      series.push({ ...line, stroke: `${colour(index)}38`, width: 1, show: !isRaw });
      series.push({ ...line, stroke: colour(index), width: 2, points: { show: few, size: 6, fill: colour(index) } });
    });

    const ends = runs.map((run) => positionsOf(run).at(-1));

    // The figures beside the title are the logged ones, at the cursor or else at the end.
    function read(plot) {
      const at = plot.cursor.idx, x = at == null ? Infinity : plot.data[0][at];
      const hasEnded = (index) => at != null && x > ends[index];
      const values = tables.map(([xs, ys], index) => (hasEnded(index) ? null : ys[xs.findLastIndex((own) => own <= x)]));
      card.querySelector(".reading").replaceChildren(
        element("span.muted", at == null ? "" : `at ${placeText(x)}`),
        ...values.map((value, index) => element("span", runs.length > 1 && dot(index), figure(value))),
      );
    }

    function markResumes(plot) {
      runs.forEach((run, index) => {
        for (const resume of run.resumes) {
          const share = (positionOfStep(run, resume.step) - range[0]) / (range[1] - range[0]);
          if (share < 0 || share > 1) continue;
          const mark = resumeMark(resume, runs.length > 1 && colour(index));
          mark.style.left = `${100 * share}%`;
          plot.over.append(mark);
        }
      });
    }

    const zoomIn = (plot) => {
      const { left, width } = plot.select;
      if (width > 0) this.zoomTo([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
    };

    const wholeSteps = byId("against").value === "step";
    const incrs = wholeSteps ? [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power)) : undefined;
    const sync = { key: "curves", filters: { pub: (type) => type === "mousemove" } };
    const options = {
      width: card.clientWidth - 28,
      height: 184,
      series,
      legend: { show: false },
      scales: { x: { time: false, range: () => range } },
      axes: [axis({ size: 26, ...(incrs && { incrs, space: 60, values: (_, ticks) => ticks.map(placeText) }) }), axis({ size: 52 })],
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 5 }, sync },
      hooks: { ready: [read, markResumes], setCursor: [read], setSelect: [zoomIn] },
    };
    card.plot?.destroy();
    card.plot = new uPlot(options, uPlot.join(tables), card);
  }
}
