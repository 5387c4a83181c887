// One message: its text or tokens, its images and its tool calls.

import { fetched } from "../api.js";
import { h } from "../dom.js";
import { count, signed } from "../format.js";
import { tokens } from "./tokens.js";

/** `source` has the `run`, the `episode`'s address, and the `signal` of the view. */
export function turn({ role, message, reply }, source) {
  const isSpelt = reply?.pieces?.every(([text]) => text != null);
  const speaker = reply ? (role === "agent" ? "model" : role) : message.role;
  const label = h(
    "header",
    {},
    h("b", {}, speaker),
    message.name,
    reply?.tokens > 0 && h("span", {}, count(reply.tokens, "token")),
    reply?.finish_reason === "length" && h("span", { class: "badge interrupted" }, "cut off"),
    reply?.reward != null && h("span", {}, `reward ${signed(reply.reward)}`),
  );
  return h(
    "div",
    { class: reply ? "turn reply" : "turn" },
    label,
    !isSpelt && words(message, source),
    reply?.pieces && tokens(reply.pieces),
    message.tool_calls?.map(toolCall),
  );
}

export const text = (words, kind = "") => h("div", { class: `text ${kind}` }, words);

function words({ content, reasoning_content: reasoning }, source) {
  const parts = typeof content === "string" ? [{ text: content }] : content;
  return [
    reasoning && text(reasoning, "reasoning"),
    parts.map((it) => (it.image_url ? image(it.image_url.url, source) : it.text !== "" && text(it.text))),
  ];
}

function toolCall({ function: { name, arguments: given } }) {
  const pair = ([key, value]) => [
    h("dt", {}, key),
    h("dd", {}, text(typeof value === "string" ? value : JSON.stringify(value))),
  ];
  return h("div", { class: "tool-call" }, h("b", {}, name), h("dl", {}, Object.entries(given).map(pair)));
}

/** It is fetched, since an `img` would not send the server's key. */
function image(name, { run, episode, signal }) {
  if (!name.startsWith("images/")) return text(`(An image that is not stored: ${name})`, "reasoning");
  const element = h("img", { alt: "An image that the model was shown" });
  element.onload = element.onerror = () => URL.revokeObjectURL(element.src);
  fetched("image", { run, episode, name }, signal)
    .then((response) => response.blob())
    .then((blob) => (element.src = URL.createObjectURL(blob)))
    .catch((error) => (element.alt = error.message));
  return element;
}
