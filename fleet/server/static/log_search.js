// A log's lines, and the search for some of them. A long log is searched in many short requests.

import { h, render } from "./dom.js";
import { clock, count } from "./format.js";
import { call, here, param, watch } from "./live.js";

const PAGE = 200;
const MOST_LINES = 5000;

function line([time, tag, stream, text], when = clock(time)) {
  return h(
    ["fleet", "warning"].includes(stream) ? `div.line.${stream}` : "div.line",
    h("span.time", when, " "),
    h("span.who", tag, " "),
    h("span.message", text),
  );
}

export const logLine = (found) => line(found);

function match([time, tag, stream, text, at]) {
  const pattern = new RegExp(`(${param("find").replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  const marked = text.split(pattern, 201).map((part, place) => (place % 2 ? h("mark", part) : part));
  const rest = text.slice(marked.reduce((length, part) => length + (part.textContent ?? part).length, 0));
  const link = h("a", { href: here({ at }), title: "Show it in the log" }, clock(time));
  return line([time, tag, stream, [marked, rest]], link);
}

export function searchResults(pane, buttons, signal, job) {
  let after;
  let found = 0;
  let wanted = PAGE;
  const load = () => call("log/search", { id: job().id, rank: param("rank"), text: param("find"), after });
  const refresh = watch(signal, load, (page) => {
    after = page.after;
    found += page.lines.length;
    pane.append(...page.lines.map(match));
    while (pane.childElementCount > MOST_LINES) pane.firstChild.remove();
    const goesOn = after !== null && found < wanted;
    const onclick = () => {
      wanted = found + PAGE;
      refresh();
    };
    render(
      buttons,
      h(
        "span.muted",
        count(found, "matching line"),
        after !== null && " so far",
        goesOn && "; searching…",
        found > MOST_LINES && `; the last ${MOST_LINES.toLocaleString()} are shown`,
      ),
      after !== null && !goesOn && h("button", { onclick }, "Find more"),
    );
    return goesOn ? 0 : false;
  });
}
