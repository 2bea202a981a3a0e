//! Finds side doors. The gateway judges only a connection's first bytes, so a client who can reach a server by any
//! way can ask it there for any name that it serves.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::ways::{Listing, PoolId, Server, Ways, pool_id, servers};
use crate::model::hostname::NamePattern;
use crate::model::{ClientSet, Condition, Destination, Endpoints, Reason};
use crate::route::Choice;

/// A way by which a client who is kept from a name can reach that name's server.
#[derive(Clone)]
pub struct SideDoor<'a> {
    pub open: Choice,
    pub guarded: Choice,
    name: &'a NamePattern,
    destination: &'a Destination,
    server: Server,
}

/// A name that is kept from some clients, at one of its destinations.
struct GuardedName<'a> {
    way: Choice,
    name: &'a NamePattern,
    destination: &'a Destination,
    welcome: Rc<ClientSet>,
}

/// At most one for each open way, in the order of the routes.
pub fn side_doors<'a>(ways: &Ways<'a>, endpoints: &Endpoints) -> Vec<SideDoor<'a>> {
    let mut servers = ServerCache { endpoints, by_pool: HashMap::default() };
    let names = guarded_names(ways, &mut servers);
    let mut doors = by_the_name_itself(ways, &names, &mut servers);

    // Names that share a pool and their clients are judged as one, and so are such ways. That keeps the work linear.
    let mut seen = HashSet::default();
    let mut by_server = HashMap::<Server, Vec<&GuardedName<'_>>>::default();
    for name in
        names.iter().filter(|name| seen.insert((pool_id(name.destination), Rc::as_ptr(&name.welcome))))
    {
        for server in servers.of(name.destination).iter() {
            by_server.entry(server.clone()).or_default().push(name);
        }
    }
    let mut verdicts = HashMap::default();
    for open in ways.all().filter(|way| !by_server.is_empty() && ways.is_live(*way)) {
        let is_tls = matches!(ways.rule(open).condition, Condition::Hello(_));
        let admitted = ways.audience(open).admitted.clone();
        let is_exposed = |name: &&&GuardedName<'_>| {
            !(is_tls && name.destination.backend.checks_host) && !admitted.is_within(&name.welcome)
        };
        let exposed = ways.open_destinations(open).find_map(|to| {
            let judge = || {
                let at = |server: &Server| {
                    Some((*by_server.get(server)?.iter().find(is_exposed)?, server.clone()))
                };
                servers.of(to).iter().find_map(at)
            };
            verdicts.entry((pool_id(to), Rc::as_ptr(&admitted), is_tls)).or_insert_with(judge).clone()
        });
        doors.extend(exposed.map(|(name, server)| SideDoor::new(open, name, server)));
    }
    doors.sort_by_key(|door| (door.open.route, door.open.rule));
    doors.dedup_by_key(|door| door.open);
    doors
}

/// Leaves out those whose backend judges clients itself.
fn guarded_names<'a>(ways: &Ways<'a>, servers: &mut ServerCache<'a, '_>) -> Vec<GuardedName<'a>> {
    let mut winners = HashMap::<Listing<'_>, Vec<Choice>>::default();
    let mut listings = Vec::new();
    for way in ways.all() {
        for listing in
            ways.listings(way).filter(|listing| ways.taker(ways.ingress(way), *listing) == Some(way))
        {
            winners.entry(listing).or_default().push(way);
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
            let offers = [Some(listing), listing.alpn.map(|_| Listing { alpn: None, ..listing })];
            let twins = offers.iter().flatten().filter_map(|offer| winners.get(offer)).flatten();
            let mut welcome = own.clone();
            for &twin in twins.filter(|twin| ways.ingress(**twin) != route.ingress) {
                if ways
                    .rule(twin)
                    .action
                    .destinations()
                    .iter()
                    .any(|to| servers.shared(to, destination).is_some())
                {
                    let union = Rc::new(welcome.union(&ways.audience(twin).welcome));
                    welcome = unions.get(&union).cloned().unwrap_or(union);
                    unions.insert(welcome.clone());
                }
            }
            // The destination for plain HTTP stands for both ports.
            let destination = http.get(at).unwrap_or(destination);
            names.push(GuardedName { way, name: listing.name, destination, welcome });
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
        let mut takers = ways.takers(name.name);
        takers.retain(|taker| *taker != name.way && !ways.audience(*taker).admitted.is_within(&name.welcome));
        for open in takers {
            let server = ways.open_destinations(open).find_map(|to| servers.shared(to, name.destination));
            doors.extend(server.map(|server| SideDoor::new(open, name, server)));
        }
    }
    doors
}

impl<'a> SideDoor<'a> {
    fn new(open: Choice, name: &GuardedName<'a>, server: Server) -> Self {
        Self { open, guarded: name.way, name: name.name, destination: name.destination, server }
    }

    pub fn reason(&self, ways: &Ways<'_>) -> Reason {
        let Self { name, server, .. } = self;
        let open = &ways.routing.routes[self.open.route];
        let rule = ways.rule(self.open);
        let ingress = &ways.routing.ingresses[open.ingress].id;
        let way = match rule.condition {
            Condition::Hello(_) => format!("rule {} of `{}`", rule.number, open.id),
            Condition::Request(_) => format!("the `httpPort` of rule {} of `{}`", rule.number, open.id),
            Condition::OtherProtocol => format!("the `nonTls` of `{ingress}`"),
        };
        let guarded = &ways.routing.routes[self.guarded.route].id;
        let takes_name = ways.takers(name).contains(&self.open);
        let how = if takes_name { "takes that name too, and leads" } else { "leads" };
        let cause = format!(
            "a client who is kept from `{name}` (rule {} of `{guarded}`) can still reach it: {way} {how} to the same endpoint, {server}",
            ways.rule(self.guarded).number
        );

        let backend = &self.destination.backend.id;
        let checks_client = format!("`checksClient: true` on `{backend}` if it judges clients itself");
        let help = match rule.condition {
            Condition::Hello(_) if !takes_name => format!(
                "serve `{name}` at another backend port; or set `checksHost: true` on `{backend}` if it refuses a request whose Host isn't its SNI, or {checks_client}"
            ),
            _ => format!(
                "serve `{name}` at another backend port, give both ways the same guards, or set {checks_client}; `checksHost` can't close this way"
            ),
        };
        Reason::new(cause, help)
    }
}

struct ServerCache<'a, 'e> {
    endpoints: &'e Endpoints,
    /// Each list is sorted.
    by_pool: HashMap<PoolId<'a>, Rc<[Server]>>,
}

impl<'a> ServerCache<'a, '_> {
    fn of(&mut self, to: &'a Destination) -> Rc<[Server]> {
        let list = || {
            let mut list = servers(to, self.endpoints);
            list.sort_unstable();
            list.into()
        };
        self.by_pool.entry(pool_id(to)).or_insert_with(list).clone()
    }

    fn shared(&mut self, a: &'a Destination, b: &'a Destination) -> Option<Server> {
        let of_b = self.of(b);
        self.of(a).iter().find(|server| of_b.binary_search(server).is_ok()).cloned()
    }
}
