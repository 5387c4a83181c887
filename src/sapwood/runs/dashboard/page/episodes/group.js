// A group side by side: what all its episodes were told, once, and then a column for each.

import { h } from "../dom.js";
import { count } from "../format.js";
import { link, linkToView, route } from "../route.js";
import { failures, notes, parts, score } from "./outcome.js";
import { tree } from "./tree.js";
import { turn } from "./turn.js";

export function sideBySide({ episodes }, { chosen, isBrief, ...source }) {
  const shared = sharedTurns(episodes);
  const show =
    ({ address }) =>
    (line) =>
      folded(line, (it) => turn(it, { ...source, episode: address }));

  function column(episode) {
    const target = { episode: episode.address, show: "tree" };
    const href = route().get("view") === "episodes" ? link(target) : linkToView("episodes", target);
    const title = h("a", { href, "data-key": episode.address }, `Episode ${episode.member}`);
    return h(
      "article",
      { class: episode.address === chosen ? "column chosen" : "column" },
      h("header", {}, title, score(episode)),
      parts(episode),
      tree(episode.turns, show(episode), shared.length),
      failures(episode),
      notes(episode),
    );
  }

  return h(
    "div",
    { class: "group" },
    show(episodes[0])(isBrief ? shared.slice(-1) : shared),
    h("div", { class: "columns" }, episodes.map(column)),
  );
}

/** Of the messages before the first reply, all but the last are put away. */
export function folded(line, show) {
  const end = line.some((it) => it.reply) ? line.findIndex((it) => it.reply) : line.length;
  const earlier = line.slice(0, Math.max(end - 1, 0));
  const summary = h("summary", {}, count(earlier.length, "earlier message"));
  return [
    earlier.length > 0 && h("details", {}, summary, earlier.map(show)),
    line.slice(earlier.length).map(show),
  ];
}

/** The unbranched start that they have in common. An episode that never called the model has no say. */
function sharedTurns(episodes) {
  const spoken = episodes.map((it) => it.turns).filter((it) => it.length);
  const [first = []] = spoken;
  const isShared = (own, place) =>
    !own.reply && spoken.every((turns) => JSON.stringify(turns[place]) === JSON.stringify(own));
  const end = first.findIndex((own, place) => !isShared(own, place));
  const forks = spoken.flatMap((turns) =>
    turns.slice(end).map((it) => (it.parent == null ? end : it.parent + 1)),
  );
  return first.slice(
    0,
    forks.reduce((least, it) => Math.min(least, it), end),
  );
}
