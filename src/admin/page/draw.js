// What each part of the page shows of the gateway's answers.

const RULES = 20;       // shown of a route, until all are asked for
const NAMES = 20;       // shown of a list, as the gateway does for a rule

const count = number => number.toLocaleString("en");
const percent = share => `${+(share * 100).toFixed(1)}%`;
const sum = numbers => numbers.reduce((a, b) => a + b, 0);
const clock = time => new Date(time).toLocaleTimeString();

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
  const [width, height] = [100, 26];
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

const lookups = to => ["reach", "family", "nameservers"].filter(field => to[field]?.length).map(field => `${field} ${[to[field]].flat().join(" ")}`);

function plainHttp(port, http) {
  const labels = (http?.destinations ?? []).map(to => to.deploymentConfig + (to.port ? `:${to.port}` : ""));
  const paths = http?.paths.length ? ` for ${http.paths.join(", ")}` : "";
  return port || labels.length ? [`plain HTTP${paths} to ${port ? `port ${port}` : labels.join(", ")}`] : [];
}

// Routes and Explain both describe a destination's share with this, from the same figures of the gateway's.
function shareWords(to) {
  const role = to.drain ? ", drained" : to.standby ? ", standby" : "";
  const now = percent(to.shareNow) === percent(to.share) ? "" : `; ${percent(to.shareNow)} now`;
  return [percent(to.share), role + now];
}

// `recent` has each destination's connections within the window.
function shares(rule, recent) {
  const taken = sum(recent);
  return rule.destinations.map((destination, at) => {
    const actual = recent[at] / (taken || 1);
    const fillBar = element("div", "actual");
    fillBar.style.width = percent(actual);
    const mark = element("div", "configured");
    mark.style.left = percent(destination.share);
    const flags = [...["transparent", "checksHost", "checksClient"].filter(flag => destination[flag]), ...lookups(destination)];
    const name = `→ ${destination.deploymentConfig}${flags.length ? ` (${flags.join(", ")})` : ""}`;
    const label = `${taken ? percent(actual) : "–"} (set ${shareWords(destination).join("")})`;
    const meter = element("div", "meter", element("div", "bar", fillBar, mark), label);
    return element("div", "share dim", element("span", "", name), meter);
  });
}

function rules(route, isWhole, longestWindow) {
  // The button stays when the route is whole, so that it keeps the focus.
  const more = text => {
    const button = keyed(element("button", "", isWhole ? "show fewer" : text), "more");
    button.dataset.route = route.name;
    button.setAttribute("aria-expanded", isWhole);
    return button;
  };
  const block = at => {
    const rule = route.rules[at];
    const left = rule.matchCount - rule.matches.length;
    const isLong = left > 0 || (isWhole && rule.matchCount > NAMES);
    const notes = [...rule.refuse ? ["refuses every client"] : guards(rule.guards), ...plainHttp(rule.httpPort, rule.http)];
    return keyed(element("div", "",
      element("div", "", rule.matches.join(", "), ...isLong ? [" ", more(`and ${count(left)} more`)] : []),
      element("div", "dim", (rule.unicodeNames ?? []).join(", ")),
      element("div", "dim", notes.join("; ")),
      ...shares(rule, route.recent[at])), at);
  };
  // The rules that the filter finds are the last to be left out.
  const foundFirst = [...route.rules.keys()].sort((a, b) => !route.rules[a].found - !route.rules[b].found);
  const shown = foundFirst.slice(0, isWhole ? Infinity : RULES).sort((a, b) => a - b);
  return [
    ...shown.map(block),
    route.rules.length > RULES ? more(`and ${count(route.rules.length - RULES)} more rules`) : "",
    route.window < longestWindow - 2 ? element("div", "dim", `over the last ${route.window} s`) : "",
  ];
}

const ingressRow = ingress => ({
  key: [ingress.name],
  cells: [
    ingress.name,
    [...ingress.listen.map(address => ingress.quic ? `${address} (with QUIC)` : ingress.forward ? `${address} (plain TCP)` : address), ...ingress.httpListen.map(address => `${address} (HTTP)`)].join(", "),
    guards(ingress.guards).join("; "),
    count(ingress.activeConnections),
    outcomes(ingress.outcomes),
  ],
});

const routeRow = (route, isWhole, longestWindow) => ({
  key: [route.ingress, route.name],
  cells: [
    [element("strong", "", route.name), element("div", "", route.description ?? ""), element("div", "dim", `on ${route.ingress}`)],
    rules(route, isWhole, longestWindow),
    chart(route.rates[0], rate => `${+rate.toFixed(1)}/s`),
    chart(route.rates[1], rate => `${bytes(rate)}/s`),
    count(route.activeConnections),
    outcomes(route.outcomes),
  ],
});

const STATE_COLOURS = {healthy: "good", "by name": "good", resting: "warn", unchecked: "warn", untried: "dim", draining: "dim", removed: "dim"};

function endpointRow(endpoint) {
  const state = endpoint.untried ? "untried" : endpoint.state;
  return {
    key: [endpoint.deploymentConfig, endpoint.address],
    cells: [
      endpoint.deploymentConfig,
      [endpoint.address, element("div", "dim", endpoint.written ?? "")],
      [element("span", STATE_COLOURS[state] ?? "bad", `● ${state}`), endpoint.lastResort ? element("div", "dim", "a last resort") : ""],
      count(endpoint.activeConnections),
      endpoint.lastError ? element("span", endpoint.error ? "" : "dim", `${clock(endpoint.lastErrorAt)} ${endpoint.lastError}`) : endpoint.error ?? "",
    ],
  };
}

const domainRow = ({metadata, host, unicodeHost, status}) => ({
  key: [metadata.namespace, metadata.name],
  cells: [
    [host, element("div", "dim", unicodeHost ?? "")],
    `${metadata.namespace}/${metadata.name}`,
    element("span", {Ready: "good", Failed: "bad"}[status.phase] ?? "warn", `● ${status.phase}`),
    status.expiresAt ? new Date(status.expiresAt).toLocaleString() : "",
    status.message,
  ],
});

const refusalRow = visit => ({
  key: [visit.id],
  cells: [
    clock(visit.time),
    visit.client,
    visit.ingress,
    [visit.sni ?? "", visit.alpn.length ? element("div", "dim", visit.alpn.join(", ")) : ""],
    element("span", "warn", visit.outcome),
    [visit.reason ?? "", ...(visit.failures ?? []).map(failure => element("div", "dim", `${failure.endpoint ?? failure.deploymentConfig}: ${failure.error}`))],
  ],
});

function explanation(found) {
  const hello = `${found.sni ?? "A hello without a name"}${found.alpn.length ? ` with ALPN ${found.alpn.join(", ")}` : ""}, on ingress ${found.ingress}`;
  const others = found.otherClients.map(line => `  Other clients: ${line}`);
  if (found.route === null) {
    const misses = found.nearest.map(miss => `  ${miss.route}, rule ${miss.rule}: ${miss.reason}`);
    return [hello, found.refusal ? `Denied: ${found.refusal}` : "No route matches.", ...misses, ...others];
  }
  const rule = `Route ${found.route}, rule ${found.rule} (${found.matched})`;
  const verdicts = to => (to.dials ? to.states ?? [] : []).map(at => `    ${at.address}: ${at.error ?? "permitted"}`);
  const byName = to => [...(to.dials ?? []).map(name => `    dials ${name}`), ...verdicts(to)];
  if (found.refusal) return [hello, rule, `  Denied: ${found.refusal}`, ...found.destinations.flatMap(byName), ...others];
  const destination = to => {
    const [share, remarks] = shareWords(to);
    const left = to.endpoints.length - NAMES;
    const endpoints = [...to.endpoints.slice(0, NAMES), ...left > 0 ? [`and ${count(left)} more`] : []];
    return [`  ${share} to ${to.deploymentConfig} (${endpoints.join(", ") || "no endpoint"})${remarks}`, ...byName(to)];
  };
  const notes = [
    ...guards(found.guards.ingress).map(guard => `${guard}, for the whole ingress`),
    ...guards(found.guards.rule),
    ...found.obstacle ? [`Failing: ${found.obstacle}`] : [],
  ];
  return [hello, rule, ...found.destinations.flatMap(destination), ...notes.map(note => `  ${note}`), ...others];
}
