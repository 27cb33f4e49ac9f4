// Several jobs side by side: the settings in which they differ, their curves overlaid, and their last values.

import { gallery, swatch } from "./chart.js";
import { curveTools, style } from "./curve_tools.js";
import { h, render } from "./dom.js";
import { count, exact } from "./format.js";
import { address, call, onMove, param, params, watch } from "./live.js";
import { badge, empty, jobLink, message, note, section, table } from "./parts.js";

export function comparePage(root, signal) {
  const [above, tools, charts, below] = [h("div"), curveTools(signal), h("div.charts"), h("div")];
  const draw = gallery(charts, signal);
  document.title = "Compare · Fleet";
  root.append(h("h1", "Compare"), above, tools, charts, below);

  const refused = (error) => ([400, 404].includes(error.status) ? error : Promise.reject(error));
  const load = () => call("compare", { job: params("job"), name: param("metric") }).catch(refused);
  const refresh = watch(signal, load, (answer) => {
    if (answer instanceof Error) {
      const back = h("a", { href: address("./", { pick: params("job") }) }, "Choose other jobs");
      render(above, empty(message(answer.message), h("span.below", back)));
      tools.hidden = true;
      draw([]);
      render(below);
      return false;
    }
    const { jobs, settings, metrics, curves, total, rows_left_out: leftOut } = answer;
    render(
      above,
      settings.length
        ? sideBySide("Setting that differs", jobs, settings, (text) => text ?? "–")
        : note("Their settings are the same."),
      h("h2", "Curves"),
    );
    tools.hidden = !total && !param("metric");
    draw(curves.map((curve) => overlay(jobs, curve)));
    render(
      below,
      !total && note(param("metric") ? "No metric has that in its name." : "They have reported no numbers."),
      total > curves.length && note(`${curves.length} of ${total} metrics are drawn. Filter to see the others.`),
      metrics.length > 0 && section("Last values", sideBySide("Metric", jobs, metrics, exact)),
      leftOut > 0 && note(message(`\`fleet compare\` shows ${count(leftOut, "more row")}.`)),
    );
    return jobs.every((job) => job.finished_at) ? false : undefined;
  });
  onMove(signal, refresh);
}

/** Jobs often share a name, such as their script's. */
const label = (jobs, job) =>
  jobs.filter(({ name }) => name === job.name).length > 1 ? `${job.name} ${job.id}` : job.name;

function sideBySide(what, jobs, rows, show) {
  const column = (job, place) => [
    [swatch({ colour: place }), jobLink(job.id, label(jobs, job)), " ", badge(job.state)],
    ([, values]) => h("span.mono", show(values[place])),
    "value",
  ];
  return h("div.side-by-side", table([[what, ([name]) => name, "label"], ...jobs.map(column)], rows));
}

/** Work that a restart repeated is left out. Time counts from each job's first value, so that the runs line up. */
function overlay(jobs, { name, of_jobs: curves }) {
  const time = param("x") === "time";
  const line = (curve, place) => {
    const kept = curve.lines.filter((each) => !each.superseded).flatMap((each) => each.points);
    const points = kept.map(([step, moment, mean, low, high, peak, notFinite]) =>
      time ? [moment - kept[0][1], mean, low, high, null, notFinite] : [step, mean, low, high, peak, notFinite],
    );
    return { label: label(jobs, jobs[place]), colour: place, points };
  };
  const axes = new Set(curves.filter(Boolean).map((curve) => curve.axis));
  return {
    title: name,
    axis: time ? "seconds since the first value" : [...axes].join(" or "),
    ...style(),
    lines: curves.flatMap((curve, place) => (curve ? line(curve, place) : [])),
  };
}
