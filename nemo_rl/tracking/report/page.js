// The overview, the time per phase and the configs.

const HEADLINES = {
  "val/accuracy": "Held-out accuracy",
  "val/loss": "Held-out loss",
  "train/reward": "Reward",
  "train/entropy": "Entropy",
  "train/response_length": "Response length",
  "perf/tokens_per_second": "Tokens per second",
  "perf/mfu": "MFU",
  "perf/policy_memory_gib": "Peak memory (GiB)",
};
const PHASES = ["rollouts", "logprobs", "critic", "train", "sync", "data", "reference", "validation", "save"];
const OUTSIDE_A_STEP = ["reference", "validation", "save"];

function tile(run, key, label) {
  const values = (run.curves[key] ?? []).filter((value) => value != null);
  const start = values.length > 1 && !key.startsWith("perf/") && element("span.muted", `from ${figure(values[0])}`);
  return values.length > 0 && element("div.card", element("span.muted", label), element("b", figure(values.at(-1))), start);
}

function findingCard(finding) {
  const steps = finding.count === 1 ? `step ${finding.first}` : `${finding.count} of steps ${finding.first} to ${finding.last}`;
  return element(
    `div.card.finding.${finding.stands ? "stands" : ""}`,
    element("p", element("b", finding.title), element("span.muted", ` · ${steps} · ${finding.stands ? "still so" : "over"}`)),
    element("p", `At step ${finding.step} ${finding.evidence}. ${finding.advice}`),
  );
}

function phasesOf(run) {
  const phases = PHASES.filter((name) => run.seconds[name]).map((name) => [name, run.seconds[name]]);
  const inSteps = phases.filter(([name]) => !OUTSIDE_A_STEP.includes(name)).reduce((sum, [, own]) => sum + own, 0);
  const rest = (run.seconds.step ?? 0) - inSteps;
  return rest > 0.005 * inSteps ? [...phases, ["other", rest]] : phases;
}

const totalOf = (run) => phasesOf(run).reduce((sum, [, seconds]) => sum + seconds, 0);

function overview(run, index) {
  const model = JSON.parse(run.config["policy.model_name"] ?? "null");
  const facts = [run.algorithm.toUpperCase(), model, count(run.steps.at(-1) ?? 0, "step"), duration(totalOf(run))];
  if (run.stride > 1) facts.push(`a point is the mean of ${run.stride} steps`);
  if (!run.findings.length) facts.push("no warnings");
  return element(
    "div.run",
    element("h1", dot(index), run.name),
    element("p.muted", facts.join(" · ")),
    element("div.tiles", Object.entries(HEADLINES).map(([key, label]) => tile(run, key, label))),
    run.findings.map(findingCard),
  );
}

function phaseCard(run, index) {
  const bar = element("div.bar"), legend = element("div.legend"), total = totalOf(run);
  for (const [name, seconds] of phasesOf(run)) {
    const part = element("div"), mark = dot(0), text = `${name} ${duration(seconds)}`;
    part.style.flex = `${seconds / total}`;
    part.style.background = mark.style.background = name === "other" ? "var(--muted)" : colour(PHASES.indexOf(name));
    part.title = text;
    bar.append(part);
    legend.append(element("span", mark, text, element("span.muted", ` ${((100 * seconds) / total).toFixed(0)}%`)));
  }
  return element("div.card.phases", element("h4", dot(index), `${run.name}: ${duration(total)}`), bar, legend);
}

function configTable(runs, keys) {
  const names = element("tr", element("th", "key"), runs.map((run, index) => element("th", dot(index), run.name)));
  const row = (key) => element("tr", element("td", key), runs.map((run) => element("td", run.config[key] ?? "–")));
  return element("table", names, keys.map(row));
}

function showConfigs(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.config)))];
  const differing = keys.filter((key) => runs.some((run) => run.config[key] !== runs[0].config[key]));
  if (runs.length > 1) {
    const table = differing.length ? configTable(runs, differing) : element("p.muted", "None.");
    byId("config").append(element("div.card.differences", element("h4", "Differences"), table));
  }
  byId("config").append(element("details.card", element("summary", "Every option"), configTable(runs, keys)));
}

{
  const runs = JSON.parse(byId("runs").textContent);
  document.title = runs.map((run) => run.name).join(", ");
  byId("overview").append(...runs.map(overview));
  byId("time").append(...runs.map(phaseCard));
  showCurves(runs);
  showRollouts(runs);
  showConfigs(runs);
}
