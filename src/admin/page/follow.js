// Asks the gateway each second, shows the answer, and keeps the filter and the question in the address.

const ROWS = 50;        // the gateway picks them, so a large table costs the page nothing
const WHOLE_ROUTES = 8; // each request names them, and has to fit the gateway's limit
const WINDOW = 60;      // seconds
const INTERVAL = 1000;
const OLD_AFTER = 4000;

const offsets = {routes: 0, endpoints: 0, domains: 0};
let wholeRoutes = [];   // the routes that are shown with all their rules and names
let question = null;    // what was last explained, which is asked again with each poll
let chosenIngress = ""; // what the user chose in the menu, or the address did
let histories = new Map();
let state = ["loading", "dim"];
let heardAt = null;
let hasFailed = false;
let latestRefresh = 0;
let timer;

const filter = () => $("search").value.trim();

// Gives each route on show its rates, and its rules' connections within the window. Returns the longest window.
function track(status) {
  const time = Date.parse(status.time) / 1000;
  const next = new Map();
  for (const route of status.routes) {
    const totals = [route.activeConnections + sum(Object.values(route.outcomes)), route.bytesIn + route.bytesOut];
    const taken = route.rules.map(rule => rule.destinations.map(destination => destination.connections));
    // The window starts anew when a rule's destinations or their set shares change.
    const settings = route.rules.map(rule => rule.destinations.map(({connections, shareNow, ...setting}) => setting));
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

// Says which part of a list is on show, and offers the others.
function page(id, shown, found, total, order) {
  const from = offsets[id];
  const isCut = shown < found;
  const matching = found < total ? `${count(found)} found among ${count(total)}` : count(total);
  const first = filter() ? "best match" : order;
  setText(`${id}-note`, isCut ? `${count(from + 1)}–${count(from + shown)} of ${matching}, ${first} first` : matching);
  $(`${id}-pager`).hidden = !isCut;
  // A button that is really disabled would lose the focus.
  const [previous, next] = $(`${id}-pager`).children;
  previous.setAttribute("aria-disabled", from === 0);
  next.setAttribute("aria-disabled", from + shown >= found);
}

// Turns back to the last page of each list that has become too short for its offset, and says whether any had.
function turnBack(status) {
  const beyond = Object.keys(offsets).filter(id => offsets[id] && offsets[id] >= status[`${id}Found`]);
  for (const id of beyond) offsets[id] = Math.max(0, Math.ceil(status[`${id}Found`] / ROWS) - 1) * ROWS;
  return beyond.length > 0;
}

function showConfiguration(status) {
  const {config} = status;
  setText("reload", (config.loadedAt ? `Generation ${config.generation}, loaded at ${clock(config.loadedAt)}.` : "Not loaded yet.") +
    (config.error ? ` Refused at ${clock(config.failedAt)}:` : ""));
  setText("error", config.error ?? "");
  const left = config.warningCount - config.warnings.length;
  setText("warnings", [
    ...status.upgradeError ? [`The latest upgrade failed: ${status.upgradeError}`] : [],
    ...config.warnings,
    ...left ? [`and ${count(left)} more; \`snigate check\` shows them all`] : [],
  ].join("\n"));
  fill("ingresses", ["Ingress", "Listens on", "Guards", "Open", "Unrouted"], status.ingresses.map(ingressRow), "No ingress.");
}

// A chosen ingress stays in the menu when it is gone, so that no answer is silently about another.
function showIngressMenu(ingresses) {
  const menu = $("explain").ingress;
  const names = ingresses.map(ingress => ingress.name);
  const options = names.map(name => keyed(new Option(name, name), name));
  if (chosenIngress && !names.includes(chosenIngress)) options.push(keyed(new Option(`${chosenIngress} (gone)`, chosenIngress), chosenIngress));
  const wanted = chosenIngress || [menu.value, "default", ingresses.find(ingress => !ingress.forward)?.name, names[0]].find(name => names.includes(name));
  // An open menu has its own highlight, which any change would reset.
  if (options.length !== menu.length || options.some((option, at) => !option.isEqualNode(menu[at]))) {
    patchChildren(menu, options);
    menu.value = wanted;
  }
  menu.hidden = options.length < 2 && document.activeElement !== menu;
}

function show(status) {
  const none = what => filter() ? `No ${what} matches the filter.` : `No ${what}.`;
  const seconds = track(status);
  state = !status.ready ? ["not ready", "warn"] : status.config.error ? ["serving, with a stale configuration", "bad"] : ["serving", "good"];
  redraw("summary", () => setText("summary", `${count(status.activeConnections)} of at most ${count(status.connectionLimit)} connections · ` +
    `version ${status.version} · up since ${new Date(status.startedAt).toLocaleString()}`));
  redraw("configuration-section", () => showConfiguration(status));
  showIngressMenu(status.ingresses);
  redraw("routes-section", () => {
    setText("window", `Shares are of the new connections in the last ${seconds} s; – means that there were none.`);
    page("routes", status.routes.length, status.routesFound, status.routeCount, "busiest");
    const rows = status.routes.map(route => routeRow(route, wholeRoutes.includes(route.name), seconds));
    fill("routes", ["Route", "Rules, with actual and set shares", "Connections", "Traffic", "Open", "Ended"], rows, none("route"));
  });
  redraw("endpoints-section", () => {
    page("endpoints", status.endpoints.length, status.endpointsFound, status.endpointCount, "worst");
    fill("endpoints", ["Backend", "Endpoint", "State", "Open", "Last error"], status.endpoints.map(endpointRow), none("endpoint"));
  });
  redraw("domains-section", () => {
    $("domains-section").hidden = !status.domainCount;
    page("domains", status.domains.length, status.domainsFound, status.domainCount, "failed");
    fill("domains", ["Host", "Domain", "Phase", "Expires", "Message"], status.domains.map(domainRow), none("Domain"));
  });
  redraw("refused-section", () => {
    setText("refused-note", count(status.refused.length));
    fill("refused", ["Time", "Client", "Ingress", "Name", "Outcome", "Reason"], status.refused.map(refusalRow), none("refusal"));
  });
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
    : [...document.querySelectorAll("main .live")].some(isPaused) ? "A part of the page is paused while text in it is selected." : "";
  setText("notice", notice);
  Object.assign($("notice"), {hidden: !notice, className: isOld ? "bad" : "warn paused"});
}

// The page's address may be long, and as a Referer it would count against the gateway's limit on a request.
const ask = (path, query) => fetch(`${path}?${new URLSearchParams(query)}`, {signal: AbortSignal.timeout(10000), referrerPolicy: "no-referrer"});

async function refresh() {
  const mine = ++latestRefresh;
  clearTimeout(timer);
  const query = {limit: ROWS, q: filter(), related: true, routeOffset: offsets.routes, endpointOffset: offsets.endpoints, domainOffset: offsets.domains};
  const status = await ask("status", [...Object.entries(query), ...wholeRoutes.map(name => ["whole", name])])
    .then(answer => answer.json()).catch(() => null);
  if (mine !== latestRefresh) return;
  if (status && turnBack(status)) return refresh();
  timer = setTimeout(refresh, document.hidden ? 5 * INTERVAL : INTERVAL);
  hasFailed = !status;
  if (status) {
    heardAt = Date.now();
    show(status);
  }
  showFreshness();
  await explain();
}

async function explain() {
  if (!question) return;
  const asked = question;
  const ingress = $("explain").ingress.value;
  const text = await ask("explain", {...asked, ingress})
    .then(async answer => answer.ok ? explanation(await answer.json()).join("\n") : answer.text())
    .catch(() => "Can't reach the gateway.");
  if (asked === question && ingress === $("explain").ingress.value) redraw("explanation", () => setText("explanation", text));
}

// Shows what the user has just asked for, even in a part that a selection had paused.
function applyChange() {
  if (!getSelection().isCollapsed && !document.activeElement.matches("input")) getSelection().removeAllRanges();
  refresh();
  const settings = Object.entries({q: filter(), ...question, ingress: chosenIngress});
  const query = String(new URLSearchParams(settings.filter(([name, value]) => value || name === "host")));
  history.replaceState(null, "", location.pathname + (query && `?${query}`));
}

for (const id in offsets) {
  [...$(`${id}-pager`).children].forEach((button, isNext) => button.addEventListener("click", () => {
    if (button.getAttribute("aria-disabled") === "true") return;
    offsets[id] = Math.max(0, offsets[id] + (isNext ? ROWS : -ROWS));
    applyChange();
  }));
}
$("routes").addEventListener("click", ({target}) => {
  const {route} = target.dataset;
  if (route === undefined) return;
  wholeRoutes = wholeRoutes.includes(route) ? wholeRoutes.filter(name => name !== route) : [...wholeRoutes, route].slice(-WHOLE_ROUTES);
  applyChange();
});
$("search").addEventListener("input", () => {
  for (const id in offsets) offsets[id] = 0;
  applyChange();
});
$("explain").addEventListener("submit", event => {
  event.preventDefault();
  const {host, alpn, ingress} = event.target;
  question = {host: host.value, alpn: alpn.value};
  if (!ingress.hidden) chosenIngress = ingress.value;
  applyChange();
});
$("explain").ingress.addEventListener("change", ({target}) => {
  chosenIngress = target.value;
  applyChange();
});
document.addEventListener("selectionchange", showFreshness);
document.addEventListener("visibilitychange", refresh);
setInterval(showFreshness, INTERVAL);

// The address presets the boxes: /?q=shop, or /?host=shop.example.com&alpn=h2&ingress=office.
const preset = new URLSearchParams(location.search);
$("search").value = preset.get("q") ?? "";
for (const name of ["host", "alpn"]) $("explain")[name].value = preset.get(name) ?? "";
chosenIngress = preset.get("ingress") ?? "";
if (preset.has("host")) question = {host: preset.get("host"), alpn: preset.get("alpn") ?? ""};
refresh();
