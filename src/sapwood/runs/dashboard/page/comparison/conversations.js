// One task's conversations, A's beside B's.

import { ask } from "../api.js";
import { card, h, note } from "../dom.js";
import { folded } from "../episodes/group.js";
import { failures, fields, notes, parts, score } from "../episodes/outcome.js";
import { tree } from "../episodes/tree.js";
import { turn } from "../episodes/turn.js";
import { count, figure } from "../format.js";
import { link } from "../route.js";
import { letter } from "./sides.js";

export async function conversations(comparison, change, query, signal) {
  const tasks = { a: change.task_index_a, b: change.task_index };
  const groupOf = (side) =>
    findGroup(comparison[side], query[`${side}_step`], tasks[side], query[`${side}_set`], signal);
  const groups = await Promise.all(["a", "b"].map(groupOf));
  const columns = ["a", "b"].map((side, place) =>
    column(side, query[side], groups[place], change[side], signal),
  );
  const task = groups.map((it) => it?.episodes[0].task).findLast((it) => Object.keys(it ?? {}).length);
  return card(
    `Task ${change.task_index}`,
    null,
    fields("The task's fields", task ?? {}),
    h("div", { class: "pair" }, columns),
  );
}

async function findGroup({ name: run, start }, step, task, eval_set, signal) {
  const filters = { run, split: "eval", first: step, last: step, task, eval_set };
  for (let next = start; next;) {
    const page = await ask("episodes", { ...filters, start: next }, signal);
    if (page.episodes.length) return ask("group", { run, episode: page.episodes[0].address }, signal);
    next = page.next;
  }
  return null;
}

function column(side, run, group, reward, signal) {
  if (!group) return note("These episodes are no longer in the run's folder.");
  const [first, ...others] = group.episodes;
  const href = link({ run, view: "episodes", episode: first.address }, new URLSearchParams());
  const mean = h(
    "span",
    { class: "score" },
    h("small", {}, `mean of ${count(group.size, "episode")}`),
    h("b", {}, figure(reward)),
  );
  const sample = (episode) =>
    h(
      "details",
      { class: "episode", open: episode === first },
      h("summary", {}, `Episode ${episode.member}`, score(episode)),
      conversation(episode, run, signal),
    );
  return h(
    "article",
    { class: "column", "aria-label": `Conversation of ${side.toUpperCase()}` },
    h(
      "header",
      {},
      h("span", {}, letter(side), h("a", { href }, "Open in Episodes")),
      others.length ? mean : score(first),
    ),
    others.length ? group.episodes.map(sample) : conversation(first, run, signal),
  );
}

/** Two models' tokens need not be alike, so replies are shown as words. */
function conversation(episode, run, signal) {
  const inWords = (it) =>
    turn(
      { ...it, reply: it.reply && { ...it.reply, pieces: null } },
      { run, episode: episode.address, signal },
    );
  return [
    parts(episode),
    tree(episode.turns, (line) => folded(line, inWords)),
    failures(episode),
    notes(episode),
  ];
}
