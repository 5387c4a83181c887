// Telling of what went wrong, above the view.

import { $, fill, h } from "./dom.js";

const MOST_NAMED = 5;

/** Names the files that could not be read whole. An alert is announced anew whenever it is filled. */
export function showUnreadable(element, problems) {
  const named = [...new Set(problems)].slice(0, MOST_NAMED);
  if (named.join("") !== element.textContent)
    fill(
      element,
      named.map((it) => h("p", {}, it)),
    );
}

export function showProblem(error) {
  if (error?.name === "AbortError") return;
  const isOffline = error instanceof TypeError && /fetch|network|load failed/i.test(error.message);
  $("#problem").hidden = !error;
  $("#problem").textContent = isOffline
    ? "The server does not answer. Trying again."
    : (error?.message ?? "");
}
