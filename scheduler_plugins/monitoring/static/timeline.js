// Who held each GPU when. A canvas, since there may be ten thousand bars.

import { h, show } from "./dom.js";
import { byHost } from "./gpus.js";
import { clock, duration, lines, titleOf } from "./words.js";

const GUTTER = 104; // For the hosts' names.
const FUTURE = 0.15; // Of the width.
const TICK_SECONDS = [10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
const FONT = getComputedStyle(document.querySelector("main")).fontFamily;

let drawn = []; // Each bar's box and tip.

export function drawTimeline(canvas, axis, view, seconds) {
  const rows = layOut(view);
  const width = canvas.parentElement.clientWidth;
  const scale = scaleOf(view, seconds, width);
  const pen = penFor(canvas, width, rows.height);
  show(
    axis,
    scale.ticks.map((time) => tickLabel(time, scale, view)),
    label(".now", scale.x(view.time), "now"),
  );
  drawBackground(pen, rows, scale, view);
  drawn = [];
  const lanes = new Map();
  for (const span of [...view.timeline.spans].sort((a, b) => a.start - b.start)) {
    const boxes = boxesOf(span, rows, lanes);
    if ((span.end ?? view.time) > scale.start) drawSpan(pen, span, boxes, scale, view, rows);
  }
  pen.fillStyle = "#1c2230";
  pen.fillRect(Math.round(scale.x(view.time)), 0, 1, rows.height);
}

export function tipAt(x, y) {
  return drawn.findLast((box) => x >= box.left && x <= box.right && y >= box.top && y <= box.bottom)?.tip();
}

// Gives each lane that the filter lets through its place.
function layOut(view) {
  const others = view.timeline.other_lanes.map(({ host, is_gpu }) => ({
    host: is_gpu ? host : `${host} CPU`,
  }));
  const all = [...view.gpus, ...others].map((lane, number) => ({ ...lane, number }));
  const hostsOf = (span) => span.lanes.map((lane) => all[lane].host);
  const wanted = new Set(
    view.timeline.spans.filter((span) => view.showsJob(span, hostsOf(span))).flatMap((span) => span.lanes),
  );
  const lanes = all.filter(
    (lane) => !view.isFiltered || wanted.has(lane.number) || (lane.shares && view.showsGpu(lane)),
  );
  const step = Math.max(2, Math.min(22, Math.floor(220 / lanes.length)));
  const tops = new Map();
  let top = 0;
  const hosts = byHost(lanes).map(([name, own]) => {
    own.forEach((lane, index) => tops.set(lane.number, top + index * step));
    const host = { name, top, height: own.length * step };
    top += host.height + (step > 3 ? 6 : 2);
    return host;
  });
  return { tops, step, hosts, hostsOf, height: Math.max(top, 1) };
}

function scaleOf(view, seconds, width) {
  const earliest = Math.max(
    view.timeline.since,
    Math.min(view.time, ...view.timeline.spans.map((span) => span.start)),
  );
  const past = seconds || Math.max(60, 1.03 * (view.time - earliest));
  const start = view.time - past;
  const end = start + past / (1 - FUTURE);
  const x = (time) =>
    GUTTER + ((width - GUTTER) * (Math.min(end, Math.max(start, time)) - start)) / (end - start);
  const least = ((end - start) * 90) / Math.max(90, width - GUTTER);
  const step = TICK_SECONDS.find((tick) => tick >= least) ?? 86400 * Math.ceil(least / 86400);
  const zone = 60 * new Date().getTimezoneOffset();
  const ticks = [];
  for (let time = Math.ceil((start - zone) / step) * step + zone; time < end; time += step) ticks.push(time);
  return { start, x, ticks, step, width };
}

function penFor(canvas, width, height) {
  const density = Math.min(devicePixelRatio, 16384 / height); // Browsers draw nothing on a taller canvas.
  Object.assign(canvas, { width: width * density, height: height * density });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(density, density);
  pen.textBaseline = "middle";
  return pen;
}

function tickLabel(time, scale, view) {
  const x = scale.x(time);
  const fits = Math.abs(x - scale.x(view.time)) > 44 && x < scale.width - 28;
  return fits && label("", x, clock(time, view.time, scale.step < 60));
}

function label(kind, x, text) {
  return h(`small${kind}`, { style: `left:${x.toFixed(1)}px` }, text);
}

function drawBackground(pen, rows, scale, view) {
  const known = scale.x(view.timeline.since);
  let written = -Infinity;
  pen.font = `12px ${FONT}`;
  for (const { name, top, height } of rows.hosts) {
    pen.fillStyle = "#f3f4f7";
    pen.fillRect(known, top, scale.width - known, height);
    const middle = Math.max(6, top + height / 2);
    if (middle - written >= 14) write(pen, name, "#1c2230", 0, (written = middle), GUTTER - 10);
  }
  pen.fillStyle = "#e1e4ea";
  for (const time of scale.ticks) pen.fillRect(Math.round(scale.x(time)), 0, 1, rows.height);
  if (known - GUTTER > 80) write(pen, "no record", "#667085", GUTTER + 8, 12, 80);
}

// Neighbouring lanes make one box. A fraction takes the first room that its lane has.
function boxesOf(span, rows, fractions) {
  const boxes = [];
  for (const lane of span.lanes
    .filter((lane) => rows.tops.has(lane))
    .sort((a, b) => rows.tops.get(a) - rows.tops.get(b))) {
    const top = rows.tops.get(lane) + rows.step * (span.share < 1 ? roomFor(span, lane, fractions) : 0);
    const bottom = top + rows.step * span.share;
    if (boxes.at(-1)?.bottom === top) boxes.at(-1).bottom = bottom;
    else boxes.push({ top, bottom });
  }
  return boxes;
}

function roomFor(span, lane, fractions) {
  const beside = (fractions.get(lane) ?? []).filter(({ end }) => end == null || end > span.start);
  let from = 0;
  for (const other of beside.sort((a, b) => a.from - b.from)) {
    if (other.from < from + span.share - 1e-9) from = Math.max(from, other.to);
  }
  from = Math.min(from, 1 - span.share);
  fractions.set(lane, [...beside, { from, to: from + span.share, end: span.end }]);
  return from;
}

function drawSpan(pen, span, boxes, scale, view, rows) {
  const deadline = !span.end && view.runningById.get(span.id)?.deadline;
  const left = scale.x(span.start);
  const right = Math.max(left + 1, scale.x(span.end ?? view.time) - (span.end ? 1 : 0));
  const limit = deadline ? scale.x(deadline) : right;
  const strength = view.showsJob(span, rows.hostsOf(span)) ? 1 : 0.15;
  pen.font = `600 11px ${FONT}`;
  for (const { top, bottom } of boxes) {
    const height = bottom - top - (bottom - top > 3 ? 1 : 0);
    pen.fillStyle = view.colour(span);
    pen.globalAlpha = 0.14 * strength;
    pen.fillRect(right, top, limit - right, height);
    pen.globalAlpha = 0.45 * strength;
    pen.fillRect(left, top, right - left, height);
    pen.globalAlpha = strength;
    pen.fillRect(left, top, Math.min(2, right - left), height);
    pen.fillStyle = "#1c2230";
    if (span.was_preempted && span.end) pen.fillRect(right - 3, top, 3, height);
    if (height >= 12 && right - left > 40)
      write(pen, titleOf(span), "#1c2230", left + 6, top + height / 2 + 0.5, right - left - 10);
    drawn.push({ left, right: Math.max(right, limit), top, bottom, tip: () => tipOf(span, view) });
  }
  pen.globalAlpha = 1;
}

function write(pen, text, colour, x, y, room) {
  const letters = [...text];
  const fitting = Math.floor((letters.length * room) / pen.measureText(text).width);
  pen.fillStyle = colour;
  pen.fillText(
    fitting < letters.length ? `${letters.slice(0, Math.max(0, fitting - 1)).join("")}…` : text,
    x,
    y,
    room,
  );
}

function tipOf(span, view) {
  const until = span.end ? clock(span.end, view.time, true) : "now";
  return lines(
    `${titleOf(span)} · ${span.user} · ${span.team}`,
    `${clock(span.start, view.time, true)} to ${until} (${duration((span.end ?? view.time) - span.start)})`,
    span.outcome && `${span.was_resized ? "Resized" : "Ended"}: ${span.outcome}`,
  );
}
