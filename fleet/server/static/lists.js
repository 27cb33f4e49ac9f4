// The jobs, the queue and the nodes.

import { h, render } from "./dom.js";
import { clock, count, lasted, number, percent, size, workers } from "./format.js";
import { call, here, onMove, param, watch } from "./live.js";
import { badge, empty, facts, jobLink, note, table } from "./parts.js";

const NAME = ["Job", (job) => [jobLink(job.id, job.name), " ", h("span.id", job.id)], "name"];
const WORKERS = ["Workers", workers, "number"];
const PROJECT = ["Project", (job) => job.project];

function list(root, signal, title, load, draw) {
  const body = h("div");
  document.title = `${title} · Fleet`;
  root.append(h("h1", title), body);
  onMove(
    signal,
    watch(signal, load, (answer) => render(body, draw(answer))),
  );
}

export function jobsPage(root, signal) {
  const columns = [
    NAME,
    ["State", (job) => badge(job.state)],
    WORKERS,
    PROJECT,
    ["Submitted", (job) => clock(job.submitted_at), "time"],
    ["Time", (job) => lasted(job.submitted_at, job.finished_at), "number"],
    ["Reason", (job) => h("span.clamped", job.reason), "prose"],
  ];
  list(
    root,
    signal,
    "Jobs",
    () => call("jobs", { before: param("before") }),
    ({ jobs, next }) => [
      jobs.length ? table(columns, jobs) : empty("No jobs. ", h("code", "fleet submit train.py"), " makes one."),
      h(
        "nav.pager",
        { "aria-label": "Pages of jobs" },
        param("before") && h("a.button", { href: here({ before: null }) }, "Newest"),
        next && h("a.button", { href: here({ before: next }), onclick: () => scrollTo(0, 0) }, "Older"),
      ),
    ],
  );
}

export function queuePage(root, signal) {
  const columns = [
    ["Pool", (job) => job.pool],
    ["Place", (job) => job.place ?? "–", "number"],
    NAME,
    PROJECT,
    ["Priority", (job) => job.priority, "number"],
    WORKERS,
    ["Age", (job) => lasted(job.submitted_at), "number"],
    ["Why it waits", (job) => job.reason, "prose"],
  ];
  list(
    root,
    signal,
    "Queue",
    () => call("queue"),
    ({ jobs, total, stopped }) => {
      if (!total) return empty(stopped ? "There is no queue while the fleet is stopped." : "No job is waiting.");
      const cut = total > jobs.length && [
        ` The first ${jobs.length} are shown; `,
        h("code", "fleet queue"),
        " lists all.",
      ];
      return [
        note(`${count(total, "job")}, in the order in which each pool would consider them.`, cut),
        table(columns, jobs),
      ];
    },
  );
}

export function nodesPage(root, signal) {
  const columns = [
    ["Node", (node) => [h("strong", node.name), h("span.id.below", node.address)]],
    ["State", (node) => badge(node.state)],
    ["Pool", (node) => node.pool],
    ["CPUs", (node) => meter(node, "CPU")],
    ["GPUs", (node) => meter(node, "GPU", node.cards)],
    ["Memory", (node) => meter(node, "memory")],
    ["Running", running, "name"],
    ["Labels", labels],
    ["Fleet", (node) => node.versions.fleet],
    ["Reason", (node) => node.reason, "remark"],
  ];
  list(
    root,
    signal,
    "Nodes",
    () => call("nodes"),
    (all) => {
      if (!all.total) return empty("No nodes. ", !all.stopped && [h("code", "fleet worker"), " adds one."]);
      const reserved = (name, kind) => all.resources[kind] > 0 && [`${name} reserved`, meter(all, kind)];
      const totals = [reserved("CPUs", "CPU"), reserved("GPUs", "GPU"), reserved("Memory", "memory")];
      return [
        facts([["Ready", `${all.ready} of ${count(all.total, "node")}`], ...totals]),
        table(columns, all.nodes),
        note(
          "The bars show what jobs have reserved. A job's profile shows what it uses.",
          all.total > all.nodes.length && ` Only ${all.nodes.length} nodes are shown, those in trouble first.`,
        ),
      ];
    },
  );
}

/** With `shares`, a bar for each: a node's cards. */
function meter({ used, resources }, kind, shares) {
  const [taken, total, show] = [used[kind] ?? 0, resources[kind], kind === "memory" ? size : number];
  if (!total) return "–";
  const bar = (share) => h("span.bar", h("span", { style: `width: ${percent(Math.min(1, share))};` }));
  return h("div.meter", `${show(taken)} of ${show(total)}`, h("div", (shares ?? [taken / total]).map(bar)));
}

function running(node) {
  const more = node.job_count - node.jobs.length;
  return [node.jobs.map((job) => h("div", jobLink(job.id, job.name))), more > 0 && `and ${more} more`];
}

function labels({ labels, resources, used }) {
  const custom = Object.keys(resources).filter((kind) => !["CPU", "GPU", "memory"].includes(kind));
  return [
    ...Object.entries(labels).map(([key, value]) => `${key}=${value}`),
    ...custom.map((kind) => `${kind}: ${used[kind] ?? 0} of ${resources[kind]}`),
  ].map((text) => h("span.tag", text));
}
