// Making elements. A string only ever becomes a text node or an attribute's value, never markup.

export const $ = (selector, within = document) => within.querySelector(selector);
export const h = (tag, ...rest) => build(document.createElement(tag), ...rest);
export const svg = (tag, ...rest) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

/** Replaces an element's children. The focus passes to the new element of the same `data-key`. */
export function fill(element, ...children) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  const fragment = document.createDocumentFragment();
  append(fragment, children);
  element.replaceChildren(fragment);
  if (key) $(`[data-key="${CSS.escape(key)}"]`, element)?.focus({ preventScroll: true });
  return element;
}

/** Wraps a function so that it runs only when its arguments differ from the last call's. */
export function onChange(work) {
  let last;
  return (...values) => {
    const now = JSON.stringify(values);
    if (now === last) return undefined;
    last = now;
    return work(...values);
  };
}

export function card(title, aside, ...children) {
  return h("section", { class: "card" }, h("header", {}, h("h2", {}, title), aside), children);
}

export function table(heads, rows) {
  const head = h(
    "tr",
    {},
    heads.map((it) => h("th", { scope: "col" }, it)),
  );
  return h("div", { class: "table" }, h("table", {}, h("thead", {}, head), h("tbody", {}, rows)));
}

export const swatch = (colour, kind = "") =>
  h("i", { class: `swatch ${kind}`, style: { "--colour": colour } });
export const runHead = (name, colour) => h("span", { class: "run-head" }, swatch(colour), name);
export const note = (...children) => h("p", { class: "note" }, children);

function build(element, properties = {}, ...children) {
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((it) => element.style.setProperty(...it));
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  append(element, children);
  return element;
}

function append(parent, children) {
  for (const child of children.flat(Infinity)) {
    if (child !== false && child != null) parent.append(child);
  }
}
