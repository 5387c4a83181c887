// Choosing what is compared: each side's folder and step, with its score, and the held-out set.

import { fill, h, onChange } from "../dom.js";
import { figure } from "../format.js";
import { link } from "../route.js";

export const letter = (side) => h("span", { class: `letter ${side}` }, side.toUpperCase());

function select(label, options, chosen, changesFor) {
  const known = options.some(([value]) => String(value) === chosen) ? [] : [[chosen, chosen]];
  const option = ([value, words]) => h("option", { value, selected: String(value) === chosen }, words);
  const onchange = (event) => location.assign(link({ task: null, ...changesFor(event.target.value) }));
  return h(
    "select",
    { "aria-label": label, "data-key": label, onchange },
    [...options, ...known].map(option),
  );
}

export function sidePart(side) {
  const [choice, score] = [h("header"), h("p")];
  const title = side.toUpperCase();
  const show = onChange((name, steps, standing, step, other, names) => {
    const folders = (value) => {
      const [a, b] = side === "a" ? [value, other] : [other, value];
      return { run: b, with: a === b ? null : a, [`${side}_step`]: null, eval_set: null };
    };
    const stepName = (it) => `step ${figure(it)}${it === 0 ? ", untrained" : it === standing ? " ★" : ""}`;
    fill(
      choice,
      letter(side),
      select(
        `Model ${title}`,
        names.map((it) => [it, it]),
        name,
        folders,
      ),
      steps.length > 0 &&
        select(
          `Step of ${title}`,
          steps.map((it) => [it, stepName(it)]),
          step,
          (value) => ({ [`${side}_step`]: value }),
        ),
    );
  });
  let standing;
  return {
    element: h("section", { class: "card side", "aria-label": title }, choice, score),
    showChoice(run, step, other, candidates) {
      standing = run.checkpoint?.step;
      const names = candidates.map((it) => it.name).sort();
      show(run.name, run.kind === "run" ? run.evaluated_steps : [], standing, step, other, names);
    },
    showScore(comparison) {
      const { name, reward, description, step } = comparison?.[side] ?? {};
      const words = name && [
        `${name}: ${description}`,
        step === standing && h("span", {}, "★ what the run stands for"),
      ];
      fill(score, h("b", {}, figure(reward)), name && h("span", {}, " mean reward"), h("small", {}, words));
    },
  };
}

export function setPicker(names, chosen) {
  const options = names.map((it) => [it, it]);
  const label = "Held-out set";
  return (
    names.length > 1 &&
    h(
      "div",
      { class: "toolbar" },
      h(
        "label",
        {},
        label,
        select(label, options, chosen, (it) => ({ eval_set: it })),
      ),
    )
  );
}
