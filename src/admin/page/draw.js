// Names come from the wire and from manifests, so they only ever become text nodes.

const $ = id => document.getElementById(id);
const count = number => number.toLocaleString("en");
const percent = share => `${+(share * 100).toFixed(1)}%`;
const sum = numbers => numbers.reduce((a, b) => a + b, 0);
const clock = time => new Date(time).toLocaleTimeString();

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

// Replacing its rows would drop text that somebody is selecting.
function isPaused(table) {
  const selection = getSelection();
  return !selection.isCollapsed && table.contains(selection.anchorNode);
}

function fill(id, headings, rows, nothing) {
  if (isPaused($(id))) return;
  const cell = (content, at) => {
    const node = element("td", "", ...[content].flat().filter(part => part !== ""));
    node.dataset.heading = headings[at];
    return node;
  };
  const head = element("tr", "headings", ...headings.map(heading => element("th", "", heading)));
  const lines = rows.map(row => element("tr", "", ...row.map(cell)));
  $(id).replaceChildren(...rows.length ? [head, ...lines] : [element("tr", "", element("th", "", nothing))]);
}

function bytes(number) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(number, 1)) / 10));
  return `${+(number / 1024 ** power).toPrecision(3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function outcomes(counts) {
  const lines = Object.entries(counts).map(([outcome, number]) =>
    element("div", ["closed", "reset", "no_hello"].includes(outcome) ? "" : "warn", `${count(number)} ${outcome}`));
  return lines.length ? lines : element("span", "dim", "none");
}

function chart(rates, format) {
  const [width, height] = [120, 26];
  const shape = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  const top = Math.max(...rates, 1e-9);
  const x = at => width - (rates.length - 1 - at) * width / Math.max(rates.length - 1, 10);
  const points = rates.map((rate, at) => `${x(at)},${height - 1 - rate / top * (height - 3)}`).join(" ");
  const svg = shape("svg", {width, height, "aria-hidden": true});
  if (rates.length) svg.append(shape("polygon", {points: `${x(0)},${height} ${points} ${width},${height}`}), shape("polyline", {points}));
  return [svg, element("span", "dim", rates.length ? format(rates.at(-1)) : "…")];
}

const guards = set => Object.entries(set).map(([field, value]) => `${field} ${[value].flat().join(", ") || "nobody"}`);

// `recent` has each destination's connections within the window.
function shares(rule, recent) {
  const open = rule.destinations.filter(destination => !destination.drain);
  const drawn = open.every(destination => destination.standby) ? open : open.filter(destination => !destination.standby);
  const [weights, taken] = [sum(drawn.map(destination => destination.weight)), sum(recent)];
  return rule.destinations.map((destination, at) => {
    const [configured, actual] = [drawn.includes(destination) ? destination.weight / weights : 0, recent[at] / (taken || 1)];
    const [fillBar, mark] = [element("div", "actual"), element("div", "configured")];
    fillBar.style.width = percent(actual);
    mark.style.left = percent(configured);
    const setting = destination.drain ? "drained" : destination.standby ? "standby" : `set ${percent(configured)}`;
    const flags = ["transparent", "checksHost", "checksClient"].filter(flag => destination[flag]);
    const name = `→ ${destination.deploymentConfig}${flags.length ? ` (${flags.join(", ")})` : ""}`;
    const label = `${taken ? percent(actual) : "–"} (${setting})`;
    return element("div", "share dim", element("span", "", name), element("div", "bar", fillBar, mark), label);
  });
}

function explanation(found) {
  if (found.route === null) {
    return [found.refusal ? `Denied: ${found.refusal}` : "No route matches.", ...found.nearest.map(miss => `  ${miss.route}, rule ${miss.rule}: ${miss.reason}`)];
  }
  const rule = `Route ${found.route}, rule ${found.rule} (${found.matched})`;
  if (found.refusal) return [rule, `  Denied: ${found.refusal}`];
  const destination = to => {
    const role = to.drain ? ", drained" : to.standby ? ", standby" : "";
    const now = to.shareNow === undefined || percent(to.shareNow) === percent(to.share) ? "" : `; ${percent(to.shareNow)} at present`;
    return `  ${percent(to.share)} to ${to.deploymentConfig} (${to.endpoints.join(", ")})${role}${now}`;
  };
  const notes = [...guards(found.guards.rule), ...found.obstacle ? [`Failing: ${found.obstacle}`] : []];
  return [rule, ...found.destinations.map(destination), ...notes.map(note => `  ${note}`)];
}
