// The lines that each chart draws of the runs' metrics.

import { colour } from "../theme.js";
import { smoothed } from "./history.js";

/** Training beside the held-out tasks. */
export function leadLines(histories, key, style) {
  const label = (set) => (set ? `held out, ${set}` : "held out");
  if (histories.length > 1) {
    return histories.flatMap((it, place) => [
      ...curve(it, key, it.name, place, style),
      ...curve(it, `eval/${key}`, label(it.sets[0]), place, style),
    ]);
  }
  const [only] = histories;
  const heldOut = only
    .heldOut(key)
    .flatMap(([set, own], place) => curve(only, own, label(set), place + 1, style));
  return [...curve(only, key, "training", 0, style), ...heldOut];
}

/** `style.smoothing` is the share of a run that its curve is averaged over. */
export function curve(history, key, label, place, { axis, smoothing }) {
  if (!history.has(key)) return [];
  const line = { ...history.line(key, axis), colour: colour(place) };
  if (!history.steps.has(key)) {
    const [low, high] = ["low", "high"].map((end) => history.line(`${key}_${end}`, axis).y);
    const bounds = [low, high].map((y) => ({ ...line, y, kind: "bound" }));
    return [...bounds, { ...line, low, high, kind: "dots", label }];
  }
  const span = key === "leader" ? 0 : smoothing * history.length;
  if (span < 2) return [{ ...line, kind: "line", label }];
  const y = smoothed(line.y, span);
  return [
    { ...line, kind: "faint" },
    { ...line, y, told: line.y, smoothed: true, kind: "line", label },
  ];
}
