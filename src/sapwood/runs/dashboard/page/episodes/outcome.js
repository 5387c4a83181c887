// How an episode ended: its reward and the parts of that, its advantage, the judge's notes, and its failures.

import { h } from "../dom.js";
import { figure, signed } from "../format.js";
import { text } from "./turn.js";

export function score({ reward, failure, advantages }) {
  const own = Object.entries(advantages);
  const advantage = ([role, value]) => {
    const values = [value].flat();
    const sum = values.reduce((total, it) => total + it, 0);
    const properties = { class: `advantage ${sum > 0 ? "up" : sum < 0 ? "down" : ""}`, title: "Advantage" };
    return h("span", properties, own.length > 1 ? `${role} ` : "adv ", values.map(signed).join(" "));
  };
  const main = failure
    ? h("span", { class: "badge failed" }, failure.fault === "unscored" ? "unscored" : "crashed")
    : h("b", { title: "Reward" }, figure(reward));
  return h("span", { class: "score" }, own.map(advantage), main);
}

export function parts({ parts: named, role_rewards: roles }) {
  const entries = [...Object.entries(named), ...Object.entries(roles)];
  const entry = ([name, value]) => h("li", {}, name, h("b", {}, figure(value)));
  return entries.length > 0 && h("ul", { class: "parts" }, entries.map(entry));
}

export function notes({ notes: named }) {
  const shown = ([name, words]) =>
    h("div", { class: "turn verdict" }, h("header", {}, h("b", {}, `the reward's ${name}`)), text(words));
  return Object.entries(named).map(shown);
}

/** Named texts, which are put away until they are asked for. */
export function fields(title, named) {
  const pairs = Object.entries(named).map(([name, words]) => [h("dt", {}, name), h("dd", {}, text(words))]);
  return pairs.length > 0 && h("details", { class: "fields" }, h("summary", {}, title), h("dl", {}, pairs));
}

export function failures({ failure, retried }) {
  const shown = ({ fault, phase, message, traceback }, isRetried) =>
    h(
      "div",
      { class: "turn failure" },
      h("header", {}, h("b", {}, `${fault}'s failure`), `in the ${phase}`, isRetried && ", tried again"),
      text(message),
      traceback !== "" && h("details", {}, h("summary", {}, "Traceback"), text(traceback)),
    );
  return [retried.map((it) => shown(it, true)), failure && shown(failure, false)];
}
