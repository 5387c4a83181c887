// The first view of a run: its findings, figures and curves, alone or beside those of others.

import { fill, h, onChange } from "../dom.js";
import { showProblem, showUnreadable } from "../problems.js";
import { linkToView } from "../route.js";
import { differencesPart } from "../settings.js";
import { Board } from "./board.js";
import { Chart } from "./chart.js";
import { driftPart } from "./drift.js";
import { findingsPart } from "./findings.js";
import { commonAxis, History } from "./history.js";
import { leadLines } from "./lines.js";
import { panelsPart } from "./panels.js";
import { samplePart } from "./sample.js";
import { tiles } from "./tiles.js";
import { timeLines } from "./timing.js";

const MOST_SMOOTHING = 0.25;

export function curvesView(root, opened, signal) {
  const names = opened.map((it) => it.name);
  const [histories, isOne] = [names.map((name) => new History(name)), names.length === 1];
  const board = new Board(signal);
  const [findings, sample, panels] = [findingsPart(signal), samplePart(signal), panelsPart(board)];
  const [differences, figures] = [differencesPart(), h("div", { class: "results" })];
  const unreadable = h("div", { class: "unreadable", role: "alert" });
  const drift = driftPart();
  const lead = new Chart(board, "Reward");
  const time = new Chart(board, isOne ? "Seconds a step" : `Seconds a step in ${names[0]}`);
  const search = h("input", {
    type: "search",
    placeholder: "Filter metrics",
    "aria-label": "Filter metrics",
  });
  const slider = h("input", { type: "range", min: 0, max: 1, step: 0.05, value: 0.3 });
  const reset = h("button", { type: "button", class: "reset", hidden: true }, "Reset zoom");
  reset.addEventListener("click", () => board.zoomTo(null));
  board.onZoom = () => (reset.hidden = !board.zoom);

  function draw() {
    const key = histories.some((it) => it.steps.has("reward") || !it.steps.has("loss")) ? "reward" : "loss";
    board.axis = commonAxis(histories);
    const style = { axis: board.axis, smoothing: MOST_SMOOTHING * slider.value ** 2 };
    lead.element.querySelector("h2").textContent = key === "reward" ? "Reward" : "Loss";
    lead.show(() => leadLines(histories, key, style));
    time.show(() => timeLines(histories[0], board));
    panels.update(histories, style, key, search.value.toLowerCase());
  }

  for (const input of [search, slider]) input.addEventListener("input", draw);
  fill(
    root,
    unreadable,
    findings.element,
    figures,
    h("div", { class: isOne ? "leads" : "leads several" }, lead.element, time.element),
    isOne && drift.element,
    isOne ? sample.element : differences.element,
    h(
      "div",
      { class: "toolbar" },
      h("h2", {}, "Metrics"),
      search,
      h("label", {}, "Smoothing", slider),
      reset,
    ),
    panels.element,
  );

  let [latest, edition] = [[], 0];
  const showFigures = onChange(() => fill(figures, tiles(histories, latest)));
  return async (runs) => {
    latest = runs;
    board.onPick = runs[0].episodes_version
      ? (steps) => location.assign(linkToView("episodes", { steps }))
      : null;
    differences.update(runs);
    drift.update(runs[0]);
    const hasNewSets = histories.some((it, place) => String(it.sets) !== String(runs[place].eval_sets));
    histories.forEach((it, place) => (it.sets = runs[place].eval_sets));
    // A log that cannot be read at all hides no other run's.
    const updates = await Promise.allSettled(histories.map((it) => it.update(signal)));
    const refusals = updates.flatMap((it) => it.reason?.message ?? []);
    if (signal.aborted) return;
    showUnreadable(unreadable, [...refusals, ...histories.flatMap((it) => it.unreadable)]);
    if (hasNewSets || updates.some((it) => it.value)) {
      board.marks = isOne ? stageMarks(runs[0]) : [];
      edition++;
      draw();
    }
    showFigures(
      edition,
      runs.map((it) => [it.result, it.checkpoint, it.lineages.flat().length]),
    );
    Promise.all([isOne && sample.update(runs[0], histories[0]), findings.update(runs)]).catch(showProblem);
  };
}

function stageMarks({ result, settings }) {
  let steps = 0;
  return result.stages.slice(0, -1).map((stage, number) => ({
    at: (steps += stage.steps) + 0.5,
    label: settings[`stages.${number + 1}.algorithm.name`],
  }));
}
