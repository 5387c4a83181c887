// The run's name and state, and the tabs of its views.

import { $, fill, h, onChange } from "./dom.js";
import { ago } from "./format.js";
import { linkToView } from "./route.js";

const show = onChange((name, status, about, tabs, current) => {
  document.title = `${name} · Sapwood`;
  const tab = ([view, label, href]) =>
    h("a", { href, "aria-current": view === current && "page", "data-key": view }, label);
  fill(
    $("#heading"),
    h("div", {}, h("h1", {}, name), h("span", { class: `badge ${status}` }, status), h("p", {}, about)),
    h("nav", { class: "tabs", "aria-label": "Views" }, tabs.map(tab)),
  );
});

export function showHeading(run, views, current) {
  const about = [
    run.subject,
    run.algorithm,
    run.outcome,
    run.status === "running" && `changed ${ago(run.updated)}`,
    run.resume && `resume with: ${run.resume}`,
  ];
  const tabs = views.map(({ name, label }) => [name, label, linkToView(name)]);
  show(run.name, run.status, about.filter(Boolean).join(" · "), tabs, current);
}
