// Which rank holds which block of a tensor.

const [MOST_COLUMNS, MOST_LINES, MOST_RANKS, MOST_RUNS] = [4, 8, 2, 3];
const rankOf = (mesh, position) => mesh.ranks?.[position] ?? position;
const meshSize = (mesh) => mesh.shape.reduce((a, b) => a * b, 1);
let chosenRank = rankOf(plan.meshes[0], 0);

// `sides` are pairs of a caption and a slot. One field picks the rank that all of them point out.
function blocksOf(sides) {
  const pictures = make("div");
  const draw = () =>
    fill(
      pictures,
      sides.map(([caption, slot]) => pictureOf(caption, slot)),
    );
  const field = Object.assign(make("input"), { id: "rank", type: "number", min: 0, value: chosenRank });
  field.oninput = () => {
    chosenRank = field.valueAsNumber;
    draw();
  };
  draw();
  return [make("h3", "Which rank holds which block"), make("label", "Point out rank ", field), pictures];
}

function coordsOf(mesh, rank) {
  const position = mesh.ranks ? mesh.ranks.indexOf(rank) : rank;
  if (!Number.isInteger(position) || position < 0 || position >= meshSize(mesh)) return null;
  return unravel(mesh, mesh.names, position);
}

const axisSize = (mesh, axis) => mesh.shape[mesh.names.indexOf(axis)];
const ravel = (mesh, axes, coords) => axes.reduce((index, axis) => index * axisSize(mesh, axis) + coords.get(axis), 0);

function unravel(mesh, axes, index) {
  const coords = new Map();
  for (const axis of axes.toReversed()) {
    coords.set(axis, index % axisSize(mesh, axis));
    index = Math.floor(index / axisSize(mesh, axis));
  }
  return coords;
}

// A dim as its runs of consecutive indices, in order. Each run belongs to one position along the dim's axes.
function dimOf(numbers, mesh, index) {
  const factors = numbers.map((number) => plan.factors[number]);
  const product = (own, size) => own.reduce((total, factor) => total * size(factor), 1);
  const last = Math.max(
    0,
    factors.findLastIndex(({ axes }) => axes.length),
  );
  const [outer, inner] = [factors.slice(0, last), product(factors.slice(last + 1), ({ size }) => size)];
  const { size, axes, spans } = factors[last];
  const spanOf = (factor, coords) => factor.spans[ravel(mesh, factor.axes, coords)];

  function run(number) {
    const [start, stop] = spans[number % spans.length];
    const coords = unravel(mesh, axes, number % spans.length);
    const base = Math.floor(number / spans.length);
    let rest = base;
    for (const factor of outer.toReversed()) {
      const digit = rest % factor.size;
      const holder = factor.spans.findIndex(([from, to]) => from <= digit && digit < to);
      unravel(mesh, factor.axes, holder).forEach((value, axis) => coords.set(axis, value));
      rest = Math.floor(rest / factor.size);
    }
    return { coords, isEmpty: start >= stop, text: `${(base * size + start) * inner}:${(base * size + stop) * inner}` };
  }

  // The numbers of the first few runs that a rank holds.
  function runsAt(coords) {
    const next = (bases, factor) => {
      const [start, stop] = spanOf(factor, coords);
      const digits = range(start, Math.min(stop, start + MOST_RUNS + 1));
      return bases.flatMap((base) => digits.map((digit) => base * factor.size + digit)).slice(0, MOST_RUNS + 1);
    };
    return outer.reduce(next, [0]).map((base) => base * spans.length + ravel(mesh, axes, coords));
  }

  const lengthAt = (coords) => product(factors, (factor) => spanOf(factor, coords)[1] - spanOf(factor, coords)[0]);
  const count = product(outer, (factor) => factor.size) * spans.length;
  return { index, axes: factors.flatMap((factor) => factor.axes), count, run, runsAt, lengthAt };
}

function pictureOf(caption, slot) {
  const layout = layoutOf(slot);
  const mesh = plan.meshes[layout.mesh];
  const dims = layout.dims.map((numbers, index) => dimOf(numbers, mesh, index));
  const coords = coordsOf(mesh, chosenRank);
  const split = dims.filter(({ axes }) => axes.length);
  const drawn = [...split, ...dims.filter((dim) => !split.includes(dim))].slice(0, 2).sort((a, b) => a.index - b.index);
  const copied = mesh.names.filter(
    (axis) =>
      axisSize(mesh, axis) > 1 && !layout.partial.includes(axis) && !split.some(({ axes }) => axes.includes(axis)),
  );
  const notes = [
    layout.mesh > 0 && `It lives on ${mesh.text}.`,
    layout.partial.length > 0 &&
      `The ranks along ${layout.partial.join("+")} each hold one part of a ${layout.reduction}.`,
    copied.length > 0 && `The ranks along ${copied.join("+")} hold copies.`,
    split.slice(2).map(({ index, axes }) => `Dim ${index} is split too, over ${axes.join("+")}.`),
  ];
  return [
    make("p", make("b", `${caption} `), make("code", layoutText(slot))),
    make("p.holding", holdingText(dims, coords, slots.itemsize[slot])),
    make("p.note", notes.flat().filter(Boolean).join(" ")),
    split.length > 0 && make("div.blocks", gridOf(mesh, drawn, coords)),
  ];
}

function holdingText(dims, coords, itemsize) {
  if (!coords) return `Rank ${Number.isNaN(chosenRank) ? "?" : chosenRank} holds none of it.`;
  const bytes = dims.reduce((total, dim) => total * dim.lengthAt(coords), itemsize);
  if (!bytes) return `Rank ${chosenRank} holds an empty block.`;
  const indices = dims.map((dim) => {
    const runs = dim.runsAt(coords).map((number, i) => (i < MOST_RUNS ? dim.run(number).text : "..."));
    return dim.axes.length ? runs.join("+") : ":";
  });
  return [`Rank ${chosenRank} holds `, make("code", `[${indices.join(", ")}]`), `, ${sizeText(bytes)}.`];
}

// Of many runs, the first ones and the chosen rank's are shown. null stands for the others.
function runsShown(dim, coords, most) {
  if (!dim) return [{ coords: new Map(), text: "" }];
  const own = coords ? dim.runsAt(coords).slice(0, 1) : [];
  const first = range(0, dim.count <= most ? dim.count : most - 1);
  const numbers = [...new Set([...first, ...own])].sort((a, b) => a - b);
  return numbers
    .flatMap((number, i) => (number + 1 < (numbers[i + 1] ?? dim.count) ? [dim.run(number), null] : [dim.run(number)]))
    .filter((run) => !run?.isEmpty);
}

function gridOf(mesh, [down, across], coords) {
  const [lines, columns] = [runsShown(down, coords, MOST_LINES), runsShown(across, coords, MOST_COLUMNS)];
  const corner = `${across ? `dim ${across.index} →\n` : ""}dim ${down.index} ↓`;
  const cell = (line, column) =>
    line && column ? cellOf(mesh, new Map([...line.coords, ...column.coords]), coords) : make("td");
  return make(
    "table",
    make(
      "tr",
      make("th", corner),
      columns.map((run) => make("th", run ? run.text : "…")),
    ),
    lines.map((line) =>
      make(
        "tr",
        make("th", line ? line.text : "⋮"),
        columns.map((column) => cell(line, column)),
      ),
    ),
  );
}

function cellOf(mesh, fixed, chosen) {
  const free = mesh.names.filter((axis) => !fixed.has(axis));
  const count = free.reduce((total, axis) => total * axisSize(mesh, axis), 1);
  const holder = (index) => rankOf(mesh, ravel(mesh, mesh.names, new Map([...fixed, ...unravel(mesh, free, index)])));
  const named = (most) => range(0, Math.min(count, most)).map(holder).join(", ") + (count > most ? ", …" : "");
  const isOwn = Boolean(chosen) && [...fixed].every(([axis, value]) => chosen.get(axis) === value);
  const cell = make(
    isOwn ? "td.held.own" : "td.held",
    count > MOST_RANKS ? `${isOwn ? chosenRank : holder(0)}, …` : named(count),
  );
  cell.title = `${counted(count, "rank")}: ${named(16)}`;
  cell.style.background = `hsl(${(210 + holder(0) * 137.5) % 360} 60% 85%)`;
  return cell;
}
