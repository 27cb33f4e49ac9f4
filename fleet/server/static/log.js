// A job's log: its tail, which grows while the reader is at the end, and older lines on request.

import { h, render } from "./dom.js";
import { clock } from "./format.js";
import { call, onMove, param, watch } from "./live.js";
import { chooser } from "./parts.js";

const PAGE = 200;
const BURST = 1000;
const MOST_LINES = 5000;
const RANKS_OFFERED = 1024;

export function logPanel(root, signal, job) {
  const [choices, status, lines, unfinished] = [h("div.tools"), h("span.muted"), h("div"), h("div")];
  const older = h("button", { hidden: true, onclick: () => ask("older") }, "Load older");
  const newest = h("button", { hidden: true, onclick: () => ask("tail") }, "Go to the end");
  const region = { tabindex: 0, role: "region", "aria-label": "Log", onscroll: showStatus };
  const pane = h("div.card.log", region, lines, unfinished);
  let wanted = "tail";
  let before;
  let after;
  root.append(h("div.tools", choices, older, newest, status), pane);

  const atEnd = () => pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40;
  const read = (values) => call("log", { id: job().id, rank: param("rank"), lines: PAGE, ...values });
  const line = ([time, tag, stream, text]) =>
    h(
      ["fleet", "warning"].includes(stream) ? `div.line.${stream}` : "div.line",
      h("span.time", clock(time), " "),
      h("span.who", tag, " "),
      h("span.message", text),
    );

  async function load() {
    if (wanted === "older") return ["older", await read({ before })];
    if (wanted === "newer" && !atEnd()) return ["nothing"];
    if (wanted === "newer" && lines.childElementCount < MOST_LINES) {
      const page = await read({ after, lines: BURST });
      if (page.lines.length < BURST) return ["newer", page];
    }
    // It is written faster than anyone reads, or the page has grown long. What is passed over can be loaded as older.
    return ["tail", await read()];
  }

  function show([ended, [kind, page]]) {
    const whole = ended && kind === "newer" && page.after === after;
    const [following, fromEnd] = [atEnd(), pane.scrollHeight - pane.scrollTop];
    if (kind === "tail") lines.replaceChildren();
    if (page) lines[kind === "older" ? "prepend" : "append"](...page.lines.map(line));
    if (page) unfinished.replaceChildren(...page.unfinished.map(line));
    if (kind === "tail" || kind === "older") before = page.before;
    if (kind === "tail" || kind === "newer") after = page.after;
    if (kind === "older") pane.scrollTop = pane.scrollHeight - fromEnd;
    else if (kind === "tail" || following) pane.scrollTop = pane.scrollHeight;
    // A quiet rank's lines may lie further back than one page reaches.
    wanted = kind !== "newer" && page?.lines.length === 0 && before !== null ? "older" : "newer";
    showStatus();
    if (wanted === "older") return 0;
    return whole ? false : 1000;
  }

  function showRanks() {
    const ranks = Array.from({ length: Math.min(job().rank_count, RANKS_OFFERED) }, (_, rank) => rank);
    const named = new Set([...ranks.map(String), param("rank") ?? "0"]);
    if (!job().is_sweep)
      render(choices, chooser("Rank", "rank", [["", "all"], ...[...named].map((rank) => [rank, rank])]));
  }

  function showStatus() {
    older.hidden = !before;
    newest.hidden = atEnd();
    const live = !job().finished_at && (atEnd() ? "Following" : "Not following while you read");
    render(status, wanted === "older" ? "Reading further back…" : lines.childElementCount ? live : "No lines");
  }

  function ask(what) {
    if (wanted !== "tail") wanted = what;
    refresh();
  }

  const refresh = watch(signal, async () => [job().finished_at, await load()], show);
  showRanks();
  onMove(signal, showRanks);
  onMove(signal, () => ask("tail"));
}
