// A run's main figures, or with several runs, a table of them.

import { card, h, runHead, table } from "../dom.js";
import { duration, figure, range } from "../format.js";
import { colour } from "../theme.js";
import { commonAxis, placeName } from "./history.js";

const MEASURES = ["reward", "loss", "accuracy"].map((it) => [`Held-out ${it}`, it]);
const CAVEATS = [
  ["Held-out episodes crashed or unscored", "failed_episodes"],
  ["Of those, lost and left out", "lost_episodes"],
  ["Held-out replies cut off", "cut_off_replies"],
  ["Held-out rows skipped", "skipped_tasks"],
];
const total = (values = []) => values.reduce((sum, it) => sum + it, 0);

/** A number above the words that say what it counts, or when it was measured. */
export const captioned = (value, caption, kind = "") =>
  h("span", { class: `figure ${kind}` }, h("b", {}, value), caption && h("small", {}, caption));

const tile = ([name, value]) => h("div", { class: "card" }, h("dt", {}, name), h("dd", {}, value));

export function tiles(histories, runs) {
  const axis = commonAxis(histories);
  const figures = histories.map(
    (it, place) => new Map([...scores(it, axis), ...drift(runs[place]), ...costs(it, runs[place])]),
  );
  if (histories.length === 1)
    return [h("dl", { class: "tiles" }, [...figures[0]].map(tile)), standing(runs[0])];
  runs.forEach(({ checkpoint }, place) => checkpoint && figures[place].set("Stands for", checkpoint.reason));
  const names = [...new Set(figures.flatMap((it) => [...it.keys()]))];
  const row = (name) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, name),
      figures.map((it) => h("td", {}, it.get(name) ?? "–")),
    );
  const heads = histories.map((it, place) => runHead(it.name, colour(place)));
  return card("Results", null, table(["Figure", ...heads], names.map(row)));
}

function* scores(history, axis) {
  const when = (at) => (at === 0 ? "step 0, before training" : placeName(axis, at));
  const inEachSet = ([name, measure]) =>
    history.heldOut(measure).map(([set, key]) => [set ? `${name}, ${set}` : name, key]);
  for (const [name, key] of MEASURES.flatMap(inEachSet)) {
    const [{ x, y }, low, high] = ["", "_low", "_high"].map((end) => history.line(key + end, axis));
    const rows = [...y.keys()].filter((it) => y[it] != null);
    const score = (row) => {
      const interval = low.y[row] != null && h("span", {}, `95%: ${range(low.y[row], high.y[row])}`);
      const kind = x[row] > 0 && row === rows.at(-1) ? "" : "earlier";
      return captioned(figure(y[row]), [h("span", {}, when(x[row])), " ", interval], kind);
    };
    const from = rows.length > 1 && [score(rows[0]), h("span", { class: "arrow" }, " → ")];
    if (rows.length) yield [name, [from, score(rows.at(-1))]];
  }
  for (const [name, key] of CAVEATS.flatMap(inEachSet)) {
    const { x, y } = history.line(key, axis);
    if (y.at(-1)) yield [name, captioned(figure(y.at(-1)), when(x.at(-1)))];
  }
}

function* drift({ result: { drift } }) {
  if (!drift) return;
  const kept =
    drift.answered > 0 && h("span", {}, `still answers ${drift.answered - drift.lost} of ${drift.answered}`);
  const caption = [h("span", {}, `step ${figure(drift.step)}`), " ", kept];
  yield ["Drift (KL a token)", captioned(figure(drift.kl), caption, drift.forgot ? "bad" : "")];
}

function standing({ checkpoint }) {
  const words = [
    "For eval, export, serve and deploy, this run stands for ",
    h("b", {}, checkpoint?.reason),
    ".",
  ];
  return checkpoint && h("p", { class: checkpoint.is_doubtful ? "standing doubtful" : "standing" }, words);
}

function* costs({ steps }, { lineages }) {
  const last = (key) => steps.get(key)?.at(-1) ?? 0;
  const withComparisons = (training, compared) =>
    captioned(
      figure(training + compared),
      compared > 0 && `${figure(training)} training + ${figure(compared)} comparing members`,
    );
  const compared = total(steps.get("comparison_steps"));
  if (steps.has("env_steps")) yield ["Environment steps", withComparisons(last("env_steps"), compared)];
  else if (steps.has("updates")) {
    yield ["Updates", captioned(figure(last("updates")))];
    if (compared) yield ["Steps comparing members", captioned(figure(compared))];
  } else yield ["Steps", captioned(figure(last("step")))];

  // In a language model's population, a step's plain counts are only the leader's.
  const hasLeader = steps.has("leader") && !steps.has("comparison_steps");
  for (const [name, key] of [
    ["Episodes", "episodes"],
    ["Rows", "rows"],
    ["Tokens sampled", "tokens_sampled"],
  ]) {
    if (!steps.has(key)) continue;
    const members = [...steps].filter(([it]) => it.startsWith("members/") && it.endsWith(`/${key}`));
    const sum = total(steps.get(key).map((own, row) => total(members.map(([, it]) => it[row])) || own));
    const inComparisons = total(lineages.flat().map((it) => it.episodes));
    if (!hasLeader) yield [name, captioned(figure(sum))];
    else if (!members.length) yield [name, captioned(figure(sum), "of the leader alone")];
    else if (key === "episodes") yield [name, withComparisons(sum, inComparisons)];
    else yield [name, captioned(figure(sum), "in all members' training")];
  }
  yield [
    "Training time",
    captioned(duration(total(steps.get("seconds"))), hasLeader && "without comparing members"),
  ];
}
