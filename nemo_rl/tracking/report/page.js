// The overview, the time per phase and the configs.

const HEADLINES = {
  "val/accuracy": "Held-out accuracy",
  "val/loss": "Held-out loss",
  "val/reward": "Held-out reward",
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
  if (repeatsAccuracy(key, run)) return null;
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

function progressOf(run) {
  const done = run.steps.at(-1) ?? 0;
  return run.total_steps > done ? `step ${done.toLocaleString("en")} of ${run.total_steps.toLocaleString("en")}` : count(done, "step");
}

function overview(run, index) {
  if (!run.algorithm) return element("div.run", element("h1", dot(index), run.name), element("p.muted", "This run has not begun yet."));
  const model = JSON.parse(run.config["policy.model_name"] ?? "null");
  const facts = [run.algorithm.toUpperCase(), model, progressOf(run), duration(totalOf(run))];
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
  const differences = differing.length ? configTable(runs, differing) : element("p.muted", "None.");
  byId("differences").hidden = runs.length === 1;
  redraw(byId("differences").lastChild, [differences]);
  redraw(byId("options").lastChild, [configTable(runs, keys)]);
}

{
  const included = JSON.parse(byId("runs").textContent); // null on a live page
  const curves = new Curves(), rollouts = new Rollouts(included ? null : loadStep);
  function show(runs) {
    document.title = runs.map((run) => run.name).join(", ");
    redraw(byId("overview"), runs.map(overview));
    redraw(byId("phases"), runs.map(phaseCard));
    curves.show(runs);
    showConfigs(runs);
    return rollouts.show(runs);
  }
  if (included) show(included);
  else follow(show);
}
