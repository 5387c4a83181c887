// Runs' settings side by side: all of them, or those that differ.

import { card, fill, h, note, onChange, runHead, table } from "./dom.js";
import { colour } from "./theme.js";

export function settingsView(root) {
  const search = h("input", {
    type: "search",
    placeholder: "Filter settings",
    "aria-label": "Filter settings",
  });
  const body = h("div");
  const show = onChange((runs, text) => {
    fill(
      body,
      settingsTable(
        runs,
        keysOf(runs).filter((key) => key.toLowerCase().includes(text)),
      ),
    );
  });
  let latest = [];
  search.addEventListener("input", () => show(latest, search.value.toLowerCase()));
  fill(root, card("Settings", search, body));
  return (runs) => show((latest = runs.map(essence)), search.value.toLowerCase());
}

export function differencesPart() {
  const element = h("div", { class: "differences" });
  const show = onChange((runs) => {
    const keys = keysOf(runs).filter((key) => differs(runs, key));
    const isInAll = (key) => runs.every((run) => key in run.settings);
    keys.sort((one, other) => isInAll(other) - isInAll(one));
    fill(element, card("Settings that differ", null, settingsTable(runs, keys)));
  });
  return { element, update: (runs) => show(runs.map(essence)) };
}

const essence = ({ name, settings }) => ({ name, settings });
const keysOf = (runs) => [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
const differs = (runs, key) => new Set(runs.map((run) => JSON.stringify(run.settings[key] ?? null))).size > 1;

function settingsTable(runs, keys) {
  if (!keys.length) return note("None.");
  const cell = (value) => h("td", {}, typeof value === "string" ? value : (JSON.stringify(value) ?? "–"));
  const row = (key) =>
    h(
      "tr",
      { class: differs(runs, key) && "changed" },
      h("th", { scope: "row" }, key),
      runs.map((run) => cell(run.settings[key])),
    );
  return table(["Setting", ...runs.map((run, place) => runHead(run.name, colour(place)))], keys.map(row));
}
