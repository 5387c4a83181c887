// The search box and the filters, whose values live in the address.

import { h } from "../dom.js";
import { amend, route } from "../route.js";

const TYPING_MS = 150;
const MOST_CHARACTERS = 1000;
const SPLITS = { "": "Both splits", train: "Training", eval: "Held out" };
const KINDS = {
  "": "Any episode",
  wrong: "Wrong answer",
  failed: "Crashed",
  unscored: "Left unscored",
  cut_off: "Cut off",
  tools: "Called a tool",
};

export function filtersPart({ kind, eval_sets: sets }, signal) {
  const select = (name, label, options, hidden) =>
    h(
      "select",
      { name, "aria-label": label, hidden },
      options.map(([value, it]) => h("option", { value }, it)),
    );
  const input = (name, label, more) =>
    h("label", {}, label, h("input", { name, autocomplete: "off", ...more }));
  const hint = "Search messages, tools and errors";
  const form = h(
    "form",
    { class: "toolbar filters", role: "search", onsubmit: (event) => event.preventDefault() },
    h("input", {
      name: "text",
      type: "search",
      maxlength: MOST_CHARACTERS,
      placeholder: hint,
      "aria-label": hint,
    }),
    select("split", "Split", Object.entries(SPLITS), kind !== "run"),
    select("eval_set", "Held-out set", [["", "Any set"], ...sets.map((it) => [it, it])], sets.length < 2),
    select("kind", "Kind", Object.entries(KINDS)),
    input("steps", "Steps", { placeholder: "5-20" }),
    input("task", "Task"),
    input("lowest", "Reward", { "aria-label": "Lowest reward" }),
    input("highest", "to", { "aria-label": "Highest reward" }),
  );
  form.elements.steps.parentNode.hidden = kind !== "run";
  const fields = [...form.elements];
  const inAddress = () => Object.fromEntries(fields.map(({ name }) => [name, route().get(name) ?? ""]));
  let timer, written;

  form.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      const values = Object.fromEntries(fields.map((it) => [it.name, it.value]));
      written = JSON.stringify(values);
      if (!signal.aborted) amend({ ...values, episode: null });
    }, TYPING_MS);
  });

  /** An address that the form did not write itself, as after Back, wins over what is being typed. */
  function follow() {
    const values = inAddress();
    if (JSON.stringify(values) === written) return;
    written = JSON.stringify(values);
    clearTimeout(timer);
    for (const field of fields) field.value = values[field.name];
  }
  follow();
  addEventListener("hashchange", follow, { signal });

  /** Gives the address's filters as the server takes them, and what is wrong with them. */
  function read() {
    const { query, mistakes } = parse(inAddress(), sets);
    for (const field of fields) field.setAttribute("aria-invalid", field.name in mistakes);
    return { query, mistakes: Object.values(mistakes) };
  }
  return { element: form, read };
}

function parse({ text, split, eval_set, kind, ...typed }, sets) {
  const [steps, task, lowest, highest] = ["steps", "task", "lowest", "highest"].map((it) => typed[it].trim());
  const [isRange, first, dash, end] = /^(\d{0,12})\s*(?:([-–])\s*(\d{0,12}))?$/.exec(steps) ?? [];
  const last = dash ? end : first;
  const isNumber = (it) => /^([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?)?$/i.test(it);
  const checks = [
    ["text", text.length <= MOST_CHARACTERS, `A search has at most ${MOST_CHARACTERS} characters.`],
    ["split", Object.hasOwn(SPLITS, split), "The address names no split. Choose one."],
    ["eval_set", ["", ...sets].includes(eval_set), "The address names a held-out set that is not here."],
    ["kind", Object.hasOwn(KINDS, kind), "The address names no kind of episode. Choose one."],
    ["steps", isRange !== undefined, "Steps takes one step or a range, such as 5 or 5-20."],
    ["steps", !(first && last && +first > +last), "A range of steps goes from the lower to the higher."],
    ["task", /^\d{0,12}$/.test(task), "Task takes one task's number, such as 7."],
    ["lowest", isNumber(lowest), "The lowest reward must be a number, such as 0.5."],
    ["highest", isNumber(highest), "The highest reward must be a number, such as 0.5."],
    ["highest", !(lowest && highest && +lowest > +highest), "The highest reward is below the lowest."],
  ];
  const given = Object.entries({ text, split, eval_set, kind, first, last, task, lowest, highest });
  return {
    query: Object.fromEntries(given.filter(([, it]) => it)),
    mistakes: Object.fromEntries(
      checks.filter(([, isRight]) => !isRight).map(([name, , why]) => [name, why]),
    ),
  };
}
