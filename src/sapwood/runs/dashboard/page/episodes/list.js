// The episodes that match, newest first. The list opens at the chosen one, and grows at either end as that
// comes into view.

import { ask } from "../api.js";
import { $, h } from "../dom.js";
import { count, figure, percent } from "../format.js";
import { showProblem, showUnreadable } from "../problems.js";
import { amend } from "../route.js";

const NEAR_PIXELS = 400;
const BADGES = {
  failed: ["crashed", "failed"],
  unscored: ["unscored", "interrupted"],
  cut_off: ["cut off", "interrupted"],
  tools: ["tools", ""],
};

export class EpisodeList {
  #items = h("ol");
  #status = h("p", { class: "note", role: "status" }, "Searching");
  #unreadable = h("div", { class: "unreadable", role: "alert" });
  #problems = [];
  #chosen = null;
  #isLoading = false;
  /** The address to go on from at each end. Null is the top of the list, and undefined is nothing more. */
  #older;
  #newer;
  /** The first match that was found, or null once it is known that there is none. */
  first;
  element = h(
    "nav",
    { class: "card list", "aria-label": "Episodes", onscroll: () => this.#load() },
    this.#unreadable,
    this.#items,
    this.#status,
  );

  /** `origin` is the address to open at, or null for the top. `onFirst` is called once `first` is known. */
  constructor({ name, kind }, filters, origin, signal, onFirst) {
    Object.assign(this, { query: { run: name, ...filters }, kind, origin, signal, onFirst });
    [this.#older, this.#newer] = [origin, origin ?? undefined];
    const watcher = new ResizeObserver(() => this.#load());
    watcher.observe(this.element);
    signal.addEventListener("abort", () => watcher.disconnect());
  }

  has(address) {
    return Boolean(this.#button(address));
  }

  choose(address) {
    const button = this.#button(address);
    if (button && !button.hasAttribute("aria-current")) button.scrollIntoView({ block: "nearest" });
    this.#chosen = address;
    for (const it of this.#items.querySelectorAll("[tabindex='0']")) {
      it.removeAttribute("aria-current");
      it.tabIndex = -1;
    }
    button?.setAttribute("aria-current", "true");
    (button ?? this.#button(this.first))?.setAttribute("tabindex", 0);
  }

  move(by) {
    const buttons = [...this.#items.querySelectorAll("button")];
    const place = buttons.indexOf(this.#button(this.#chosen));
    const next = place < 0 ? this.#button(this.first) : buttons[place + by];
    next?.focus();
    next?.click();
  }

  #button(address) {
    return address ? $(`[value="${CSS.escape(address)}"]`, this.#items) : null;
  }

  async #load() {
    if (this.#isLoading) return;
    this.#isLoading = true;
    try {
      for (let end; (end = this.#endInView());) {
        const [backward, start] = end === "newer" ? [true, this.#newer] : [null, this.#older];
        this.#add(await ask("episodes", { ...this.query, start, backward }, this.signal), backward);
      }
    } catch (error) {
      this.#status.textContent = error.message;
      showProblem(error);
    }
    this.#isLoading = false;
  }

  #endInView() {
    const { scrollHeight, scrollTop, clientHeight } = this.element;
    if (this.#older !== undefined && scrollHeight - scrollTop - clientHeight < NEAR_PIXELS) return "older";
    return this.#newer !== undefined && scrollTop < NEAR_PIXELS && "newer";
  }

  #add({ episodes, next, searched, unreadable }, backward) {
    showUnreadable(this.#unreadable, (this.#problems = [...this.#problems, ...unreadable]));
    const entries = episodes.map((it) => this.#entry(it));
    const kept = $("button", this.#items);
    const top = kept?.offsetTop;
    if (backward) this.#items.prepend(...entries.reverse());
    else this.#items.append(...entries);
    this.#head(entries);
    // What was in view stays there, and the episode that was opened gets some of its neighbours above it.
    if (kept) this.element.scrollTop += kept.offsetTop - top;
    if (backward && kept?.value === this.origin) kept.scrollIntoView({ block: "center" });
    if (backward) this.#newer = next ?? undefined;
    else this.#older = next ?? undefined;

    const found = this.#items.querySelectorAll("button").length;
    const isWhole = this.#older === undefined && this.#newer === undefined;
    const partly = this.#older === undefined ? "No older episodes" : `Searching, ${percent(searched)} done`;
    this.#status.textContent = isWhole ? count(found, "episode") : partly;
    const isNews = this.first === undefined && (found || isWhole);
    if (isNews) this.first = episodes[0]?.address ?? null;
    this.choose(this.#chosen);
    if (isNews) this.onFirst();
  }

  /** Puts a heading above each step's first episode, and above no other. */
  #head(entries) {
    for (const entry of entries) {
      const { heading } = entry.dataset;
      if (entry.previousSibling?.dataset.heading !== heading)
        entry.before(h("li", { class: "step" }, heading));
      if (entry.nextSibling?.matches(".step") && entry.nextSibling.textContent === heading)
        entry.nextSibling.remove();
    }
  }

  #entry({ address, step, eval_set: set, reward, kinds, prompt, result }) {
    const onclick = () => {
      this.choose(address);
      amend({ episode: address });
    };
    const heldOut = set ? `held-out set ${set}` : address.includes("eval") && "held out";
    const heading = {
      run: [`Step ${figure(step)}`, heldOut],
      evaluation: [set ?? "Held out"],
      recording: ["Recorded"],
    }[this.kind]
      .filter(Boolean)
      .join(", ");
    const badges = kinds.flatMap((it) =>
      BADGES[it] ? h("span", { class: `badge ${BADGES[it][1]}` }, BADGES[it][0]) : [],
    );
    return h(
      "li",
      { "data-heading": heading },
      h(
        "button",
        { type: "button", value: address, tabindex: -1, onclick },
        h("span", { class: "asked" }, prompt || "(no prompt)"),
        h("b", {}, figure(reward)),
        h("span", { class: "said" }, result),
        h("span", {}, badges),
      ),
    );
  }
}
