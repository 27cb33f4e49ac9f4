// The panels of a job's page. Each is given its place, a signal that it is closed, and a way to the job's latest state.

import { gallery } from "./chart.js";
import { curveTools, style } from "./curve_tools.js";
import { h, render } from "./dom.js";
import { clock, count, duration, exact, lasted, number, percent, size } from "./format.js";
import { call, onMove, param, watch } from "./live.js";
import { badge, block, chooser, empty, jobLink, message, metricTags, note, section, table } from "./parts.js";

const REPLACEMENTS_SHOWN = 50;

/** As `watch`, until an answer comes that was asked for after the job's end. */
export function watchJob(signal, job, path, values, show) {
  const load = async () => [job().finished_at, await call(path, { id: job().id, ...values() })];
  onMove(
    signal,
    watch(signal, load, ([ended, answer]) => {
      const pause = show(answer);
      return ended && pause !== 0 ? false : pause;
    }),
  );
}

export function overviewPanel(root, signal, job) {
  const [tools, charts, notes] = [curveTools(signal), h("div.charts"), h("div")];
  const draw = gallery(charts, signal);
  root.append(tools, charts, notes);

  watchJob(
    signal,
    job,
    "curves",
    () => ({ name: param("metric") }),
    ({ curves, total, limit }) => {
      tools.hidden = !total && !param("metric");
      draw(curves.map(drawing));
      render(
        notes,
        !total &&
          job().attempts.length > 0 &&
          note(param("metric") ? "No metric has that in its name." : "It has reported no numbers."),
        total > curves.length && note(`${curves.length} of ${total} metrics are drawn. Filter to see the others.`),
        limit && note(`Only a job's first ${limit} metrics have curves.`),
      );
    },
  );
  storyPanel(root, signal, job);
}

function drawing({ name, rank, axis, last, lines }) {
  const time = param("x") === "time";
  const broken = lines.flatMap(({ points }) => points).reduce((sum, point) => sum + point[6], 0);
  return {
    title: name,
    latest: typeof last === "string" ? h("span.bad-text", last) : exact(last),
    caution: broken > 0 && `${broken} not finite`,
    axis: (time ? "time" : axis) + (rank ? `, rank ${rank}` : ""),
    time,
    ...style(),
    lines: lines.map(({ attempt, superseded, points }) => ({
      label: superseded ? "superseded" : `attempt ${attempt}`,
      colour: superseded ? null : attempt - 1,
      dashed: superseded,
      points: points.map(([step, moment, mean, low, high, peak, notFinite]) =>
        time ? [moment, mean, low, high, null, notFinite] : [step, mean, low, high, peak, notFinite],
      ),
    })),
  };
}

const ATTEMPTS = [
  ["Attempt", (attempt) => attempt.number],
  ["State", (attempt) => badge(attempt.state)],
  ["Started", (attempt) => clock(attempt.started_at), "time"],
  ["Time", (attempt) => lasted(attempt.started_at, attempt.ended_at), "number"],
  ["Ranks", (attempt) => attempt.ranks, "number"],
  ["Nodes", ({ nodes }) => nodes.slice(0, 4).join(", ") + (nodes.length > 4 ? ` and ${nodes.length - 4} more` : "")],
  ["Resumed from", resumedFrom, "remark"],
  ["Cause", cause, "prose"],
];

const REPLACEMENTS = [
  ["Attempt", ({ attempt }) => attempt.number],
  ["Rank", ({ rank }) => rank, "number"],
  ["Replaced", ({ started_at: started }) => clock(started), "time"],
  ["Node", ({ node, former_node: former }) => (node === former ? node : `${former} → ${node}`)],
  ["Went on", wentOn],
  ["Cause", cause, "prose"],
];

function wentOn({ attempt, generation, step, started_at: started, recovered_at: recovered }) {
  if (recovered !== null) return `after step ${step}, in ${lasted(started, recovered)}`;
  const isLatest = generation === attempt.replacements.at(-1).generation;
  return isLatest && attempt.state === "running" && !attempt.error ? "not yet" : "no";
}

function replacements(attempts) {
  const rows = attempts.flatMap((attempt) => attempt.replacements.map((each) => ({ ...each, attempt })));
  const shown = rows.slice(-REPLACEMENTS_SHOWN);
  const all = attempts.reduce((sum, attempt) => sum + attempt.replacement_count, 0);
  return (
    all > 0 &&
    section("Replaced ranks", [
      table(REPLACEMENTS, shown),
      all > shown.length && note(`These are the last ${shown.length} of ${count(all, "replacement")}.`),
    ])
  );
}

/** A checkpoint's id counts reports, which look like steps. So this shows the step that was reported with it, if any. */
function resumedFrom({ checkpoint, snapshot, origin, checkpoint_read: read }) {
  if (!checkpoint && !snapshot) return null;
  const position = Object.entries(origin?.position ?? {}).map(([name, value]) => `${name} ${value}`);
  const what = snapshot ? "a memory snapshot" : "a checkpoint";
  const whose = origin?.job_id === param("id") ? `attempt ${origin.attempt}` : origin && jobLink(origin.job_id);
  return [
    origin
      ? h("span", { title: checkpoint }, what, " of ", whose, position.length > 0 && `, at ${position.join(", ")}`)
      : h("span.mono.message", checkpoint),
    read === false && " (not read)",
  ];
}

function cause({ error, yielded, stall }) {
  const stacks = Object.entries(stall?.stacks ?? {}).map(([rank, stack]) => `rank ${rank}:\n${stack}`);
  const who = error?.rank === null ? "" : `rank ${error?.rank}: `;
  const text = error
    ? `${who}${error.type}: ${error.message.trim().split("\n")[0]}`
    : (stall?.message ?? yielded?.text);
  const more = [error?.traceback, ...stacks].filter(Boolean).join("\n\n");
  return more ? h("details", h("summary", message(text)), block(more)) : message(text);
}

export function storyPanel(root, signal, job) {
  const body = root.appendChild(h("div"));
  const entry = ({ time, text }) => h("li", h("span.time", clock(time)), h("span.message", message(text, job().names)));
  watchJob(
    signal,
    job,
    "story",
    () => ({}),
    (why) => {
      render(
        body,
        why.position && section("In the queue", h("p", place(why))),
        job().attempts.length > 0 && section("Attempts", table(ATTEMPTS, job().attempts)),
        replacements(job().attempts),
        section("Story", h("ol.card.story", why.story.map(entry))),
      );
    },
  );
}

function place({ position, behind, names, pool, starts_by: startsBy }) {
  const more = position - 1 - behind.length;
  return [
    `It is number ${position} in the pool ${pool}`,
    behind.map((id, at) => [at ? ", " : ", behind ", jobLink(id, new Map(names).get(id))]),
    more > 0 && ` and ${more} more`,
    ".",
    startsBy && ` By the time limits of the running jobs, it starts by ${clock(startsBy)}.`,
  ];
}

export function checkpointsPanel(root, signal, job) {
  const columns = [
    ["Checkpoint", (each) => h("span.mono", each.id), "time"],
    ["Committed", (each) => clock(each.time), "time"],
    ["Files", (each) => each.files, "number"],
    ["Size", (each) => size(each.size), "number"],
    ["Metrics", (each) => metricTags(each.metrics), "tags"],
    ["Path", (each) => h("span.id.whole", each.path), "prose"],
  ];
  watchJob(
    signal,
    job,
    "checkpoints",
    () => ({}),
    ({ checkpoints, total }) => {
      render(
        root,
        total ? table(columns, checkpoints) : empty("It has no committed checkpoint."),
        total > checkpoints.length &&
          note(`The newest ${checkpoints.length} of ${total}. `, h("code", "fleet checkpoints"), " lists all."),
      );
      return 5000;
    },
  );
}

const MEASURES = [
  ["Step time", (sample) => sample.step_s, duration],
  ["Data wait a step", (sample) => sample.data_wait_s, duration],
  ["CPUs used", (sample) => sample.cpus, number],
  ["Memory", (sample) => sample.memory, size],
  ["GPU busy", ({ gpus }) => mean(gpus.map((gpu) => gpu.utilization)), percent],
  ["GPU memory", ({ gpus }) => mean(gpus.map((gpu) => gpu.memory)), size],
];

const USAGE = [
  ["Rank", ({ rank, generation }) => (generation ? `${rank} (replacement)` : rank)],
  ["Node", (rank) => rank.node],
  ["Time", (rank) => duration(rank.wall_s), "number"],
  [
    "CPUs",
    ({ cpu_s: used, wall_s: wall, reserved }) =>
      used === null ? "–" : `${(used / wall).toFixed(2)} of ${reserved.cpus}`,
    "number",
  ],
  [
    "Peak memory",
    (rank) => (rank.peak_memory === null && rank.peak_rss ? `<${size(rank.peak_rss)}` : size(rank.peak_memory)),
    "number",
  ],
  ["GPU busy", ({ gpus }) => gpus.map((gpu) => percent(gpu.utilization)).join(", ") || "–", "number"],
  [
    "GPU memory",
    ({ gpus }) => gpus.map((gpu) => `${size(gpu.peak_memory)} of ${size(gpu.capacity)}`).join(", ") || "–",
    "number",
  ],
  ["Steps", (rank) => rank.steps, "number"],
  ["Step", ({ step }) => duration(step?.mean_s), "number"],
  ["Slowest", ({ step }) => duration(step?.max_s), "number"],
  ["Own", ({ step }) => duration(step?.own_s), "number"],
  ["Data wait", ({ step }) => percent(step && step.data_wait_s / step.mean_s), "number"],
];

function mean(values) {
  const known = values.filter((value) => value !== null);
  return known.length ? known.reduce((sum, value) => sum + value) / known.length : null;
}

export function profilePanel(root, signal, job) {
  const [above, charts] = [h("div"), h("div.charts")];
  const draw = gallery(charts, signal);
  root.append(above, charts);
  watchJob(
    signal,
    job,
    "profile",
    () => ({ attempt: param("attempt") }),
    ({ ranks, findings, rank_count: all, drawn }) => {
      const attempts = job().attempts.map(({ number }) => [number, number]);
      const columns = USAGE.filter(([name]) => !name.startsWith("GPU") || ranks.some((rank) => rank.gpus.length));
      render(
        above,
        attempts.length > 1 && h("div.tools", chooser("Attempt", "attempt", [["", "latest"], ...attempts])),
        findings.map((finding) => h("p.callout.warn", message(finding.message))),
        all ? table(columns, ranks) : empty("It has had no attempt, so it has no profile."),
        all > drawn &&
          note(`Of ${count(all, "rank")}, the first ${ranks.length} are listed and the first ${drawn} drawn.`),
      );
      const lines = (read) =>
        ranks.slice(0, drawn).map(({ rank, series }) => ({
          label: `rank ${rank}`,
          colour: rank,
          points: series.map((sample) => [sample.time, read(sample)]).filter(([, value]) => value !== null),
        }));
      const drawings = MEASURES.map(([title, read, format]) => ({
        title,
        axis: "time",
        time: true,
        format,
        lines: lines(read),
      }));
      draw(drawings.filter((each) => each.lines.some((line) => line.points.some(([, value]) => value))));
      return 5000;
    },
  );
}

export function specPanel(root, signal, job) {
  const { config, spec, path } = job();
  const space = h("div");
  const pairs = (heading, rows) =>
    table(
      [
        [heading, ([name]) => name, "label"],
        ["Value", ([, value]) => h("span.mono", value), "value"],
      ],
      rows,
    );
  const fields = spec.map(([name, value]) => [name === "env" ? "env (values hidden)" : name, value]);
  render(
    root,
    space,
    config && section("Config", block(config)),
    section("Spec", pairs("Field", [...fields, ["storage", path]])),
  );
  if (!job().is_sweep) return;
  const show = ({ parameters, total }) => {
    const absent = "It is stored as the sweep's driver starts, unless that runs on a node of an older release.";
    render(
      space,
      section(
        "Search space",
        parameters ? pairs("Parameter", parameters) : note(absent),
        total > parameters?.length && note(`These are the first ${parameters.length} of ${total} parameters.`),
      ),
    );
    return parameters ? false : undefined;
  };
  watchJob(signal, job, "space", () => ({}), show);
}
