// A group's responses side by side, filtered by step, reward and text.

const PAGE = 10;
const KINDS = { rollouts: "training", validation: "validation" };

function highlighted(text, pattern) {
  return pattern ? text.split(pattern).map((part, index) => (index % 2 ? element("mark", part) : part)) : text;
}

function responseCard([text, reward, advantage, stop], matches, pattern) {
  const side = advantage > 0 ? "above" : advantage < 0 ? "below" : "";
  const tone = { above: "good", below: "bad", "": "muted" }[side];
  return element(
    `div.response.${side}.${matches ? "" : "unmatched"}`,
    element(
      "header",
      element("b", `reward ${figure(reward)}`),
      advantage != null && element(`span.${tone}`, `advantage ${advantage > 0 ? "+" : ""}${figure(advantage)}`),
      stop === "length" && element("span.bad", "cut off"),
    ),
    element("pre", highlighted(text ?? "", pattern)),
  );
}

function picture(jpeg) {
  return Object.assign(element("img"), { src: `data:image/jpeg;base64,${jpeg}`, alt: "An image that the model saw" });
}

function groupCard(group, accepts, pattern) {
  const answer = group.answer == null ? [] : [" · answer ", element("b", group.answer.slice(0, 200))];
  const best = [...group.responses].sort((a, b) => b[1] - a[1]);
  return element(
    "div.card.group",
    element("p.muted", `Step ${group.step} · group ${group.group}`, answer),
    group.pictures && element("div.pictures", group.pictures.map(picture)),
    element("pre.prompt", highlighted(group.prompt ?? "", pattern)),
    element("div.responses", best.map((response) => responseCard(response, accepts(group, response), pattern))),
  );
}

function offer(id, choices) {
  const chosen = byId(id).value;
  byId(id).replaceChildren(...choices.map(([value, label]) => new Option(label, value, false, String(value) === chosen)));
}

function showRollouts(runs) {
  const sampled = runs.filter((run) => run.groups.length);
  if (!sampled.length && runs.some((run) => !run.whole)) {
    return byId("rollouts").replaceChildren(element("p.muted", "A group of these rollouts is too large for a report."));
  }
  byId("rollouts").hidden = document.querySelector("[href='#rollouts']").hidden = !sampled.length;
  if (!sampled.length) return;
  for (const run of sampled) run.groups.sort((a, b) => b.step - a.step);
  offer("run", sampled.map((run, index) => [index, run.name]));
  byId("run").hidden = runs.length === 1;

  function refresh() {
    const run = sampled[byId("run").value];
    offer("kind", Object.entries(KINDS).filter(([kind]) => run.groups.some((group) => group.kind === kind)));
    const groups = run.groups.filter((group) => group.kind === byId("kind").value);
    const steps = [...new Set(groups.map((group) => group.step))];
    offer("step", [["", "all"], ...steps.map((step) => [step, step])]);

    const [step, least, most, text] = ["step", "least", "most", "text"].map((id) => byId(id).value);
    const pattern = text ? new RegExp(`(${text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i") : null;
    const accepts = (group, [response, reward]) =>
      (least === "" || (reward != null && reward >= Number(least))) &&
      (most === "" || (reward != null && reward <= Number(most))) &&
      (!pattern || pattern.test(response ?? "") || pattern.test(group.prompt ?? ""));
    const found = groups.filter((group) =>
      (step === "" || group.step === Number(step)) &&
      (!byId("mixed").checked || new Set(group.responses.map((response) => response[1])).size > 1) &&
      group.responses.some((response) => accepts(group, response)));

    const part = " The run has more than fit in a report. `nemo-rl report --steps N` takes those of step N.";
    byId("matches").textContent = `${found.length} of ${count(groups.length, "group")}.${run.whole ? "" : part}`;
    byId("groups").replaceChildren();
    byId("more").onclick = () => {
      const shown = byId("groups").children.length;
      byId("groups").append(...found.slice(shown, shown + PAGE).map((group) => groupCard(group, accepts, pattern)));
      byId("more").hidden = shown + PAGE >= found.length;
    };
    byId("more").onclick();
  }
  byId("rollouts").querySelector("header").addEventListener("input", refresh);
  refresh();
}
