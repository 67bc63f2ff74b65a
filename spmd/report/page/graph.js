// The graph: sections that open into rows, with the flow of data drawn beside them.

const ROW_HEIGHT = 24;
const [MOST_CHIPS, MOST_UNGROUPED] = [2, 3];
const [TRACK_WIDTH, RAILS_WIDTH] = [11, 88];

function drawGraph() {
  const sections = plan.sections.map(sectionOf);
  fill(byId("graph"), sections.length ? grouped(sections) : make("p.note", "The plan has no steps."));
  if (sections.length === 1) sections[0].open(0);
  selection.listeners.push((reveal) => {
    const row = pickedRow();
    const index = plan.sections.findLastIndex(({ first }) => first <= row);
    const isShown = reveal && index !== NONE && selection.now.moment === undefined;
    if (isShown) sections[index].open(Math.floor((row - plan.sections[index].first) / plan.sections[index].length));
    for (const element of document.querySelectorAll(".row")) {
      element.classList.toggle("picked", Number(element.dataset.row) === row);
    }
    if (isShown) document.querySelector(".row.picked").scrollIntoView({ block: "nearest" });
  });
}

// Many sections in a row open from one: those of a stage's pass, or those of no layer, such as an optimizer's.
function grouped(sections) {
  const keyOf = ({ phase, loops, stage, chunk, label }, i) =>
    phase === "Update"
      ? phase
      : `${phase} ${loops} ${loops.length && stage !== null ? [stage, chunk] : label && `layer ${i}`}`;
  const groups = [];
  plan.sections.forEach((section, i) => {
    if (groups.at(-1)?.key !== keyOf(section, i)) groups.push({ key: keyOf(section, i), own: [], members: [] });
    groups.at(-1).own.push(section);
    groups.at(-1).members.push(sections[i].element);
  });
  return groups.map(({ own, members }) => {
    const [[head], last] = [own, own.at(-1)];
    if (groups.length === 1 || own.length <= (head.stage === null ? MOST_UNGROUPED : 1)) return members;
    const layers = [...new Set(own.flatMap((section) => section.layers))];
    const whole = {
      ...head,
      times: 1,
      scanned: 0,
      length: last.first + last.length * last.times - head.first,
      label: [...new Set([layers[0], layers.at(-1)])].join(" to "),
      stage: own.every(({ stage }) => stage === head.stage) ? head.stage : null,
    };
    return make("details", summaryOf(whole), members);
  });
}

// Its rows are made only when it is opened, and only for one of its layers.
function sectionOf(section) {
  const { first, length, times, layers } = section;
  const body = make("div");
  const chooser = Object.assign(make("select"), { ariaLabel: "Layer", onchange: () => open(chooser.selectedIndex) });
  const element = make(times > 1 || section.scanned ? "details.fold" : "details", summaryOf(section));
  if (times > 1)
    element.append(make("div.chooser.note", "Showing ", chooser, `, one of ${times} with the same ops and layouts`));
  element.append(body);
  let shown = NONE;

  function open(run) {
    if (shown === NONE)
      fill(
        chooser,
        range(0, times).map((i) => make("option", layers[i] ?? `repeat ${i + 1}`)),
      );
    if (run !== shown) fill(body, rowsOf(range(first + run * length, first + (run + 1) * length), layers[run]));
    shown = chooser.selectedIndex = run;
    element.open = true;
    (element.parentElement.closest("details") ?? element).open = true;
  }

  element.ontoggle = () => element.open && shown === NONE && open(0);
  return { element, open };
}

function summaryOf({ first, length, times, phase, label, loops, scanned, stage, chunk }) {
  const own = range(first, first + length);
  const [counts, lengths] = [new Map(), new Map()];
  for (const row of own.filter(isCollective)) {
    counts.set(titleOf(row), (counts.get(titleOf(row)) ?? 0) + 1);
    lengths.set(titleOf(row), (lengths.get(titleOf(row)) ?? 0) + rows.time[row]);
  }
  const kinds = [...counts].sort(([a], [b]) => lengths.get(b) - lengths.get(a));
  const copies = times * (scanned || 1);
  const chips = loops.length ? 1 : MOST_CHIPS;
  const ops = own.filter((row) => !rows.isMove[row]);
  const hidden = sum(kinds.slice(chips).map(([, count]) => count));
  const total = sum(range(first, first + length * times).map((row) => rows.time[row] * rows.rounds[row]));
  return make(
    "summary",
    Object.assign(make("span.cost.note", timeText(total)), { title: "Its ops and collectives, added up" }),
    make("b", phase, stage !== null && `, stage ${stage}`, chunk !== null && `, chunk ${chunk}`),
    make(
      "span.mono",
      label && (times > 1 || scanned || stage !== null)
        ? label
        : `${longestOps(ops) || "reshards only"}${label && ` with ${label}`}`,
    ),
    make(
      "span.note",
      `${copies > 1 ? `${copies} × ` : ""}${ops.length ? counted(ops.length, "op") : counted(length, "step")}`,
    ),
    loops.map((rounds) => make("span.note", stage === null ? `in a loop of ${rounds}` : `for ${rounds} micro-batches`)),
    kinds.slice(0, chips).map(([title, count]) => make("span.chip", `◆ ${count} ${title}`)),
    hidden > 0 && make("span.chip", `◆ ${hidden} more`),
  );
}

// Any section but a fold of layers goes by the ops that take most of its time.
function longestOps(ops) {
  const names = new Set(ops.toSorted((a, b) => rows.time[b] - rows.time[a]).map(titleOf));
  return (
    [...names]
      .slice(0, 2)
      .map((name) => name.split("[")[0])
      .join(", ") + (names.size > 2 ? ", …" : "")
  );
}

// Within a layer, its own parameters go by the rest of their names.
function rowsOf(own, layer) {
  const rails = railsOf(own);
  const named = (slot) => (layer ? shortName(slot).replace(new RegExp(`\\S*${escaped(layer)}\\.`), "") : shortName(slot));
  const elements = own.map((row) => {
    const [reads, [made]] = [rows.reads[row], rows.writes[row]];
    const size = isCollective(row) ? `, ${sizeText(collectives.bytes[rows.collective[row]])}` : "";
    const operands = rows.isMove[row] ? layoutText(reads[0]) + size : reads.slice(0, 8).map(named).join(", ");
    const element = button(
      isCollective(row) ? ".row.collective" : ".row",
      () => pickRow(row, { reveal: false }),
      make(isCollective(row) ? "span.traffic" : "span", titleOf(row)),
      make("span.mono", `${named(made)} ${layoutText(made)}`),
      make("span.note", operands),
      make("span.note", sourceOf(row)),
    );
    element.title = [...element.children].map((cell) => cell.textContent).join("\n");
    element.dataset.row = row;
    element.classList.toggle("picked", row === pickedRow());
    return element;
  });
  const heads = make(
    "div.row.note",
    ["step", "makes", "from", "line"].map((head) => make("span", head)),
  );
  for (const element of [heads, ...elements]) element.style.paddingLeft = `${rails.getAttribute("width")}px`;
  return [heads, make("div.rows", elements, rails)];
}

// A row keeps a track from its own dot down to its last reader among these rows.
function railsOf(own) {
  const stop = own.at(-1) + 1;
  const [tracks, busyUntil] = [new Map(), []];
  const readersOf = (row) => [...new Set(rows.writes[row].flatMap((slot) => readers[slot]))].filter((x) => x < stop);
  for (const row of own) {
    const free = busyUntil.findIndex((last) => last <= row);
    tracks.set(row, free === NONE ? busyUntil.length : free);
    busyUntil[tracks.get(row)] = Math.max(row, ...readersOf(row));
  }
  const step = Math.min(TRACK_WIDTH, RAILS_WIDTH / busyUntil.length);
  const at = (row) => [14 + tracks.get(row) * step, (row - own[0] + 0.5) * ROW_HEIGHT];
  const edges = own.flatMap((row) =>
    readersOf(row).map((reader) => {
      const [[x, y], [toX, toY]] = [at(row), at(reader)];
      return `M${x},${y}V${toY - ROW_HEIGHT / 2}Q${x},${toY} ${toX},${toY}`;
    }),
  );
  const dots = own.map((row) => {
    const [x, y] = at(row);
    if (isCollective(row))
      return shape("polygon", { points: [x - 6, y, x, y - 6, x + 6, y, x, y + 6], fill: "var(--traffic)" });
    return shape("circle", { cx: x, cy: y, r: 3.5, fill: `var(--${rows.backward[row] ? "backward" : "forward"})` });
  });
  const size = { width: 20 + busyUntil.length * step, height: own.length * ROW_HEIGHT };
  return fill(shape("svg", size), shape("path", { d: edges.join("") }), dots);
}

function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
