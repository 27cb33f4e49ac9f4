// What the pages have in common.

import { h, withCode } from "./dom.js";
import { number } from "./format.js";
import { address, go, here, param } from "./live.js";

const TONES = {
  running: "busy",
  succeeded: "good",
  ready: "good",
  failed: "bad",
  lost: "bad",
  quarantined: "bad",
  unhealthy: "bad",
  queued: "warn",
  suspect: "warn",
  draining: "warn",
  drained: "warn",
  paused: "held",
};

export const badge = (state) => h(`span.badge.${TONES[state] ?? "idle"}`, state);
export const jobLink = (id, text = id) => h("a", { href: address("job", { id }) }, text);
export const note = (...text) => h("p.note", text);
export const empty = (...text) => h("p.empty", text);
export const section = (title, ...children) => h("section", h("h2", title), children);
export const block = (text) => h("pre", { tabindex: 0 }, text);

export const tags = (pairs) => Object.entries(pairs).map(([key, value]) => h("span.tag", `${key}=${value}`));

export function metricTags(metrics) {
  const brief = (value) => (value instanceof Object ? JSON.stringify(value) : String(number(value))).slice(0, 40);
  return Object.entries(metrics)
    .slice(0, 6)
    .map(([name, value]) => h("span.tag", `${name} ${brief(value)}`));
}

/** One of Fleet's messages. `names` has [id, name] of jobs, and each of those ids becomes a link. */
export function message(text, names = []) {
  const known = new Map(names);
  const linked = (part) =>
    part.split(/([\s,;]+)/).map((word) => (known.has(word) ? jobLink(word, known.get(word)) : word));
  if (!text) return [];
  return withCode(text).map((part) => (known.size && typeof part === "string" ? linked(part) : part));
}

/** A column is [heading, what to show of a row, the cells' class], or false. A row's `id` or `name` is its key. */
export function table(offered, rows) {
  const columns = offered.filter(Boolean);
  const cell = (tag, kind, ...rest) => h(kind ? `${tag}.${kind}` : tag, ...rest);
  const headings = columns.map(([heading, , kind]) => cell("th", kind, heading));
  const line = (row) =>
    h(
      "tr",
      { "data-key": row.id ?? row.name },
      columns.map(([heading, show, kind]) =>
        cell("td", kind, { "data-label": typeof heading === "string" && heading }, show(row)),
      ),
    );
  return h("div.card.scrolls", h("table", h("thead", h("tr", headings)), h("tbody", rows.map(line))));
}

export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

/** Sets the address's `name`. An option is [value, text], and the first one is the default. */
export function chooser(label, name, options) {
  const onchange = ({ target }) => go(here({ [name]: target.selectedIndex ? target.value : null }));
  const option = ([value, text]) => h("option", { value, selected: String(value) === param(name) }, text);
  return h("label.choice", h("span", label), h("select", { onchange, "aria-label": label }, options.map(option)));
}
