// Named models: every version, or one name's.

import { h } from "./dom.js";
import { clock, commit, size } from "./format.js";
import { list } from "./lists.js";
import { address, call, param } from "./live.js";
import { empty, jobLink, message, metricTags, note, table } from "./parts.js";

const COLUMNS = [
  ["Model", ({ id, name }) => h("a", { href: address("models", { name }) }, id), "name"],
  ["Owner", (model) => model.owner ?? "–"],
  ["Added", (model) => clock(model.added_at), "time"],
  ["Job", (model) => (model.job ? jobLink(model.job) : "–"), "time"],
  ["Commit", (model) => commit(model.commit)],
  ["Size", (model) => size(model.size), "number"],
  ["Metrics", (model) => metricTags(model.metrics), "tags"],
  ["Path", (model) => h("span.id.whole", model.path), "prose"],
];

export function modelsPage(root, signal) {
  list(root, signal, "Models", () => call("models", { name: param("name") }), drawModels, { pause: 15000 });
}

function drawModels({ models, total }) {
  const name = param("name");
  return [
    name && note("The versions of ", h("strong", name), ". ", h("a", { href: "models" }, "Show all models")),
    total
      ? h("div.stacked", table(COLUMNS, models))
      : empty(message("No models. `fleet models add NAME JOB` keeps a job's checkpoint as one.")),
    total > models.length && note(message(`The newest ${models.length} of ${total}. \`fleet models list\` has all.`)),
  ];
}
