// A job's log: a window of it, which follows the end until the reader scrolls up or moves it.

import { h, render } from "./dom.js";
import { address, call, go, here, onMove, param, watch } from "./live.js";
import { logLine, searchResults } from "./log_search.js";
import { chooser } from "./parts.js";

const PAGE = 200;
const BURST = 1000;
const MOST_LINES = 5000;
const RANKS_OFFERED = 1024;
const START = "1.0";

/** The address has `find` for a search, and `at` for the place of a line that a search has found. */
export function logPanel(root, signal, job) {
  const [choices, buttons] = [h("div.tools"), h("div.tools")];
  const text = h("input", {
    type: "search",
    placeholder: "Search the log",
    "aria-label": "Search the log",
    maxlength: 1000,
  });
  const form = h("form", { role: "search" }, text);
  const pane = h("div.card.log", { tabindex: 0, role: "region", "aria-label": "Log" });
  let leaving;
  root.append(h("div.tools", choices, form, buttons), pane);
  form.onsubmit = (event) => {
    event.preventDefault();
    go(here({ find: text.value || null, at: null }));
  };
  text.oninput = () => !text.value && param("find") && form.requestSubmit();

  function open() {
    const [id, rank] = [job().id, param("rank")];
    const ranks = Array.from({ length: Math.min(job().rank_count, RANKS_OFFERED) }, (_, each) => String(each));
    const options = [["", "all"], ...[...new Set([...ranks, rank ?? "0"])].map((each) => [each, each])];
    render(
      choices,
      !job().is_sweep && chooser("Rank", "rank", options),
      h("a.button", { href: address("api/log.txt", { id, rank }), download: true }, "Download"),
    );
    text.value = param("find") ?? "";
    leaving?.abort();
    leaving = new AbortController();
    pane.replaceChildren();
    render(buttons);
    const view = param("find") && !param("at") ? searchResults : logWindow;
    view(pane, buttons, AbortSignal.any([signal, leaving.signal]), job);
  }

  open();
  onMove(signal, open);
}

function logWindow(pane, buttons, signal, job) {
  const [lines, unfinished] = [h("div"), h("div")];
  const resizing = new ResizeObserver(keepAtEnd);
  // Each page that is shown, with the places before and after it.
  let pages = [];
  let wanted = param("at") ? "found" : "end";
  // Whether the last page reaches the log's end, and whether the reader is there.
  let hasEnd = false;
  let following = false;
  let top = 0;
  let wasClicked = false;
  pane.append(lines, unfinished);

  const read = (values) => call("log", { id: job().id, rank: param("rank"), lines: PAGE, ...values });
  const hasOlder = () => pages.length > 0 && ![null, START].includes(pages[0].before);

  async function load() {
    if (wanted === "older") return ["older", await read({ before: pages[0].before, lines: BURST })];
    if (wanted === "newer") return ["newer", await read({ after: pages.at(-1).after, lines: BURST })];
    if (wanted === "start") return ["start", await read({ after: START, lines: BURST })];
    if (wanted === "found") {
      const at = param("at");
      return ["found", ...(await Promise.all([read({ before: at }), read({ after: at })]))];
    }
    if (wanted === "news" && !following) return ["nothing"];
    if (wanted === "news") {
      const page = await read({ after: pages.at(-1).after, lines: BURST });
      if (page.lines.length < BURST) return ["news", page];
    }
    // It is written faster than anyone reads. What is passed over can be loaded as older.
    return ["end", await read()];
  }

  function show([ended, [kind, ...fresh]]) {
    if (kind === "nothing") return 1000;
    scrolled(); // Its event may not have come yet.
    const page = fresh.at(-1);
    const forward = ["newer", "news"].includes(kind);
    const caughtUp = forward ? page.after === pages.at(-1).after : kind === "start" && page.after === START;
    if (kind === "end") hasEnd = following = true;
    else if (kind !== "news") [hasEnd, following] = [kind === "older" ? hasEnd : caughtUp, false];
    place(kind, fresh);
    if (kind !== "older") unfinished.replaceChildren(...(hasEnd ? page.unfinished.map(logLine) : []));
    else if (!hasEnd) unfinished.replaceChildren();
    following ||= kind === "newer" && hasEnd && atEnd();
    keepAtEnd();
    // A quiet rank's lines may lie further off than one page reaches.
    const isEmpty = page.lines.length === 0;
    if (isEmpty && ["end", "older"].includes(kind) && hasOlder()) wanted = "older";
    else if (
      ["start", "found", "newer"].includes(kind) &&
      !caughtUp &&
      page.lines.length < (kind === "found" ? PAGE : BURST)
    )
      wanted = "newer";
    else wanted = "news";
    if (kind === "older" && lines.offsetHeight < pane.clientHeight) following = hasEnd;
    showButtons();
    if (wanted !== "news") return 0;
    return ended && caughtUp ? false : 1000;
  }

  /** Add pages to the window, and drop pages from its other end if it has grown long. */
  function place(kind, fresh) {
    const added = fresh.map(({ before, after, lines }) => ({ before, after, rows: lines.map(logLine) }));
    const rows = added.flatMap((page) => page.rows);
    const anchor = kind === "older" ? lines.firstChild : lines.lastChild;
    const offset = anchor?.getBoundingClientRect().top;
    if (["end", "start", "found"].includes(kind)) {
      pages = [];
      lines.replaceChildren();
    }
    lines[kind === "older" ? "prepend" : "append"](...rows);
    if (kind === "older") pages.unshift(...added);
    else if (pages.length && !rows.length) pages.at(-1).after = added[0].after;
    else pages.push(...added);
    while (lines.childElementCount > MOST_LINES) {
      for (const row of (kind === "older" ? pages.pop() : pages.shift()).rows) row.remove();
      if (kind === "older") hasEnd = false;
    }
    if (anchor?.isConnected) pane.scrollTop += anchor.getBoundingClientRect().top - offset;
    const found = kind === "found" && added[1].rows[0];
    if (found) found.classList.add("found");
    const seam = found || (["older", "newer"].includes(kind) && wasClicked && rows.length > 0 && anchor);
    if (rows.length) wasClicked = false;
    if (seam) pane.scrollTop = seam.offsetTop - pane.clientHeight / 2;
    else if (kind === "start") pane.scrollTop = 0;
    top = pane.scrollTop;
  }

  function atEnd() {
    return pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40;
  }

  function keepAtEnd() {
    if (following) pane.scrollTop = pane.scrollHeight;
    top = pane.scrollTop;
  }

  /** Only scrolling up stops the following. The pane also leaves the end as it shrinks, when the job's heading grows. */
  function scrolled() {
    if (pane.scrollTop !== top) following = hasEnd && (atEnd() || (following && pane.scrollTop > top));
    top = pane.scrollTop;
    showButtons();
  }

  function showButtons() {
    const button = (key, text) => h("button", { "data-key": key, onclick: () => ask(key) }, text);
    const live = !job().finished_at && (following ? "Following" : "Not following while you read");
    render(
      buttons,
      param("find") && h("a.button", { href: here({ at: null }) }, "Back to the matches"),
      hasOlder() && [button("start", "Go to the start"), button("older", "Load older")],
      pages.length > 0 && !hasEnd && button("newer", "Load newer"),
      !following && button("end", "Go to the end"),
      h("span.muted", wanted !== "news" ? "Reading…" : lines.childElementCount ? live : "No lines"),
    );
  }

  function ask(what) {
    [wanted, wasClicked] = [what, true];
    refresh();
  }

  const refresh = watch(signal, async () => [job().finished_at, await load()], show);
  pane.addEventListener("scroll", scrolled, { signal });
  resizing.observe(pane);
  signal.addEventListener("abort", () => resizing.disconnect());
}
