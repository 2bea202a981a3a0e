//! Finds side doors, and closes them. The gateway judges only a connection's first bytes, so a client who can reach a server by any
//! way can ask it there for any name that it serves.

use std::net::IpAddr;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::ways::{ListedName, PoolId, ServerKey, Ways, has_guards, pool_id, servers};
use crate::model::{
    Access, ActionTarget, ClientSet, ClosedWay, Condition, Destination, Endpoints, Kind, NamePattern, Reason,
    Route, Routing,
};
use crate::route::{Choice, RulesByHost};

/// A way by which a client who is kept from a name can reach that name's server.
#[derive(Clone)]
pub struct SideDoor<'a> {
    pub open: Choice,
    pub guarded: GuardedName<'a>,
    server: ServerKey,
    /// The lowest address that it lets in.
    client: IpAddr,
}

/// A name that is kept from some clients, at one of its destinations.
#[derive(Clone)]
pub struct GuardedName<'a> {
    pub way: Choice,
    name: &'a NamePattern,
    destination: &'a Destination,
    welcome: Rc<ClientSet>,
    /// The other ingresses that serve it to everyone. Such an ingress may be private by its address alone, so it
    /// counts only for clients who can reach it.
    open_on: Vec<usize>,
}

impl GuardedName<'_> {
    /// A client who is kept from this name, and whom `way` admits.
    fn outsider(&self, ways: &Ways<'_>, way: Choice) -> Option<IpAddr> {
        let all = &ways.routing.ingresses;
        let is_open = self.open_on.iter().any(|at| all[*at].is_reachable_from(&all[ways.ingress(way)]));
        ways.audience(way).first_outside(&self.welcome).filter(|_| !is_open)
    }
}

/// At most one for each open way, in the order of the routes.
pub fn side_doors<'a>(ways: &Ways<'a>, endpoints: &Endpoints) -> Vec<SideDoor<'a>> {
    let mut servers = ServerCache { endpoints, by_pool: HashMap::default() };
    let names = guarded_names(ways, &mut servers);
    let mut doors = by_the_name_itself(ways, &names, &mut servers);

    // Names that share a pool and their clients are judged as one, and so are such ways. That keeps the work linear.
    let mut pools = HashSet::default();
    let mut seen = HashSet::default();
    let mut by_server = HashMap::<ServerKey, Vec<&GuardedName<'_>>>::default();
    let clients = |name: &GuardedName<'a>| (Rc::as_ptr(&name.welcome), name.open_on.clone());
    for name in names.iter().filter(|name| pools.insert((pool_id(name.destination), clients(name)))) {
        for server in servers.of(name.destination).iter() {
            if seen.insert((server.clone(), clients(name), name.destination.backend.checks_host)) {
                by_server.entry(server.clone()).or_default().push(name);
            }
        }
    }
    // Names whose backend checks the Host go last, where a search for a way over TLS stops.
    by_server.values_mut().for_each(|names| names.sort_by_key(|name| name.destination.backend.checks_host));
    let mut verdicts = HashMap::default();
    for open in ways.all().filter(|way| !by_server.is_empty() && ways.is_live(*way)) {
        let is_tls = matches!(ways.rule(open).condition, Condition::Hello(_));
        let audience = ways.audience(open);
        let door_at = |server: &ServerKey| {
            let names = by_server.get(server)?.iter().copied();
            names.take_while(|name| !(is_tls && name.destination.backend.checks_host)).find_map(|name| {
                let client = name.outsider(ways, open)?;
                Some(SideDoor { open, guarded: name.clone(), server: server.clone(), client })
            })
        };
        let door = ways.open_destinations(open).find_map(|to| {
            let judge = || servers.of(to).iter().find_map(door_at);
            verdicts.entry((pool_id(to), Rc::as_ptr(&audience), is_tls)).or_insert_with(judge).clone()
        });
        doors.extend(door.map(|door| SideDoor { open, ..door }));
    }
    doors.sort_by_key(|door| (door.open.route, door.open.rule));
    doors.dedup_by_key(|door| door.open);
    doors
}

/// Each name that is kept from some client, once for each destination whose backend doesn't judge clients itself.
fn guarded_names<'a>(ways: &Ways<'a>, servers: &mut ServerCache<'a, '_>) -> Vec<GuardedName<'a>> {
    let mut winners = HashMap::<ListedName<'_>, Vec<Choice>>::default();
    let mut listings = Vec::new();
    for way in ways.all() {
        for listing in ways.listings(way) {
            if ways.taker(ways.ingress(way), listing) == Some(way) {
                winners.entry(listing).or_default().push(way);
            }
            // A rule that can never win still says which server has the name.
            listings.push((way, listing));
        }
    }

    let everyone = ClientSet::everyone();
    let mut unions = HashSet::<Rc<ClientSet>>::default();
    let mut names = Vec::new();
    for (way, listing) in listings {
        let route = &ways.routing.routes[way.route];
        let http = route.http_rule(way.rule).map_or(&[][..], |at| route.rules[at].action.destinations());
        let own = ways.audience(way).welcome.clone();
        for (at, destination) in ways.rule(way).action.destinations().iter().enumerate() {
            if destination.backend.checks_client || *own == everyone {
                continue;
            }
            // A name that several ingresses lead to the same server has the clients of them all.
            let offers = [Some(listing), listing.alpn.map(|_| ListedName { alpn: None, ..listing })];
            let twins = offers.iter().flatten().filter_map(|offer| winners.get(offer)).flatten();
            let mut welcome = own.clone();
            let mut open_on = Vec::new();
            for &twin in twins.filter(|twin| ways.ingress(**twin) != route.ingress) {
                let is_alike =
                    ways.open_destinations(twin).any(|to| servers.shared(to, destination).is_some());
                if is_alike && *ways.audience(twin).welcome == everyone {
                    open_on.push(ways.ingress(twin));
                } else if is_alike {
                    let union = Rc::new(welcome.union(&ways.audience(twin).welcome));
                    welcome = unions.get(&union).cloned().unwrap_or(union);
                    unions.insert(welcome.clone());
                }
            }
            // A destination for plain HTTP has the TLS port too, so it covers both of the name's ports.
            let destination = http.get(at).unwrap_or(destination);
            names.push(GuardedName { way, name: listing.name, destination, welcome, open_on });
        }
    }
    names
}

/// `checksHost` is no help where the SNI is the guarded name, and another ALPN offer or a wider match lets it in.
fn by_the_name_itself<'a>(
    ways: &Ways<'a>,
    names: &[GuardedName<'a>],
    servers: &mut ServerCache<'a, '_>,
) -> Vec<SideDoor<'a>> {
    let mut doors = Vec::new();
    for name in names.iter().filter(|name| name.destination.backend.checks_host) {
        for open in ways.takers(name.name).into_iter().filter(|open| *open != name.way) {
            let Some(client) = name.outsider(ways, open) else { continue };
            let server = ways.open_destinations(open).find_map(|to| servers.shared(to, name.destination));
            doors.extend(server.map(|server| SideDoor { open, guarded: name.clone(), server, client }));
        }
    }
    doors
}

impl<'a> SideDoor<'a> {
    pub fn reason(&self, ways: &Ways<'_>) -> Reason {
        let Self { guarded: GuardedName { name, destination, .. }, server, .. } = self;
        let open = &ways.routing.routes[self.open.route];
        let rule = ways.rule(self.open);
        let ingress = &ways.routing.ingresses[open.ingress].id;
        let way = match rule.condition {
            Condition::Hello(_) => format!("rule {} of `{}`", rule.number, open.id),
            Condition::Request(_) => format!("the `httpPort` of rule {} of `{}`", rule.number, open.id),
            Condition::OtherProtocol => format!("the `nonTls` of `{ingress}`"),
        };
        let guarded = &ways.routing.routes[self.guarded.way.route].id;
        let takes_name = ways.takers(name).contains(&self.open);
        let how = if takes_name { "takes that name too, and leads" } else { "leads" };
        // An `allow` of 0.0.0.0/0 is easily taken to mean everyone.
        let client = if self.client.is_ipv6() { "an IPv6 client" } else { "a client" };
        let cause = format!(
            "{client} who is kept from `{name}` (rule {} of `{guarded}`) can still reach it: {way} {how} to the same endpoint, {server}",
            ways.rule(self.guarded.way).number
        );

        let id = &destination.backend.id;
        let on = if id.kind() == Kind::Service { "in a BackendPolicy for" } else { "on" };
        let checks_client = format!("`checksClient: true` {on} `{id}` if it judges clients itself");
        let is_at_http_port = destination.http_port.is_some_and(|port| server.ends_with(&format!(":{port}")));
        let port =
            if is_at_http_port { "another backend port by `httpPort`" } else { "another backend port" };
        let help = match rule.condition {
            Condition::Hello(_) if !takes_name => format!(
                "serve `{name}` at {port}; or set `checksHost: true` {on} `{id}` if it refuses a request whose Host isn't its SNI, or {checks_client}"
            ),
            _ => format!(
                "serve `{name}` at {port}, give both ways the same guards, or set {checks_client}; `checksHost` can't close this way"
            ),
        };
        Reason::new(cause, help)
    }
}

struct ServerCache<'a, 'e> {
    endpoints: &'e Endpoints,
    /// Each list is sorted.
    by_pool: HashMap<PoolId<'a>, Rc<[ServerKey]>>,
}

impl<'a> ServerCache<'a, '_> {
    fn of(&mut self, to: &'a Destination) -> Rc<[ServerKey]> {
        let list = || {
            let mut list = servers(to, self.endpoints);
            list.sort_unstable();
            list.into()
        };
        self.by_pool.entry(pool_id(to)).or_insert_with(list).clone()
    }

    fn shared(&mut self, a: &'a Destination, b: &'a Destination) -> Option<ServerKey> {
        let of_b = self.of(b);
        self.of(a).iter().find(|server| of_b.binary_search(server).is_ok()).cloned()
    }
}

/// For the ways that can't be refused with their file: those of a cluster, where one object may hold up no other, and
/// those that depend on which Domain has been granted a host.
pub fn close_side_doors(routing: &mut Routing, endpoints: &Endpoints) {
    if has_guards(routing) {
        let ways = Ways::new(routing);
        let doors = side_doors(&ways, endpoints).iter().map(|door| (door.open, door.reason(&ways))).collect();
        close(routing, doors);
    }
}

/// Only a hello meets an endpoint's demand for a certificate, so no other protocol may lead to an enforced host's
/// backend. `served` still knows the backends of a host whose owner has since gone.
pub fn close_ways_to_enforced_hosts(routing: &mut Routing, endpoints: &Endpoints, served: &Routing) {
    note_enforced_backends(routing, served);
    let by_backend: HashMap<_, _> =
        routing.hosts.iter().flat_map(|policy| policy.backends.iter().map(|id| (id, &policy.host))).collect();
    if by_backend.is_empty() {
        return;
    }
    let mut pools = HashSet::default();
    let mut by_server = HashMap::default();
    for to in routing.destinations().filter(|to| to.http_port.is_none() && pools.insert(pool_id(to))) {
        if let Some(host) = by_backend.get(&to.backend.id) {
            by_server.extend(servers(to, endpoints).into_iter().map(|server| (server, *host)));
        }
    }

    let mut ways = Vec::new();
    for (route, written) in routing.routes.iter().enumerate() {
        for (rule, written) in written.rules.iter().enumerate() {
            let field = match written.condition {
                Condition::Hello(_) => continue,
                Condition::Request(_) => "httpPort",
                Condition::OtherProtocol => "nonTls",
            };
            let reason = written.action.destinations().iter().find_map(|to| {
                let backend = &to.backend.id;
                let at_same_server = || servers(to, endpoints).iter().find_map(|server| by_server.get(server));
                let host = by_backend.get(backend).or_else(at_same_server)?;
                Some(Reason::new(
                    format!("`{field}` is closed: it leads to `{backend}`, a backend of {host}, which enforces mTLS"),
                    "remove it, or lead it to a backend that serves no enforced host",
                ))
            });
            ways.extend(reason.map(|reason| (Choice { route, rule }, reason)));
        }
    }
    close(routing, ways);
}

/// `ways` are in the order of the routes.
fn close(routing: &mut Routing, ways: Vec<(Choice, Reason)>) {
    for (way, why) in ways.into_iter().rev() {
        let Route { id, ingress, rules, .. } = &mut routing.routes[way.route];
        let rule = &mut rules[way.rule];
        let condition = rule.condition.clone();
        let closed = ClosedWay { route: id.clone(), ingress: *ingress, rule: rule.number, condition, why };
        routing.closed.push(closed);
        match rule.condition {
            Condition::Hello(_) => rule.action.target = ActionTarget::Refuse,
            Condition::Request(_) => drop(rules.remove(way.rule)),
            Condition::OtherProtocol => {
                routing.ingresses[*ingress].after_silence = None;
                routing.routes.remove(way.route);
            }
        }
    }
}

fn note_enforced_backends(routing: &mut Routing, served: &Routing) {
    let Routing { routes, hosts, .. } = routing;
    let is_open = |access: &Access| matches!(access, Access::Open { .. });
    let enforced = hosts.iter().filter(|policy| !is_open(&policy.access));
    let rules = RulesByHost::new(routes, enforced.map(|policy| &policy.host));
    let before: HashMap<_, _> = served.hosts.iter().map(|policy| (&policy.host, &policy.backends)).collect();
    for policy in hosts.iter_mut().filter(|policy| !is_open(&policy.access)) {
        let is_its_own = |route: &Route| match &policy.access {
            Access::Open { owner } | Access::Enforced { owner } => route.id == *owner,
            Access::ClosedOn(closed) => closed.contains(&route.id),
            Access::Closed => route.id.scope().namespace() == policy.domain.namespace(),
        };
        let choices = rules.matching(&policy.host).map(|(_, choice)| choice);
        let own = choices.filter(|choice| is_its_own(&routes[choice.route]));
        let destinations =
            own.flat_map(|choice| routes[choice.route].rules[choice.rule].action.destinations());
        let mut backends: Vec<_> = destinations.map(|destination| destination.backend.id.clone()).collect();
        if policy.access == Access::Closed {
            backends.extend(before.get(&policy.host).into_iter().copied().flatten().cloned());
        }
        backends.sort();
        backends.dedup();
        policy.backends = backends;
    }
}
