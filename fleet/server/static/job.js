// A job's page: its state and what can be done about it, above one panel of several.

import { h, plain, render } from "./dom.js";
import { clock, commit, lasted, workers } from "./format.js";
import { address, call, flash, go, here, onMove, param, watch } from "./live.js";
import { logPanel } from "./log.js";
import { checkpointsPanel, overviewPanel, profilePanel, specPanel, storyPanel } from "./panels.js";
import { badge, block, empty, facts, jobLink, message, tags } from "./parts.js";
import { trialsPanel } from "./sweep.js";

const OF_A_JOB = {
  Overview: overviewPanel,
  Logs: logPanel,
  Checkpoints: checkpointsPanel,
  Profile: profilePanel,
  Spec: specPanel,
};
const OF_A_SWEEP = { Trials: trialsPanel, Story: storyPanel, Logs: logPanel, Spec: specPanel };

export function jobPage(root, signal) {
  const id = param("id") ?? "";
  const [head, tabs, body] = [h("div"), h("nav.tabs", { "aria-label": "Parts of the job" }), h("div")];
  let job;
  let open;
  let asked; // The action that was last taken here, until the job shows it.
  document.title = "Job · Fleet";
  root.append(head, tabs, body);

  function showPanel() {
    if (!job) return;
    const panels = job.is_sweep ? OF_A_SWEEP : OF_A_JOB;
    const names = Object.keys(panels);
    const name = names.find((each) => each.toLowerCase() === param("tab")) ?? names[0];
    const href = (each) => address("job", { id, tab: each === names[0] ? null : each.toLowerCase() });
    render(
      tabs,
      names.map((each) => h("a", { href: href(each), "aria-current": each === name && "page" }, each)),
    );
    if (open?.name === name) return;
    open?.leaving.abort();
    open = { name, leaving: new AbortController() };
    head.querySelector("details")?.toggleAttribute("open", name === names[0]);
    body.replaceChildren();
    panels[name](body, AbortSignal.any([signal, open.leaving.signal]), () => job);
  }

  function showHeading() {
    if (job.finished_at || job.ending || asked === (job.pausing ? "pause" : "resume")) asked = null;
    render(head, heading(job, asked, take));
  }

  async function take(action) {
    flash();
    const before = asked;
    const begin = () => {
      asked = action;
      showHeading();
    };
    await act(job, action, begin).catch((error) => {
      asked = before;
      showHeading();
      flash(`could not ${action} the job: ${error.message}`);
    });
    refresh();
  }

  const load = () =>
    call("job", { id }).catch((error) => ([400, 404].includes(error.status) ? error : Promise.reject(error)));
  const refresh = watch(signal, load, (answer) => {
    if (answer instanceof Error) {
      open?.leaving.abort();
      render(root, h("h1", "No such job"), empty(message(answer.message)));
      return false;
    }
    if (answer.id !== id) {
      go(here({ id: answer.id }), { replace: true }); // It was asked for by its name.
      return false;
    }
    if (job && job.state !== answer.state) flash();
    job = answer;
    document.title = plain(`${job.name} · ${job.state} · Fleet`);
    showHeading();
    showPanel();
    return job.finished_at ? false : 1000;
  });
  onMove(signal, showPanel);
  signal.addEventListener("abort", () => {
    flash();
    document.querySelector("dialog").close();
  });
}

function heading(job, asked, take) {
  // Pause and Resume each keep a place of their own, so a second click cannot undo the first.
  const button = (kind, action, text, isOff) =>
    h(kind, { "aria-disabled": isOff && "true", onclick: () => isOff || take(action) }, text);
  const isEnding = job.ending || asked === "cancel";
  const isHeld = asked ? asked === "pause" : job.pausing;
  const pending = job.ending ? "ending…" : job.pausing && job.state !== "paused" && "pausing…";
  const told = !job.reason || job.error || job.warnings.some((warning) => warning.startsWith(job.reason));
  return [
    h(
      "div.title",
      h("h1", job.name),
      badge(job.state),
      h("span.muted", !job.finished_at && (asked ? `asked to ${asked}…` : pending)),
      !job.finished_at &&
        job.may_steer &&
        h(
          "div.actions",
          button("button", "pause", "Pause", isHeld || isEnding),
          button("button", "resume", "Resume", !isHeld || isEnding),
          button("button.danger", "cancel", "Cancel", false),
        ),
    ),
    facts([
      ["Id", h("span.mono", job.id)],
      job.trial && ["Trial of", jobLink(job.trial.sweep)],
      job.rerun_of && ["Rerun of", jobLink(job.rerun_of)],
      job.owner && ["Owner", job.owner],
      ["Submitted", clock(job.submitted_at)],
      ["Time", lasted(job.submitted_at, job.finished_at)],
      [job.is_sweep ? "Workers a trial" : "Workers", workers(job)],
      ["Project", job.project],
      ["Pool", job.pool],
      ["Priority", job.priority],
      job.failures > 0 && ["Failures", job.failures],
      job.commit && ["Commit", commit(job.commit)],
      Object.keys(job.tags).length > 0 && ["Tags", tags(job.tags)],
    ]),
    !told && h(`p.callout.${job.state === "queued" ? "warn" : "idle"}`, message(job.reason, job.names)),
    job.warnings.map((warning) => h("p.callout.warn", message(warning))),
    job.error && rootCause(job.error),
  ];
}

function rootCause({ rank, node, type, message: text, traceback, exit_code: code }) {
  const who = [rank !== null && `rank ${rank}`, node && `on ${node}`, code && `(exit code ${code})`].filter(Boolean);
  return h(
    "section.callout.bad.cause",
    h("h2", ["Root cause", who.join(" ")].filter(Boolean).join(": ")),
    h("p.message", h("strong", type), ": ", message(text)),
    Boolean(traceback) && h("details", { open: !param("tab") }, h("summary", "Traceback"), block(traceback)),
  );
}

/** `begin` is called once the user has agreed to whatever needs that. */
async function act(job, action, begin) {
  const { stopped } = await call("stopped");
  const warnings = [
    action === "cancel" &&
      `It stops for good${job.is_sweep ? ", with all of its trials" : ""}. Its checkpoints, logs and metrics stay.`,
    stopped && "This starts the local fleet, and its other unfinished jobs go on too.",
  ].filter(Boolean);
  if (warnings.length && !(await confirmed(action, job, warnings))) return;
  begin();
  await call(`actions/${action}`, { id: job.id, start: stopped }, "POST");
}

function confirmed(action, job, warnings) {
  const dialog = document.querySelector("dialog");
  const verb = action[0].toUpperCase() + action.slice(1);
  dialog.replaceChildren(
    h("h2", { id: "question" }, `${verb} ${job.name}?`),
    ...warnings.map((warning) => h("p", warning)),
    h(
      "div.actions",
      h("button", { autofocus: true, onclick: () => dialog.close() }, "Leave it"),
      h(
        action === "cancel" ? "button.primary.danger" : "button.primary",
        { onclick: () => dialog.close("yes") },
        `${verb} the job`,
      ),
    ),
  );
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
