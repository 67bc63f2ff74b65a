// The side panel: the costliest collectives, or else whatever is picked.

const MOST_LISTED = 8;
const MOST_BUFFERS = 15;

function drawDetails() {
  const { slot, collective, moment } = selection.now;
  const body =
    slot !== undefined
      ? aboutTensor(slot)
      : collective !== undefined
        ? aboutCollective(collective)
        : moment !== undefined
          ? aboutMoment(moment)
          : null;
  const back = button("", () => pick(selection.earlier.pop(), { remember: false }), "← Back");
  const ways = make(
    "div",
    back,
    " ",
    button("", () => pick({}), "Overview"),
  );
  fill(byId("details"), body ? [ways, body] : overview()).scrollTop = 0;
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
    return [[rowLink(row), make("div.note", origin)], times, sizeText(bytes), timeText(seconds * 1e9)];
  });
  return [
    make("h2", "Costliest collectives"),
    make("p.note", "Pick one to see why it is there, or pick anything in the charts or the graph."),
    lines.length ? ranking(["", "times", "received", "time"], lines) : make("p", "This plan has none."),
    plan.stages.length > 0 &&
      part(
        "Stages",
        make("p", plan.stages[0]),
        make(
          "pre.mono.wide",
          plan.stages
            .slice(1)
            .map((line) => line.slice(2))
            .join("\n"),
        ),
      ),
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

// Arrays that differ only in their numbers, such as the same one of each layer, are counted together.
function aboutMoment(row) {
  const { slot, bytes, first, last } = plan.memory.buffers;
  const groups = new Map();
  slot.forEach((own, i) => {
    if (first[i] > row || last[i] < row) return;
    const key = `${shortName(own).replace(/(?<=[.#])\d+/g, "*")} ${sourceOf(makers[own]) ?? ""} ${bytes[i]}`;
    const group = groups.get(key) ?? groups.set(key, { slot: own, count: 0, bytes: 0 }).get(key);
    group.count += 1;
    group.bytes += bytes[i];
  });
  const ranked = [...groups.values()].sort((a, b) => b.bytes - a.bytes);
  const lines = ranked
    .slice(0, MOST_BUFFERS)
    .map((group) => [
      [tensorLink(group.slot), make("div.note", texts[slots.type[group.slot]], " ", sourceOf(makers[group.slot]))],
      group.count,
      sizeText(group.bytes),
    ]);
  return [
    make(
      "h2",
      `${sizeText(sum(ranked.map((group) => group.bytes)))} held${row === plan.memory.peak ? " at the peak" : ""}`,
    ),
    row < rows.title.length && make("p", "during ", placed(row)),
    part("The largest arrays", ranking(["", "like it", "together"], lines)),
  ];
}
