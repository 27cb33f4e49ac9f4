// What the pages have in common.

import { h } from "./dom.js";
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

/** A column is [heading, what to show of a row, the cells' class]. */
export function table(columns, rows) {
  const cell = (tag, kind, content) => h(kind ? `${tag}.${kind}` : tag, content);
  return h(
    "div.card.scrolls",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          columns.map(([heading, , kind]) => cell("th", kind, heading)),
        ),
      ),
      h(
        "tbody",
        rows.map((row) =>
          h(
            "tr",
            columns.map(([, show, kind]) => cell("td", kind, show(row))),
          ),
        ),
      ),
    ),
  );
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

export const scaleChooser = () =>
  chooser("Scale", "scale", [
    ["", "linear"],
    ["log", "log"],
  ]);
