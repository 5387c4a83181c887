// Where each step's time went, as stacked bars.

import { duration, percent } from "../format.js";

const MOST_BARS = 80;
const total = (values) => values.reduce((sum, it) => sum + it, 0);

export function timeLines(history, { axis, zoom }) {
  const places = history.steps.get(axis) ?? [];
  const rows = [...places.keys()].filter((it) => !zoom || (zoom[0] <= places[it] && places[it] <= zoom[1]));
  const size = Math.ceil(rows.length / MOST_BARS);
  const bars = Array.from({ length: size && Math.ceil(rows.length / size) }, (_, bar) =>
    rows.slice(bar * size, (bar + 1) * size),
  );
  const x = bars.map((own) => places[own[0]]);
  const until = bars.map((own) => places[own.at(-1)]);
  const parts = partsOf(history).map((it) => ({ ...it, sum: total(rows.map(it.seconds)) }));
  const whole = total(parts.map((it) => it.sum));
  let heights = bars.map(() => 0);
  const lines = parts
    .filter((it) => it.sum > whole * 1e-4)
    .map(({ label, colour, seconds, sum }) => {
      const told = bars.map((own) => total(own.map(seconds)) / own.length);
      heights = heights.map((it, bar) => it + told[bar]);
      return {
        kind: "bar",
        x,
        until,
        y: heights,
        told,
        label,
        colour,
        format: duration,
        overall: percent(sum / whole),
      };
    });
  return lines.reverse(); // the tallest is drawn first, and the others over it
}

function partsOf({ steps }) {
  const column = (key) => (row) => steps.get(key)?.[row] ?? 0;
  const [all, rollout, idle] = ["seconds", "rollout_seconds", "idle_seconds"].map(column);
  const done = [
    steps.has("env_steps") && "rollouts",
    "learning",
    steps.has("comparison_steps") && "comparing",
  ];
  const rest = done.filter(Boolean).join(", ");
  return [
    { label: "sampling", colour: "var(--sampling)", seconds: (row) => Math.max(rollout(row) - idle(row), 0) },
    { label: "tools, rewards", colour: "var(--waiting)", seconds: idle },
    { label: rest, colour: "var(--learning)", seconds: (row) => Math.max(all(row) - rollout(row), 0) },
  ];
}
