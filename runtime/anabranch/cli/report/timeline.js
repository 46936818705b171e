// Draws one page of branches, and an overview of them all.

const STATUSES = ["committed", "rebased", "stale", "conflict", "rejected", "failed", "cancelled", "lost"];
const ROW = 22, RIVER = 30, FIRST_ROW = 62, BEND = 7;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean)); // A string becomes a text node, never markup.
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const address = (branch, attempt) => `#${branch.index}` + (attempt === undefined ? "" : `.${attempt}`);

// Gives each event a place. A gap counts for no more than a typical attempt and no less than a
// sliver, so that microseconds and days can share a page, in their true order.
function placeEvents(branches, left, right) {
  const attempts = branches.flatMap((branch) => branch.attempts);
  const lengths = attempts.map((it) => it.ended - it.started).sort((a, b) => a - b);
  const typical = Math.max(lengths[Math.floor(lengths.length * 0.75)] ?? 0, 1e-5);
  const events = [];
  for (const branch of branches) {
    let time = -Infinity; // Clocks of different machines may disagree.
    const add = (owner, end, when, order) =>
      events.push({ owner, end, order, time: (time = Math.max(time, when)) });
    for (const attempt of branch.attempts) {
      add(attempt, "from", attempt.started, 0);
      add(attempt, "to", attempt.ended, 0);
    }
    add(branch, "to", branch.time, branch.index + 1);
  }
  events.sort((a, b) => a.time - b.time || a.order - b.order);
  let total = 0;
  events.forEach((event, i) => {
    const gap = i && Math.min((event.time - events[i - 1].time) / typical, 1);
    event.place = total += 8 * gap + (event.order ? 1.5 : 0.4);
  });
  const places = new Map();
  for (const { owner, end, place } of events) {
    places.set(owner, { ...places.get(owner), [end]: left + ((right - left) * place) / total });
  }
  return places;
}

function drawTimeline(canvas, branches, chosen, chosenAttempt, rivalOf) {
  const width = Math.max(canvas.clientWidth, 240), left = Math.min(210, width / 3), right = width - 18;
  const places = placeEvents(branches, left + BEND, right);
  const rows = [], courses = [], bars = [], marks = [];
  branches.forEach((branch, row) => {
    const y = FIRST_ROW + row * ROW, end = places.get(branch).to;
    const lit = branch === chosen ? "chosen" : "";
    const label = svg("text", { x: 6, y: ROW / 2 + 4 }, branch.id, " ", svg("tspan", { class: "muted" }, branch.name));
    rows.push(svg("a", { href: address(branch), class: "row" },
      svg("rect", { class: `band ${lit}`, x: 0, y: y - ROW / 2, width, height: ROW, rx: 4 }),
      svg("svg", { y: y - ROW / 2, width: left - 10, height: ROW }, label),
      svg("title", {}, `${branch.id} (${branch.name}): ${branch.status}`)));
    const course = (status, d) => courses.push(svg("path", { class: `course ${status} ${lit}`, d }));
    let reached = end - BEND;
    branch.attempts.forEach((attempt, number) => {
      const { from, to } = places.get(attempt), picked = lit && number === chosenAttempt;
      reached = to;
      course(attempt.status, `M${from - BEND},${RIVER} V${y - BEND} q0,${BEND} ${BEND},${BEND}`);
      bars.push(svg("a", { href: address(branch, number) },
        svg("rect", { class: `attempt ${attempt.status} ${picked ? "chosen" : ""}`,
          x: from, y: y - 6, width: Math.max(to - from, 5), height: 12, rx: 3 }),
        svg("title", {}, [`Attempt ${number + 1}: ${attempt.status}`, ...attempt.causes.map((it) => it.text)].join("\n"))));
      for (const rival of new Set(picked ? attempt.causes.map(rivalOf) : [])) {
        const x = places.get(rival)?.to;
        if (x === undefined) continue;
        marks.push(svg("path", { class: "blame", d: `M${x},${RIVER + 6} C${x},${y - 30} ${to},${y - 40} ${to},${y - 6}` }));
      }
    });
    if (branch.written) {
      course(branch.status, `M${Math.min(reached, end - BEND)},${y} H${end - BEND} q${BEND},0 ${BEND},${-BEND} V${RIVER}`);
    } else if (!branch.attempts.length) {
      bars.push(svg("circle", { class: `attempt ${branch.status}`, cx: end, cy: y, r: 4 }));
    }
  });
  canvas.style.height = `${FIRST_ROW + Math.max(branches.length, 1) * ROW}px`;
  canvas.replaceChildren(...rows, ...courses,
    svg("text", { class: "muted", x: 6, y: RIVER + 4 }, "revision"),
    svg("line", { class: "river", x1: left - 8, x2: width - 2, y1: RIVER, y2: RIVER }),
    ...bars, ...marks, ...revisionMarks(branches, places, chosen));
}

function revisionMarks(branches, places, chosen) {
  const merges = branches.filter((it) => it.written).sort((a, b) => a.revision - b.revision);
  const numbered = merges.includes(chosen) ? [places.get(chosen).to] : [];
  return merges.map((branch) => {
    const x = places.get(branch).to, number = String(branch.revision);
    const fits = branch === chosen || numbered.every((other) => Math.abs(x - other) > 7 * number.length + 6);
    if (fits) numbered.push(x);
    return svg("a", { href: address(branch) },
      svg("circle", { class: `revision ${branch.status}`, cx: x, cy: RIVER, r: branch === chosen ? 7 : 5 }),
      fits && svg("text", { class: "muted", x, y: RIVER - 12, "text-anchor": "middle" }, number),
      svg("title", {}, `Revision ${number}: ${branch.id}`));
  });
}

// Each column is a run of branches, shared out among the verdicts of their attempts.
function drawOverview(canvas, branches, first, count) {
  const width = canvas.clientWidth, height = canvas.clientHeight;
  const columns = Math.min(branches.length, Math.floor(width / 5)), step = width / columns;
  const shapes = [];
  for (let column = 0; column < columns; column++) {
    const run = branches.slice((column * branches.length) / columns, ((column + 1) * branches.length) / columns);
    const tally = Object.fromEntries(STATUSES.map((status) => [status, 0]));
    for (const branch of run) {
      for (const it of branch.attempts.length ? branch.attempts : [branch]) tally[it.status]++;
    }
    // A rare verdict stays in sight.
    const total = Object.values(tally).reduce((a, b) => a + b);
    const shares = Object.entries(tally).filter(([, n]) => n).map(([status, n]) => [status, Math.max(n / total, 0.08)]);
    const scale = (height - 8) / shares.reduce((sum, [, share]) => sum + share, 0);
    let y = height - 4;
    for (const [status, share] of shares) {
      y -= share * scale;
      shapes.push(svg("rect", { class: status, x: column * step, y, width: step - 1, height: share * scale }));
    }
  }
  if (count < branches.length) {
    const span = Math.max((count / branches.length) * width - 2, 4);
    const x = Math.min((first / branches.length) * width + 1, width - span - 1);
    shapes.push(svg("rect", { class: "window", x, y: 1, width: span, height: height - 2, rx: 3 }));
  }
  canvas.replaceChildren(...shapes);
}

