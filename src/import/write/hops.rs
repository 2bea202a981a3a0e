//! Folds a listener that another one dials into that other. Sources chain two to add or strip a PROXY header for some
//! names, or to guard them. snigate does those in one rule, and never dials itself.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use crate::import::logic::{Clients, Decision};
use crate::import::proxy::{Backend, Listener, Opening, Outcome, Server, Socket, UNIX_PEER};
use crate::import::source::Source;
use crate::model::{ListenAddr, Role};

const MAX_HOPS: usize = 4;

pub fn fold(listeners: Vec<Listener>, source: &Source) -> Vec<Listener> {
    let report = &source.report;
    // What an HTTP server does with the connections of another listener is more than snigate can do in a rule.
    let all = Hops::new(&listeners, source);
    let dialled = all.dialled_by(&listeners);
    let behind: HashSet<_> = dialled.iter().map(|socket| all.listeners[socket].place).collect();
    let stays = |listener: &Listener| listener.http_server.is_some() && behind.contains(&listener.place);
    let (staying, listeners): (Vec<_>, Vec<_>) = listeners.iter().cloned().partition(stays);
    staying.iter().for_each(|listener| listener.leave("it is a backend of another listener", report));

    let hops = Hops::new(&listeners, source);
    let mut folded: Vec<_> = listeners.iter().map(|listener| hops.fold(listener, 0)).collect();
    // One that is among a backend's several servers can't be folded into it, and `check` has to see that.
    let still_dialled = hops.dialled_by(&folded);
    for listener in &mut folded {
        let is_inner = |socket: &Socket| {
            dialled.contains(socket)
                && !still_dialled.contains(socket)
                && socket.tcp().is_none_or(|it| it.ip().is_some_and(|ip| ip.is_loopback()))
        };
        if listener.sockets.iter().any(|socket| dialled.contains(socket) && !still_dialled.contains(socket)) {
            let reason = "this listener is folded into the one that dials it, so its backends get the real client's address in any PROXY header";
            let help = "if it is on loopback it isn't opened, so give it an ingress of its own if other programs connect to it";
            report.note(listener.place, reason, help);
        }
        listener.sockets.retain(|socket| !is_inner(socket));
        if listener.sockets.extract_if(.., |socket| socket.tcp().is_none()).count() > 0 {
            match listener.http_server {
                Some(_) => listener.leave("snigate doesn't listen at a Unix socket", report),
                None => report.block(
                    listener.place,
                    "snigate doesn't listen at a Unix socket",
                    "listen at a loopback port, and import again",
                ),
            }
        }
    }
    folded.retain(|listener| !listener.sockets.is_empty());
    folded
}

struct Hops<'a> {
    source: &'a Source,
    listeners: HashMap<&'a Socket, &'a Listener>,
}

impl<'a> Hops<'a> {
    fn new(listeners: &'a [Listener], source: &'a Source) -> Self {
        let sockets =
            listeners.iter().flat_map(|listener| listener.sockets.iter().map(move |it| (it, listener)));
        Self { source, listeners: sockets.collect() }
    }

    fn fold(&self, outer: &Listener, depth: usize) -> Listener {
        let solver = &self.source.solver;
        let mut folded = outer.clone();
        let mut inner = HashMap::default();
        for (listener, ..) in outer.backends().filter_map(|backend| self.target(backend)) {
            if depth < MAX_HOPS && solver.spend(100) {
                inner
                    .entry(std::ptr::from_ref(listener))
                    .or_insert_with(|| (listener.place, self.fold(listener, depth + 1)));
            }
        }
        if depth < MAX_HOPS && inner.is_empty() {
            return folded;
        }

        // The inner listeners may tell apart what the outer one doesn't.
        let mut openings: Vec<_> = outer.ways.iter().map(|(opening, _)| opening.clone()).collect();
        let mut in_order: Vec<_> = inner.values().collect();
        in_order.sort_by_key(|(place, _)| *place);
        let was_unread = openings == [Opening::Unread];
        for (_, listener) in in_order.into_iter().filter(|(_, it)| !it.is_for_http() && !outer.is_for_http())
        {
            for (opening, _) in &listener.ways {
                let is_told_apart = was_unread || matches!(opening, Opening::StartsWith(_) | Opening::Http);
                if is_told_apart && *opening != Opening::Unread && !openings.contains(opening) {
                    openings.retain(|it| {
                        !matches!(
                            (it, opening),
                            (Opening::Unread, _) | (Opening::Silence(_), Opening::Silence(_))
                        )
                    });
                    openings.push(opening.clone());
                    folded.hello_timeout =
                        folded.hello_timeout.max(listener.hello_timeout.filter(|_| was_unread));
                }
            }
        }
        let way = |opening: Opening| {
            let way = outer.way(&opening).then(solver, |outcome| {
                let Some((backend, (listener, server, peer))) =
                    outcome.backend().and_then(|it| Some((it, self.target(it)?)))
                else {
                    return Decision::always(outcome.clone());
                };
                match inner.get(&std::ptr::from_ref(listener)) {
                    Some((_, inner)) => self.through(inner, &opening, (backend, server), peer),
                    None => Decision::always(Outcome::Gap(
                        listener.place,
                        "listeners dial each other in a circle, or more than four times",
                    )),
                }
            });
            (opening, way.without_hidden(solver))
        };
        folded.ways = openings.into_iter().map(way).collect();
        folded
    }

    /// What `inner` does with a connection that `server` brings it from the address `peer`.
    fn through(
        &self,
        inner: &Listener,
        opening: &Opening,
        (backend, server): (&Backend, &Server),
        peer: IpAddr,
    ) -> Decision<Outcome> {
        let solver = &self.source.solver;
        let gap = |reason| Decision::always(Outcome::Gap(inner.place, reason));
        let sent = server.dialling.proxy_protocol;
        let header = inner.proxy_header.filter(|header| solver.contains(header.senders, peer));
        let is_unread = inner.ways.iter().all(|(opening, _)| *opening == Opening::Unread);
        let passes_header_on = match (sent, header) {
            (None, Some(_)) => return Decision::always(Outcome::Refuse),
            (Some(_), None)
                if !is_unread
                    || inner
                        .backends()
                        .any(|it| it.servers.iter().any(|it| it.dialling.proxy_protocol.is_some())) =>
            {
                return gap("this listener is sent a PROXY header that it doesn't take");
            }
            (sent, header) => sent.filter(|_| header.is_none()),
        };
        if inner.limits.per_client.is_some() || inner.limits.rate.is_some() {
            return gap("the import doesn't carry the limits of a listener that another one dials");
        }
        if inner.limits.connections.is_some() {
            let reason = "the limit on this listener's connections is not carried for those that another one brings it";
            self.source.report.note(
                inner.place,
                reason,
                "write `maxConnections` in the actions of its names",
            );
        }
        if !is_unread && inner.is_for_http() != matches!(opening, Opening::Request(_)) {
            return gap("this listener reads another protocol than the one that dials it");
        }
        let believed = header.map_or(Clients::NOBODY, |header| header.believed);
        let way = inner.way(opening);
        let knows_client = solver.contains(believed, peer) || server.dialling.transparent;
        if !knows_client && header.is_some_and(|header| header.is_always_judged) {
            return gap(
                "this listener judges a PROXY header from a peer that `set_real_ip_from` doesn't list",
            );
        }
        let way = if knows_client { way } else { way.for_client(peer, solver) };
        way.map(|outcome| {
            let Some(behind) = outcome.backend() else { return outcome.clone() };
            let mut behind = Backend::clone(behind);
            let timeouts = [backend.idle_timeout, behind.idle_timeout];
            behind.idle_timeout = timeouts.into_iter().filter(|it| !it.is_zero()).min().unwrap_or_default();
            for server in &mut behind.servers {
                server.dialling.proxy_protocol = server.dialling.proxy_protocol.or(passes_header_on);
            }
            Outcome::Pass(Rc::new(behind))
        })
    }

    /// The listener that is a backend's one server, with that server and the address that it is dialled from.
    fn target<'b>(&self, backend: &'b Backend) -> Option<(&'a Listener, &'b Server, IpAddr)> {
        let [server] = Vec::from_iter(backend.servers.iter().filter(|it| it.role != Role::Drained))[..]
        else {
            return None;
        };
        let (socket, peer) = self.socket_of(server)?;
        Some((self.listeners[socket], server, peer))
    }

    fn dialled_by(&self, listeners: &[Listener]) -> HashSet<&'a Socket> {
        let backends: HashMap<_, _> =
            listeners.iter().flat_map(Listener::backends).map(|it| (Rc::as_ptr(it), it)).collect();
        let servers =
            backends.into_values().flat_map(|backend| &backend.servers).filter(|it| it.role != Role::Drained);
        servers.filter_map(|server| Some(self.socket_of(server)?.0)).collect()
    }

    /// The source's socket that a server stands for, and the address that it is dialled from.
    fn socket_of(&self, server: &Server) -> Option<(&'a Socket, IpAddr)> {
        let known = |socket: Socket| self.listeners.get_key_value(&socket).map(|(socket, _)| *socket);
        match (server.loopback(), server.endpoint.parse::<SocketAddr>()) {
            (Some(address), _) => {
                // Linux dials all of 127.0.0.0/8 from its first address.
                let peer = if address.is_ipv4() { [127, 0, 0, 1].into() } else { address.ip() };
                Some((ListenAddr::One(address).with_wider().map(Socket::Tcp).find_map(known)?, peer))
            }
            (None, Ok(address)) => Some((known(Socket::Tcp(ListenAddr::One(address)))?, address.ip())),
            (None, Err(_)) => Some((known(Socket::Local(server.endpoint.clone()))?, UNIX_PEER)),
        }
    }
}
