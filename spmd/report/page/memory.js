// The memory of the fullest rank over the time of the step.

const KIND_COLOURS = new Map([
  ["parameters", "#6f7f99"],
  ["optimizer state", "#a9b4c6"],
  ["arguments", "#8e9bb1"],
  ["other arguments", "#c9b98f"],
  ["results", "#b07cc6"],
  ["activations", "#4c84dc"],
  ["gradients", "#36a394"],
  ["resharded copies", "#e08616"],
  ["temporaries", "#d9667a"],
]);

const rowKinds = plan.memory.kinds.map(([name, changes]) => {
  let total = 0;
  const held = range(0, Math.max(rows.title.length, 1)).map((row) => (total += changes[row] ?? 0));
  return { name, held, paint: KIND_COLOURS.get(name) ?? "#999" };
});
const rowTotals = rowKinds[0]?.held.map((_, row) => sum(rowKinds.map(({ held }) => held[row]))) ?? [0];

// The rows of a scan over layers hold what its fullest round does. Each round before or after that has one array
// fewer of what the scan makes, or one more of what it frees.
const scans = plan.memory.scans.map(([first, stop, rounds]) => {
  const { scans: ends, bytes, arrays, kind } = plan.memory.buffers;
  const signs = ends.map(([making, freeing]) => (making === first) - (freeing === first));
  const growth = (name) => sum(signs.map((sign, i) => (kind[i] === name ? (sign * bytes[i]) / arrays[i] : 0)));
  const byKind = rowKinds.map(({ name }) => growth(name));
  return { first, stop, rounds, signs, byKind, fullest: sum(byKind) > 0 ? rounds - 1 : 0 };
});
const scanOf = (row) => scans.find(({ first, stop }) => first <= row && row < stop);

// Each has a time, a row, and how many rounds it lies from the fullest of its scan. A pass has its fullest row.
function moments() {
  const seen = new Map();
  return inOrder(plan.memory.stage)
    .filter((span) => spans.row[span] !== NONE)
    .map((span) => {
      const own = range(spans.row[span], spans.stop[span] || spans.row[span] + 1);
      const row = own.reduce((best, other) => (rowTotals[other] > rowTotals[best] ? other : best));
      const scan = scanOf(row);
      seen.set(row, (seen.get(row) ?? -1) + 1);
      const shift = scan && plan.timeline.hasEachLayer ? (seen.get(row) % scan.rounds) - scan.fullest : 0;
      const held = rowKinds.map((kind, i) => kind.held[row] + (shift && shift * scan.byKind[i]));
      return { span, row, shift, held, total: sum(held) };
    });
}

function drawMemory() {
  const canvas = byId("memory");
  const { peak, limit, stage } = plan.memory;
  if (stage !== null) {
    byId("memory-title").textContent = `Memory of stage ${stage}`;
    byId("memory-note").textContent = "The fullest stage. Each pass is drawn with the most micro-batches in flight.";
  }
  const [all, most] = [moments(), rowTotals[peak]];
  const showsLimit = limit > 0 && limit <= 2 * most;
  const top = 1.08 * Math.max(most, showsLimit ? limit : 1);
  legend(
    "memory-legend",
    rowKinds.filter(({ held }) => held.some((bytes) => bytes > top / 200)).map(({ name, paint }) => [name, paint]),
  );
  let fullest = [];

  function draw() {
    const [context, width] = [prepared(canvas, MEMORY_HEIGHT + AXIS_HEIGHT), Math.floor(plotWidth(canvas))];
    const yOf = (bytes) => MEMORY_HEIGHT * (1 - bytes / top);
    // A moment lasts until the next, and a pixel shows the fullest of its moments.
    fullest = [];
    all.forEach((moment, i) => {
      const [start, end] = [i && spans.start[moment.span], spans.start[all[i + 1]?.span] ?? WHOLE_TIME];
      if (end < shownTime.from || start > shownTime.from + shownTime.length) return;
      for (let x = Math.floor(xAt(start, width)); x < Math.min(width, xAt(end, width)); x++)
        if (!(fullest[x]?.total >= moment.total)) fullest[x] = moment;
    });
    fullest.forEach(({ held, total }, x) => {
      for (const [i, kind] of [...rowKinds.entries()].reverse()) {
        if (held[i]) paint(context, kind.paint, x, yOf(total), 1, MEMORY_HEIGHT - yOf(total));
        total -= held[i];
      }
    });
    const level = (name, bytes, ink, shift) => {
      paint(context, ink, 0, yOf(bytes), width, 0.6);
      write(context, `${name} ${sizeText(bytes)}`, -8, yOf(bytes) + shift, "right", ink);
    };
    const isClose = showsLimit && Math.abs(yOf(limit) - yOf(most)) < 12;
    level("peak", most, colour("ink"), isClose && limit >= most ? 10 : 0);
    if (showsLimit) level("limit", limit, colour("alarm"), isClose && limit < most ? 10 : 0);
    drawAxis(context, width, MEMORY_HEIGHT + 2);
    const x = xAt(spans.start[pickedSpan()], width);
    if (x > 0 && x < width) paint(context, colour("ink"), x, 0, 1.5, MEMORY_HEIGHT);
    drawDrag(context, width, MEMORY_HEIGHT);
  }

  const momentAt = (event) => fullest[Math.floor(event.offsetX - LABELS_WIDTH)];
  const pickMoment = (found) => found && pick({ moment: found.row, shift: found.shift, span: found.span });
  const tipAt = (event) => {
    const { held = [], total } = momentAt(event) ?? {};
    const parts = held.flatMap((bytes, i) => (bytes ? [`${rowKinds[i].name} ${sizeText(bytes)}`] : []));
    return total === undefined ? "" : [`${sizeText(total)} in all`, ...parts.toReversed()].join("\n");
  };
  withDrag(canvas, tipAt, (event) => pickMoment(momentAt(event)));
  canvas.onkeydown = (event) => {
    const [along] = ARROWS[event.key] ?? [];
    if (!along) return zoomByKey(event);
    event.preventDefault();
    const next = all[all.findIndex(({ span }) => span === pickedSpan()) + along];
    pickMoment(next);
    if (next) bringIntoView(spans.start[next.span]);
  };
  byId("at-peak").onclick = () =>
    pick({ moment: peak, shift: 0, span: all.find(({ row, shift }) => row === peak && !shift)?.span });
  keepDrawn(canvas, draw);
}
