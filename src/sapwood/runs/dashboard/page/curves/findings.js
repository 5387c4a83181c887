// What `sapwood doctor` finds in the runs.

import { ask } from "../api.js";
import { fill, h, onChange } from "../dom.js";

const QUIET_MS = 10_000;

export function findingsPart(signal) {
  const element = h("section", { class: "findings", "aria-label": "Findings" });
  let [asked, state] = [-Infinity, ""];
  const show = onChange((found) => fill(element, found.map(finding)));

  async function update(runs) {
    const now = JSON.stringify(runs.map((it) => [it.status, it.result]));
    // An examination reads the whole log, so a run that goes on gets one only now and then.
    const isSoon = runs.some((it) => it.status === "running") && performance.now() - asked < QUIET_MS;
    if (now === state || isSoon) return;
    [asked, state] = [performance.now(), now];
    const of = async ({ name }) => {
      const found = await ask("findings", { run: name }, signal).catch(unexamined);
      return found.map((it) => ({ ...it, run: runs.length > 1 && name }));
    };
    show((await Promise.all(runs.map(of))).flat());
  }
  return { element, update };
}

const unexamined = (error) => [{ title: "The run could not be examined", evidence: error.message }];

function finding({ run, code, title, evidence, fix }) {
  return h(
    "article",
    { class: "finding" },
    h("h2", {}, run && `${run}: `, title, code ? h("code", {}, code) : null),
    h("p", {}, evidence),
    fix ? h("p", { class: "fix" }, fix) : null,
  );
}
