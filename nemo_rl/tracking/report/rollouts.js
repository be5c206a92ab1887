// A group's responses side by side, filtered by step, reward and text.

const PAGE = 10;
const KINDS = { rollouts: "training", validation: "validation" };
const LIMITS = { length: "cut off", turns: "out of turns", time: "out of time", observation: "observation too long" };
const LONGEST_ANSWER = 200;

const signed = (value) => `${value > 0 ? "+" : ""}${figure(value)}`;

function highlighted(text, pattern) {
  return pattern ? text.split(pattern).map((part, index) => (index % 2 ? element("mark", part) : part)) : text;
}

/** The terms that add up to a reward, and below them the other numbers that the rewards returned. */
function partsTable({ parts = [], scores = [] }) {
  const partRow = ([name, term, score]) => {
    const isWeighted = score != null && score !== 0 && term != null && score !== term;
    const weighting = isWeighted && element("span.muted", ` ${figure(score)} × ${figure(term / score)}`);
    const tone = term > 0 ? "good" : term < 0 ? "bad" : "muted";
    return element("tr", element("td", name.replace(/^<(.*)>$/, "$1"), weighting), element(`td.${tone}`, signed(term)));
  };
  const scoreRow = ([name, score]) => element("tr.muted", element("td", name), element("td", figure(score)));
  return parts.length + scores.length > 0 && element("table.parts", parts.map(partRow), scores.map(scoreRow));
}

function responseCard(response, matches, pattern) {
  const { messages, reward, advantage, stop } = response;
  const side = advantage > 0 ? "above" : advantage < 0 ? "below" : "";
  const tone = { above: "good", below: "bad", "": "muted" }[side];
  return element(
    `div.response.${side}.${matches ? "" : "unmatched"}`,
    element(
      "header",
      element("b", `reward ${figure(reward)}`),
      advantage != null && element(`span.${tone}`, `advantage ${signed(advantage)}`),
      Object.hasOwn(LIMITS, stop) && element("span.bad", LIMITS[stop]),
      response.timed_out && element("span.bad", "a reward timed out"),
      response.forfeited && element("span.bad", "forfeited"),
    ),
    partsTable(response),
    element("pre", messages.flatMap(([role, text]) => [role != null && element("span.role", role), highlighted(text, pattern)].flat())),
  );
}

function picture(jpeg) {
  return Object.assign(element("img"), { src: `data:image/jpeg;base64,${jpeg}`, alt: "An image that the model saw" });
}

function groupCard(group, accepts, pattern) {
  const shortened = (text) => (text.length > LONGEST_ANSWER ? `${text.slice(0, LONGEST_ANSWER)}…` : text);
  const answer = group.answer == null ? [] : [" · answer ", element("b", shortened(group.answer))];
  const rank = (response) => response.reward ?? -Number.MAX_VALUE;
  const best = [...group.responses].sort((a, b) => rank(b) - rank(a));
  return element(
    "div.card.group",
    element("p.muted", `Step ${group.step} · group ${group.group}`, answer),
    group.pictures && element("div.pictures", group.pictures.map(picture)),
    element("pre.prompt", highlighted(group.prompt ?? "", pattern)),
    element("div.responses", best.map((response) => responseCard(response, accepts(group, response), pattern))),
  );
}

/** Give a menu these choices. With `keeps`, the reader's choice stays even if it is no longer among them. */
function offer(id, choices, keeps = false) {
  const menu = byId(id), chosen = menu.value, isOffered = choices.some(([value]) => String(value) === chosen);
  if (keeps && chosen && !isOffered) choices = [...choices, [chosen, chosen]];
  redraw(menu, choices.map(([value, label]) => new Option(label, value)));
  menu.value = isOffered || keeps ? chosen : "";
  if (menu.selectedIndex < 0) menu.selectedIndex = 0;
}

/** The reader's filters, as a test of a response and the pattern to highlight. */
function currentFilter() {
  const [least, most, text] = ["least", "most", "text"].map((id) => byId(id).value);
  const pattern = text ? new RegExp(`(${text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i") : null;
  const accepts = (group, { messages, reward }) =>
    (least === "" || (reward != null && reward >= Number(least))) &&
    (most === "" || (reward != null && reward <= Number(most))) &&
    (!pattern || messages.some(([, own]) => pattern.test(own)) || pattern.test(group.prompt ?? ""));
  return { accepts, pattern };
}

/** The section of the rollouts. `loadStep` fetches all of one step's groups, and only a live page has it. */
class Rollouts {
  runs = [];
  listed = []; // the groups that the list is of, whose cards are added a page at a time
  isBeingRead = false;
  searches = 0;

  constructor(loadStep) {
    this.loadStep = loadStep;
    const section = byId("rollouts");
    section.querySelector("header").addEventListener("input", () => this.search());
    byId("newer").addEventListener("click", () => this.search());
    for (const type of ["input", "pointerdown", "wheel"]) {
      section.addEventListener(type, () => (this.isBeingRead = true), { passive: true });
    }
  }

  show(runs) {
    this.runs = runs;
    const sampled = [...runs.entries()].filter(([, run]) => Object.keys(run.recorded).length);
    byId("rollouts").hidden = document.querySelector("[href='#rollouts']").hidden = !sampled.length;
    if (!sampled.length) return;
    offer("run", sampled.map(([index, run]) => [index, run.name]));
    byId("run").hidden = runs.length === 1;
    // What the reader is looking at stays as it is, and a button offers what is new.
    const isInView = byId("groups").getBoundingClientRect().top < innerHeight;
    return this.search({ keepsList: this.listed.length > 0 && (this.isBeingRead || isInView) });
  }

  /** Fill the menus, and return the groups of the chosen run, kind and step, and how many that kind has. */
  async chosenGroups() {
    const index = byId("run").value, run = this.runs[index];
    offer("kind", Object.entries(KINDS).filter(([kind]) => kind in run.recorded));
    const kind = byId("kind").value;
    const groups = run.groups.filter((group) => group.kind === kind).sort((a, b) => b.step - a.step);
    const steps = this.loadStep ? [...run.recorded[kind]].reverse() : [...new Set(groups.map((group) => group.step))];
    offer("step", [["", "all"], ...steps.map((step) => [step, step])], Boolean(this.loadStep));

    const step = byId("step").value;
    if (step === "") return { groups, total: groups.length, whole: run.whole };
    const own = groups.filter((group) => group.step === Number(step));
    const loaded = this.loadStep && !run.whole && (await this.loadStep(index, kind, step));
    return loaded ? { ...loaded, total: loaded.groups.length } : { groups: own, total: groups.length, whole: run.whole };
  }

  async search({ keepsList = false } = {}) {
    // A search that the reader has asked for is owed its list, even if an update overtakes it.
    this.owesList ||= !keepsList;
    const number = ++this.searches, { groups, total, whole } = await this.chosenGroups();
    if (number !== this.searches) return;
    const { accepts, pattern } = currentFilter();
    const found = groups.filter((group) =>
      (!byId("mixed").checked || new Set(group.responses.map((response) => response.reward)).size > 1) &&
      group.responses.some((response) => accepts(group, response)));
    if (!this.owesList) {
      byId("newer").hidden = found.length === this.listed.length && JSON.stringify(found) === JSON.stringify(this.listed);
      return;
    }

    this.owesList = false;
    this.listed = found;
    byId("newer").hidden = true;
    byId("matches").textContent = `${found.length} of ${count(total, "group")}.${whole ? "" : this.whatIsLeftOut(total)}`;
    byId("groups").replaceChildren();
    byId("more").onclick = () => {
      const shown = byId("groups").children.length;
      byId("groups").append(...found.slice(shown, shown + PAGE).map((group) => groupCard(group, accepts, pattern)));
      byId("more").hidden = shown + PAGE >= found.length;
    };
    byId("more").onclick();
  }

  whatIsLeftOut(total) {
    if (!total) return " A group of these rollouts is too large for a report.";
    if (!this.loadStep) return " The run has more than fit in a report. `nemo-rl report --steps N` takes those of step N.";
    return byId("step").value ? " The step has more than fit on a page." : " The run has more. Choose a step to see all of its groups.";
  }
}
