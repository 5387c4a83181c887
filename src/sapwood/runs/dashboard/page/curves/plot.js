// uPlot's options for some lines.
//
// A line has `x`, `y`, `colour` and a `kind`: "line", "faint" (behind its smoothed self), "dots" (evaluations,
// with `low` and `high`), "bound" (unseen, to make room for those) or "bar". No line crosses a missing value,
// unless it is `smoothed`.

import { ticks } from "../format.js";
import { resolved } from "../theme.js";
import { AXES } from "./history.js";

const FEW = 40;
/** A press that moves less than this many pixels is a click, and otherwise a drag. */
export const DRAG_PIXELS = 6;

export function dataOf(lines) {
  return uPlot.join(lines.map(({ x, y }) => [x, y]));
}

export function optionsOf(lines, board, onCursor) {
  const [muted, rule] = [resolved("var(--muted)"), resolved("var(--rule)")];
  const font = `11px ${resolved("var(--sans)")}`;
  const axis = { stroke: muted, font, ticks: { show: false }, values: (_, values) => ticks(values) };
  const isBars = lines[0].kind === "bar";
  const name = { label: AXES[board.axis][0], labelFont: font, labelSize: 16, labelGap: 0 };
  const wholeSteps = [...Array(13).keys()].flatMap((power) => [1, 2, 5].map((it) => it * 10 ** power));
  return {
    legend: { show: false },
    padding: [8, 14, 0, 0],
    scales: {
      x: { time: false, range: (plot, ...whole) => board.zoom ?? padded(plot.data[0], whole, isBars) },
      y: isBars ? { range: (_, __, highest) => [0, highest * 1.05 || 1] } : {},
    },
    axes: [
      { ...axis, ...name, size: 22, space: 56, incrs: wholeSteps, grid: { show: false } },
      { ...axis, size: widthOfLabels, space: 32, gap: 6, grid: { stroke: rule, width: 1 } },
    ],
    series: [{}, ...lines.map(seriesOf)],
    cursor: {
      y: false,
      points: { show: false },
      drag: { setScale: false, dist: DRAG_PIXELS, click: () => {} },
      sync: { key: "board" },
    },
    hooks: {
      setCursor: [onCursor],
      setSelect: [(plot) => zoom(plot, board)],
      drawAxes: [
        (plot) => lines.forEach((it, place) => it.kind === "dots" && whiskers(plot, place + 1, lines)),
      ],
      draw: [(plot) => mark(plot, board)],
    },
  };
}

function seriesOf({ kind, colour, smoothed }) {
  const stroke = resolved(colour);
  const bare = { spanGaps: Boolean(smoothed), points: { show: false } };
  const hollow = { size: 7, width: 2, stroke, fill: resolved("var(--card)") };
  const lone = {
    show: (plot, series) => measured(plot.data[series]).length <= 3,
    filter: (plot, series, all) => (all || smoothed ? null : isolated(plot.data[series])),
  };
  return {
    line: { ...bare, stroke, width: 2, points: { ...lone, size: 5, stroke, fill: stroke } },
    dots: { stroke, paths: () => null, points: { ...hollow, show: true } },
    faint: { ...bare, stroke: `${stroke}38`, width: 1 },
    bound: { ...bare, paths: () => null },
    bar: { ...bare, fill: stroke, width: 0, paths: uPlot.paths.bars({ size: [0.78, 36] }) },
  }[kind];
}

const measured = (values) => [...values.keys()].filter((it) => values[it] != null);

/** The values that no line reaches. Null is a missing value, and undefined a place that only other lines have. */
function isolated(values) {
  const own = [...values.keys()].filter((it) => values[it] !== undefined);
  return own.filter(
    (it, at) => values[it] != null && values[own[at - 1]] == null && values[own[at + 1]] == null,
  );
}

/** Draws each evaluation's interval, whose ends are the two series before its own. */
function whiskers({ ctx, data, valToPos, scales }, series, lines) {
  const [low, high] = [data[series - 2], data[series - 1]];
  const places = measured(low).filter((it) => scales.x.min <= data[0][it] && data[0][it] <= scales.x.max);
  const width = (places.length > FEW ? 1 : 3) * devicePixelRatio;
  ctx.save();
  ctx.fillStyle = `${resolved(lines[series - 1].colour)}66`;
  for (const it of places) {
    const [top, bottom] = [high, low].map((ends) => valToPos(ends[it], "y", true));
    ctx.fillRect(valToPos(data[0][it], "x", true) - width / 2, top, width, bottom - top);
  }
  ctx.restore();
}

function padded(places, [first, last], isBars) {
  const room = first === last ? 1 : isBars ? (last - first) / (places.length - 1) / 2 : (last - first) / 60;
  return [first - room, last + room];
}

const widthOfLabels = (_, labels) => 12 + 6.4 * Math.max(3, ...(labels ?? []).map((it) => it.length));

function zoom(plot, board) {
  const { left, width } = plot.select;
  if (!width) return;
  plot.setSelect({ width: 0, height: 0 }, false);
  // The charts whose cursors follow this one's are told of the selection too.
  if (plot.root.parentNode.matches(":focus"))
    board.zoomTo([left, left + width].map((it) => plot.posToVal(it, "x")));
}

function mark({ ctx, bbox, valToPos }, board) {
  ctx.save();
  ctx.fillStyle = resolved("var(--muted)");
  Object.assign(ctx, { font: `${10 * devicePixelRatio}px ${resolved("var(--sans)")}`, textAlign: "left" });
  for (const { at, label } of board.marks) {
    const x = Math.round(valToPos(at, "x", true));
    if (x <= bbox.left || x >= bbox.left + bbox.width) continue;
    ctx.fillRect(x, bbox.top, 1, bbox.height);
    ctx.fillText(label, x + 4 * devicePixelRatio, bbox.top + 4 * devicePixelRatio);
  }
  ctx.restore();
}
