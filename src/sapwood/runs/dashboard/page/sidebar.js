// The list of runs, in which one is opened and others are ticked to be compared with it.

import { $, fill, h, onChange } from "./dom.js";
import { count, figure } from "./format.js";
import { amend, link, route } from "./route.js";
import { colour } from "./theme.js";

const KINDS = { run: "Runs", evaluation: "Kept evaluations", recording: "Recordings" };

export const showSidebar = onChange((runs, chosen, view) => {
  // By their last change, those that are running would keep trading places.
  const running = runs
    .filter((it) => it.status === "running")
    .sort((one, other) => (one.name < other.name ? -1 : 1));
  const listed = [...new Set([...running, ...runs])];
  const section = ([kind, title]) => {
    const own = listed.filter((it) => it.kind === kind);
    const entries = own.map((run) => entry(run, chosen, view));
    return (
      own.length > 0 && [listed.some((it) => it.kind !== "run") && h("h2", {}, title), h("ul", {}, entries)]
    );
  };
  fill($("#runs"), Object.entries(KINDS).map(section));
});

function entry({ name, kind, status, algorithm, steps, subject, final }, chosen, view) {
  const place = chosen.indexOf(name);
  const tick = h("input", {
    type: "checkbox",
    checked: place >= 0,
    disabled: (place === 0 && chosen.length === 1) || (place < 0 && kind === "recording"),
    title: "Compare",
    "aria-label": `Compare ${name}`,
    "data-key": `tick ${name}`,
    style: { "--colour": colour(Math.max(place, 0)) },
    onchange: () =>
      choose(
        place < 0 ? [...chosen, name] : chosen.filter((it) => it !== name),
        place < 0 && kind === "evaluation" ? "compare" : view,
      ),
  });
  const href = link({ run: name, view }, new URLSearchParams());
  const about = {
    run: [status !== "completed" && status, count(steps, "step"), algorithm],
    evaluation: [final != null && `reward ${figure(final)}`],
    recording: [subject],
  }[kind];
  return h(
    "li",
    { class: status },
    tick,
    h(
      "a",
      { href, title: name, "aria-current": place === 0 && "page", "data-key": `run ${name}` },
      h("b", {}, name),
      h("small", {}, status === "damaged" ? status : about.filter(Boolean).join(" · ")),
    ),
  );
}

function choose([run, ...others], view) {
  const ofFormerRun = run === route().get("run") ? {} : { episode: null, b_step: null };
  const ofComparison = view === "compare" ? { a_step: null, task: null } : {};
  amend({ run, with: others, view, ...ofFormerRun, ...ofComparison });
}
