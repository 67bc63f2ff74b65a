// The timeline and the memory over the step.

const [LABELS_WIDTH, AXIS_HEIGHT, MEMORY_HEIGHT] = [104, 18, 110];
const FONT = '11px system-ui, "Segoe UI", "DejaVu Sans", sans-serif';
const LEAST_DRAG = 5;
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

// Sizes the canvas for the screen. The context's origin is the top left of the plot, right of the labels.
function prepared(canvas, height) {
  canvas.style.height = `${height}px`;
  const { clientWidth } = canvas;
  [canvas.width, canvas.height] = [clientWidth * devicePixelRatio, height * devicePixelRatio];
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.translate(LABELS_WIDTH, 0);
  Object.assign(context, { font: FONT, textBaseline: "middle" });
  return context;
}

const plotWidth = (canvas) => Math.max(1, canvas.clientWidth - LABELS_WIDTH);

function write(context, text, x, y, textAlign, fillStyle = colour("faint")) {
  Object.assign(context, { textAlign, fillStyle }).fillText(text, x, y);
}

function paint(context, fillStyle, ...box) {
  Object.assign(context, { fillStyle }).fillRect(...box);
}

function legend(id, entries) {
  fill(
    byId(id),
    entries.map(([name, paint]) => make("span", Object.assign(make("i"), { style: `background:${paint}` }), name)),
  );
}

function showTip(event, text) {
  const tip = Object.assign(byId("tip"), { hidden: !text, textContent: text });
  tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

function keepDrawn(canvas, draw) {
  new ResizeObserver(draw).observe(canvas.parentElement);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  selection.listeners.push(draw);
  canvas.onpointerleave = (event) => showTip(event, "");
}

function drawTimeline() {
  const canvas = byId("timeline");
  const { spans, lanes } = plan.timeline;
  const whole = Math.max(plan.timeline.time, 1);
  const laneHeight = lanes.length > 8 ? 14 : 20;
  const height = lanes.length * laneHeight;
  const kinds = [
    ["ops", "forward"],
    ["backward ops", "backward"],
    ["collectives", "traffic"],
  ];
  const present = new Set(spans.kind);
  legend(
    "timeline-legend",
    kinds.filter((_, i) => present.has(i)).map(([name, paint]) => [name, `var(--${paint})`]),
  );
  let [from, length, dragged] = [0, whole, null];
  const timeAt = (event) => from + ((event.offsetX - LABELS_WIDTH) / plotWidth(canvas)) * length;
  const pickedSpan = () => (pickedRow() === NONE ? NONE : spans.row.indexOf(pickedRow()));

  function draw() {
    const [context, width] = [prepared(canvas, height + AXIS_HEIGHT), plotWidth(canvas)];
    const xOf = (time) => Math.min(width, Math.max(0, ((time - from) / length) * width));
    const paints = kinds.map(([, name]) => colour(name));
    lanes.forEach((lane, index) => {
      paint(context, colour("panel"), 0, index * laneHeight, width, laneHeight - 2);
      write(context, lane, -8, (index + 0.5) * laneHeight - 1, "right");
    });
    // Bars under a few pixels are added up by pixel, so that a lane looks as busy as it is.
    const cover = lanes.map(() => paints.map(() => new Float32Array(Math.ceil(width) + 1)));
    spans.start.forEach((start, i) => {
      const [left, right, top] = [xOf(start), xOf(start + spans.time[i]), spans.lane[i] * laneHeight];
      if (right - left < 3) {
        const own = cover[spans.lane[i]][spans.kind[i]];
        for (let x = Math.floor(left); x < right; x++) own[x] += Math.min(right, x + 1) - Math.max(left, x);
        return;
      }
      paint(context, paints[spans.kind[i]], left, top, right - left - 0.5, laneHeight - 2);
      const fits = (text) => context.measureText(text).width < right - left - 5;
      const name = [texts[spans.name[i]], texts[spans.name[i]].split(":")[0]].find(fits);
      if (name) write(context, name, left + 3, top + laneHeight / 2 - 1, "left", "#fff");
    });
    cover.forEach((lane, index) =>
      lane.forEach((own, kind) =>
        own.forEach((share, x) => {
          const tall = Math.max(1.5, Math.min(1, share) * (laneHeight - 2));
          if (share) paint(context, paints[kind], x, (index + 1) * laneHeight - 2 - tall, 1, tall);
        }),
      ),
    );
    drawAxis(context, width, xOf);
    const picked = pickedSpan();
    if (picked !== NONE && spans.start[picked] <= from + length && spans.start[picked] + spans.time[picked] >= from) {
      const [left, right] = [xOf(spans.start[picked]), xOf(spans.start[picked] + spans.time[picked])];
      Object.assign(context, { strokeStyle: colour("ink"), lineWidth: 2 });
      context.strokeRect(left, spans.lane[picked] * laneHeight + 1, right - left, laneHeight - 3);
    }
    if (dragged) paint(context, "#8885", xOf(dragged.from), 0, xOf(dragged.to) - xOf(dragged.from), height);
  }

  function drawAxis(context, width, xOf) {
    const rough = (length * 110) / width;
    const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
    const [unit, name] = [
      [1e9, "s"],
      [1e6, "ms"],
      [1e3, "µs"],
    ].find(([size]) => from + length >= size) ?? [1, "ns"];
    const digits = Math.max(0, -Math.floor(Math.log10(step / unit) + 1e-9));
    for (let time = Math.ceil(from / step) * step; xOf(time) < width - 50; time += step) {
      paint(context, colour("rail"), xOf(time), height - 2, 1, 14);
      write(context, `${(time / unit).toFixed(digits)} ${name}`, xOf(time) + 4, height + 8, "left");
    }
  }

  function spanAt(event) {
    const [time, lane, near] = [
      timeAt(event),
      Math.floor(event.offsetY / laneHeight),
      (3 * length) / plotWidth(canvas),
    ];
    let [best, least] = [NONE, near];
    spans.start.forEach((start, i) => {
      const distance = Math.max(0, start - time, time - start - spans.time[i]);
      if (spans.lane[i] === lane && distance < least) [best, least] = [i, distance];
    });
    return best;
  }

  function zoom(middle, span) {
    length = Math.min(whole, Math.max(span, 100));
    from = Math.max(0, Math.min(whole - length, middle - length / 2));
    draw();
  }

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    dragged = { x: event.offsetX, from: timeAt(event), to: timeAt(event) };
  };
  canvas.onpointermove = (event) => {
    const i = dragged ? NONE : spanAt(event);
    const tensor =
      i !== NONE && spans.row[i] !== NONE && !spans.isPass[i] ? `\n${shortName(rows.writes[spans.row[i]][0])}` : "";
    showTip(
      event,
      i === NONE
        ? ""
        : `${spans.isPass[i] ? "micro-batch " : ""}${texts[spans.name[i]]}, ${timeText(spans.time[i])}${tensor}`,
    );
    if (!dragged) return;
    dragged.to = timeAt(event);
    draw();
  };
  canvas.onpointerup = (event) => {
    const drag = dragged;
    dragged = null;
    if (drag && Math.abs(event.offsetX - drag.x) >= LEAST_DRAG)
      return zoom((drag.from + drag.to) / 2, Math.abs(drag.to - drag.from));
    const row = spans.row[spanAt(event)] ?? NONE;
    if (row !== NONE) pickRow(row, { reveal: false });
  };
  byId("zoom-in").onclick = () => zoom(spans.start[pickedSpan()] ?? from + length / 2, length / 4);
  byId("zoom-out").onclick = () => zoom(from + length / 2, length * 4);
  byId("zoom-all").onclick = () => zoom(0, whole);
  keepDrawn(canvas, draw);
}

// Rows are laid side by side, each as wide as its time. A pixel shows the fullest of its rows.
function drawMemory() {
  const canvas = byId("memory");
  const { peak, limit, stage } = plan.memory;
  if (stage !== null) byId("memory-title").textContent = `Memory of stage ${stage}`;
  const sections = plan.sections.filter((section) => stage === null || section.stage === stage);
  const shown = new Set(sections.flatMap(({ first, length, times }) => range(first, first + length * times)));
  const count = Math.max(rows.title.length, 1);
  const running = (steps) => {
    let total = 0;
    return range(0, count).map((row) => (total += steps[row] ?? 0));
  };
  const kinds = plan.memory.kinds.map(([name, changes]) => ({
    name,
    held: running(changes),
    paint: KIND_COLOURS.get(name) ?? "#999",
  }));
  const totals = range(0, count).map((row) => sum(kinds.map(({ held }) => held[row])));
  const ends = running(rows.time.map((time, row) => (shown.has(row) ? time + 1 : 0)));
  const showsLimit = limit > 0 && limit <= 2 * totals[peak];
  const top = 1.08 * Math.max(totals[peak], showsLimit ? limit : 1);
  const visible = kinds.filter(({ held }) => held.some((bytes) => bytes > top / 200));
  legend(
    "memory-legend",
    visible.map(({ name, paint }) => [name, paint]),
  );
  let fullest = [];

  function draw() {
    const [context, width] = [prepared(canvas, MEMORY_HEIGHT + AXIS_HEIGHT), Math.floor(plotWidth(canvas))];
    const xOf = (row) => Math.min(width - 1, Math.floor(((ends[row - 1] ?? 0) / (ends.at(-1) || 1)) * width));
    const yOf = (bytes) => MEMORY_HEIGHT * (1 - bytes / top);
    fullest = new Array(width).fill(NONE);
    totals.forEach((total, row) => {
      const stop = row + 1 < count ? Math.max(xOf(row) + 1, xOf(row + 1)) : width;
      for (let x = xOf(row); x < stop; x++) if (fullest[x] === NONE || total > totals[fullest[x]]) fullest[x] = row;
    });
    fullest.forEach((row, x) => {
      let below = totals[row];
      for (const kind of kinds.toReversed()) {
        if (kind.held[row]) paint(context, kind.paint, x, yOf(below), 1, MEMORY_HEIGHT - yOf(below));
        below -= kind.held[row];
      }
    });
    const level = (name, bytes, ink, shift) => {
      paint(context, ink, 0, yOf(bytes), width, 0.6);
      write(context, `${name} ${sizeText(bytes)}`, -8, yOf(bytes) + shift, "right", ink);
    };
    const isClose = showsLimit && Math.abs(yOf(limit) - yOf(totals[peak])) < 12;
    level("peak", totals[peak], colour("ink"), isClose && limit >= totals[peak] ? 10 : 0);
    if (showsLimit) level("limit", limit, colour("alarm"), isClose && limit < totals[peak] ? 10 : 0);
    let written = -Infinity;
    sections.forEach(({ first, phase }, i) => {
      if (phase === sections[i - 1]?.phase || xOf(first) < written) return;
      const isAtEnd = xOf(first) + 60 > width;
      paint(context, colour("rail"), xOf(first), MEMORY_HEIGHT, 1, 14);
      write(context, phase, xOf(first) + (isAtEnd ? -4 : 4), MEMORY_HEIGHT + 10, isAtEnd ? "right" : "left");
      written = xOf(first) + 60;
    });
    if (pickedRow() !== NONE) paint(context, colour("ink"), xOf(pickedRow()), 0, 1.5, MEMORY_HEIGHT);
  }

  const rowAt = (event) => fullest[Math.floor(event.offsetX - LABELS_WIDTH)];
  canvas.onpointermove = (event) => {
    const row = rowAt(event);
    const parts = kinds.filter(({ held }) => held[row]).map(({ name, held }) => `${name} ${sizeText(held[row])}`);
    showTip(event, row === undefined ? "" : [`${sizeText(totals[row])} in all`, ...parts.toReversed()].join("\n"));
  };
  canvas.onclick = (event) => rowAt(event) !== undefined && pick({ moment: rowAt(event) });
  byId("at-peak").onclick = () => pick({ moment: peak });
  keepDrawn(canvas, draw);
}
