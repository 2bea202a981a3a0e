//! Finds the changes that let in a client who was kept out, and says how. Limits don't count.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use foldhash::{HashMap, HashSet};

use super::access::BackendKind::{ByName, Declared};
use super::access::{Access, Exit, ports, spellings};
use super::names::{Landing, NameChange, Sides, follow};
use super::settings::{ChangeSubject, SettingChange};
use crate::model::{ClientSet, Guards, ListenAddr, NamePattern, Reach};
use crate::view::objects::{
    ActionView, BackendView, DestinationView, DomainView, GuardsView, IngressView, Traffic, networks,
};
use crate::view::values::Spelt;

const NO_MTLS: &str = "clients without a certificate get in";

pub fn mark<'a>(sides: &Sides<'a>, names: &mut [NameChange<'a>], settings: &mut [SettingChange<'a>]) {
    let judge = Judge { sides, before: Access::new(&sides[0]), after: Access::new(&sides[1]) };
    let doors = judge.doors_of_backends(settings);
    let domains = sides[0].view.domains.iter().filter(|domain| domain.mtls && judge.loses_mtls(domain));
    let unenforced: HashSet<_> = domains.map(|domain| &*domain.name).collect();
    for change in names {
        let among = change.clients.as_deref();
        change.widening = change.after.and_then(|after| judge.name(change.before.as_ref(), &after, among));
    }
    for SettingChange { subject, field, widening, .. } in settings {
        *widening = match (&*subject, field.as_deref().unwrap_or_default()) {
            (ChangeSubject::Ingress(name), field) => judge.ingress(name, field),
            (ChangeSubject::Rule(pair), field) => judge.rule(&pair.landings, field),
            (ChangeSubject::Backend(name), "endpoints" | "defaultPort") => {
                doors.get(name).cloned().or_else(|| judge.by_name(name, "endpoints"))
            }
            (ChangeSubject::Backend(name), field @ ("reach" | "ports")) => judge.by_name(name, field),
            (ChangeSubject::Backend(name), field) => judge.backend(name, field),
            (ChangeSubject::Domain(_), "tlsStrategy" | "renewBefore" | "obstacle") => None,
            (ChangeSubject::Domain(name), _) => unenforced.contains(name).then(|| NO_MTLS.to_owned()),
        };
    }
}

struct Judge<'a, 'b> {
    sides: &'b Sides<'a>,
    before: Access<'a>,
    after: Access<'a>,
}

impl<'a> Judge<'a, '_> {
    /// A name that appears is compared with the ways that it had on other ingresses, or for other ALPN ids or clients.
    /// The change holds only `among` these clients, if some are given.
    fn name(
        &self,
        old: Option<&Landing<'a>>,
        new: &Landing<'a>,
        among: Option<&ClientSet>,
    ) -> Option<String> {
        if new.is_denied || *self.after.clients(new) == ClientSet::default() {
            return None;
        }
        let moved = match old {
            // `among` may hold the clients of several matches, and a landing has the `client` of only one.
            Some(old) => self.moved(&Landing { clients: None, ..*old }, new, among),
            None => {
                // What has no name is the same thing only on the same ingress.
                let is_alike =
                    |old: &&Landing<'a>| new.traffic.name().is_some() || old.ingress.name == new.ingress.name;
                let others = self.before.landings.get(&new.traffic).into_iter().flatten().filter(is_alike);
                let each: Option<Vec<_>> = others.map(|old| self.moved(old, new, among)).collect();
                each.and_then(|mut reasons| reasons.pop())
            }
        };
        moved.or_else(|| Some(self.openings(old, new).next()?.1))
    }

    fn moved(&self, old: &Landing<'a>, new: &Landing<'a>, among: Option<&ClientSet>) -> Option<String> {
        let now = self.after.clients(&Landing { clients: None, ..*new });
        gained(among.map(|among| now.intersection(among)).as_ref().unwrap_or(&now), &self.before.clients(old))
            .or_else(|| (old.has_mtls && !new.has_mtls).then(|| NO_MTLS.to_owned()))
            .or_else(|| {
                // A change of one ingress has a row of its own.
                let ingresses =
                    (old.ingress.name != new.ingress.name).then_some([old.ingress, new.ingress])?;
                let fields = ["listen", "httpListen", "acceptProxyProtocol"];
                fields.into_iter().find_map(|field| ingress_field(ingresses, field))
            })
    }

    fn ingress(&self, name: &str, field: &str) -> Option<String> {
        let [old, new] =
            self.sides.each_ref().map(|side| side.ingresses.get(name).map(|(ingress, _)| *ingress));
        if field != "fences" {
            return ingress_field([old?, new?], field);
        }
        old?.fences.iter().find_map(|fence| {
            let ways = follow(Traffic::Name(fence), name, self.sides);
            let mut opened = ways.into_iter().filter(|way| way.before.is_none());
            opened.find_map(|way| Some(format!("{fence} was closed, and falls to {}", way.after?.wildcard?)))
        })
    }

    fn rule(&self, [old, new]: &[Landing<'a>; 2], field: &str) -> Option<String> {
        let clients = self.after.clients_of_rule(new);
        let mut doors = self.openings(Some(old), new);
        let action = &old.rule.action;
        match field.split_once('.').unwrap_or((field, "")) {
            ("refuse", _) if action.refuse => gained(&clients, &ClientSet::default()),
            ("ingress", inner) => guard_field(&old.ingress.guards, inner, &clients),
            ("listener", inner) => guard_field(action.listener.as_ref()?, inner, &clients),
            ("httpPort" | "http", inner) => {
                let door = doors.find(|(exit, _)| exit.is_http).map(|(_, why)| why);
                door.or_else(|| {
                    more_paths(action, &new.rule.action).filter(|_| ["", "paths"].contains(&inner))
                })
            }
            ("destinations", label) => Some(doors.find(|(exit, _)| exit.destination.label() == label)?.1),
            _ => guard_field(&action.guards, field, &clients),
        }
    }

    fn backend(&self, name: &str, field: &str) -> Option<String> {
        let flags = &self.after.backends.get(name)?.flags;
        let is_set =
            (field == "checksHost" && flags.checks_host) || (field == "checksClient" && flags.checks_client);
        is_set.then(|| "it is left to the backend to keep clients out".to_owned())
    }

    /// For a backend by name of which `field` has changed.
    fn by_name(&self, name: &str, field: &str) -> Option<String> {
        let old = self.before.backends.get(name)?;
        let new = self.after.backend(name, ByName)?;
        match field {
            "reach" => wider_reach(old, new),
            "ports" => further_port(old, new),
            _ => {
                let known = spellings(old, None);
                let endpoint = spellings(new, None).into_iter().find(|it| !known.contains(it))?;
                Some(format!("a client's name may lead to {endpoint}"))
            }
        }
    }

    /// The ways out of `new` that let clients get somewhere they couldn't by `old`.
    fn openings(
        &self,
        old: Option<&Landing<'a>>,
        new: &Landing<'a>,
    ) -> impl Iterator<Item = (Exit<'a>, String)> {
        self.side_doors(old, new).chain(self.new_dials_by_name(old, new))
    }

    /// A backend that both have is left out, since its changes have rows of their own.
    fn new_dials_by_name(&self, old: Option<&Landing<'a>>, new: &Landing<'a>) -> Vec<(Exit<'a>, String)> {
        let known: Vec<_> = old.into_iter().flat_map(|old| self.before.exits(old, ByName)).collect();
        let judge = |exit: Exit<'a>| {
            let alike =
                known.iter().filter(|old| old.is_http == exit.is_http && old.endpoint == exit.endpoint);
            let mut why = format!("{} may lead to {}", new.traffic, exit.endpoint);
            for Exit { backend: old, .. } in alike {
                why = wider_reach(old, exit.backend)
                    .or_else(|| further_port(old, exit.backend))
                    .filter(|_| old.name != exit.backend.name)?;
            }
            Some((exit, why))
        };
        self.after.exits(new, ByName).filter_map(judge).collect()
    }

    fn loses_mtls(&self, domain: &DomainView) -> bool {
        let host = NamePattern::Exact(domain.host.clone());
        let mut ways = self.sides[1]
            .ingresses
            .keys()
            .flat_map(|ingress| follow(Traffic::Name(&host), ingress, self.sides));
        ways.any(|way| {
            way.before.is_none_or(|old| old.has_mtls) && way.after.is_some_and(|new| !new.has_mtls)
        })
    }

    /// The side doors that backends open by getting other endpoints.
    fn doors_of_backends(&self, settings: &[SettingChange<'a>]) -> HashMap<&'a str, String> {
        let backend = |change: &SettingChange<'a>| match change.subject {
            ChangeSubject::Backend(name) if change.field.is_some() => Some(name),
            _ => None,
        };
        let changed: HashSet<_> = settings.iter().filter_map(backend).collect();
        let has_changed = |to: &DestinationView| changed.contains(&*to.deployment_config);
        let landings = self.sides[1].landings(|rule| ports(&rule.action).any(|(to, ..)| has_changed(to)));
        let doors = landings
            .into_iter()
            .flat_map(|landing| self.side_doors(Some(&landing), &landing).collect::<Vec<_>>());
        doors.map(|(exit, why)| (&*exit.destination.deployment_config, why)).collect()
    }

    /// Each way to an endpoint that `new` has and `old` hadn't, where it joins a guarded name and a more open one. A
    /// client of the open name could ask inside for the guarded one.
    fn side_doors(
        &self,
        old: Option<&Landing<'a>>,
        new: &Landing<'a>,
    ) -> impl Iterator<Item = (Exit<'a>, String)> {
        let exits = old.into_iter().flat_map(|old| self.before.exits(old, Declared));
        let known: HashSet<_> = exits.map(|exit| (exit.is_http, exit.endpoint)).collect();
        // These clients could reach one of the old endpoints by some name, so the new ones give them nothing.
        let reached = known.iter().flat_map(|(_, endpoint)| self.before.entrances(endpoint));
        let exposed_to = reached.map(|(_, clients)| (**clients).clone()).reduce(|all, more| all.union(&more));
        let clients = self.after.clients_of_rule(new);
        let name = new.traffic;
        let fresh = self
            .after
            .exits(new, Declared)
            .filter(move |exit| !known.contains(&(exit.is_http, exit.endpoint.clone())));
        fresh.filter_map(move |exit| {
            let door =
                |open: Traffic<'_>, clients: &ClientSet, guarded: Traffic<'_>, admitted: &ClientSet| {
                    let who = gained(clients, admitted)?;
                    Some(format!("{who} by {open} at {}, an endpoint of {guarded}", exit.endpoint))
                };
            let mut guarded = self.before.entrances(&exit.endpoint).iter();
            let mut open = self.after.entrances(&exit.endpoint).iter();
            let as_open = guarded.find_map(|(other, admitted)| door(name, &clients, *other, admitted));
            let as_guarded =
                || open.find_map(|(other, clients)| door(*other, clients, name, exposed_to.as_ref()?));
            as_open.or_else(as_guarded).map(|why| (exit, why))
        })
    }
}

fn wider_reach(old: &BackendView, new: &BackendView) -> Option<String> {
    let [old, new] = [old, new].map(|backend| {
        Reach(backend.lookups.reach.iter().flatten().filter_map(|it| it.parse().ok()).collect())
    });
    Some(format!("a client's name may lead to {}", new.entry_beyond(&old)?))
}

fn further_port(old: &BackendView, new: &BackendView) -> Option<String> {
    let port = new.ports.iter().find(|port| !old.ports.contains(port))?;
    Some(format!("a client's name may lead to the port {port}"))
}

/// For a rule that passed on only some `paths` of its plain HTTP.
fn more_paths(old: &ActionView, new: &ActionView) -> Option<String> {
    let before = &old.http.as_ref().filter(|http| !http.paths.is_empty())?.paths;
    match new.http.as_ref().filter(|http| !http.paths.is_empty()) {
        Some(http) => {
            let path =
                http.paths.iter().find(|path| !before.iter().any(|known| path.starts_with(&**known)))?;
            Some(format!("plain HTTP for {path} gets in"))
        }
        None => (new.http.is_some() || new.http_port.is_some())
            .then(|| "plain HTTP for every path gets in".to_owned()),
    }
}

fn ingress_field([old, new]: [&IngressView; 2], field: &str) -> Option<String> {
    let peers = |ingress: &IngressView| ClientSet::of(&networks(&ingress.accept_proxy_protocol));
    let clients = || ClientSet::admitted_by([&new.guards.address_filter()]);
    match field {
        "listen" => new_address(&old.listen, &new.listen),
        "httpListen" if old.http_listen.is_empty() => new_address(&old.listen, &new.http_listen),
        "httpListen" => new_address(&old.http_listen, &new.http_listen),
        "acceptProxyProtocol" => {
            peers(new).first_outside(&peers(old)).map(|peer| format!("{peer} may claim any client's address"))
        }
        "exactNamesOnly" => old.exact_names_only.then(|| "wildcards take names again".to_owned()),
        "kind" => guard_field(&old.guards, "allow", &clients()),
        _ => guard_field(&old.guards, field, &clients()),
    }
}

/// One of `clients` whom the old value of `field` kept out. An empty `field` stands for all the guards.
fn guard_field(old: &GuardsView, field: &str, clients: &ClientSet) -> Option<String> {
    let filter = match (field, old.address_filter()) {
        ("", whole) => whole,
        ("allow", Guards { allow, .. }) => Guards { allow, ..Guards::default() },
        ("deny", Guards { deny, .. }) => Guards { deny, ..Guards::default() },
        _ => return None,
    };
    gained(clients, &ClientSet::admitted_by([&filter]))
}

fn gained(now: &ClientSet, before: &ClientSet) -> Option<String> {
    now.first_outside(before).map(|client| format!("a client such as {client} gets in"))
}

/// Ports don't count, and nor does loopback: whoever is on the machine could reach any of its addresses.
fn new_address(old: &[Spelt<ListenAddr>], new: &[Spelt<ListenAddr>]) -> Option<String> {
    let ips = |addr: &Spelt<ListenAddr>| match addr.0 {
        ListenAddr::Every(_) => vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
        ListenAddr::One(addr) => vec![addr.ip()],
    };
    let is_new = |ip: &IpAddr| {
        let covers = |old: IpAddr| old == *ip || (old.is_unspecified() && old.is_ipv4() == ip.is_ipv4());
        !ip.is_loopback() && !old.iter().flat_map(ips).any(covers)
    };
    new.iter().find(|addr| ips(addr).iter().any(is_new)).map(|addr| format!("clients get in at {}", addr.0))
}
