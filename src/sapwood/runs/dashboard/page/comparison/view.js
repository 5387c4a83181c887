// The paired comparison of two evaluations. B is the open run, and A is the last ticked one, or B before training.
// Every figure is the server's, which computes them as `sapwood compare` does.

import { ask, successive } from "../api.js";
import { fill, h, note, onChange } from "../dom.js";
import { onKeys } from "../keys.js";
import { amend, route } from "../route.js";
import { conversations } from "./conversations.js";
import { sidePart, setPicker } from "./sides.js";
import { tasksPart } from "./tasks.js";
import { verdict } from "./verdict.js";

export function comparisonView(root, _, signal) {
  const [sides, tasks] = [[sidePart("a"), sidePart("b")], tasksPart()];
  const outcome = h("section", { class: "card outcome", "aria-label": "Difference", "aria-live": "polite" });
  const [remarks, sets] = [h("ul", { class: "remarks" }), h("div")];
  const detail = h("div", { class: "detail" });
  const browser = h("div", { class: "browser" }, tasks.element, detail);
  const [comparing, reading] = [successive(signal), successive(signal)];
  let comparison, asked;

  const showSets = onChange((names, chosen) => fill(sets, setPicker(names, chosen)));
  const showTask = onChange(async (change, query) => {
    const own = reading();
    const shown =
      change && (await conversations(comparison, change, query, own).catch((error) => note(error.message)));
    if (!own.aborted) fill(detail, shown);
  });

  function chooseTask() {
    const changes = comparison?.tasks ? [...comparison.better, ...comparison.worse] : [];
    const task = route().get("task");
    const change = task ? changes.find((it) => String(it.task_index) === task) : changes[0];
    tasks.choose(change);
    showTask(change, asked, changes.length);
  }

  function show(found) {
    comparison = found;
    sides.forEach((it) => it.showScore(found));
    fill(outcome, verdict(found));
    fill(
      remarks,
      found?.notes?.map((it) => h("li", {}, it)),
    );
    browser.hidden = !(found?.better?.length || found?.worse?.length);
    tasks.show(found);
    chooseTask();
  }

  const compare = onChange(async (query, problem) => {
    const own = comparing();
    asked = query;
    show(problem && { problem });
    if (problem) return;
    const found = await ask("comparison", query, own).catch((error) => ({ problem: error.message }));
    if (!own.aborted) show(found);
  });

  const [down, up] = [() => tasks.move(1), () => tasks.move(-1)];
  onKeys(document, { j: down, k: up }, signal);
  onKeys(tasks.element, { ArrowDown: down, ArrowUp: up });
  fill(
    root,
    h(
      "div",
      { class: "versus" },
      sides.map((it) => it.element),
      outcome,
    ),
    sets,
    remarks,
    browser,
  );

  return (runs, summaries) => {
    const [a, b] = [runs.at(-1), runs[0]];
    const candidates = summaries.filter((it) => it.can_be_compared);
    const other = a === b && b.kind !== "run" && candidates.find((it) => it.name !== b.name);
    if (other) return amend({ with: other.name });
    // The defaults go into the address, so that a link means the same after more training.
    const defaults = { a_step: a === b ? a.evaluated_steps[0] : usualStep(a), b_step: usualStep(b) };
    const missing = Object.entries(defaults).filter(([key, it]) => it != null && !route().has(key));
    if (missing.length) return amend(Object.fromEntries(missing));

    const [a_step, b_step] = ["a_step", "b_step"].map((it) => route().get(it));
    const named = [a, b].map((it) => it.eval_sets).filter((it) => it.length);
    const common = named.at(-1)?.filter((it) => named[0].includes(it)) ?? [];
    const eval_set = route().get("eval_set") ?? common[0];
    sides[0].showChoice(a, a_step, b.name, candidates);
    sides[1].showChoice(b, b_step, a.name, candidates);
    showSets(common, eval_set);
    const [a_set, b_set] = [a, b].map((it) => (it.eval_sets.length ? eval_set : null));
    const query = { a: a.name, a_step, b: b.name, b_step, a_set, b_set };
    compare(
      query,
      whyNot(a, a_step, b, b_step, summaries),
      a.result.evaluation_fingerprint,
      b.result.evaluation_fingerprint,
    );
    return chooseTask();
  };
}

/** The step that a run stands for, or else its last evaluated one. */
const usualStep = ({ evaluated_steps: steps, checkpoint }) =>
  steps.includes(checkpoint?.step) ? checkpoint.step : steps.at(-1);

function whyNot(a, stepOfA, b, stepOfB, summaries) {
  const unknown = route()
    .getAll("with")
    .find((name) => !summaries.some((it) => it.name === name));
  if (unknown) return `There is no run "${unknown}" here.`;
  for (const [{ name, evaluated_steps: steps }, step] of [
    [a, stepOfA],
    [b, stepOfB],
  ]) {
    if (!steps.map(String).includes(step))
      return `${name} has kept no held-out episodes${steps.length ? ` of step ${step}` : ""}.`;
  }
  return a === b && stepOfA === stepOfB ? "A and B are the same. Choose another for one of them." : undefined;
}
