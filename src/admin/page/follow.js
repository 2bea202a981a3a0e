// Asks the gateway each second, and shows the answer.

const ROWS = 50;        // the gateway picks them, so a large table costs the page nothing
const RULES = 20;
const WINDOW = 60;      // seconds
const INTERVAL = 1000;
const OLD_AFTER = 4000;

const offsets = {routes: 0, endpoints: 0, domains: 0, refused: 0};
let wholeRoute = "";    // the one route that is shown with all its rules and names
let question = null;    // what was last explained, which is asked again with each poll
let histories = new Map();
let state = ["loading", "dim"];
let heardAt = null;
let hasFailed = false;
let latest = 0;
let timer;

// Gives each route on show its rates, and its rules' connections within the window. Returns the longest window.
function track(status) {
  const time = Date.parse(status.time) / 1000;
  const next = new Map();
  for (const route of status.routes) {
    const totals = [route.activeConnections + sum(Object.values(route.outcomes)), route.bytesIn + route.bytesOut];
    const taken = route.rules.map(rule => rule.destinations.map(destination => destination.connections));
    // The counts start anew when a rule's destinations change.
    const settings = route.rules.map(rule => rule.destinations.map(({connections, ...setting}) => setting));
    const key = JSON.stringify([route.ingress, route.name, settings]);
    const isKept = sample => time - sample.time <= WINDOW && time - sample.time >= 0.2 && sample.totals[0] <= totals[0];
    const samples = [...(histories.get(key) ?? []).filter(isKept), {time, totals, taken}];
    next.set(key, samples);
    route.rates = totals.map((_, at) => samples.slice(1).map((sample, before) =>
      Math.max(0, sample.totals[at] - samples[before].totals[at]) / (sample.time - samples[before].time)));
    route.recent = taken.map((counts, rule) => counts.map((now, at) => Math.max(0, now - samples[0].taken[rule][at])));
    route.window = Math.round(time - samples[0].time);
  }
  histories = next;
  return Math.max(0, ...status.routes.map(route => route.window));
}

function rules(route, longestWindow) {
  const more = text => {
    const button = element("button", "", text);
    // A click could fall between two redraws.
    button.onpointerdown = button.onclick = () => { wholeRoute = route.name; refresh(); };
    return button;
  };
  const shown = route.name === wholeRoute ? route.rules : route.rules.slice(0, RULES);
  return [
    ...shown.flatMap((rule, at) => {
      const left = rule.matchCount - rule.matches.length;
      const notes = [...guards(rule.guards), ...rule.httpPort ? [`plain HTTP to port ${rule.httpPort}`] : []];
      return [
        element("div", "", rule.matches.join(", "), ...left ? [" ", more(`and ${count(left)} more`)] : []),
        element("div", "dim", notes.join("; ")),
        ...shares(rule, route.recent[at]),
      ];
    }),
    shown.length < route.rules.length ? more(`and ${count(route.rules.length - shown.length)} more rules`) : "",
    route.window < longestWindow - 2 ? element("div", "dim", `over the last ${route.window} s`) : "",
  ];
}

// Says which part of a list is on show, and offers the others.
function page(id, shown, found, total, first) {
  if (offsets[id] && offsets[id] >= found) {
    offsets[id] = 0;
    refresh();
  }
  const [from, isCut] = [offsets[id], shown < found];
  const matching = found < total ? `${count(found)} found among ${count(total)}` : count(total);
  setText(`${id}-note`, isCut ? `${count(from + 1)}–${count(from + shown)} of ${matching}, ${first} first` : matching);
  const [previous, next] = $(`${id}-pager`).children;
  $(`${id}-pager`).hidden = !isCut;
  [previous.disabled, next.disabled] = [from === 0, from + shown >= found];
}

function showConfiguration(status) {
  const {config} = status;
  state = !status.ready ? ["not ready", "warn"] : config.error ? ["serving, with a stale configuration", "bad"] : ["serving", "good"];
  setText("summary", `${count(status.activeConnections)} of at most ${count(status.connectionLimit)} connections · ` +
    `version ${status.version} · up since ${new Date(status.startedAt).toLocaleString()}`);
  setText("reload", (config.loadedAt ? `Generation ${config.generation}, loaded at ${clock(config.loadedAt)}.` : "Not loaded yet.") +
    (config.error ? ` Refused at ${clock(config.failedAt)}:` : ""));
  setText("error", config.error ?? "");
  const left = config.warningCount - config.warnings.length;
  setText("warnings", [
    ...status.upgradeError ? [`The latest upgrade failed: ${status.upgradeError}`] : [],
    ...config.warnings,
    ...left ? [`and ${count(left)} more; \`snigate check\` shows them all`] : [],
  ].join("\n"));

  fill("ingresses", ["Ingress", "Listens on", "Guards", "Open", "Unrouted"], status.ingresses.map(ingress => [
    ingress.name, [...ingress.listen.map(address => ingress.quic ? `${address} (with QUIC)` : address), ...ingress.httpListen.map(address => `${address} (HTTP)`)].join(", "),
    guards(ingress.guards).join("; "), count(ingress.activeConnections), outcomes(ingress.outcomes),
  ]), "No ingress.");
  const [menu, names] = [$("explain").ingress, status.ingresses.map(ingress => ingress.name)];
  if (String(names) !== String([...menu.options].map(option => option.value))) {
    menu.replaceChildren(...names.map(name => new Option(name, name, false, name === "default")));
  }
  menu.hidden = names.length < 2;
}

function showLists(status) {
  const none = what => $("search").value.trim() ? `No ${what} matches the filter.` : `No ${what}.`;
  const first = order => $("search").value.trim() ? "best match" : order;
  const seconds = track(status);
  setText("window", `Shares are of the new connections in the last ${seconds} s; – means that there were none.`);
  page("routes", status.routes.length, status.routesFound, status.routeCount, first("busiest"));
  fill("routes", ["Route", "Rules, with actual and configured shares", "Connections", "Traffic", "Open", "Ended"], status.routes.map(route => [
    [element("strong", "", route.name), element("div", "", route.description ?? ""), element("div", "dim", `on ${route.ingress}`)],
    rules(route, seconds),
    chart(route.rates[0], rate => `${+rate.toFixed(1)}/s`),
    chart(route.rates[1], rate => `${bytes(rate)}/s`),
    count(route.activeConnections),
    outcomes(route.outcomes),
  ]), none("route"));

  page("endpoints", status.endpoints.length, status.endpointsFound, status.endpointCount, first("unhealthy"));
  fill("endpoints", ["Backend", "Endpoint", "State", "Open", "Last error"], status.endpoints.map(endpoint => [
    endpoint.deploymentConfig, endpoint.address,
    element("span", {healthy: "good", resting: "warn", draining: "dim", removed: "dim"}[endpoint.state] ?? "bad", `● ${endpoint.state}`),
    count(endpoint.activeConnections),
    endpoint.lastError ? element("span", endpoint.error ? "" : "dim", `${clock(endpoint.lastErrorAt)} ${endpoint.lastError}`) : endpoint.error ?? "",
  ]), none("endpoint"));

  $("domains-section").hidden = !status.domainCount;
  page("domains", status.domains.length, status.domainsFound, status.domainCount, first("failed"));
  fill("domains", ["Host", "Domain", "Phase", "Expires", "Message"], status.domains.map(({metadata, host, status}) => [
    host, `${metadata.namespace}/${metadata.name}`,
    element("span", {Ready: "good", Failed: "bad"}[status.phase] ?? "warn", `● ${status.phase}`),
    status.expiresAt ? new Date(status.expiresAt).toLocaleString() : "", status.message,
  ]), none("Domain"));

  page("refused", status.refused.length, status.refused.length, status.refused.length);
  fill("refused", ["Time", "Client", "Ingress", "Name", "Outcome", "Reason"], status.refused.map(visit => [
    clock(visit.time), visit.client, visit.ingress,
    [visit.sni ?? "", visit.alpn.length ? element("div", "dim", visit.alpn.join(", ")) : ""],
    element("span", "warn", visit.outcome),
    [visit.reason ?? "", ...(visit.failures ?? []).map(failure => element("div", "dim", `${failure.endpoint ?? failure.deploymentConfig}: ${failure.error}`))],
  ]), none("refusal"));
}

// The header stays in sight, and says whenever what is below it isn't live.
function showFreshness() {
  const age = Date.now() - heardAt;
  const isOld = hasFailed || (heardAt && !document.hidden && age > OLD_AFTER);
  const [text, className] = isOld ? ["can't reach the gateway", "bad"] : state;
  setText("state", text);
  $("state").className = className;
  document.body.classList.toggle("old", Boolean(isOld));
  const notice = isOld && heardAt ? `This is old: the last answer came at ${clock(heardAt)}, ${count(Math.round(age / 1000))} s ago.`
    : [...document.querySelectorAll("table")].some(isPaused) ? "A table is paused while text in it is selected." : "";
  setText("notice", notice);
  Object.assign($("notice"), {hidden: !notice, className: isOld ? "bad" : "warn"});
}

const ask = (path, query) => fetch(`${path}?${new URLSearchParams(query)}`, {signal: AbortSignal.timeout(10000)});

async function refresh() {
  const mine = ++latest;
  clearTimeout(timer);
  const status = await ask("status", {
    limit: ROWS, q: $("search").value, related: true, whole: wholeRoute,
    routeOffset: offsets.routes, endpointOffset: offsets.endpoints, domainOffset: offsets.domains,
  }).then(answer => answer.json()).catch(() => null);
  if (mine !== latest) return;
  timer = setTimeout(refresh, document.hidden ? 5 * INTERVAL : INTERVAL);
  hasFailed = !status;
  if (status) {
    heardAt = Date.now();
    showConfiguration(status);
    showLists(status);
  }
  showFreshness();
  await explain();
}

async function explain() {
  const asked = question;
  if (!asked) return;
  const text = await ask("explain", asked)
    .then(async answer => answer.ok ? explanation(await answer.json()).join("\n") : answer.text())
    .catch(() => "Can't reach the gateway.");
  if (asked === question) setText("explanation", text);
}

function submit(event) {
  event?.preventDefault();
  question = new FormData($("explain"));
  explain();
}

for (const id in offsets) {
  [...$(`${id}-pager`).children].forEach((button, isNext) => button.onclick = () => {
    offsets[id] = Math.max(0, offsets[id] + (isNext ? ROWS : -ROWS));
    refresh();
  });
}
$("search").addEventListener("input", () => {
  for (const id in offsets) offsets[id] = 0;
  refresh();
});
$("explain").addEventListener("submit", submit);
document.addEventListener("selectionchange", showFreshness);
document.addEventListener("visibilitychange", refresh);
setInterval(showFreshness, INTERVAL);

// A link can preset the boxes: /?q=shop, or /?host=shop.example.com&alpn=h2.
const preset = new URLSearchParams(location.search);
$("search").value = preset.get("q") ?? "";
for (const name of ["host", "alpn"]) $("explain")[name].value = preset.get(name) ?? "";
refresh().then(() => preset.has("host") && submit());
