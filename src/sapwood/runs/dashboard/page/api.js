// Asking the server, with its key if it has one.

import { $ } from "./dom.js";

let login;

export const ask = async (...request) => (await fetched(...request)).json();

export async function fetched(question, query = {}, signal = undefined) {
  const url = `api/${question}?${new URLSearchParams(Object.entries(query).filter(([, it]) => it != null))}`;
  for (;;) {
    const key = sessionStorage.getItem("key");
    const response = await fetch(url, { signal, headers: key ? { authorization: `Bearer ${key}` } : {} });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { error } = await response.json().catch(() => ({}));
      throw new Error(error ?? `The server failed with status ${response.status}. Its terminal says why.`);
    }
    await (login ??= askForKey(Boolean(key)).finally(() => (login = undefined)));
  }
}

function askForKey(wasWrong) {
  const dialog = $("#login");
  const input = $("input", dialog);
  input.value = "";
  input.placeholder = wasWrong ? "That was not it" : "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(sessionStorage.setItem("key", input.value.replace(/[^!-~]/g, "")));
  });
}

/** Gives signals, each of which ends the one before. */
export function successive(parent) {
  let last;
  return () => {
    last?.abort();
    last = new AbortController();
    return AbortSignal.any([parent, last.signal]);
  };
}
