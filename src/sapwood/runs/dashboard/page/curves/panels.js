// A small chart for every other metric. Those that never change are only named.

import { fill, h, onChange } from "../dom.js";
import { figure } from "../format.js";
import { Chart } from "./chart.js";
import { placeName } from "./history.js";
import { curve } from "./lines.js";

const FIRST = [
  /^members\/\*\/reward/,
  /^(roles.*)?reward/,
  /^(eval\/|loss|grad_norm|.*entropy|kl|logprob_gap|flat_g)/,
];
const UNCHARTED = /^(step|stage|stage_step|(all_)?env_steps|updates|eval\/.*reward_(low|high))$/;
// In a single run, keys that differ only in the marked part share a chart.
const FAMILY =
  /^((?:eval\/)?(?:members|roles)\/)([^/]+)(\/.+)$|^((?:eval\/)?(?:reward\/|failed\/|pass@))(.+)$/;

export function panelsPart(board) {
  const [grid, steady] = [h("div", { class: "panels" }), h("ul", { class: "steady" })];
  const charts = new Map();
  const arrange = onChange((titles) => {
    for (const [title, chart] of charts) {
      if (!titles.includes(title)) charts.delete(title) && board.remove(chart);
    }
    for (const title of titles) if (!charts.has(title)) charts.set(title, new Chart(board, title));
    fill(
      grid,
      titles.map((title) => charts.get(title).element),
    );
  });

  function update(histories, style, lead, text) {
    const inLead = histories.length > 1 ? [`eval/${lead}`] : histories[0].heldOut(lead).map(([, key]) => key);
    const keys = [...new Set(histories.flatMap((it) => it.keys()))].filter(
      (key) => !UNCHARTED.test(key) && ![lead, ...inLead].includes(key) && key.toLowerCase().includes(text),
    );
    const constants = new Map(
      keys.map((key) => [key, onlyValue(histories, key)]).filter(([, it]) => it != null),
    );
    const panels = panelsOf(
      histories,
      keys.filter((key) => !constants.has(key)),
    );
    arrange([...panels.keys()].sort((one, other) => rank(one) - rank(other)));
    for (const [title, curves] of panels)
      charts.get(title).show(() => curves.flatMap((it) => curve(...it, style)));
    const entries = [...constants].map(([key, value]) =>
      h("li", {}, key, h("b", {}, figure(value)), onlyPlace(histories, key, style.axis)),
    );
    fill(steady, entries.length > 0 && h("li", {}, "Unchanging"), entries);
  }
  return { element: h("div", {}, grid, steady), update };
}

const labelOf = (name) => (/^\d+$/.test(name) ? `${name}:` : name);
const rank = (title) => [...FIRST, /./].findIndex((it) => it.test(title));

function panelsOf(histories, keys) {
  if (histories.length > 1) {
    return new Map(keys.map((key) => [key, histories.map((it, place) => [it, key, "", place])]));
  }
  const panels = new Map();
  for (const key of keys) {
    const [, head, middle, tail, start, end] = FAMILY.exec(key) ?? [];
    const title = head ? `${head}*${tail}` : start ? `${start}*` : key;
    const own = panels.get(title) ?? [];
    panels.set(title, [...own, [histories[0], key, labelOf(middle ?? end ?? ""), own.length]]);
  }
  const alone = ([history, key]) => [key, [[history, key, "", 0]]];
  return new Map([...panels].map(([title, own]) => (own.length > 1 ? [title, own] : alone(own[0]))));
}

/** A value that was measured once is not known to be unchanging, so it says when that was. */
function onlyPlace(histories, key, axis) {
  const lines = histories.map((it) => it.line(key, axis));
  const places = new Set(lines.flatMap(({ x, y }) => x.filter((_, row) => y[row] != null)));
  return places.size === 1 && h("span", { class: "remark" }, ` at ${placeName(axis, ...places)}`);
}

function onlyValue(histories, key) {
  const columns = histories.map((it) => it.line(key, "step").y);
  const first = columns.map((own) => own.find((it) => it != null)).find((it) => it != null);
  return columns.every((own) => own.every((it) => it == null || it === first)) ? first : null;
}
