// The side panel: the costliest collectives, or else whatever is picked.

const MOST_LISTED = 8;
const MOST_BUFFERS = 15;

function drawDetails() {
  const { slot, collective, moment, shift, span } = selection.now;
  const body =
    slot !== undefined
      ? aboutTensor(slot)
      : collective !== undefined
        ? aboutCollective(collective)
        : moment !== undefined
          ? aboutMoment(moment, shift)
          : span !== undefined && aboutSpan(span);
  const back = button("", () => pick(selection.earlier.pop(), { remember: false }), "← Back");
  const ways = make(
    "div",
    back,
    " ",
    button("", () => pick({}), "Overview"),
  );
  const [panel, focused] = [byId("details"), document.activeElement];
  const hadFocus = panel.contains(focused);
  fill(panel, body ? [ways, body] : overview()).scrollTop = 0;
  const same = [...ways.children].find((way) => way.isConnected && way.textContent === focused.textContent);
  if (hadFocus) (same ?? Object.assign(panel.querySelector("h2"), { tabIndex: -1 })).focus();
}

const part = (heading, ...body) => body.flat(Infinity).some(Boolean) && [make("h3", heading), body];
const tensorLink = (slot, name = shortName(slot)) => button(".link.mono", () => pick({ slot }), name);
const rowLink = (row) => button(".link", () => pickRow(row), titleOf(row));
const placed = (row) => [
  rowLink(row),
  sourceOf(row) && ` at ${sourceOf(row)}`,
  rows.backward[row] > 0 && " (backward)",
];
const asLayout = (slot) => [
  " as ",
  make("code", layoutText(slot)),
  layoutOf(slot).mesh > 0 && ` on ${plan.meshes[layoutOf(slot).mesh].text}`,
];
const sentences = (numbers) => [...new Set(numbers)].map((number) => make("p", texts[number]));

function listOf(items, draw) {
  const more = items.length > MOST_LISTED && make("li.note", `and ${items.length - MOST_LISTED} more`);
  return (
    items.length > 0 &&
    make(
      "ul",
      items.slice(0, MOST_LISTED).map((item) => make("li", draw(item))),
      more,
    )
  );
}

function ranking(heads, lines) {
  const line = (tag, cells) =>
    make(
      "tr",
      cells.map((cell, i) => make(i ? `${tag}.number` : tag, cell)),
    );
  return make(
    "table.ranking",
    line("th", heads),
    lines.map((cells) => line("td", cells)),
  );
}

function overview() {
  const lines = plan.costliest.map(([number, source, times, bytes, seconds]) => {
    const row = collectives.row[number];
    const origin = rows.backward[row] ? `${source}, backward` : source;
    const notes = [shortName(rows.reads[row][0]), origin].map((note) => make("div.note", note));
    return [[rowLink(row), notes], times, sizeText(bytes), timeText(seconds * 1e9)];
  });
  return [
    make("h2", "Costliest collectives"),
    make("p.note", "Pick one to see why it is there, or pick anything in the charts or the graph."),
    lines.length ? ranking(["", "times", "received", "time"], lines) : make("p", "This plan has none."),
    part(
      "How to read a layout",
      make(
        "p.note",
        "A layout has one entry for each dim. ",
        make("code", "_"),
        " is whole, and a mesh axis splits the dim. ",
        make("code", "(3)(64:tp)"),
        " is three parts of 64, each split over tp. ",
        make("code", "/sum:tp"),
        " is partial: the ranks along tp hold parts that add up to the value.",
      ),
    ),
  ];
}

function lineOf(row) {
  const [source, code] = [sourceOf(row), texts[rows.code[row]]];
  const where = make("p", source, rows.backward[row] ? ", in the backward pass" : "");
  return source && part("Line", where, code && make("pre.mono", code));
}

function madeOf(slot) {
  return make("p", "by ", makers[slot] === NONE ? "the caller" : placed(makers[slot]), asLayout(slot));
}

function needsOf(own) {
  const uses = own.flatMap((slot) => [
    ...readers[slot].filter((row) => !rows.isMove[row]).map((row) => ["by ", placed(row), asLayout(slot)]),
    ...(results.has(slot) ? [[`by the result ${results.get(slot)}`, asLayout(slot)]] : []),
  ]);
  return listOf(uses, (use) => use);
}

function aboutCollective(number) {
  const row = collectives.row[number];
  const [[source], [target]] = [rows.reads[row], rows.writes[row]];
  const often = rows.rounds[row] > 1 ? `, ${rows.rounds[row]} times a step` : "";
  const cost = `${sizeText(collectives.bytes[number])} in ${timeText(rows.time[row])}, ${texts[collectives.lane[number]]}`;
  return [
    make("h2.traffic", `Collective ${number}: ${titleOf(row)}`),
    make("p", tensorLink(source), " ", make("code", texts[slots.type[source]])),
    make("p", `A rank receives ${cost}${often}.`),
    make("p.note", texts[collectives.bucket[number]]),
    part("Why", Object.assign(make("p", texts[collectives.why[number]]), { id: "reason" })),
    part("Given layouts that led here", sentences(collectives.given[number])),
    lineOf(row),
    part("Made", madeOf(original(source))),
    part("Needed", needsOf(copies(target))),
    blocksOf([
      ["Before", source],
      ["After", target],
    ]),
  ];
}

function aboutTensor(picked) {
  const slot = original(picked);
  const [own, maker] = [copies(slot), makers[slot]];
  const others = maker === NONE ? [] : rows.writes[maker].filter((other) => other !== slot);
  const described = (other) => [tensorLink(other), " ", make("code", layoutText(other))];
  return [
    make("h2.mono", nameOf(slot)),
    make("p", make("code", texts[slots.type[slot]])),
    blocksOf([["Layout", picked]]),
    part("Given layouts that led here", sentences(own.flatMap((copy) => slots.given[copy]))),
    maker !== NONE && lineOf(maker),
    part("Made", madeOf(slot), maker !== NONE && make("p.note", `The op takes ${timeText(rows.time[maker])}.`)),
    maker !== NONE && part("From", listOf(rows.reads[maker], described)),
    part("Made with", listOf(others, described)),
    part(
      "Moved",
      listOf(own.slice(1), (copy) => ["by ", placed(makers[copy]), " to ", make("code", layoutText(copy))]),
    ),
    part("Needed", needsOf(own)),
  ];
}

function aboutSpan(span) {
  const [name, lane] = [texts[spans.name[span]], plan.timeline.lanes[spans.lane[span]]];
  const own = range(spans.row[span], spans.stop[span]);
  const longest = own.toSorted((a, b) => rows.time[b] - rows.time[a]).slice(0, MOST_LISTED);
  return [
    make("h2", own.length ? `Micro-batch ${name}` : name),
    make("p", `On ${lane}, it starts at ${timeText(spans.start[span])} and takes ${timeText(spans.time[span])}.`),
    part(
      "Its longest steps",
      listOf(longest, (row) => [placed(row), make("div.note", shortName(rows.writes[row][0]))]),
    ),
  ];
}

// Arrays that differ only in their numbers, such as the same one of each layer, are counted together.
function aboutMoment(row, shift) {
  const { slot, kind, bytes, first, last, arrays } = plan.memory.buffers;
  const groups = new Map();
  slot.forEach((own, i) => {
    const count = (first[i] <= row && row <= last[i] ? arrays[i] : 0) + (shift && shift * scanOf(row).signs[i]);
    if (!count) return;
    const size = Math.round(bytes[i] / arrays[i]);
    const key = `${shortName(own).replace(/(?<=\.)\d+|~\d+/g, "")} ${sourceOf(makers[own])} ${kind[i]} ${size}`;
    const group = groups.get(key) ?? groups.set(key, { slot: own, kind: kind[i], count: 0, bytes: 0 }).get(key);
    group.count += count;
    group.bytes += (count * bytes[i]) / arrays[i];
  });
  const ranked = [...groups.values()].sort((a, b) => b.bytes - a.bytes);
  const line = (name, own) => [name, Math.round(sum(own.map((x) => x.count))), sizeText(sum(own.map((x) => x.bytes)))];
  const lines = ranked.slice(0, MOST_BUFFERS).map((group) => {
    const notes = [group.kind, texts[slots.type[group.slot]], sourceOf(makers[group.slot])];
    const name = shortName(group.slot).replace(/(?<=\.)\d+(?=[.:])/, (layer) => (group.count > 1 ? "*" : layer));
    return line([tensorLink(group.slot, name), make("div.note", notes.filter(Boolean).join(", "))], [group]);
  });
  if (ranked.length > MOST_BUFFERS) lines.push(line("all others", ranked.slice(MOST_BUFFERS)));
  const isPeak = row === plan.memory.peak && !shift;
  return [
    make("h2", `${sizeText(sum(ranked.map((group) => group.bytes)))} held${isPeak ? " at the peak" : ""}`),
    row < rows.title.length && make("p", "during ", placed(row)),
    part("The largest arrays", ranking(["", "like it", "together"], lines)),
  ];
}
