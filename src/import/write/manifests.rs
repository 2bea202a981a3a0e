//! Writes planned ingresses as manifests.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use data_encoding::HEXLOWER;
use foldhash::HashMap;

use super::backends::{API_VERSION, Deployments, Names, Pool, present, proxy_version};
use super::networks::{guard, networks};
use super::plan::{Ingress, NonTls};
use super::rules::{Action, PlainHttp};
use super::yaml::{Fields, Yaml, list, map, scalar, scalars};
use crate::import::logic::{Case, Clients};
use crate::import::proxy::{Backend, Opening, Server, split_port};
use crate::import::report::Place;
use crate::import::source::Source;
use crate::model::{NamePattern, Role, duration};

/// Each line of a HostMap has a backend of its own. With more lines than this for one that DNS or the client's name
/// gives, a TlsRoute saves their lookups.
const MAX_REPEATS: usize = 20;

/// A rule with more names lists them on a line each.
const NAMES_IN_LINE: usize = 3;

pub fn write<'a>(ingresses: &[Ingress], source: &'a Source) -> Yaml<'a> {
    let mut writer = Writer {
        source,
        yaml: Yaml::new(&source.report),
        deployments: Deployments::default(),
        guards: HashMap::default(),
    };
    let mut names = Names::default();
    for ingress in ingresses {
        let name = names.take(&ingress.name);
        let context = Context {
            ingress,
            idle_timeout: ingress.idle_timeout(),
            has_allow: writer.guard(ingress.admits).iter().any(|(key, _)| *key == "allow"),
        };
        let is_host_map = suits_a_host_map(&ingress.rules);
        // What isn't TLS mostly goes where unknown names do, and then both have one backend to drain and to check.
        if let Some(Case { value: Action { to: Some(backend), .. }, .. }) =
            ingress.rules.last().filter(|last| is_host_map && last.condition.is_always())
        {
            writer.deployments.declare(backend, format!("{name}:*"));
        }
        let name = scalar(name);
        writer.ingress(&name, &context);
        let metadata = vec![("name", name.clone()), ("public-ingress", name)];
        match &ingress.rules[..] {
            [] => {}
            _ if is_host_map => writer.host_map(metadata, &context),
            _ => writer.route(metadata, &context),
        }
        writer.deployments.write(&mut writer.yaml);
    }
    writer.yaml
}

/// No rule hides a later one, so among names and wildcards the first match is the most specific too.
fn suits_a_host_map(rules: &[Case<Action>]) -> bool {
    let mut uses = HashMap::<_, usize>::default();
    rules.iter().all(|Case { condition, value, .. }| {
        let is_plain = condition.clients == Clients::EVERYONE
            && condition.alpn().is_none()
            && !matches!(condition.name(), NamePattern::Regex(_) | NamePattern::NoSni);
        is_plain
            && value.to.as_ref().is_none_or(|backend| {
                let count = *uses.entry(backend).and_modify(|count| *count += 1).or_insert(1);
                let has = |feature: fn(&Server) -> bool| backend.servers.iter().any(feature);
                Pool::all_of(backend).len() == 1
                    && (count == 1 || !has(|server| server.dialling.check.is_some()))
                    && (count <= MAX_REPEATS || (!has(Server::is_named) && backend.servers.len() == 1))
            })
    })
}

/// What the rules of an ingress needn't repeat.
struct Context<'a> {
    ingress: &'a Ingress,
    idle_timeout: Option<Duration>,
    has_allow: bool,
}

struct Writer<'a> {
    source: &'a Source,
    yaml: Yaml<'a>,
    deployments: Deployments,
    guards: HashMap<Clients, Fields>,
}

impl Writer<'_> {
    fn ingress(&mut self, name: &str, context: &Context<'_>) {
        let ingress = context.ingress;
        let offered =
            ingress.rules.iter().filter_map(|rule| rule.condition.alpn()).flat_map(|ids| ids.iter());
        let extra: BTreeSet<_> = offered.filter(|id| !["h2", "http/1.1"].contains(&id.as_str())).collect();
        let rate = |(count, window): (u32, Duration)| format!("{count}/{}", duration::format(window));
        let mut fields = present([
            ("listen", Some(scalars(&ingress.listen))),
            ("httpListen", (!ingress.http_listen.is_empty()).then(|| scalars(&ingress.http_listen))),
            (
                "acceptProxyProtocol",
                ingress.proxy_senders.map(|senders| networks(&self.source.solver.set(senders))),
            ),
            ("extraAlpn", (!extra.is_empty()).then(|| scalars(extra))),
            (
                "helloTimeout",
                ingress.hello_timeout.filter(|it| *it != Duration::from_secs(10)).map(duration::format),
            ),
            (
                "idleTimeout",
                context.idle_timeout.filter(|it| *it != Duration::from_secs(3600)).map(duration::format),
            ),
            ("maxConnections", ingress.limits.connections.map(|most| most.to_string())),
            ("maxConnectionsPerClient", ingress.limits.per_client.map(|most| most.to_string())),
            ("maxRatePerClient", ingress.limits.rate.map(rate)),
        ]);
        fields.extend(self.guard(ingress.admits));
        self.yaml.document(API_VERSION, "PublicIngress", vec![("name", name.to_owned())], ingress.place);
        self.yaml.fields(2, &fields);
        if let Some(case) = &ingress.forward {
            let action = map(&self.short_action(case, context));
            self.commented(2, &format!("forward: {action}"), case, context);
        }
        if !ingress.non_tls.is_empty() {
            self.yaml.line(2, "nonTls:");
        }
        for NonTls { opening, after_silence, case } in &ingress.non_tls {
            let start = |bytes: &Vec<u8>| match str::from_utf8(bytes) {
                Ok(text) if bytes.iter().all(u8::is_ascii_graphic) && !text.starts_with("hex:") => {
                    scalar(text)
                }
                _ => scalar(format!("hex:{}", HEXLOWER.encode(bytes))),
            };
            let mut fields = present([
                ("protocol", (*opening == Opening::Http).then(|| "http".to_owned())),
                (
                    "startsWith",
                    if let Opening::StartsWith(bytes) = opening { Some(start(bytes)) } else { None },
                ),
                ("afterSilence", after_silence.map(duration::format)),
                ("client", self.client(case)),
            ]);
            fields.extend(self.short_action(case, context));
            self.commented(4, &format!("- {}", map(&fields)), case, context);
        }
    }

    fn host_map(&mut self, metadata: Fields, context: &Context<'_>) {
        self.yaml.document("snigate.io/v1alpha1", "HostMap", metadata, context.ingress.place);
        self.yaml.line(2, "hosts:");
        for case in &context.ingress.rules {
            let pools = case.value.to.as_deref().map_or(Vec::new(), Pool::all_of);
            let mut fields = pools.first().map_or(Vec::new(), |pool| pool.fields(&self.source.report));
            fields.extend(self.handling(std::slice::from_ref(case), context));
            let value =
                if let [("endpoints", endpoints)] = &fields[..] { endpoints.clone() } else { map(&fields) };
            // Without its dot, a name of one label could be taken for a field.
            let key = match case.condition.name() {
                NamePattern::Exact(name) if !name.as_str().contains('.') => format!("{name}."),
                name => name.to_string(),
            };
            self.commented(4, &format!("{}: {value}", scalar(key)), case, context);
        }
    }

    fn route(&mut self, metadata: Fields, context: &Context<'_>) {
        self.yaml.document(API_VERSION, "TlsRoute", metadata, context.ingress.place);
        self.yaml.line(2, "rules:");
        let is_one_rule = |a: &Case<Action>, b: &Case<Action>| {
            a.value == b.value
                && a.condition.clients == b.condition.clients
                && a.condition.alpn() == b.condition.alpn()
        };
        for cases in context.ingress.rules.chunk_by(is_one_rule) {
            let places: Vec<_> =
                cases.iter().map(|case| case.place.unwrap_or(context.ingress.place)).collect();
            self.yaml.from(places.clone());
            self.yaml.line(4, "- matches:");
            let conditions = present([
                ("alpn", cases[0].condition.alpn().map(|ids| scalars(ids.iter()))),
                ("client", self.client(&cases[0])),
            ]);
            for key in ["sniHost", "sniRegex", "noSni"] {
                let named = cases
                    .iter()
                    .zip(&places)
                    .map(|(case, place)| (name_field(case.condition.name()), *place));
                let names: Vec<_> = named
                    .filter(|((own, _), _)| *own == key)
                    .map(|((_, name), place)| (name, place))
                    .collect();
                self.one_match(key, &names, &conditions);
            }
            let to = cases[0].value.to.as_ref();
            let mut fields = present([("destinations", to.map(|backend| self.destinations(backend)))]);
            fields.extend(self.handling(cases, context));
            self.yaml.line(6, "action:");
            self.yaml.fields(8, &fields);
        }
    }

    fn one_match(&mut self, key: &str, names: &[(String, Place)], conditions: &Fields) {
        let Some((first, place)) = names.first() else { return };
        let comment = self.yaml.comment(*place, None);
        if names.len() == 1 || key == "noSni" {
            self.yaml.line(8, format_args!("- {key}: {first}  {comment}"));
        } else if names.len() <= NAMES_IN_LINE && names.iter().all(|(_, own)| own == place) {
            self.yaml.line(
                8,
                format_args!("- {key}: {}  {comment}", list(names.iter().map(|(name, _)| name.clone()))),
            );
        } else {
            self.yaml.line(8, format_args!("- {key}:"));
            for (name, place) in names {
                self.yaml.line(12, format!("- {name}  {}", self.yaml.comment(*place, None)));
            }
        }
        self.yaml.fields(10, conditions);
    }

    /// The action of `forward`, or of an entry of `nonTls`.
    fn short_action(&mut self, case: &Case<Action>, context: &Context<'_>) -> Fields {
        let mut fields = match &case.value.to {
            Some(backend) if let [only] = self.deployments.destinations(backend, &self.source.report) => {
                only.clone()
            }
            Some(backend) => vec![("destinations", self.destinations(backend))],
            None => Vec::new(),
        };
        fields.extend(self.handling(std::slice::from_ref(case), context));
        fields
    }

    /// All of the action that `cases` share, but for where its TLS goes.
    fn handling(&mut self, cases: &[Case<Action>], context: &Context<'_>) -> Fields {
        let action = &cases[0].value;
        let Some(backend) = &action.to else { return vec![("refuse", "true".to_owned())] };
        let mut fields = self.guard(action.admits);
        if action.is_by_name() {
            let is_confined = context.has_allow || fields.iter().any(|(key, _)| *key == "allow");
            if self.note_by_name(cases, is_confined, context) {
                fields.insert(0, ("allow", networks(&self.source.solver.set(Clients::EVERYONE))));
            }
        }
        if Some(backend.idle_timeout) != context.idle_timeout {
            fields.push(("idleTimeout", duration::format(backend.idle_timeout)));
        }
        fields.extend(action.http.iter().flat_map(|http| self.plain_http(backend, http)));
        fields
    }

    /// Says whether the rule has to say that it is meant for everyone.
    fn note_by_name(&self, cases: &[Case<Action>], is_confined: bool, context: &Context<'_>) -> bool {
        let report = &self.source.report;
        let action = &cases[0].value;
        for backend in action.backends().filter(|backend| backend.is_by_name()) {
            let reason = "a name that the client gives now leads only to public addresses: private ones and this machine are out of its reach";
            report.leave(
                backend.origin.0,
                reason,
                "to let it lead to your own networks, list them in the backend's `reach`",
            );
        }
        let takes_any_name = |case: &&Case<Action>| match case.condition.name() {
            NamePattern::Regex(regex) => {
                regex.suffix().matches('.').count() < 2 && regex.as_str().contains(".*")
            }
            name => name.is_broad(),
        };
        for case in cases
            .iter()
            .filter(takes_any_name)
            .filter(|case| !is_confined && case.condition.clients == Clients::EVERYONE)
        {
            let reason = "this is an open proxy, as it was in the source: any client can have it dial a name of that client's choice";
            report.note(
                case.place.unwrap_or(context.ingress.place),
                reason,
                "put your clients' networks in its `allow`",
            );
        }
        let has_groups = action.backends().any(|backend| backend.groups_of.is_some());
        !is_confined && (has_groups || cases.iter().any(|case| case.condition.name().is_broad()))
    }

    fn plain_http(&mut self, tls: &Backend, PlainHttp { to, paths }: &PlainHttp) -> Fields {
        let port = same_hosts_port(tls, to);
        let header = |backend: &Backend| backend.servers[0].dialling.proxy_protocol;
        let http = present([
            ("destinations", port.is_none().then(|| self.destinations(to))),
            ("paths", (!paths.is_empty()).then(|| scalars(paths))),
            (
                "proxyProtocol",
                (port.is_some() && header(tls) != header(to)).then(|| proxy_version(header(to))),
            ),
        ]);
        present([("httpPort", port.map(str::to_owned)), ("http", (!http.is_empty()).then(|| map(&http)))])
    }

    fn destinations(&mut self, backend: &Rc<Backend>) -> String {
        list(self.deployments.destinations(backend, &self.source.report).iter().map(map))
    }

    fn guard(&mut self, admitted: Clients) -> Fields {
        let solver = &self.source.solver;
        let fields = self.guards.entry(admitted).or_insert_with(|| guard(&solver.set(admitted)));
        if solver.spend(fields.iter().map(|(_, written)| written.len()).sum()) {
            fields.clone()
        } else {
            Vec::new()
        }
    }

    fn client(&self, case: &Case<Action>) -> Option<String> {
        let solver = &self.source.solver;
        let clients = Some(case.condition.clients)
            .filter(|clients| *clients != Clients::EVERYONE && !solver.is_exhausted())?;
        Some(networks(&solver.set(clients))).filter(|written| solver.spend(written.len()))
    }

    fn commented(&mut self, indent: usize, text: &str, case: &Case<Action>, context: &Context<'_>) {
        let place = case.place.unwrap_or(context.ingress.place);
        let comment =
            self.yaml.comment(place, case.value.to.as_ref().and_then(|backend| backend.name.as_deref()));
        self.yaml.from(vec![place]);
        self.yaml.line(indent, format_args!("{text}  {comment}"));
    }
}

fn name_field(name: &NamePattern) -> (&'static str, String) {
    match name {
        NamePattern::Regex(regex) => ("sniRegex", scalar(regex.as_str())),
        NamePattern::NoSni => ("noSni", "true".to_owned()),
        name => ("sniHost", scalar(name)),
    }
}

/// The one port of `http`, if but for that and the PROXY header it is `tls` again.
fn same_hosts_port<'a>(tls: &Backend, http: &'a Backend) -> Option<&'a str> {
    let first = http.servers.first()?;
    let port = split_port(&first.endpoint).1.filter(|port| port.parse::<u16>().is_ok())?;
    let is_twin = |(own, other): (&Server, &Server)| {
        let has_rivals = http.servers.iter().filter(|it| it.role != Role::Drained).nth(1).is_some();
        (split_port(&own.endpoint).0, Some(port)) == split_port(&other.endpoint)
            && (own.weight, own.role, &own.dialling.dns, own.dialling.transparent)
                == (other.weight, other.role, &other.dialling.dns, other.dialling.transparent)
            && (!has_rivals || own.dialling.check.is_some() == other.dialling.check.is_some())
            && (own.dialling.proxy_protocol, other.dialling.proxy_protocol)
                == (tls.servers[0].dialling.proxy_protocol, first.dialling.proxy_protocol)
    };
    (tls.servers.len() == http.servers.len()
        && tls.balance == http.balance
        && tls.servers.iter().zip(&http.servers).all(is_twin))
    .then_some(port)
}
