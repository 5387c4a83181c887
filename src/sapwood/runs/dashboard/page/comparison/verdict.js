// The paired difference, its interval in numbers and as a bar beside zero, and what that shows.

import { h, note } from "../dom.js";
import { count, signed } from "../format.js";

const WORDS = {
  better: "B is better than A",
  worse: "B is worse than A",
  inconclusive: "No clear difference",
};

export function verdict(comparison) {
  if (!comparison) return note("Comparing");
  if (comparison.problem) return h("p", { class: "mistake" }, comparison.problem);
  const {
    difference,
    interval: [low, high],
    tasks,
    verdict,
  } = comparison;
  const counts = `B − A over ${count(tasks, "task")}`;
  const zero = verdict === "inconclusive" && ", includes 0";
  return [
    h("h2", { class: verdict }, WORDS[verdict]),
    h("p", {}, h("b", {}, signed(difference)), h("span", {}, ` ${counts}`)),
    h("small", {}, `95% interval ${signed(low)} to ${signed(high)}`, zero),
    bar(low, difference, high, verdict),
  ];
}

function bar(low, difference, high, verdict) {
  const reach = 1.1 * Math.max(-low, high, Math.abs(difference));
  const place = (value) => `${50 + (50 * value) / reach}%`;
  const style = { "--low": place(low), "--at": place(difference), "--high": place(high) };
  return h(
    "div",
    { class: `interval ${verdict}`, style, "aria-hidden": "true" },
    h("i"),
    h("b"),
    h("span", {}, "0"),
  );
}
