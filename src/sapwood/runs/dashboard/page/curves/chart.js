// A chart in a card, with a legend that gives the values under the cursor, and otherwise the latest.
// A value that was measured at another step than the card's says so.

import { card, fill, h, swatch } from "../dom.js";
import { figure, range } from "../format.js";
import { onKeys } from "../keys.js";
import { placeName } from "./history.js";
import { dataOf, DRAG_PIXELS, optionsOf } from "./plot.js";

export class Chart {
  #board;
  #lines = [];
  #plot = null;
  #shape = "";
  #isVisible = false;
  #isStale = false;
  #pressedAt = 0;
  #legend = h("ul", { class: "legend" });
  #place = h("small");

  constructor(board, title) {
    this.#board = board;
    this.canvas = h("div", {
      class: "canvas",
      tabindex: 0,
      role: "application",
      "aria-label": `Chart of ${title}`,
      onpointerdown: (event) => (this.#pressedAt = event.clientX),
      onclick: (event) => this.#click(event),
      onfocus: () => this.#legend.setAttribute("aria-live", "polite"),
      onblur: () => this.#legend.removeAttribute("aria-live"),
    });
    onKeys(this.canvas, {
      ArrowLeft: (event) => this.#move(event.shiftKey ? -10 : -1),
      ArrowRight: (event) => this.#move(event.shiftKey ? 10 : 1),
      Home: () => this.#move(-Infinity),
      End: () => this.#move(Infinity),
      Enter: () => this.#pick(this.#at),
      "+": () => this.#zoomIn(),
      "-": () => board.zoomTo(null),
    });
    this.element = card(title, this.#place, this.#legend, this.canvas);
    board.add(this);
  }

  /** `lines` is called only once the chart can be seen. One with a `label` is in the legend. */
  show(lines) {
    this.lines = lines;
    this.redraw();
  }

  setVisible(isVisible) {
    this.#isVisible = isVisible;
    if (this.#isStale) this.redraw();
  }

  redraw(anew = false) {
    if (anew) this.#shape = "";
    if ((this.#isStale = !this.#isVisible) || !this.lines) return;
    const lines = (this.#lines = this.lines());
    const shape = JSON.stringify([this.#board.axis, lines.map((it) => [it.kind, it.colour, it.smoothed])]);
    if (shape === this.#shape) this.#plot?.setData(dataOf(lines));
    else {
      this.destroy();
      const options = lines.length && {
        ...this.#size(),
        ...optionsOf(lines, this.#board, () => this.#read()),
      };
      if (options) this.#plot = new uPlot(options, dataOf(lines), this.canvas);
    }
    this.#shape = shape;
    this.#read();
  }

  fit() {
    this.#plot?.setSize(this.#size());
  }

  destroy() {
    this.#plot?.destroy();
    this.#plot = null;
  }

  #size() {
    return { width: this.canvas.clientWidth, height: this.canvas.clientHeight };
  }

  get #at() {
    return this.#plot?.data[0][this.#plot.cursor.idx];
  }

  #read() {
    const { axis } = this.#board;
    const labelled = this.#lines.filter((it) => it.label != null);
    const isOverall = this.#at == null && labelled.some((it) => it.overall);
    const at = this.#at ?? this.#plot?.data[0].at(-1);
    const until = labelled[0]?.until?.[labelled[0].x.indexOf(at)] ?? at;
    const place = until === at ? placeName(axis, at) : `mean of ${placeName(axis, at)} to ${figure(until)}`;
    this.#place.textContent = at == null || isOverall ? "" : place;
    const told = (line) => (isOverall ? h("b", {}, line.overall) : valueOf(line, at, axis, this.#at != null));
    const entry = (line) =>
      h("li", {}, swatch(line.colour, line.kind), h("span", {}, line.label), told(line));
    fill(this.#legend, labelled.map(entry));
  }

  #move(by) {
    if (!this.#plot) return;
    const [first, last] = this.#plot.series[0].idxs;
    const next = Math.min(Math.max((this.#plot.cursor.idx ?? last + 1) + by, first), last);
    this.#plot.setCursor({ left: this.#plot.valToPos(this.#plot.data[0][next], "x"), top: 1 }, true, true);
  }

  #zoomIn() {
    if (!this.#plot) return;
    const { min, max } = this.#plot.scales.x;
    const at = this.#at ?? max;
    if (max - min > 2) this.#board.zoomTo([(min + at) / 2, (max + at) / 2]);
  }

  /** The cursor is lost just outside the plot, where half of an end point lies, so this goes by the click. */
  #click({ clientX }) {
    if (!this.#plot || Math.abs(clientX - this.#pressedAt) >= DRAG_PIXELS) return;
    const { left, width } = this.#plot.over.getBoundingClientRect();
    this.#pick(this.#plot.data[0][this.#plot.posToIdx(Math.min(Math.max(clientX - left, 0), width))]);
  }

  #pick(at) {
    if (at != null) this.#board.onPick?.(at);
  }
}

/** The last value at or before a place. A line may have others to tell than those that it draws. */
function valueOf({ x, y, low, high, told = y, smoothed, format = figure }, at, axis, isPointed) {
  const index = told.findLastIndex((value, place) => value != null && x[place] <= at);
  if (index < 0) return h("b", {}, "–");
  const remarks = [
    low?.[index] != null && `(${range(low[index], high[index])})`,
    x[index] !== at && `at ${placeName(axis, x[index])}`,
  ].filter(Boolean);
  const value = smoothed && !isPointed ? `≈ ${figure(y[index])}` : format(told[index]);
  return [h("b", {}, value), remarks.length > 0 && h("span", { class: "remark" }, ` ${remarks.join(" ")}`)];
}
