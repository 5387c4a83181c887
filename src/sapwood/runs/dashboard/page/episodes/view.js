// The episode browser: filters above, the matches at the left, and the chosen one beside them.

import { successive } from "../api.js";
import { fill, h, note, onChange } from "../dom.js";
import { onKeys } from "../keys.js";
import { amend, route } from "../route.js";
import { detail } from "./detail.js";
import { filtersPart } from "./filters.js";
import { EpisodeList } from "./list.js";

export function episodesView(root, [opened], signal) {
  const filters = filtersPart(opened, signal);
  const [left, right] = [h("div", { class: "matches" }), h("div", { class: "detail" })];
  // The list is not renewed by itself, or it would move under its reader.
  const newer = h("button", { type: "button", class: "newer", hidden: true }, "Show newer episodes");
  const [searching, reading] = [successive(signal), successive(signal)];
  const mistake = h("p", { class: "mistake", role: "alert" });
  let list, version, listed;

  const showDetail = onChange(async (episode, mode) => {
    const own = reading();
    const shown = episode && (await detail(opened, episode, mode, own).catch((error) => note(error.message)));
    if (!own.aborted) fill(right, shown || (episode === null && note("No episode matches.")));
  });

  function choose() {
    const episode = route().get("episode") ?? list.first;
    list.choose(episode);
    // After a resume, the same address may hold another episode.
    showDetail(episode, route().get("show"), episode === null, listed.version);
  }

  function update() {
    const { query, mistakes } = filters.read();
    if (mistake.textContent !== mistakes.join(" ")) mistake.textContent = mistakes.join(" ");
    if (mistakes.length) {
      searching();
      list = listed = undefined;
      fill(left);
      return showDetail(undefined);
    }
    const [key, episode] = [JSON.stringify(query), route().get("episode")];
    const isElsewhere = episode && list && episode !== list.origin && !list.has(episode);
    const hasNothingToMove = list?.first === null && version !== listed?.version;
    if (key !== listed?.key || isElsewhere || hasNothingToMove) {
      listed = { key, version };
      list = new EpisodeList(opened, query, episode, searching(), choose);
      fill(left, newer, list.element);
    }
    newer.hidden = version === listed.version;
    return choose();
  }

  newer.addEventListener("click", () => {
    listed = undefined;
    amend({ episode: null });
    update();
  });
  const [down, up] = [() => list?.move(1), () => list?.move(-1)];
  onKeys(document, { j: down, k: up }, signal);
  onKeys(left, { ArrowDown: down, ArrowUp: up });
  fill(root, filters.element, mistake, h("div", { class: "browser" }, left, right));

  return (runs) => {
    version = runs[0].episodes_version;
    update();
  };
}
