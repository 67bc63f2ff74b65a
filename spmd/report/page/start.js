// Draws the page.

function drawFigures() {
  byId("scope").textContent = plan.scope;
  // A line breaks only between its items.
  const items = (line) => line.replace(/(?<![,;]) /g, "\u00a0");
  const card = ({ label, value, details, is_alarming }) =>
    make(
      is_alarming ? "div.alarm" : "div",
      label,
      make("b", value),
      details.map((line) => make("p.note", items(line))),
    );
  fill(byId("figures"), plan.figures.map(card));
}

function drawStages() {
  const [title, [heads, ...lines]] = plan.stages;
  if (title) fill(byId("stages"), make("div.heading", make("h2", title)), make("div.wide", ranking(heads, lines)));
}

function drawArguments() {
  const { heading, rows: lines, notes } = plan.arguments;
  const line = ([slot, [name, ...facts]]) =>
    make(
      "tr",
      make("td", tensorLink(slot, name)),
      facts.map((fact) => make("td.mono", fact)),
    );
  fill(
    byId("arguments"),
    make("div.heading", make("h2", heading)),
    make("div.wide", make("table", lines.map(line))),
    [...notes, ...plan.fusions].map((note) => make("p.note", note)),
  );
}

drawFigures();
drawTimeline();
drawMemory();
drawStages();
drawGraph();
drawArguments();
setUpSearch();
drawDetails();
selection.listeners.push(drawDetails);
