// The timeline, and what the chart of memory shares with it.

const [LABELS_WIDTH, AXIS_HEIGHT, MEMORY_HEIGHT] = [104, 18, 110];
const FONT = '11px system-ui, "Segoe UI", "DejaVu Sans", sans-serif';
const LEAST_DRAG = 5;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const WHOLE_TIME = Math.max(plan.timeline.time, 1);
const shownTime = { from: 0, length: WHOLE_TIME, dragged: null, listeners: [] };

const xAt = (time, width) => Math.min(width, Math.max(0, ((time - shownTime.from) / shownTime.length) * width));
const timeAt = (canvas, { offsetX }) =>
  shownTime.from + ((offsetX - LABELS_WIDTH) / plotWidth(canvas)) * shownTime.length;
const pickedSpan = () =>
  selection.now.span ?? (pickedRow() === NONE ? NONE : spans.row.findIndex((_, i) => covers(i, pickedRow())));
const covers = (span, row) => spans.row[span] === row || (spans.row[span] <= row && row < spans.stop[span]);
// Without a lane, those of all.
const inOrder = (lane) =>
  range(0, spans.start.length)
    .filter((i) => lane === null || spans.lane[i] === lane)
    .sort((a, b) => spans.start[a] - spans.start[b]);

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
  shownTime.listeners.push(draw);
  canvas.onpointerleave = (event) => showTip(event, "");
}

function drawAxis(context, width, height) {
  const { from, length } = shownTime;
  const xOf = (time) => xAt(time, width);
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

function drawDrag(context, width, height) {
  const [left, right] = (shownTime.dragged ?? []).map((time) => xAt(time, width));
  if (shownTime.dragged) paint(context, "#8885", left, 0, right - left, height);
}

function zoom(middle, span) {
  const length = Math.min(WHOLE_TIME, Math.max(span, 100));
  Object.assign(shownTime, { length, from: Math.max(0, Math.min(WHOLE_TIME - length, middle - length / 2)) });
  shownTime.listeners.forEach((listener) => listener());
}

function bringIntoView(time) {
  if (time < shownTime.from || time > shownTime.from + shownTime.length) zoom(time, shownTime.length);
}

function zoomByKey({ key }) {
  byId({ "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", 0: "zoom-all" }[key])?.click();
}

// A drag zooms both charts.
function withDrag(canvas, tipAt, onClick) {
  let start = null;
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    start = { x: event.offsetX, time: timeAt(canvas, event) };
  };
  canvas.onpointermove = (event) => {
    showTip(event, start ? "" : tipAt(event));
    if (!start) return;
    shownTime.dragged = [start.time, timeAt(canvas, event)];
    shownTime.listeners.forEach((listener) => listener());
  };
  canvas.onpointerup = (event) => {
    const [began, time] = [start, timeAt(canvas, event)];
    start = shownTime.dragged = null;
    if (began && Math.abs(event.offsetX - began.x) >= LEAST_DRAG)
      zoom((began.time + time) / 2, Math.abs(time - began.time));
    else onClick(event);
  };
}

function drawTimeline() {
  const canvas = byId("timeline");
  const { lanes } = plan.timeline;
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

  function draw() {
    const [context, width] = [prepared(canvas, height + AXIS_HEIGHT), plotWidth(canvas)];
    const { from, length } = shownTime;
    const xOf = (time) => xAt(time, width);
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
    drawAxis(context, width, height);
    const picked = pickedSpan();
    if (picked !== NONE && spans.start[picked] <= from + length && spans.start[picked] + spans.time[picked] >= from) {
      const [left, right] = [xOf(spans.start[picked]), xOf(spans.start[picked] + spans.time[picked])];
      Object.assign(context, { strokeStyle: colour("ink"), lineWidth: 2 });
      context.strokeRect(left, spans.lane[picked] * laneHeight + 1, right - left, laneHeight - 3);
    }
    drawDrag(context, width, height);
  }

  function spanAt(event) {
    const [time, lane, near] = [
      timeAt(canvas, event),
      Math.floor(event.offsetY / laneHeight),
      (3 * shownTime.length) / plotWidth(canvas),
    ];
    let [best, least] = [NONE, near];
    spans.start.forEach((start, i) => {
      const distance = Math.max(0, start - time, time - start - spans.time[i]);
      if (spans.lane[i] === lane && distance < least) [best, least] = [i, distance];
    });
    return best;
  }

  const describe = (i) =>
    `${spans.stop[i] ? "micro-batch " : ""}${texts[spans.name[i]]}, ${timeText(spans.time[i])}` +
    (spans.row[i] !== NONE && !spans.stop[i] ? `\n${shortName(rows.writes[spans.row[i]][0])}` : "");
  const pickSpan = (span) => {
    if (span === NONE) return;
    if (spans.stop[span] || spans.row[span] === NONE) pick({ span }, { reveal: false });
    else pickRow(spans.row[span], { reveal: false, span });
  };
  withDrag(
    canvas,
    (event) => (spanAt(event) === NONE ? "" : describe(spanAt(event))),
    (event) => pickSpan(spanAt(event)),
  );
  canvas.onkeydown = (event) => {
    const [along, across] = ARROWS[event.key] ?? [];
    if (along === undefined) return zoomByKey(event);
    event.preventDefault();
    const now = pickedSpan();
    const own = inOrder(now === NONE ? 0 : spans.lane[now] + across);
    const later = now === NONE ? 0 : own.findIndex((i) => spans.start[i] + spans.time[i] > spans.start[now]);
    const next = now !== NONE && along ? own[own.indexOf(now) + along] : own.at(later);
    if (next === undefined) return;
    pickSpan(next);
    bringIntoView(spans.start[next]);
  };
  const middle = () => shownTime.from + shownTime.length / 2;
  byId("zoom-in").onclick = () => zoom(spans.start[pickedSpan()] ?? middle(), shownTime.length / 4);
  byId("zoom-out").onclick = () => zoom(middle(), shownTime.length * 4);
  byId("zoom-all").onclick = () => zoom(0, WHOLE_TIME);
  keepDrawn(canvas, draw);
}
