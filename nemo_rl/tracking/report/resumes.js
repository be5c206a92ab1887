// Where a run was resumed, and what changed there: as marks on the charts, and as a list above them.

const REASONS = {
  resume: "Resumed",
  rewind: "Went back to a checkpoint",
  fault: "Restarted by itself",
  load: "Began from another run's checkpoint",
};

const hasChanges = (resume) => resume.changes.length > 0;
const headingOf = (resume) => `${REASONS[resume.reason] ?? REASONS.resume} after step ${resume.step}`;

/** A vertical line for a chart. In the report of several runs it has its run's colour. */
function resumeMark(resume, runColour) {
  const mark = element(`div.resume.${hasChanges(resume) ? "changed" : ""}`);
  mark.title = [headingOf(resume), ...resume.changes.map(([key, change]) => `${key}: ${change}`)].join("\n");
  if (runColour) mark.style.color = runColour;
  return mark;
}

function resumeList(run, index, runs) {
  const sign = (kind) => [element(`span.sign.${kind}`), runs.length > 1 && dot(index)];
  const changeOf = ([key, change]) => element("li", element("code", key), " ", change.replace(" -> ", " → "));
  const changed = run.resumes.filter(hasChanges).map((resume) =>
    element("div", element("p", sign("changed"), element("b", headingOf(resume))), element("ul", resume.changes.map(changeOf))));

  // A job that is often preempted has many of these, so each reason gets one line.
  const unchanged = Object.entries(REASONS).flatMap(([reason, text]) => {
    const steps = run.resumes.filter((resume) => resume.reason === reason && !hasChanges(resume)).map((resume) => resume.step);
    const line = `${text} after ${steps.length > 1 ? "steps" : "step"} ${steps.join(", ")}, with the same options`;
    return steps.length ? [element("p", sign(""), line)] : [];
  });
  return [...changed, ...unchanged];
}

function showResumes(runs) {
  redraw(byId("resumes"), runs.flatMap(resumeList));
  byId("resumes").hidden = !byId("resumes").children.length;
}
