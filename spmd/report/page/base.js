// The plan's data, and what the other scripts share. Text reaches the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("data").textContent);
const { texts, rows, slots, collectives } = plan;
const { spans } = plan.timeline;
const NONE = -1;

const range = (start, stop) => Array.from({ length: Math.max(0, stop - start) }, (_, i) => start + i);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const escaped = (text) => text.replace(/[^\w\s]/g, "\\$&");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const makers = new Int32Array(slots.name.length).fill(NONE);
const readers = slots.name.map(() => []);
rows.writes.forEach((writes, row) => writes.forEach((slot) => (makers[slot] = row)));
rows.reads.forEach((reads, row) => new Set(reads).forEach((slot) => readers[slot].push(row)));
const results = new Map(plan.results);

const nameOf = (slot) => texts[slots.name[slot]];
const layoutOf = (slot) => plan.layouts[slots.layout[slot]];
const layoutText = (slot) => `[${layoutOf(slot).text}]`;
const titleOf = (row) => texts[rows.title[row]];
const sourceOf = (row) => texts[rows.source[row]];
const isCollective = (row) => rows.collective[row] !== NONE;

function shortName(slot) {
  const [, gradients, name] = nameOf(slot).match(/^((?:gradient of )*)(.*)$/s);
  return gradients + (plan.prefix && name.startsWith(`${plan.prefix}.`) ? name.slice(plan.prefix.length + 1) : name);
}

function original(slot) {
  while (makers[slot] !== NONE && rows.isMove[makers[slot]]) slot = rows.reads[makers[slot]][0];
  return slot;
}

function copies(slot) {
  return [slot, ...readers[slot].filter((row) => rows.isMove[row]).flatMap((row) => copies(rows.writes[row][0]))];
}

function sizeText(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function timeText(nanoseconds) {
  if (nanoseconds >= 1e9) return `${(nanoseconds / 1e9).toFixed(2)} s`;
  return nanoseconds >= 1e6 ? `${(nanoseconds / 1e6).toFixed(1)} ms` : `${(nanoseconds / 1e3).toFixed(1)} µs`;
}

// `spec` is a tag and its classes, like "p.note". Children may be nested, or false to be left out.
function make(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const button = (spec, onclick, ...children) => Object.assign(make(`button${spec}`, children), { onclick });
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// What is picked: nothing, { slot }, { collective } or { moment }, perhaps with a `span` of the timeline, or that
// alone. Each part of the page listens.
const selection = { now: {}, earlier: [], listeners: [] };

function pick(what, { reveal = true, remember = true } = {}) {
  if (remember) selection.earlier.push(selection.now);
  selection.now = what;
  selection.listeners.forEach((listener) => listener(reveal));
}

function pickRow(row, { span, ...options } = {}) {
  pick(isCollective(row) ? { collective: rows.collective[row], span } : { slot: rows.writes[row][0], span }, options);
}

function pickedRow() {
  const { slot, collective, moment } = selection.now;
  if (slot !== undefined) return makers[slot] === NONE ? (readers[slot][0] ?? NONE) : makers[slot];
  return moment ?? collectives.row[collective] ?? NONE;
}
