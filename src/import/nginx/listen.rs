//! Turns the servers of `stream` into listeners. Servers that share an address are told apart by `server_name`.

use foldhash::HashMap;

use super::geo::{named_by, takes_ipv4_for_ipv6};
use super::map::{keys_of, ranked};
use super::server::{ENCRYPTS, StreamServer};
use super::stream::{Stream, block_invalid};
use super::syntax::Directive;
use super::variables::{Connection, Uses};
use crate::import::logic::{Clients, Decision, Found, Text};
use crate::import::proxy::{
    BEHIND_HELP, Limits, Listener, Opening, Outcome, ProxyHeader, Socket, listen_address, port_range,
    split_port, unix_endpoint,
};
use crate::import::report::keyword;

/// The versions that snigate can't tell from TLS 1.2 and 1.3.
const OLD_VERSIONS: [&str; 2] = ["TLSv1.1", "TLSv1"];

/// All that the `listen` directives say of one address.
struct Address<'a> {
    socket: Socket,
    /// The default server is the first.
    servers: Vec<&'a Directive>,
    listens: Vec<&'a Directive>,
}

impl Address<'_> {
    fn has(&self, parameter: &str) -> bool {
        self.listens.iter().any(|listen| has(listen, parameter))
    }
}

pub fn listeners<'a>(stream: &'a Stream<'a>) -> Vec<Listener> {
    let report = &stream.source.report;
    // Addresses that have the same servers are read together.
    let mut groups: Vec<Vec<Address<'_>>> = Vec::new();
    let mut known = HashMap::default();
    let addresses = addresses(stream);
    addresses.iter().for_each(|it| stream.source.listens_at(&it.socket, it.servers[0].place));
    for address in addresses.into_iter().filter(|address| !stays(address, stream)) {
        address.listens.iter().chain(&address.servers).for_each(|directive| report.carry(directive.place));
        let key = (Vec::from_iter(address.servers.iter().map(|it| it.place)), address.has("proxy_protocol"));
        let at = *known.entry(key).or_insert(groups.len());
        groups.resize_with(groups.len().max(at + 1), Vec::new);
        groups[at].push(address);
    }
    let is_carried: foldhash::HashSet<_> = known.keys().flat_map(|(servers, _)| servers).collect();
    for server in stream.servers.iter().filter(|server| !is_carried.contains(&server.place)) {
        report.leave_all(server.places());
    }

    let mut listeners = Vec::new();
    for mut group in groups {
        group.sort_by_key(|address| address.socket.port());
        let uses = Uses::default();
        let first = read_listener(&group, &uses, stream);
        if !uses.port.get() {
            listeners.push(first);
            continue;
        }
        let by_port = group.chunk_by(|a, b| a.socket.port() == b.socket.port());
        listeners.extend(by_port.map(|addresses| read_listener(addresses, &uses, stream)));
    }
    listeners
}

/// `addresses` isn't empty, and all have the same servers.
fn read_listener<'a>(addresses: &[Address<'a>], uses: &Uses, stream: &'a Stream<'a>) -> Listener {
    let source = stream.source;
    let address = &addresses[0];
    let default = address.servers[0];
    let port = address.socket.port();
    let name = if port == 0 { "local".to_owned() } else { format!("port-{port}") };
    let mut listener =
        Listener::new(name, default.place, addresses.iter().map(|it| it.socket.clone()).collect());
    let has_proxy_header = address.has("proxy_protocol");
    let servers: Vec<_> =
        address.servers.iter().map(|server| StreamServer::read(stream, server, default)).collect();
    let by_server = |at: usize, version| match &servers[at] {
        Some(server) => server.decide(Connection { port, version, has_proxy_header }, uses),
        None => Decision::always(Outcome::Refuse),
    };
    let other = by_server(0, "").without_hidden(&source.solver);
    if stream.is_on(default, "ssl_preread") {
        let chosen = choose_server(address, stream);
        let decide = |version| {
            chosen.then(&source.solver, |at| match at {
                Some(at) => by_server(*at, version),
                None => Decision::always(Outcome::Refuse),
            })
        };
        let tls = decide_for_tls(decide, &other, uses, stream);
        listener.ways = vec![(Opening::Tls, tls), (Opening::Other, other)];
        listener.hello_timeout = stream.timeout(default, "preread_timeout", 30);
    } else {
        if uses.hello.get().is_some() || servers.len() > 1 {
            let reason =
                "without `ssl_preread on`, nginx sees no name here, and treats all connections alike";
            source.report.note(
                default.place,
                reason,
                "if routing by name was meant, add that line and import again",
            );
        }
        listener.ways = vec![(Opening::Unread, other)];
    }

    let limits = read_limits(address, stream);
    let believed = named_by(&stream.all(default, "set_real_ip_from"), source);
    listener.limits = limits.unwrap_or_default();
    if limits.is_none() || believed.is_none() {
        listener.ways.clear();
    }
    uses.peer.update(|uses| uses || listener.limits.per_client.is_some());
    let believed = match believed.unwrap_or(Clients::NOBODY) {
        // `$proxy_protocol_addr` believes any peer.
        Clients::NOBODY if uses.header.get() && !uses.peer.get() => Clients::EVERYONE,
        believed => believed,
    };
    let header = ProxyHeader { senders: Clients::EVERYONE, believed, is_always_judged: uses.header.get() };
    listener.proxy_header = has_proxy_header.then_some(header);
    let is_dual = addresses.iter().any(|it| it.has("ipv6only=off"));
    if is_dual && (uses.spelt_address.get() || takes_ipv4_for_ipv6(&stream.access_of(default))) {
        let reason =
            "with `ipv6only=off`, nginx judges IPv4 clients here by addresses such as `::ffff:192.0.2.1`";
        source.report.block(default.place, reason, "write a `listen` for each family, and import again");
        listener.ways.clear();
    }
    if uses.header.get() && believed == Clients::NOBODY {
        let reason = "this server judges both the peer's address and the one in its PROXY header, and snigate has only one";
        source.report.block(default.place, reason, "add `set_real_ip_from`, and import again");
        listener.ways.clear();
    }
    listener
}

/// snigate doesn't tell versions of TLS apart, so the source mustn't either.
fn decide_for_tls(
    decide: impl Fn(&'static str) -> Decision<Outcome>,
    other: &Decision<Outcome>,
    uses: &Uses,
    stream: &Stream<'_>,
) -> Decision<Outcome> {
    let source = stream.source;
    let newest = decide("TLSv1.3");
    let Some(place) = uses.version.get() else { return newest };
    let plain = |decision: &Decision<Outcome>| decision.simplified(&source.solver, |_| true);
    let is_like = |version, like: &Decision<Outcome>| plain(&decide(version)).is_like(&plain(like));
    let refuses_others = other.values().all(|outcome| *outcome == Outcome::Refuse);
    if is_like("TLSv1.2", &newest) {
        if !is_like("SSLv3", &newest) || !(is_like("SSLv2", other) || is_like("SSLv2", &newest)) {
            let reason = "nginx sets SSL 2 or 3 apart here, whereas snigate routes SSL 3 as TLS, and SSL 2 as another protocol";
            source.report.note(place, reason, "nothing, unless a backend still speaks those");
        }
        if OLD_VERSIONS.iter().all(|version| is_like(version, &newest)) {
            return newest;
        }
        if !refuses_others && OLD_VERSIONS.iter().all(|it| is_like(it, &newest) || is_like(it, other)) {
            let reason =
                "nginx takes TLS 1.0 or 1.1 for another protocol here, whereas snigate routes both as TLS";
            source.report.note(place, reason, "nothing, unless you have such clients");
            return newest;
        }
    }
    let help = "give all versions of TLS one value, let the backends refuse old ones, and import again";
    source.report.block(place, "snigate doesn't route by the version of TLS", help);
    Decision::always(Outcome::Refuse)
}

/// The place among the address's servers of the one that takes a hello.
fn choose_server(address: &Address<'_>, stream: &Stream<'_>) -> Decision<Option<usize>> {
    if address.servers.len() == 1 {
        return Decision::always(Some(0));
    }
    let source = stream.source;
    let mut entries = Vec::new();
    for (at, server) in address.servers.iter().enumerate() {
        for names in server.block.iter().filter(|it| it.name() == "server_name") {
            source.report.carry(names.place);
            let named = names.arguments().iter().filter(|name| !["", "_"].contains(&name.as_str()));
            let keys = named.flat_map(|name| keys_of(name, true, names.place, &source.report));
            entries.extend(keys.map(|key| (key, names.place, at)));
        }
    }
    let (table, servers) = ranked(entries);
    table.look_up(&Text::name(), &source.solver, &source.report).map(|found| match found {
        Found::At(at) => Some(servers[*at]),
        Found::Nothing => Some(0),
        Found::Unknown => None,
    })
}

fn read_limits<'a>(address: &Address<'a>, stream: &Stream<'a>) -> Option<Limits> {
    let report = &stream.source.report;
    let default = address.servers[0];
    let mut limits = Limits::default();
    let own = stream.all(default, "limit_conn");
    let is_inherited = |limit: &&Directive| own.iter().any(|it| it.words == limit.words);
    let mut of_others = address.servers[1..].iter().flat_map(|server| stream.all(server, "limit_conn"));
    if let Some(limit) = of_others.find(|limit| !is_inherited(limit)) {
        let help = "remove it, import again, and write the limit in this name's action";
        report.block(
            limit.place,
            "the import carries only a limit that all servers of an address share",
            help,
        );
        return None;
    }
    for limit in own.into_iter().filter(|_| !stream.is_on(default, "limit_conn_dry_run")) {
        let most: u32 = limit.argument(1).parse().ok().or_else(|| block_invalid(limit, report))?;
        let prefix = format!("zone={}:", limit.argument(0));
        let zones = stream.all(default, "limit_conn_zone");
        let zone = zones.iter().find(|zone| zone.argument(1).starts_with(&prefix));
        let field = match zone.map(|zone| zone.argument(0)) {
            Some("$binary_remote_addr" | "$remote_addr") => &mut limits.per_client,
            Some(key) if !key.contains('$') || key == "$server_port" => &mut limits.connections,
            _ => {
                let reason =
                    "this limit's zone isn't here, or is kept by something else than the client's address";
                let help = "remove it, import again, and write `maxConnections` or `maxConnectionsPerClient` where it belongs";
                report.block(limit.place, reason, help);
                return None;
            }
        };
        *field = Some(field.map_or(most, |other| other.min(most)));
        zone.into_iter().chain([&limit]).for_each(|directive| report.carry(directive.place));
    }
    Some(limits)
}

/// Whether nginx has to go on serving the address, which has then been reported.
fn stays<'a>(address: &Address<'a>, stream: &Stream<'a>) -> bool {
    let answers = |server: &&'a Directive| server.answer().is_some();
    let encrypts = |server| stream.all(server, "proxy_ssl").iter().any(|it| it.argument(0) != "off");
    let reason = match () {
        () if address.has("ssl") => "this server ends TLS, and snigate never decrypts",
        () if address.servers.iter().all(answers) => "this server answers by itself",
        () if address.servers.iter().all(|server| answers(server) || encrypts(server)) => ENCRYPTS,
        () => return false,
    };
    for listen in &address.listens {
        stream.source.report.leave(listen.place, format!("{reason}, so it stays in nginx"), BEHIND_HELP);
    }
    true
}

fn addresses<'a>(stream: &Stream<'a>) -> Vec<Address<'a>> {
    let report = &stream.source.report;
    let mut addresses = Vec::new();
    let mut known = HashMap::default();
    for server in &stream.servers {
        let listens = stream.all(server, "listen");
        if listens.is_empty() {
            report.block(server.place, "this server has no `listen`", "add it, or the include that has it");
        }
        for listen in listens.into_iter().take_while(|_| stream.source.solver.spend(1)) {
            for socket in sockets_of(listen, stream).into_iter().flatten() {
                stream.source.solver.spend(20);
                let at = *known.entry(socket.clone()).or_insert(addresses.len());
                if at == addresses.len() {
                    stream.source.solver.spend(2000);
                    addresses.push(Address { socket, servers: Vec::new(), listens: Vec::new() });
                }
                let Address { servers, listens, .. } = &mut addresses[at];
                servers.insert(if has(listen, "default_server") { 0 } else { servers.len() }, server);
                listens.push(listen);
            }
        }
    }
    addresses
}

/// `None` for one that is left behind, which has then been reported.
fn sockets_of(listen: &Directive, stream: &Stream<'_>) -> Option<Vec<Socket>> {
    const KNOWN: &str = "accept_filter backlog bind default_server deferred fastopen ipv6only multipath \
        proxy_protocol rcvbuf reuseport setfib sndbuf so_keepalive ssl";
    let report = &stream.source.report;
    if has(listen, "udp") {
        let help = "keep it in nginx, which can share the port's number with snigate. For QUIC, write `quic: true` on the ingress and its backends";
        report.leave(
            listen.place,
            "this `listen` is for UDP, which snigate doesn't forward, so it stays in nginx",
            help,
        );
        return None;
    }
    let mut names = listen.arguments().iter().skip(1).map(|word| word.split('=').next().unwrap_or_default());
    let unknown = names.find(|name| !KNOWN.split_whitespace().any(|known| known == *name));
    let address = listen.argument(0);
    let sockets = match (address.strip_prefix("unix:"), split_port(address)) {
        (Some(path), _) => unix_endpoint(path).map(|endpoint| vec![Socket::Local(endpoint)]),
        (None, (host, ports)) => {
            let (host, ports) = ports.map_or(("", host), |ports| (host, ports));
            let socket = |port| listen_address(host, port, has(listen, "ipv6only=off"));
            port_range(ports).and_then(|ports| ports.map(socket).collect())
        }
    };
    if let Some(name) = unknown {
        let reason = format!("the import doesn't know the parameter `{}` in `stream`", keyword(name));
        report.block(listen.place, reason, "remove it, and import again");
        sockets.iter().flatten().for_each(|socket| stream.source.listens_at(socket, listen.place));
        return None;
    }
    sockets.or_else(|| {
        let help = "write an IP address and a port, or a range of up to 1,024 ports, and import again";
        report.block(listen.place, "snigate can't listen at this address", help);
        None
    })
}

fn has(listen: &Directive, parameter: &str) -> bool {
    listen.arguments().iter().skip(1).any(|word| word == parameter)
}
