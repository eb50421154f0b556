// The tables of running, waiting and submitted jobs.

import { bar, h, heading } from "./dom.js";
import { NOTHING, clock, duration, lines, number, score, size } from "./words.js";

const MOST_ROWS = 200;

export function runningPanel(view) {
  const jobs = view.running.filter((job) => view.showsJob(job));
  jobs.sort((a, b) => b.n_gpus - a.n_gpus || b.seconds - a.seconds);
  const remark =
    jobs.length > MOST_ROWS ? `the largest ${MOST_ROWS} of ${number(jobs.length)}` : jobs.length || "";
  const columns = {
    "Held for": ["short", (job) => duration(job.seconds)],
    "Ends by": ["time", (job) => (job.deadline == null ? NOTHING : clock(job.deadline, view.time))],
    Progress: ["progress", (job) => (job.idle_seconds == null ? progressOf(job) : idlenessOf(job, view.time))],
    "Latest metrics": ["rest", metricsOf],
  };
  return [heading("Running", remark), table(view, jobs.slice(0, MOST_ROWS), columns, "Nothing is reserved.")];
}

export function waitingPanel(view) {
  const jobs = view.pending.filter((job) => view.showsJob(job));
  const all = number(view.n_waiting);
  const scope = view.n_waiting > view.pending.length ? `the first ${view.pending.length} of ${all}` : all;
  const remark = view.isFiltered ? `${jobs.length} among ${scope}` : `${scope}, in order of turn`;
  const columns = {
    Waited: ["short", (job) => duration(job.seconds)],
    "Expected start": ["time", (job) => startOf(job, view.time)],
    Why: [
      "rest",
      (job) => h("span.why", { "data-tip": job.reason }, job.reason.replace(/^asked for [\d.]+ GPUs?; /, "")),
    ],
  };
  return [heading("Waiting", view.n_waiting ? remark : ""), table(view, jobs, columns, "Nobody waits.")];
}

export function submittedPanel(view) {
  const jobs = view.jobs.filter((job) => view.showsJob(job, [job.state]));
  const counts = Object.entries(view.job_counts).filter(([, count]) => count);
  const total = counts.reduce((sum, [, count]) => sum + count, 0);
  const remark = [
    counts.map(([state, count]) => `${number(count)} ${state}`).join(", "),
    total > view.jobs.length && `the first ${view.jobs.length} of ${number(total)}`,
    jobs.length && "point at a history to see more of it",
  ];
  const columns = {
    State: ["short", (job) => h("span.tag.state", { class: job.state }, job.state)],
    Runs: ["name", (job) => h("span", { "data-tip": job.what }, job.what)],
    Submitted: ["date", (job) => clock(job.submitted, view.time)],
    Restarts: ["count", (job) => h(job.restarts ? "span.tag.warning" : "span.faint", {}, job.restarts)],
    History: ["rest", (job) => historyOf(job, view.time)],
  };
  return [
    heading("Submitted jobs", remark.filter(Boolean).join(" · ")),
    table(view, jobs, columns, "No job has been submitted."),
  ];
}

// Each column is its class, and what makes its cell.
function table(view, jobs, ownColumns, whenEmpty) {
  if (!jobs.length) return h("p.empty", {}, view.isFiltered ? "None matches the filter." : whenEmpty);
  const columns = Object.entries({
    Job: ["job", nameOf],
    Id: ["id", (job) => job.id],
    User: ["name", (job) => h("span", { "data-tip": job.user }, job.user)],
    Team: ["team", (job) => h("span", { "data-tip": job.team }, job.team)],
    Size: [
      "short",
      (job) => h("span", { "data-tip": lines(size(job), job.workers?.slice(0, 16)) }, size(job)),
    ],
    ...ownColumns,
  });
  const row = (job) =>
    h(
      "tr",
      { style: `--colour:${view.colour(job)}` },
      columns.map(([, [kind, cell]]) => h("td", { class: kind }, cell(job))),
    );
  const titles = h(
    "tr",
    {},
    columns.map(([title, [kind]]) => h("th", { class: kind }, title)),
  );
  return h(".scroll", {}, h("table", {}, h("thead", {}, titles), h("tbody", {}, jobs.map(row))));
}

function nameOf(job) {
  const tags = [
    job.priority && `priority ${job.priority}`,
    job.preemptible && "preemptible",
    job.elastic && `elastic ${job.elastic.join("–")}`,
    job.resizing_to && `going to ${job.resizing_to}`,
  ].filter(Boolean);
  const name = h(
    job.name == null ? "span.faint" : "b",
    { "data-tip": lines(job.name, tags) },
    job.name ?? "unnamed",
  );
  return h(
    ".line",
    {},
    h("i.dot"),
    name,
    tags.map((tag) => h("span.tag", {}, tag)),
  );
}

function progressOf({ state, progress }) {
  if (state !== "reserved") return h("span.tag.warning", {}, state);
  if (!progress) return h("span.faint", {}, NOTHING);
  const { phase, done, total, unit, seconds_left: left } = progress;
  if (!done) return h("span.faint", {}, phase);
  const rest = left == null || done >= total ? phase : `${duration(left)} left`;
  const steps = h(
    "span",
    {},
    `${number(done)} of ${number(total)} ${unit}`,
    h("span.faint", {}, ` · ${rest}`),
  );
  return h(".line", {}, bar(done / total), steps);
}

function idlenessOf({ idle_seconds: seconds, reclaimable_from: from }, now) {
  const warned = from != null && (from > now ? `reclaimable from ${clock(from, now)}` : "ends if anybody waits");
  return h(".line", {}, h("span.tag.warning", {}, `idle for ${duration(seconds)}`), h("span.faint", {}, warned));
}

function metricsOf({ progress, reason }) {
  if (reason) return h("span.why.stalled", { "data-tip": reason }, `No progress: ${reason}`);
  const scores = Object.entries(progress?.metrics ?? {}).reverse(); // The last is the one that counts.
  const tip = lines(scores.map(([name, value]) => `${name} ${score(value)}`));
  const shown = scores.map(([name, value]) =>
    h("span.score", {}, h("span.faint", {}, name), ` ${score(value)}`),
  );
  return h("span", { "data-tip": tip }, shown);
}

// The last event, and why a queued job waits. The earlier events are in the tip.
function historyOf({ state, reason, history }, now) {
  const tip = lines([...history].reverse().map(({ time, event }) => `${clock(time, now, true)} ${event}`));
  const { time, event } = history.at(-1);
  const why = state === "queued" && reason && h("span.faint", {}, ` · ${reason}`);
  return h("span.why", { "data-tip": tip }, h("span.faint", {}, clock(time, now)), ` ${event}`, why);
}

function startOf({ expected_start: start }, now) {
  if (start != null) return [clock(start, now), h("span.faint", {}, ` in ${duration(start - now)}`)];
  const tip =
    "A job in its way has no time limit, too few workers are in service, or it is far back in the queue.";
  return h("span.faint", { "data-tip": tip }, "unknown");
}
