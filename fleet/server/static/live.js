// Talking to the server, again and again, and saying so when that fails. The address holds all of a page's state.

import { h, render, withCode } from "./dom.js";
import { rememberPlace, restorePlace } from "./place.js";

const EVERY_MS = 2000;
const SLOW_MS = 10000;
const FLASH_MS = 10000;
const PATIENCE_MS = 120000;
const STALE = "what is shown may be out of date; the page keeps trying";

export const param = (name) => new URLSearchParams(location.search).get(name);
export const params = (name) => new URLSearchParams(location.search).getAll(name);

/** A list gives its name once for each item. */
export function address(path, values) {
  const pairs = Object.entries(values).flatMap(([name, value]) => [value ?? []].flat().map((item) => [name, item]));
  const query = String(new URLSearchParams(pairs));
  return query ? `${path}?${query}` : path;
}

/** This page's address, with some values changed. Null removes one. */
export function here(changes) {
  const names = [...new URLSearchParams(location.search).keys()];
  return address(location.pathname, { ...Object.fromEntries(names.map((name) => [name, params(name)])), ...changes });
}

export function go(url, { replace = false } = {}) {
  if (!replace) rememberPlace();
  history[replace ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
}

const failure = (status, message) => Object.assign(new Error(message), { status });

export async function call(path, values = {}, method = "GET") {
  const options = { method, headers: { "X-Fleet-UI": "1" }, signal: AbortSignal.timeout(PATIENCE_MS) };
  const response = await fetch(address(`api/${path}`, values), options).catch(() => {
    throw failure(503, "the dashboard's server does not answer");
  });
  if (response.status === 401) location.reload(); // The same address now serves the form to sign in.
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  throw body?.error
    ? failure(response.status, body.error)
    : failure(503, `the dashboard's server gave no usable answer (${response.status}); see its log`);
}

const banners = new Map();

/** Each source has its own messages, which its next call replaces. Parts that fail alike share a banner. */
export function announce(source, messages, tone = "bad") {
  if (messages.length)
    banners.set(
      source,
      messages.map((message) => [message, tone]),
    );
  else banners.delete(source);
  const sentence = (text) => text[0].toUpperCase() + text.slice(1);
  const shown = [...new Map([...banners.values()].flat())].sort(([a], [b]) => (a === STALE) - (b === STALE));
  render(
    document.querySelector("#banners"),
    shown.map(([text, kind]) => h(`p.banner.${kind}`, withCode(sentence(text)))),
  );
}

let flashing;

/** Say for a while that something the user did has failed. With no text, stop saying so. */
export function flash(text) {
  clearTimeout(flashing);
  announce(flash, text ? [text] : []);
  if (text) flashing = setTimeout(flash, FLASH_MS);
}

/**
 * Call `load`, and `show` what it gives, until `signal` aborts or `show` returns false. `show` may also return the
 * pause that it wants. Gives a function that starts afresh at once, and drops any answer that is on its way.
 */
export function watch(signal, load, show) {
  let turn = 0;
  let timer;
  let asleep = false;
  const tell = (messages, tone) => announce(refresh, messages, tone);

  async function refresh() {
    const mine = ++turn;
    const began = performance.now();
    let pause = EVERY_MS;
    asleep = false;
    clearTimeout(timer);
    timer = setTimeout(() => banners.has(refresh) || tell(["Redis or storage is slow to answer"], "warn"), SLOW_MS);
    try {
      const answer = await load();
      if (mine !== turn) return;
      pause = show(answer) ?? pause;
      tell([]);
      restorePlace();
    } catch (error) {
      if (mine !== turn) return;
      if (!error.status) reportError(error);
      if ([400, 404].includes(error.status)) pause = false; // Asking again would fare no better.
      tell(pause === false ? [error.message] : [error.message, STALE]);
    }
    clearTimeout(timer);
    if (pause === false) return;
    // What is costly to answer is asked for less often, and a tab that nobody sees asks for nothing.
    const fair = pause && Math.min(4 * (performance.now() - began), 15000);
    timer = setTimeout(() => (asleep = document.hidden) || refresh(), Math.max(pause, fair));
  }

  document.addEventListener("visibilitychange", () => asleep && refresh(), { signal });
  signal.addEventListener("abort", () => {
    turn++;
    clearTimeout(timer);
    tell([]);
  });
  refresh();
  return () => signal.aborted || refresh();
}

/** Call `action` whenever the address changes within a page. */
export const onMove = (signal, action) => addEventListener("popstate", () => action(), { signal });
