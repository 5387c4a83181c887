// A run's metrics as the page holds them, and the lines that they make.

import { ask } from "../api.js";
import { figure } from "../format.js";

/** What a chart's x axis can be, the most telling first: its name, and how a place on it is told. */
export const AXES = {
  all_env_steps: ["env steps, comparisons included", (at) => `${figure(at)} env steps`],
  env_steps: ["env steps of training", (at) => `${figure(at)} env steps`],
  updates: ["updates", (at) => `update ${figure(at)}`],
  step: ["step", (at) => `step ${figure(at)}`],
};
export const placeName = (axis, at) => AXES[axis][1](at);

export class History {
  steps = new Map();
  evaluations = new Map();
  unreadable = [];
  #edition = "";

  /** The names of the held-out sets, if they have any. */
  sets = [];

  constructor(name) {
    this.name = name;
  }

  /** Each held-out set's name and its key for a measure. The first set's keys have no name in them. */
  heldOut(measure) {
    const [first, ...others] = this.sets;
    return [[first, `eval/${measure}`], ...others.map((it) => [it, `eval/${it}/${measure}`])];
  }

  get length() {
    return this.steps.get("step")?.length ?? 0;
  }

  /** Fetches the rows that are new, and says whether anything changed. */
  async update(signal) {
    const [edition, count] = [this.#edition, this.length];
    const news = await ask("curves", { run: this.name, edition, count }, signal);
    if (edition !== this.#edition || count !== this.length) return false; // a later request came back first
    this.unreadable = news.unreadable;
    const added = news.steps.step?.length ?? 0;
    const evaluations = new Map(Object.entries(news.evaluations));
    const isSame = JSON.stringify([...evaluations]) === JSON.stringify([...this.evaluations]);
    if (news.edition === edition && !added && isSame) return false;
    const [old, fresh] = [news.start ? this.steps : new Map(), new Map(Object.entries(news.steps))];
    const column = (from, key, length) => from.get(key) ?? Array(length).fill(null);
    const joined = (key) => [key, column(old, key, news.start).concat(column(fresh, key, added))];
    this.steps = new Map([...new Set([...old.keys(), ...fresh.keys()])].map(joined));
    [this.evaluations, this.#edition] = [evaluations, news.edition];
    if (this.steps.has("env_steps")) this.steps.set("all_env_steps", withComparisons(this.steps));
    return true;
  }

  keys() {
    return [...this.steps.keys(), ...this.evaluations.keys()];
  }

  has(key) {
    return this.steps.has(key) || this.evaluations.has(key);
  }

  /** Where a step lies on an axis, or undefined if its row is missing. */
  place(step, axis) {
    return axis === "step" || step === 0
      ? step
      : this.steps.get(axis)?.[this.steps.get("step").indexOf(step)];
  }

  /** The points of a metric on one of AXES. */
  line(key, axis) {
    const ofSteps = this.steps.has(key);
    const x = ofSteps
      ? this.steps.get(axis)
      : (this.evaluations.get("step") ?? []).map((it) => this.place(it, axis));
    const y = (ofSteps ? this.steps : this.evaluations).get(key) ?? x.map(() => null);
    const isPlaced = (_, row) => x[row] != null;
    return { x: x.filter(isPlaced), y: y.filter(isPlaced) };
  }
}

function withComparisons(steps) {
  let compared = 0;
  return steps
    .get("env_steps")
    .map((it, row) => it + (compared += steps.get("comparison_steps")?.[row] ?? 0));
}

/** Beside other runs, a population is charged for comparing its members. */
export function commonAxis(histories) {
  const isCharged = histories.length > 1 && histories.some((it) => it.steps.has("comparison_steps"));
  const axes = Object.keys(AXES).slice(isCharged ? 0 : 1);
  return axes.find((key) => histories.every((it) => it.steps.has(key))) ?? "step";
}

/** An exponential mean over about `span` points, which does not lean toward the first of them. */
export function smoothed(values, span) {
  const kept = 1 - 2 / (span + 1);
  let [sum, weight] = [0, 0];
  return values.map((value) => {
    if (value == null) return null;
    [sum, weight] = [kept * sum + value, kept * weight + 1];
    return sum / weight;
  });
}
