//! Finds side doors. The gateway judges only a connection's first bytes, so a client who can reach a server by any
//! way can ask it there for any name that it serves.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::ways::{ListedName, PoolId, ServerKey, Ways, pool_id, servers};
use crate::model::{
    Action, ClientSet, Condition, Destination, Endpoints, GuardedDestination, Kind, NamePattern, Reason,
    Routing,
};
use crate::route::Choice;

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
    let mut is_shared = HashMap::default();
    let mut verdicts = HashMap::default();
    for open in ways.all().filter(|_| !by_server.is_empty()) {
        // Most ways lead to no server of a guarded name, and that is far cheaper to tell than whom they admit.
        let has_guarded_server = |to: &'a Destination| {
            let find = || servers.of(to).iter().any(|server| by_server.contains_key(server));
            *is_shared.entry(pool_id(to)).or_insert_with(find)
        };
        if !ways.open_destinations(open).any(has_guarded_server) || !ways.is_live(open) {
            continue;
        }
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

/// The declared endpoints that a dial by name must not give every client a way to.
pub fn guarded_destinations(routing: &Routing, endpoints: &Endpoints) -> Vec<GuardedDestination> {
    if !routing.rule_actions().any(Action::dials_by_name) {
        return Vec::new();
    }
    let ways = Ways::new(routing);
    let mut shared = HashMap::<_, Arc<ClientSet>>::default();
    let mut seen = HashSet::default();
    let mut guarded = Vec::new();
    let names = guarded_names(&ways, &mut ServerCache { endpoints, by_pool: HashMap::default() });
    for GuardedName { destination, welcome, .. } in &names {
        if destination.backend.by_name.is_none() && seen.insert((pool_id(destination), Rc::as_ptr(welcome))) {
            let welcome =
                shared.entry(Rc::as_ptr(welcome)).or_insert_with(|| Arc::new((**welcome).clone())).clone();
            guarded.push(GuardedDestination {
                destination: (*destination).clone(),
                welcome,
                takes_any_hello: false,
            });
        }
    }
    guarded.extend(guarded_without_a_name(&ways));
    let enforced: HashSet<_> = routing.hosts.iter().flat_map(|policy| &policy.backends).collect();
    let mut seen = HashSet::default();
    for to in
        routing.destinations().filter(|to| enforced.contains(&to.backend.id) && seen.insert(pool_id(to)))
    {
        guarded.push(GuardedDestination {
            destination: to.clone(),
            welcome: Arc::default(),
            takes_any_hello: true,
        });
    }
    guarded
}

/// The destinations of `nonTls` and `forward` that no way gives to every client. Each has the clients of all its ways.
fn guarded_without_a_name(ways: &Ways<'_>) -> Vec<GuardedDestination> {
    let destinations =
        || ways.all().flat_map(|way| ways.rule(way).action.destinations().iter().map(move |to| (way, to)));
    let mut places = HashMap::default();
    let mut found = Vec::new();
    for (way, to) in destinations() {
        let has_no_name = matches!(ways.rule(way).condition, Condition::OtherProtocol(_) | Condition::Always);
        if has_no_name
            && !to.backend.checks_client
            && *places.entry(pool_id(to)).or_insert(found.len()) == found.len()
        {
            found.push((to, ClientSet::default()));
        }
    }
    for (way, to) in destinations() {
        if let Some(&at) = places.get(&pool_id(to)).filter(|_| ways.is_live(way)) {
            found[at].1 = found[at].1.union(&ways.audience(way).welcome);
        }
    }
    let guarded = found.into_iter().filter(|(_, welcome)| *welcome != ClientSet::everyone());
    guarded
        .map(|(to, welcome)| GuardedDestination {
            destination: to.clone(),
            welcome: welcome.into(),
            takes_any_hello: false,
        })
        .collect()
}

/// Each name that is kept from some client, once for each destination whose backend doesn't judge clients itself.
fn guarded_names<'a>(ways: &Ways<'a>, servers: &mut ServerCache<'a, '_>) -> Vec<GuardedName<'a>> {
    let everyone = ClientSet::everyone();
    let mut listings = Vec::new();
    let mut unions = HashSet::<Rc<ClientSet>>::default();
    let mut union = |one: &Rc<ClientSet>, other: &Rc<ClientSet>| {
        let both = Rc::new(one.union(other));
        let both = unions.get(&both).cloned().unwrap_or(both);
        unions.insert(both.clone());
        both
    };
    // A name that several matches of one rule list has the clients of them all.
    let mut clients = HashMap::<_, Rc<ClientSet>>::default();
    let keeps_out = |way: &Choice| {
        ways.listings(*way).any(|listing| *ways.audience_by(*way, Some(listing)).welcome != everyone)
    };
    for way in ways.all().filter(keeps_out) {
        for listing in ways.listings(way) {
            // A rule that can never win still says which server has the name.
            listings.push((way, listing));
            let own = &ways.audience_by(way, Some(listing)).welcome;
            let all = clients.entry((way, listing.name)).or_insert_with(|| own.clone());
            if !Rc::ptr_eq(all, own) {
                *all = union(all, own);
            }
        }
    }

    // A name's other rules count only if they are on another ingress.
    let has_others = ways.routing.ingresses.len() > 1;
    let winners = winners(ways, listings.iter().filter(|_| has_others).map(|(_, it)| it.name).collect());
    let mut names = Vec::new();
    for (way, listing) in listings {
        let route = &ways.routing.routes[way.route];
        let http = route.http_rule(way.rule).map_or(&[][..], |at| route.rules[at].action.destinations());
        let own = clients[&(way, listing.name)].clone();
        let tls = ways.rule(way).action.destinations();
        for destination in tls.iter().chain(http) {
            if destination.backend.checks_client || *own == everyone {
                continue;
            }
            // A name that several ingresses lead to the same server has the clients of them all.
            let listing = ListedName { clients: None, ..listing };
            let offers = [Some(listing), listing.alpn.map(|_| ListedName { alpn: None, ..listing })];
            let twins = offers.iter().flatten().filter_map(|offer| winners.get(offer)).flatten();
            let mut welcome = own.clone();
            let mut open_on = Vec::new();
            // Its plain HTTP goes by where its TLS leads.
            let compared = if tls.iter().any(|to| std::ptr::eq(to, destination)) {
                std::slice::from_ref(destination)
            } else {
                tls
            };
            for &(twin, listed) in twins.filter(|(twin, _)| ways.ingress(*twin) != route.ingress) {
                let mut pairs =
                    ways.open_destinations(twin).flat_map(|to| compared.iter().map(move |own| (to, own)));
                let is_alike = pairs.any(|(to, own)| servers.shared(to, own).is_some());
                let theirs = &ways.audience_by(twin, Some(listed)).welcome;
                if is_alike && **theirs == everyone {
                    open_on.push(ways.ingress(twin));
                } else if is_alike {
                    welcome = union(&welcome, theirs);
                }
            }
            names.push(GuardedName { way, name: listing.name, destination, welcome, open_on });
        }
    }
    names
}

/// For each listing of one of `names`, whatever its clients, the rules that list it and take it on their ingress.
fn winners<'a>(
    ways: &Ways<'a>,
    names: HashSet<&NamePattern>,
) -> HashMap<ListedName<'a>, Vec<(Choice, ListedName<'a>)>> {
    let mut winners = HashMap::<_, Vec<_>>::default();
    // An ingress for plain HTTP may only redirect the name, so its clients don't count as the name's elsewhere.
    for way in ways.all().filter(|way| !names.is_empty() && !ways.is_http_only(*way)) {
        for listing in ways.listings(way).filter(|listing| names.contains(listing.name)) {
            if ways.taker(ways.ingress(way), listing) == Some(way) {
                winners.entry(ListedName { clients: None, ..listing }).or_default().push((way, listing));
            }
        }
    }
    winners
}

/// `checksHost` is no help where the SNI is the guarded name, and another ALPN offer or a wider match lets it in.
fn by_the_name_itself<'a>(
    ways: &Ways<'a>,
    names: &[GuardedName<'a>],
    servers: &mut ServerCache<'a, '_>,
) -> Vec<SideDoor<'a>> {
    let mut doors = Vec::new();
    for name in names.iter().filter(|name| name.destination.backend.checks_host) {
        for open in ways.takers(name.name).into_iter().filter(|open| !ways.is_http_only(*open)) {
            let Some(client) = name.outsider(ways, open) else { continue };
            // The name's own rule may have other matches for more clients, which needn't cover this name.
            if open == name.way && !ways.takes(open, name.name, client) {
                continue;
            }
            let server = ways.open_destinations(open).find_map(|to| servers.shared(to, name.destination));
            doors.extend(server.map(|server| SideDoor { open, guarded: name.clone(), server, client }));
        }
    }
    doors
}

impl<'a> SideDoor<'a> {
    pub fn reason(&self, ways: &Ways<'_>) -> Reason {
        let Self { guarded: GuardedName { name, destination, .. }, server, .. } = self;
        let rule = ways.rule(self.open);
        let way = ways.describe(self.open);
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
