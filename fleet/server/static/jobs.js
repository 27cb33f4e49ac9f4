// The list of jobs, its filters, and the choice of jobs to compare.

import { h, render } from "./dom.js";
import { clock, count, exact, lasted } from "./format.js";
import { NAME, PROJECT, WORKERS, list } from "./lists.js";
import { address, call, go, here, onMove, param, params } from "./live.js";
import { badge, empty, message, note, table, tags } from "./parts.js";

const STATES = ["queued", "running", "paused", "succeeded", "failed", "cancelled"];
const FILTERS = ["search", "state", "owner", "tags", "rank_by", "mine"];
const MOST_COMPARED = 8;

const filters = () => Object.fromEntries(FILTERS.map((name) => [name, param(name)]));
const isFiltered = () => FILTERS.some(param);

export function jobsPage(root, signal) {
  const load = () =>
    isFiltered() ? call("search", { ...filters(), start: param("start") }) : call("jobs", { before: param("before") });
  list(root, signal, "Jobs", load, drawJobs, { tools: [filterForm(signal), comparing(signal)] });
}

function filterForm(signal) {
  const text = (name, label, placeholder) =>
    h("input", { name, type: "search", placeholder, "aria-label": label, spellcheck: "false" });
  const form = h(
    "form.tools.filters",
    { role: "search" },
    text("search", "Search", "Search names, ids, commands"),
    h(
      "select",
      { name: "state", "aria-label": "State" },
      h("option", { value: "" }, "Any state"),
      STATES.map((state) => h("option", state)),
    ),
    text("owner", "Owner", "Owner"),
    text("tags", "Tags", "Tags, as data=v2"),
    text("rank_by", "Rank by", "Rank by, as loss:min"),
    h("label.choice", h("input", { name: "mine", type: "checkbox", value: "true" }), "Mine"),
    h("button", "Filter"),
  );
  const apply = () => {
    const values = [...new FormData(form)].map(([name, value]) => [name, value.trim() || null]);
    go(address(location.pathname, { ...Object.fromEntries(values), pick: params("pick") }));
  };
  form.onchange = ({ target }) => {
    form.elements.owner.disabled = form.elements.mine.checked;
    if (target.type !== "search") apply();
  };
  form.oninput = ({ target }) => {
    if (target.type === "search" && !target.value && param(target.name)) apply();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    apply();
  };
  const fill = () => {
    for (const name of FILTERS) {
      if (name === "mine") form.elements.mine.checked = form.elements.owner.disabled = Boolean(param(name));
      else form.elements[name].value = param(name) ?? "";
    }
  };
  fill();
  onMove(signal, fill);
  return form;
}

function comparing(signal) {
  const bar = h("div.tools.picked");
  const draw = () => {
    const picked = params("pick");
    const fits = picked.length > 1 && picked.length <= MOST_COMPARED;
    render(
      bar,
      fits
        ? h("a.button", { href: address("compare", { job: picked }) }, `Compare ${picked.length} jobs`)
        : h("span.muted", `Tick 2 to ${MOST_COMPARED} jobs to compare them.`),
      picked.length > 0 && h("a", { href: here({ pick: null }) }, `Untick ${count(picked.length, "job")}`),
    );
  };
  draw();
  onMove(signal, draw);
  return bar;
}

function tick({ id, name }) {
  const onchange = ({ target }) => {
    const others = params("pick").filter((each) => each !== id);
    go(here({ pick: target.checked ? [...others, id] : others }), { replace: true });
  };
  const checked = params("pick").includes(id);
  return h("input", { type: "checkbox", "aria-label": `Compare ${name}`, checked, onchange });
}

function drawJobs({ jobs, next, metric, names, older_running: older }) {
  const columns = [
    ["", tick, "tick"],
    NAME,
    metric && [metric, (job) => exact(job.value), "number"],
    ["State", (job) => badge(job.state)],
    ["Owner", (job) => job.owner ?? "–"],
    PROJECT,
    jobs.some((job) => Object.keys(job.tags).length) && ["Tags", (job) => tags(job.tags), "tags"],
    WORKERS,
    ["Submitted", (job) => clock(job.submitted_at), "time"],
    ["Time", (job) => lasted(job.submitted_at, job.finished_at), "number"],
    ["Reason", (job) => h("span.clamped", message(job.reason, names)), "remark"],
  ];
  const none = isFiltered()
    ? ["No job matches. ", h("a", { href: address(location.pathname, { pick: params("pick") }) }, "Show all jobs")]
    : message("No jobs. `fleet submit train.py` makes one.");
  const turn = (text, values) =>
    h("a.button", { href: here(values), onclick: () => setTimeout(scrollTo, 0, 0, 0) }, text);
  return [
    h(
      "div",
      older > 0 &&
        note(`The list begins with ${count(older, "older job")} still running${older > 50 ? ", cut to 50" : ""}.`),
    ),
    jobs.length ? table(columns, jobs) : empty(none),
    h(
      "nav.pager",
      { "aria-label": "Pages of jobs" },
      (param("before") || param("start")) && turn(metric ? "Best" : "Newest", { before: null, start: null }),
      next && turn(metric ? "Next" : "Older", next),
    ),
  ];
}
