// The keys that work anywhere on the page.

import { $ } from "./dom.js";

const ACTIONS = {
  "/": () => $("#view input[type=search]")?.select(),
  "?": () => $("#keys").showModal(),
  t: () => $("#theme").click(),
  ...Object.fromEntries([1, 2, 3, 4, 5].map((it) => [it, () => $(`.tabs > :nth-child(${it})`)?.click()])),
};

export function startKeys() {
  $("#show-keys").addEventListener("click", ACTIONS["?"]);
  $("#skip").addEventListener("click", () => $("main").focus());
  onKeys(document, ACTIONS);
}

/** Runs the action of each key that is pressed within an element, unless it is being typed. */
export function onKeys(element, actions, signal = undefined) {
  const listener = (event) => {
    const isTyped = event.target.closest?.("input:not([type=checkbox], [type=range]), select, dialog");
    if (isTyped || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key))
      return;
    event.preventDefault();
    actions[event.key](event);
  };
  element.addEventListener("keydown", listener, { signal });
  return element;
}
