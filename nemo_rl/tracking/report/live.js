// Following runs from the server of `nemo-rl report --watch`.

const PAUSE_MS = 1000;
const PAUSE_PER_READING = 5; // a long run takes seconds to read, and its machine has better things to do

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Return the server's JSON, or null if there is nothing new. */
async function ask(path) {
  const response = await fetch(path).catch(() => {
    throw new Error("The server does not answer");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.status === 204 ? null : response.json();
}

const loadStep = (run, kind, step) => ask(`runs/${run}/${kind}/${step}`).catch(() => null);

/** Change the page without moving what is at the top of the window, though parts above it grow or shrink. */
async function keepingPlace(change) {
  const below = document.querySelector("nav").offsetHeight;
  const parts = [...document.querySelectorAll("section > header, .chart, #constants, .group, #config > .card")];
  const topOf = (part) => part.getBoundingClientRect().top;
  const anchors = parts.filter((part) => part.getBoundingClientRect().bottom > below).map((part) => [part, topOf(part) + scrollY]);
  const isAtTop = scrollY === 0, place = scrollY, rest = change();
  const [anchor, before] = anchors.find(([part]) => part.offsetParent) ?? [];
  if (anchor && !isAtTop) scrollTo(scrollX, place + topOf(anchor) + scrollY - before);
  await rest;
}

function statusOf(runs) {
  const logged = Math.max(0, ...runs.map((run) => run.logged_at ?? 0));
  if (!logged) return "Live · waiting for the first step";
  return `Live · last step ${duration(Math.max(1, Math.round(Date.now() / 1000 - logged)))} ago`;
}

/** Call `show` with the runs whenever their folders have changed. */
async function follow(show) {
  const status = byId("status");
  let version = "", runs = [], isDragging = false;
  byId("charts").addEventListener("pointerdown", (event) => (isDragging = event.button === 0));
  for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, () => (isDragging = false));
  for (;;) {
    const start = performance.now();
    try {
      const news = document.hidden && version ? null : await ask(`runs?known=${version}`);
      if (news && !isDragging) {
        runs = news.runs;
        await keepingPlace(() => show(runs));
        version = news.version; // only now, or a page that has failed to draw would call itself live
      }
      Object.assign(status, { className: "good", textContent: statusOf(runs) });
    } catch (error) {
      Object.assign(status, { className: "bad", textContent: `Not live · ${error.message}` });
    }
    status.title = status.textContent;
    await sleep(Math.max(PAUSE_MS, PAUSE_PER_READING * (performance.now() - start)));
  }
}
