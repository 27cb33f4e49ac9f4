// Pages that are one table: how any of them is kept fresh, and the queue and the usage.

import { h, render } from "./dom.js";
import { count, lasted, percent, workers } from "./format.js";
import { address, call, onMove, param, watch } from "./live.js";
import { chooser, empty, facts, jobLink, message, note, table } from "./parts.js";

export const NAME = ["Job", (job) => [jobLink(job.id, job.name), " ", h("span.id", job.id)], "name"];
export const WORKERS = ["Workers", workers, "number"];
export const PROJECT = ["Project", (job) => job.project];

/** `tools` stay above the list, and `pause` is the time between its refreshes. */
export function list(root, signal, title, load, draw, { tools = [], pause } = {}) {
  const body = h("div");
  document.title = `${title} · Fleet`;
  root.append(h("h1", title), ...tools, body);
  const refused = (error) => (error.status === 400 ? error : Promise.reject(error));
  const show = (answer) => {
    render(body, answer instanceof Error ? empty(message(answer.message)) : draw(answer));
    return answer instanceof Error ? false : pause;
  };
  onMove(
    signal,
    watch(signal, () => load().catch(refused), show),
  );
}

export function queuePage(root, signal) {
  list(root, signal, "Queue", () => call("queue"), drawQueue);
}

function drawQueue({ jobs, total, names, stopped }) {
  if (!total) return empty(stopped ? "There is no queue while the fleet is stopped." : "No job is waiting.");
  const columns = [
    ["Pool", (job) => job.pool],
    ["Place", (job) => job.place ?? "–", "number"],
    NAME,
    ["Owner", (job) => job.owner ?? "–"],
    PROJECT,
    ["Priority", (job) => job.priority, "number"],
    WORKERS,
    ["Age", (job) => lasted(job.submitted_at), "number"],
    ["Why it waits", (job) => message(job.reason, names), "prose"],
  ];
  const cut = total > jobs.length && message(` The first ${jobs.length} are shown; \`fleet queue\` lists all.`);
  return [
    note(`${count(total, "job")}, in the order in which each pool would consider them.`, cut),
    h("div.stacked", table(columns, jobs)),
  ];
}

export function usagePage(root, signal) {
  list(root, signal, "Usage", () => call("usage", { since: param("since") }), drawUsage, { pause: 60000 });
}

function drawUsage(usage) {
  const hours = (value) => value.toLocaleString(undefined, { minimumFractionDigits: 2, maximumFractionDigits: 2 });
  const owner = ({ owner }) => (owner === null ? "–" : h("a", { href: address("./", { owner }) }, owner));
  const columns = [
    ["Owner", owner],
    PROJECT,
    ["Jobs", (row) => row.jobs.toLocaleString(), "number"],
    ["GPU hours", (row) => hours(row.gpu_hours), "number"],
    ["CPU hours", (row) => hours(row.cpu_hours), "number"],
    ["Goodput", (row) => percent(row.goodput), "number"],
  ];
  const periods = [
    ["", "last 30 days"],
    ["7d", "last 7 days"],
    ["1d", "last day"],
    ["all", "whole history"],
  ];
  return [
    h(
      "div.tools.summary",
      facts(columns.slice(2, 5).map(([name, show]) => [name, show(usage)])),
      chooser("Period", "since", periods),
    ),
    usage.total ? table(columns, usage.rows) : empty("No job was unfinished in this period."),
    note(
      "These are reserved hours. A job counts whole if it is unfinished or ended in the period. ",
      "Goodput is the share of that time whose work was kept.",
      usage.total > usage.rows.length &&
        message(` The first ${usage.rows.length} rows are shown; \`fleet usage\` lists all.`),
    ),
  ];
}
