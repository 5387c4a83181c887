// The chosen episode: within its group, as its tree of messages, or as the very tokens that were trained on.

import { ask } from "../api.js";
import { card, h, note } from "../dom.js";
import { duration, figure } from "../format.js";
import { link, linkToView } from "../route.js";
import { sideBySide } from "./group.js";
import { failures, fields, notes, parts, score } from "./outcome.js";
import { shadingKey, tokens } from "./tokens.js";
import { tree } from "./tree.js";
import { text, turn } from "./turn.js";

const MODES = { group: "Group", tree: "Tree", tokens: "Tokens" };
const NO_TOKENIZER = "The model's tokenizer is not on this machine, so tokens are shown by their ids.";

export async function detail({ name: run, kind }, episode, asked, signal) {
  // A recorded episode has neither a group nor tokens.
  const modes = kind === "recording" ? { tree: MODES.tree } : MODES;
  const mode = Object.hasOwn(modes, asked) ? asked : Object.keys(modes)[0];
  const group = await ask("group", { run, episode }, signal);
  const own = group.episodes.find((it) => it.address === episode) ?? group.episodes[0];
  const source = { run, episode, signal };
  const body = {
    group: () => sideBySide(group, { ...source, chosen: episode }),
    tree: () =>
      alone(
        own,
        tree(own.turns, (line) => line.map((it) => turn(it, source))),
      ),
    tokens: async () =>
      alone(
        own,
        tree(await ask("tokens", { run, episode }, signal), ([it]) => tokens(it.pieces)),
      ),
  }[mode];
  const tab = ([show, label]) =>
    h("a", { href: link({ show }), "aria-current": show === mode && "page", "data-key": show }, label);
  const hasIds = own.turns.some((it) => it.reply?.pieces);
  const isCut = mode === "group" && group.size > group.episodes.length;
  return card(
    title(kind, group, own),
    h(
      "small",
      {},
      hasIds && shadingKey(),
      modes === MODES && h("nav", { class: "switch" }, Object.entries(MODES).map(tab)),
    ),
    hasIds && !group.has_tokenizer && note(NO_TOKENIZER),
    isCut && note(`The nearest ${group.episodes.length} of the group's ${group.size} episodes.`),
    await body(),
    fields("The task's fields", own.task),
    fields("The tools that were offered", own.tools),
  );
}

function title(kind, { step, split, task, eval_set }, { population_member: member, model }) {
  if (kind === "recording") return [`Episode ${task}`, model && ` · ${model}`];
  const name = `${eval_set ? `${eval_set} ` : split === "eval" ? "held-out " : ""}task ${task}`;
  if (kind === "evaluation") return eval_set ? name : `Task ${task}`;
  const href = linkToView("episodes", { task, split, eval_set });
  return [
    `Step ${figure(step)} · `,
    h("a", { href, title: "This task at every step" }, name),
    member != null && ` · member ${member}`,
  ];
}

function alone(episode, body) {
  const head = h(
    "header",
    {},
    episode.model ? duration(episode.seconds) : `Episode ${episode.member} · ${duration(episode.seconds)}`,
    score(episode),
  );
  const result = h(
    "div",
    { class: "turn result" },
    h("header", {}, h("b", {}, "result")),
    text(episode.result),
  );
  return h(
    "article",
    { class: "alone" },
    head,
    parts(episode),
    body,
    failures(episode),
    notes(episode),
    episode.result && result,
  );
}
