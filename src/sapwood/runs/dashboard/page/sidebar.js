// The list of runs, in which one is opened and others are ticked to be compared with it.

import { $, fill, h, onChange } from "./dom.js";
import { count } from "./format.js";
import { amend, link, route } from "./route.js";
import { colour } from "./theme.js";

export const showSidebar = onChange((runs, chosen, view) => {
  // By their last change, those that are running would keep trading places.
  const running = runs
    .filter((it) => it.status === "running")
    .sort((one, other) => (one.name < other.name ? -1 : 1));
  fill(
    $("#runs"),
    h(
      "ul",
      {},
      [...new Set([...running, ...runs])].map((run) => entry(run, chosen, view)),
    ),
  );
});

function entry({ name, status, algorithm, steps }, chosen, view) {
  const place = chosen.indexOf(name);
  const tick = h("input", {
    type: "checkbox",
    checked: place >= 0,
    disabled: place === 0 && chosen.length === 1,
    title: "Compare",
    "aria-label": `Compare ${name}`,
    "data-key": `tick ${name}`,
    style: { "--colour": colour(Math.max(place, 0)) },
    onchange: () => choose(place < 0 ? [...chosen, name] : chosen.filter((it) => it !== name)),
  });
  const href = link({ run: name, view }, new URLSearchParams());
  const about = [
    status !== "completed" && status,
    status !== "damaged" && count(steps, "step"),
    algorithm,
  ].filter(Boolean);
  return h(
    "li",
    { class: status },
    tick,
    h(
      "a",
      { href, title: name, "aria-current": place === 0 && "page", "data-key": `run ${name}` },
      h("b", {}, name),
      h("small", {}, about.join(" · ")),
    ),
  );
}

function choose([run, ...others]) {
  amend({ run, with: others, ...(run === route().get("run") ? {} : { episode: null }) });
}
