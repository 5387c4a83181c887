// A recent group of episodes, to show beneath the curves what the model now says.

import { ask } from "../api.js";
import { card, fill, h, onChange } from "../dom.js";
import { sideBySide } from "../episodes/group.js";
import { shadingKey } from "../episodes/tokens.js";
import { figure } from "../format.js";
import { linkToView } from "../route.js";

const SHOWN = 4;
const RECENT = 10;

export function samplePart(signal) {
  const element = h("div", { class: "sample" });
  const update = onChange(async (run, last, hasEpisodes) => {
    if (!hasEpisodes) return fill(element);
    const { episodes } = await ask("episodes", { run, last, split: "train" }, signal);
    const differs = (it) =>
      episodes.some(
        (other) => other.step === it.step && other.task === it.task && other.reward !== it.reward,
      );
    const episode = (episodes.find(differs) ?? episodes[0])?.address;
    if (!episode) return fill(element);
    const group = await ask("group", { run, episode }, signal);
    const more = h(
      "a",
      { href: linkToView("episodes", { episode }), "data-key": "all" },
      `All ${group.size}`,
    );
    const few = { ...group, episodes: spread(group.episodes) };
    const body = sideBySide(few, { run, signal, isBrief: true });
    return fill(
      element,
      card(`A group of step ${figure(group.step)}`, h("small", {}, shadingKey(), more), body),
    );
  });
  return {
    element,
    update: (run, history) => update(run.name, lastLesson(history), Boolean(run.episodes_version)),
  };
}

/** Only a group whose rewards differ teaches anything, so a recent step that had one is preferred. */
function lastLesson({ steps }) {
  const recent = (key) => steps.get(key)?.slice(-RECENT) ?? [];
  return recent("step").at(recent("grad_norm").findLastIndex((it) => it > 0));
}

/** From the best to the worst, with those that said something else before those that said the same. */
function spread(episodes) {
  const said = (it) =>
    JSON.stringify(it.turns.filter((turn) => turn.reply).map((turn) => turn.message.content));
  const distinct = [...new Map(episodes.toReversed().map((it) => [said(it), it])).values()];
  const byReward = (one, other) => (other.reward ?? -1e300) - (one.reward ?? -1e300);
  distinct.sort(byReward);
  const ends = [distinct[0], distinct.at(-1)];
  return [...new Set([...ends, ...distinct, ...episodes])].slice(0, SHOWN).sort(byReward);
}
