// Keeping the page in step with its address and with the runs.
//
// A view is a function of an element, the chosen runs, and a signal that says when it is closed.
// It returns a function that brings it up to date, and takes those runs as they now are, and all summaries.
// A run here is its summary and details, and may also be a kept evaluation or a recording.

import { ask } from "./api.js";
import { comparisonView } from "./comparison/view.js";
import { curvesView } from "./curves/view.js";
import { $, fill, h, note } from "./dom.js";
import { episodesView } from "./episodes/view.js";
import { showHeading } from "./heading.js";
import { startKeys } from "./keys.js";
import { lineageView } from "./lineage.js";
import { showProblem, showUnreadable } from "./problems.js";
import { amend, route } from "./route.js";
import { settingsView } from "./settings.js";
import { showSidebar } from "./sidebar.js";
import { startTheme } from "./theme.js";

const POLL_MS = 2000;
const isRun = (it) => it.kind === "run";
// `takes` says which of the ticked folders a view shows beside the open one.
const VIEWS = [
  { name: "curves", label: "Curves", open: curvesView, fits: isRun, takes: isRun },
  {
    name: "episodes",
    label: "Episodes",
    open: episodesView,
    fits: (it) => it.episodes_version || !isRun(it),
  },
  {
    name: "compare",
    label: "Compare",
    open: comparisonView,
    fits: (it) => it.evaluated_steps.length,
    takes: (it) => it.kind !== "recording",
  },
  { name: "population", label: "Population", open: lineageView, fits: (it) => it.lineages.flat().length },
  { name: "settings", label: "Settings", open: settingsView, fits: isRun, takes: isRun },
];
let summaries = [];
let shown = {};
let latestTurn = 0;

async function update() {
  const turn = ++latestTurn;
  const asked = new Set([route().get("run"), ...route().getAll("with")]);
  const chosen = [...asked].flatMap((name) => summaries.filter((it) => it.name === name));
  if (!route().has("run") && summaries.length) return amend({ run: summaries[0].name });
  const names = chosen.map((it) => it.name);
  showSidebar(summaries, names, route().get("view"));
  const missing = whyNothing(chosen[0]);
  $("#heading").hidden = Boolean(missing);
  if (missing) return open(missing, (root) => () => fill(root, note(missing)))();

  const withDetails = async (it) => ({ ...it, ...(await ask("details", { run: it.name })) });
  const runs = await Promise.all(chosen.map(withDetails)).catch((error) => {
    // Whatever went wrong, other runs' figures must not stay under these names.
    if (turn === latestTurn && shown.names?.[0] !== names[0]) {
      showHeading(chosen[0], []);
      open("nothing", () => {});
    }
    throw error;
  });
  if (turn !== latestTurn) return undefined;
  const views = VIEWS.filter((it) => it.fits(runs[0]));
  const view = views.find((it) => it.name === route().get("view")) ?? views[0];
  showHeading(runs[0], views, view.name);
  const taken = runs.filter((it, place) => !place || view.takes?.(it));
  const updateView = open(view.name, view.open, taken);
  showUnreadable(
    $("#unreadable"),
    runs.flatMap((it) => it.unreadable),
  );
  return updateView(taken, summaries);
}

function whyNothing(run) {
  if (!summaries.length) return "There are no runs here yet. One will show as soon as it begins.";
  return !run && `There is no run "${route().get("run")}" here.`;
}

function open(name, view, runs = []) {
  const names = runs.map((it) => it.name);
  const key = JSON.stringify([name, names]);
  if (key !== shown.key) {
    shown.closing?.abort();
    const [root, closing] = [h("div"), new AbortController()];
    fill($("#view"), root);
    showUnreadable($("#unreadable"), []);
    shown = { key, names, closing, update: view(root, runs, closing.signal) };
  }
  return shown.update;
}

async function poll() {
  if (!document.hidden || !latestTurn) await refresh(async () => (summaries = await ask("runs")));
  setTimeout(poll, POLL_MS);
}

async function refresh(first) {
  try {
    await first?.();
    await update();
    showProblem(null);
  } catch (error) {
    showProblem(error);
  }
}

startTheme();
startKeys();
addEventListener("hashchange", () => refresh());
poll();
