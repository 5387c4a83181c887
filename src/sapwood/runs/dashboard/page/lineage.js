// A population's lineage: each member's score at each generation, who was copied from whom, and what changed.

import { $, card, fill, h, onChange, svg, table } from "./dom.js";
import { figure } from "./format.js";
import { onKeys } from "./keys.js";

const GUIDE = "Choose a score to follow its ancestors.";

export function lineageView(root) {
  const show = onChange((lineages, unit, hasEnded) => {
    const title = (stage) => (lineages.length > 1 ? `Lineage of stage ${stage}` : "Lineage");
    const isOver = (stage) => hasEnded || stage < lineages.length - 1;
    fill(
      root,
      lineages.map((rows, stage) => rows.length > 0 && lineage(rows, title(stage), unit, isOver(stage))),
    );
  });
  return ([run]) => show(run.lineages, unitOf(run.settings), run.status === "completed");
}

function unitOf(settings) {
  if (settings["train.env_steps"]) return "environment steps";
  return settings["train.updates"] ? "updates" : "steps";
}

/** Each generation's members. One whose line is damaged has no score. */
function generationsOf(stored) {
  const numbers = (key) => [...Array(Math.max(...stored.map((it) => it[key])) + 1).keys()];
  return numbers("generation").map((generation) => {
    const own = stored.filter((it) => it.generation === generation);
    const blank = { generation, done: own[0]?.done, settings: {} };
    return numbers("member").map((member) => own.find((it) => it.member === member) ?? { ...blank, member });
  });
}

function legend(isOver) {
  const entry = (kind, sample, words) => h("li", {}, h("span", { class: kind }, sample), words);
  return h(
    "ul",
    { class: "legend lineage-key", "aria-label": "Key" },
    entry("score", "0.5", "a member's score when compared; stronger colour is higher"),
    entry("", "★", isOver ? "the leader; the last is the winner" : "the leader"),
    entry("score replaced", "0.1", "then replaced"),
    entry("copy", "", "copied and mutated"),
    entry("ancestor", "", "the chosen member's ancestors"),
  );
}

function lineage(stored, title, unit, isOver) {
  const generations = generationsOf(stored);
  const rows = generations.flat();
  const best = generations.at(-1).find((it) => it.is_leader);
  // A row's parent and settings hold from its comparison on, and so tell of the next generation's member.
  const origin = (row) => generations[row.generation - 1]?.[row.member];
  const before = (row) => origin(row) && generations[row.generation - 1][origin(row).parent ?? row.member];
  const scores = rows.map((it) => it.score).filter((it) => it != null);
  const [lowest, highest] = [Math.min(...scores), Math.max(...scores)];
  const [diagram, history] = [h("div", { class: "lineage" }), h("div", { class: "ancestry" })];
  let chosen;

  function choose(row) {
    const line = [(chosen = row)];
    while (before(line[0])) line.unshift(before(line[0]));
    const onTop = (one, other) => line.includes(one) - line.includes(other);
    const edges = rows
      .filter(before)
      .sort(onTop)
      .map((it) => edge(before(it), it, line.includes(it)));
    const [across, down] = [generations.length, generations[0].length];
    diagram.style.setProperty("--across", across);
    fill(
      diagram,
      h("span", { class: "who" }, unit.replace("environment", "env")),
      generations.map(([it]) => h("span", { class: "when" }, it.generation ? figure(it.done) : "start")),
      generations[0].map(({ member }) => [
        h("span", { class: "who" }, `member ${member}`),
        generations.map((own) => node(own[member], line.includes(own[member]))),
      ]),
      svg(
        "svg",
        { viewBox: `0 0 ${across} ${down}`, preserveAspectRatio: "none", "aria-hidden": "true" },
        edges,
      ),
    );
    const settings = (it) => (origin(it) ?? it).settings;
    const births = line.filter(
      (it) => !origin(it) || JSON.stringify(settings(it)) !== JSON.stringify(settings(before(it))),
    );
    const since = (it) => (origin(it) ? `from ${figure(origin(it).done)} ${unit}` : "from the start");
    fill(
      history,
      settingsCard(
        `Member ${row.member} and its ancestors`,
        births.map((it) => [since(it), settings(it)]),
        true,
      ),
      settingsCard(
        row.generation
          ? `All members, as compared after ${figure(row.done)} ${unit}`
          : "All members, at the start",
        generations[row.generation].map((it) => [`member ${it.member}`, settings(it)]),
      ),
    );
  }

  function node(row, isAncestor) {
    const leads = row.is_leader && row.generation > 0;
    const wins = isOver && row === best;
    const properties = {
      type: "button",
      class: `${isAncestor ? "ancestor" : ""} ${row.parent == null ? "" : "replaced"}`,
      tabindex: row === chosen ? 0 : -1,
      "aria-pressed": String(row === chosen),
      "data-key": `${row.generation} ${row.member}`,
      title: `Member ${row.member}, generation ${row.generation}${wins ? ", the winner" : leads ? ", the leader" : ""}`,
      style: { "--merit": row.score == null ? 0 : (row.score - lowest) / (highest - lowest) || 0 },
      onclick: () => choose(row),
    };
    return h("button", properties, leads && "★ ", figure(row.score), wins && " winner");
  }

  const move = (across, down) => () => {
    choose(generations[chosen.generation + across]?.[chosen.member + down] ?? chosen);
    $("[aria-pressed=true]", diagram).focus();
  };
  onKeys(diagram, {
    ArrowLeft: move(-1, 0),
    ArrowRight: move(1, 0),
    ArrowUp: move(0, -1),
    ArrowDown: move(0, 1),
  });
  choose(best ?? rows.at(-1));
  const standing = best && `Member ${best.member} is the ${isOver ? "winner" : "leader so far"}. `;
  return [
    card(title, h("small", {}, standing, GUIDE), legend(isOver), h("div", { class: "table" }, diagram)),
    history,
  ];
}

function edge(from, to, isOnLine) {
  const [x, y, end] = [from.generation + 0.5, from.member + 0.5, to.member + 0.5];
  const d = `M${x} ${y}h0.2C${x + 0.55} ${y} ${x + 0.45} ${end} ${x + 0.8} ${end}h0.2`;
  return svg("path", { d, class: isOnLine ? "ancestor" : y !== end && "copy" });
}

/** Each column is a heading and settings. If they follow each other in time, what changed is marked. */
function settingsCard(title, columns, isSequence = false) {
  const shown = (value) => (typeof value === "number" ? figure(value) : String(value ?? "–"));
  const cell =
    (key) =>
    ([, own], place) =>
      h(
        "td",
        { class: isSequence && place > 0 && own[key] !== columns[place - 1][1][key] && "changed" },
        shown(own[key]),
      );
  const row = (key) => h("tr", {}, h("th", { scope: "row" }, key), columns.map(cell(key)));
  return card(
    title,
    null,
    table(
      ["Setting", ...columns.map(([head]) => head)],
      [...new Set(columns.flatMap(([, own]) => Object.keys(own)))].map(row),
    ),
  );
}
