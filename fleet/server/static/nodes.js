// The nodes: what jobs have reserved on each, beside what is in use.

import { h } from "./dom.js";
import { count, number, percent, size } from "./format.js";
import { list } from "./lists.js";
import { call } from "./live.js";
import { badge, empty, facts, jobLink, message, note, table } from "./parts.js";

const bar = (share, kind = "reserved") =>
  h(`span.bar.${kind}`, h("span", { style: `width: ${percent(Math.min(1, share))};` }));

export function nodesPage(root, signal) {
  list(root, signal, "Nodes", () => call("nodes"), drawNodes);
}

function drawNodes(all) {
  if (!all.total) return empty("No nodes. ", !all.stopped && message("`fleet worker` adds one."));
  const columns = [
    ["Node", (node) => [h("strong", node.name), h("span.id.below", node.address)]],
    ["State", (node) => badge(node.state)],
    ["Pool", (node) => node.pool],
    ["CPUs", (node) => [reserved(node, "CPU"), inUse(node, "cpus", "cpu_capacity", number)]],
    ["Memory", (node) => [reserved(node, "memory"), inUse(node, "memory", "memory_capacity", size)]],
    all.nodes.some((node) => node.cards.length) && ["GPUs", gpus],
    ["Running", running, "name"],
    ["Labels", labels],
    ["Fleet", (node) => node.versions.fleet],
    ["Reason", (node) => message(node.reason), "remark"],
  ];
  const total = (name, kind) => all.resources[kind] > 0 && [`Usable ${name}`, reserved(all, kind)];
  return [
    facts([
      ["Ready", `${all.ready} of ${count(all.total, "node")}`],
      total("CPUs", "CPU"),
      total("memory", "memory"),
      total("GPUs", "GPU"),
    ]),
    h("div.stacked", table(columns, all.nodes)),
    note(
      "What is in use is measured every 5 seconds, and includes programs that are not jobs.",
      all.total > all.nodes.length && ` Only ${all.nodes.length} nodes are shown, those in trouble first.`,
    ),
  ];
}

function reserved({ used, resources }, kind) {
  const [taken, total, show] = [used[kind] ?? 0, resources[kind], kind === "memory" ? size : number];
  return total ? h("div.meter", `${show(taken)} of ${show(total)} reserved`, bar(taken / total)) : "–";
}

function inUse({ measured }, amount, capacity, show) {
  if (!measured) return null;
  const [used, total] = [measured[amount], measured[capacity]];
  return h("div.meter", `${show(used)} of ${show(total)} in use`, bar(used / total, "measured"));
}

function gpus(node) {
  const card = ({ name, reserved, withheld, measured }, place) =>
    h(
      "div.gpu",
      h("span.id", { title: name }, name.length > 3 ? place : name),
      h("div.meter", withheld ? "withheld" : `${percent(reserved)} reserved`, bar(reserved)),
      measured && [
        h("div.meter", `${percent(measured.utilization)} busy`, bar(measured.utilization, "measured")),
        h(
          "div.meter",
          `${size(measured.memory)} of ${size(measured.capacity)}`,
          bar(measured.memory / measured.capacity, "measured"),
        ),
      ],
    );
  return node.cards.length ? node.cards.map(card) : "–";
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
