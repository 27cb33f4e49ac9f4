// A sweep's trials: a page of them in a table, and the same ones' curves overlaid.

import { COLOURS, gallery, swatch } from "./chart.js";
import { style, styleChoosers } from "./curve_tools.js";
import { h, render } from "./dom.js";
import { count, exact, number } from "./format.js";
import { address, here, param } from "./live.js";
import { watchJob } from "./panels.js";
import { badge, chooser, empty, facts, jobLink, note } from "./parts.js";

const label = (trial) => `trial ${trial.id.split("-").at(-1)}`;

export function trialsPanel(root, signal, job) {
  const [above, charts, below] = [h("div"), h("div.charts.wide"), h("div")];
  const draw = gallery(charts, signal);
  const start = () => Number(param("start"));
  const values = () => ({
    sort: param("sort"),
    descending: param("order") === "down",
    start: param("start"),
    metric: param("metric"),
  });
  root.append(above, charts, below);

  watchJob(signal, job, "trials", values, (sweep) => {
    const { trials, total, drawn } = sweep;
    const lines = trials.map((trial, place) => ({
      label: label(trial),
      colour: place < COLOURS ? place : null,
      points: trial.curve.map(([x, y]) => [x, y, y, y, null, Number(y === null)]),
    }));
    const broken = trials.filter((trial) => trial.curve.some(([, y]) => y === null)).length;
    const drawing = {
      title: drawn,
      axis: "training_iteration",
      caution: broken > 0 && `${count(broken, "trial")} with values that are not finite`,
      ...style(),
      keyed: false,
      lines: lines.toReversed(),
    };
    // In reverse, so that the table's first trials are drawn on top.
    const chart = draw(lines.some((line) => line.points.length) ? [drawing] : []).get(drawn);
    const highlight = (place) => chart?.highlight(place === null ? null : lines.length - 1 - place);
    render(above, summary(sweep, job().id));
    render(
      below,
      trials.length
        ? trialTable(sweep, lines, highlight)
        : empty(total ? "There are no trials this far on." : "No trials yet."),
      h(
        "nav.pager",
        { "aria-label": "Pages of trials" },
        total > trials.length &&
          trials.length > 0 &&
          note(`Trials ${start() + 1} to ${start() + trials.length} of ${total}, in this order, are listed and drawn.`),
        start() > 0 && h("a.button", { href: here({ start: Math.max(0, start() - sweep.page) || null }) }, "Previous"),
        start() + sweep.page < total && h("a.button", { href: here({ start: start() + sweep.page }) }, "Next"),
      ),
      sweep.columns_left_out > 0 && note(`The CSV has ${count(sweep.columns_left_out, "more column")}.`),
    );
    return sweep.caught_up ? undefined : 0;
  });
}

function summary({ total, planned, counts, best, metric, mode, choices, caught_up: caughtUp }, id) {
  return h(
    "div.tools.summary",
    facts([
      ["Trials", planned === null ? total : `${total} of ${planned}`],
      ...Object.entries(counts)
        .sort()
        .map(([state, amount]) => [state[0].toUpperCase() + state.slice(1), amount]),
      best && [
        `${mode === "min" ? "Lowest" : "Highest"} last ${metric}`,
        [exact(best.value), ", by ", jobLink(best.job, label(best))],
      ],
    ]),
    !caughtUp && h("span.muted", "Still reading its journal…"),
    h(
      "div.tools",
      choices.length > 0 && [
        chooser(
          "Metric",
          "metric",
          choices.map((name) => [name, name]),
        ),
        styleChoosers(),
      ],
      h("a.button", { href: address("api/trials.csv", { id }), download: true }, "Download CSV"),
    ),
  );
}

function trialTable({ trials, columns, sort, descending }, lines, highlight) {
  const heading = ([key, text], place) => {
    const order = key === sort && (descending ? "descending" : "ascending");
    const href = here({ sort: key, order: order === "ascending" ? "down" : null, start: null });
    return h(place < 2 ? "th" : "th.number", { "aria-sort": order }, h("a", { href }, text));
  };
  const row = (trial, place) =>
    h(
      "tr",
      { "data-key": trial.id, onpointerenter: () => highlight(place), onpointerleave: () => highlight(null) },
      h("td.time", swatch(lines[place]), trial.job ? jobLink(trial.job, label(trial)) : label(trial)),
      h("td", badge(trial.state), trial.error && h("span.clamped.bad-text", trial.error)),
      trial.cells.map((value) => h(typeof value === "string" ? "td.number.words" : "td.number", number(value))),
    );
  const headings = [["trial", "Trial"], ["state", "State"], ...columns].map(heading);
  return h("div.card.scrolls", h("table.trials", h("thead", h("tr", headings)), h("tbody", trials.map(row))));
}
