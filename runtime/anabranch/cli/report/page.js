// Filters, paging and the panels. The chosen attempt is kept in the URL, so Back retraces a trail.

const PAGE = 20;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const toCause = ([text, key, rival, revision]) => ({ text, key, rival, revision });
const toAttempt = ([status, base, started, ended, causes = [], steps = [], identical, trace]) =>
  ({ status, base, started, ended, causes: causes.map(toCause), steps, identical, trace });
const toBranch = ([id, name, status, revision, time, attempts, written, changes, phantoms, wasted, error], index) =>
  ({ index, id, name, status, revision, time, attempts: attempts.map(toAttempt), written, changes, phantoms, wasted, error });

const branches = data.branches.map(toBranch);
const byRevision = new Map(branches.filter((it) => it.written).map((it) => [it.revision, it]));
const rivalOf = (cause) => byRevision.get(cause.revision);
const view = { listed: branches, first: 0, chosen: undefined, attempt: undefined, hotKey: null };

const number = (n) => n.toLocaleString("en");
const duration = (seconds) => (seconds < 1 ? `${(seconds * 1000).toFixed(1)} ms` : `${seconds.toFixed(1)} s`);
const muted = (...children) => html("p", { class: "muted" }, ...children);
const verdict = (status) => html("span", { class: `verdict ${status}` }, status);
const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
const table = (titles, rows) => html("table", {}, row("th", titles), ...rows.map((cells) => row("td", cells)));
const firstTroubled = (branch) => Math.max(branch.attempts.findIndex((it) => it.causes.length), 0);

function showTotals() {
  const leftOut = data.left_out ? ` · the timeline leaves out the first ${number(data.left_out)}` : "";
  byId("source").append(`${data.location} · revisions ${number(data.floor)} to ${number(data.revision)}${leftOut}`);
  for (const { label, count, remark } of data.figures) {
    byId("figures").append(html("div", { class: "card" }, label, html("strong", {}, number(count)), muted(remark)));
  }
  for (const [evidence, remedy, id] of data.advice) {
    const example = branches.findLast((it) => it.id === id);
    const link = example && html("a", { href: address(example, firstTroubled(example)) }, "Example");
    byId("advice").append(html("li", {}, evidence, muted(remedy, " ", link)));
  }
  if (!data.advice.length) byId("advice").replaceWith(muted("Nothing: this history shows no avoidable loss."));
  byId("hot-keys").append(data.hot_keys.length
    ? table(["Key", "Attempts lost"], data.hot_keys.map(([key, count]) => [hotKey(key, count), number(count)]))
    : muted("No key has cost a branch an attempt."));
  byId("costs").append(...(data.costs.length
    ? [table(["Unit", "Spent", "Wasted", "Saved"], data.costs),
      muted("Wasted: calls that no merged attempt used. Saved: calls that a replay reused.")]
    : [muted("No step has reported a cost with ab.charge.")]));
  byId("legend").append(...STATUSES.map(verdict));
  byId("verdict").append(new Option("Any verdict", ""), ...STATUSES.map((status) => new Option(status)));
}

function hotKey(key, count) {
  const button = html("button", { class: "link" }, key), heat = html("div", { class: "heat stale" });
  heat.style.width = `${(100 * count) / data.hot_keys[0][1]}%`;
  button.onclick = () => {
    filter(key, "", key);
    byId("history").scrollIntoView({ block: "nearest" });
  };
  return html("div", {}, button, heat);
}

// With `hotKey`, lists just the branches that lost an attempt to that key.
function filter(text, status, hotKey = null) {
  byId("search").value = text;
  byId("verdict").value = status;
  const hasCause = (branch, test) => branch.attempts.some((it) => it.causes.some((cause) => test(cause.key)));
  const mentions = (part) => part?.includes(text);
  const matches = hotKey !== null
    ? (it) => hasCause(it, (key) => key === hotKey)
    : (it) => mentions(it.id) || mentions(it.name) || it.changes.some(([key]) => mentions(key)) || hasCause(it, mentions);
  const hasStatus = (it) => !status || it.status === status || it.attempts.some((each) => each.status === status);
  view.listed = branches.filter((it) => hasStatus(it) && matches(it));
  view.hotKey = hotKey;
  turnTo(0);
}

function turnTo(first) {
  const { listed } = view;
  view.first = Math.max(Math.min(Math.round(first), listed.length - PAGE), 0);
  const page = listed.slice(view.first, view.first + PAGE);
  byId("range").textContent = page.length
    ? `${number(view.first + 1)}–${number(view.first + page.length)} of ${number(listed.length)}`
    : "No branches";
  byId("earlier").disabled = !view.first;
  byId("later").disabled = view.first + PAGE >= listed.length;
  drawOverview(byId("overview"), listed, view.first, page.length);
  drawTimeline(byId("timeline"), page, view.chosen, view.attempt, rivalOf);
}

function choose(branch, attempt) {
  Object.assign(view, { chosen: branch, attempt });
  byId("detail").replaceChildren(...(branch ? describe(branch) : [muted("Click a branch to see its attempts.")]));
  if (branch && !view.listed.includes(branch)) filter("", "");
  const position = view.listed.indexOf(branch);
  const inSight = !branch || (position >= view.first && position < view.first + PAGE);
  turnTo(inSight ? view.first : position - PAGE / 2);
}

function describe(branch) {
  const place = branch.revision === null ? ""
    : branch.written ? ` as revision ${branch.revision}` : ` at revision ${branch.revision}, writing nothing`;
  const more = branch.written - branch.changes.length;
  return [
    html("h2", {}, branch.id),
    muted(`${branch.name} · ${new Date(branch.time * 1000).toISOString().slice(0, 19).replace("T", " ")} UTC`),
    html("p", {}, verdict(branch.status), place),
    branch.error && html("code", {}, branch.error),
    branch.phantoms && muted(`Phantoms absorbed: ${branch.phantoms}`),
    branch.wasted && muted(`Wasted: ${branch.wasted}`),
    ...branch.attempts.map(describeAttempt),
    branch.written && table(["Wrote", "Before", "After"], branch.changes.map((it) => it.map((text) => html("code", {}, text)))),
    more && muted(`and ${number(more)} more`),
  ].filter(Boolean);
}

function describeAttempt(attempt, index) {
  const same = attempt.identical ? " · same output as before" : "";
  return html("section", { class: `${attempt.status} ${index === view.attempt ? "chosen" : ""}` },
    html("h3", {}, `Attempt ${index + 1}: ${attempt.status}`),
    muted(`from revision ${attempt.base} · ${duration(attempt.ended - attempt.started)}${same}`),
    ...attempt.steps.map(([text, count]) => html("p", {}, `Step ${text}${count > 1 ? ` (${number(count)} times)` : ""}`)),
    ...attempt.causes.map(describeCause),
    attempt.trace && muted("trace ", html("code", {}, attempt.trace)));
}

function describeCause(cause) {
  const rival = rivalOf(cause);
  const name = rival ? html("a", { class: "rival", href: address(rival, rival.attempts.length - 1) }, cause.rival) : cause.rival;
  return html("div", {}, html("strong", {}, cause.text),
    name && html("p", {}, "changed by ", name, ` in revision ${cause.revision}`));
}

function followAddress() {
  const [, index, attempt] = /^#(\d+)(?:\.(\d+))?$/.exec(location.hash) ?? [];
  const branch = branches[index] ?? branches.find((it) => it.attempts.some((each) => each.causes.length));
  choose(branch, attempt === undefined ? branch && firstTroubled(branch) : Number(attempt));
}

function revealAddress() {
  followAddress();
  byId("detail").querySelector(".chosen")?.scrollIntoView({ block: "nearest" });
}

showTotals();
followAddress();
addEventListener("hashchange", revealAddress);
addEventListener("click", ({ target }) => {
  // A link to the current address changes no hash, though its branch may be out of sight.
  if (target.closest("a")?.getAttribute("href") === location.hash) revealAddress();
});
addEventListener("resize", () => turnTo(view.first));
byId("search").oninput = () => filter(byId("search").value, byId("verdict").value);
byId("verdict").onchange = () => filter(byId("search").value, byId("verdict").value, view.hotKey);
byId("earlier").onclick = () => turnTo(view.first - PAGE);
byId("later").onclick = () => turnTo(view.first + PAGE);
byId("overview").onclick = ({ clientX, currentTarget }) => {
  const { left, width } = currentTarget.getBoundingClientRect();
  turnTo(((clientX - left) / width) * view.listed.length - PAGE / 2);
};
