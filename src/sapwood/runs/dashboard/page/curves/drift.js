// What the model says to general prompts, before training and now.

import { card, fill, h, onChange, table } from "../dom.js";
import { text } from "../episodes/turn.js";
import { count, figure } from "../format.js";

export function driftPart() {
  const element = h("div", { class: "drift" });
  const show = onChange((drift) => {
    if (!drift?.replies.length) return fill(element);
    const { step, replies, forgot, role } = drift;
    const row = ({ prompt, before, after, is_lost: isLost }) =>
      h(
        "tr",
        {},
        h("td", {}, text(prompt)),
        h("td", {}, text(before)),
        h("td", {}, text(after), isLost && h("span", { class: "badge failed" }, "no longer answered")),
      );
    const rows = replies.toSorted((one, other) => other.is_lost - one.is_lost).map(row);
    const examples = h(
      "details",
      { open: forgot || element.querySelector("details")?.open },
      h(
        "summary",
        { "data-key": "replies" },
        `The beginnings of its replies to ${count(replies.length, "general prompt")}`,
      ),
      table(["Prompt", "Before training", `Step ${figure(step)}${role ? `, as ${role}` : ""}`], rows),
    );
    return fill(
      element,
      card(
        "Drift on general prompts",
        forgot && h("span", { class: "badge failed" }, "forgetting"),
        examples,
      ),
    );
  });
  return { element, update: (run) => show(run.result.drift) };
}
