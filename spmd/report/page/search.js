// Search by name: a match has every word of the query in its name, op or line. A word may be a glob.

const MOST_MATCHES = 40;

function entries() {
  const inputs = new Set(plan.inputs);
  const tensor = (name, slot) => {
    const maker = makers[original(slot)];
    const about = maker === NONE ? "" : `${titleOf(maker)} ${sourceOf(maker)}`;
    return { name, about, note: `${layoutText(slot)} ${sourceOf(maker) ?? ""}`, what: { slot } };
  };
  const isLive = (slot) => (makers[slot] === NONE ? inputs.has(slot) : !rows.isMove[makers[slot]]);
  const all = [
    ...range(0, slots.name.length)
      .filter(isLive)
      .map((slot) => tensor(nameOf(slot), slot)),
    ...collectives.row.map((row, collective) => {
      const name = `Collective ${collective}: ${titleOf(row)} of ${shortName(rows.reads[row][0])}`;
      return { name, about: sourceOf(row), note: sourceOf(row), what: { collective } };
    }),
    ...plan.aliases.map(([name, slot]) => tensor(name, slot)),
  ];
  return all.map((entry) => ({ ...entry, key: `${entry.name} ${entry.about}`.toLowerCase() }));
}

// The parts between stars are looked for in turn, since one regular expression could take exponential time.
function matcher(word) {
  const parts = word.split("*").map((part) => new RegExp(part.split("?").map(escaped).join("."), "g"));
  return (key) => {
    let place = 0;
    return parts.every((part) => Object.assign(part, { lastIndex: place }).test(key) && (place = part.lastIndex) >= 0);
  };
}

function setUpSearch() {
  const [field, list] = [byId("search"), byId("matches")];
  let index;

  field.oninput = field.onfocus = () => {
    const query = field.value.trim().toLowerCase();
    list.hidden = !query;
    if (!query) return;
    index ??= entries();
    const words = query.split(/\s+/).map(matcher);
    const isExact = ({ name, what }) =>
      name.toLowerCase() === query || `${what.collective}` === query.replace(/^collective /, "");
    const found = index.filter(({ key }) => words.every((matches) => matches(key)));
    const shown = [...new Set([...found.filter(isExact), ...found.slice(0, MOST_MATCHES)])];
    const choose = (what) => {
      field.focus();
      list.hidden = true;
      pick(what);
    };
    fill(
      list,
      shown.map(({ name, note, what }) =>
        button("", () => choose(what), make("span.mono", name), make("span.note", note)),
      ),
      !found.length && make("p.note", "Nothing has that in its name, op or line."),
      found.length > shown.length &&
        make("p.note", `and ${(found.length - shown.length).toLocaleString("en")} more; add a word to narrow it`),
    );
  };

  byId("finder").onkeydown = (event) => {
    const stops = [field, ...list.querySelectorAll("button")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) {
      event.preventDefault();
      stops[stops.indexOf(document.activeElement) + step]?.focus();
    }
    if (event.key === "Enter" && event.target === field && !list.hidden) stops[1]?.click();
    if (event.key === "Escape") list.hidden = true;
  };
  document.addEventListener("pointerdown", (event) => byId("finder").contains(event.target) || (list.hidden = true));
}
