// The tasks that got better, above those that got worse.

import { $, fill, h, note } from "../dom.js";
import { figure } from "../format.js";
import { amend, link } from "../route.js";

export function tasksPart() {
  const element = h("div", { class: "matches changes" });

  function list(kind, title, changes) {
    const onclick = ({ currentTarget: button }) => {
      mark(button);
      location.assign(link({ task: button.value }));
    };
    const entry = ({ task_index: task, label, a, b }) =>
      h(
        "li",
        {},
        h(
          "button",
          { type: "button", value: task, tabindex: -1, onclick },
          h("span", { class: "asked" }, label || `task ${task}`),
          h("span", {}, `${figure(a)} → `, h("b", { class: kind }, figure(b))),
        ),
      );
    return h(
      "nav",
      { class: "card list", "aria-label": title },
      h("h2", { class: "step" }, `${title} (${figure(changes.length)})`),
      changes.length ? h("ol", {}, changes.map(entry)) : note("None."),
    );
  }

  function mark(button) {
    const former = $("[aria-current]", element);
    if (button === former) return;
    former?.removeAttribute("aria-current");
    button?.setAttribute("aria-current", "true");
    button?.scrollIntoView({ block: "nearest" });
    // Tab stops once in each list.
    for (const it of element.querySelectorAll("[tabindex='0']")) it.tabIndex = -1;
    for (const own of element.children)
      ($("[aria-current]", own) ?? $("button", own))?.setAttribute("tabindex", 0);
  }

  return {
    element,
    show(comparison) {
      const { better = [], worse = [] } = comparison ?? {};
      fill(element, list("better", "Better in B", better), list("worse", "Worse in B", worse));
    },
    choose: (change) => mark(change ? $(`[value="${change.task_index}"]`, element) : null),
    move(by) {
      const buttons = [...element.querySelectorAll("button")];
      const next = buttons[buttons.indexOf($("[aria-current]", element)) + by];
      if (!next) return;
      mark(next);
      next.focus();
      amend({ task: next.value });
    },
  };
}
