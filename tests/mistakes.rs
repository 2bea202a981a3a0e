//! One ordinary mistake in a random configuration with guards: either the load is refused, or it lets nobody in.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use snigate::internals::{
    AlpnList, Choice, Condition, Hello, Hostname, ListenProtocol, Loader, OnError, Table, compile,
};

/// Those behind a `~` are for `sniRegex`.
const PATTERNS: [&str; 10] = [
    "admin.test",
    "admin.test",
    "shop.test",
    "a.in.test",
    "*.in.test",
    "*.test",
    "*",
    r"~adm.+\.test",
    r"~pat\..*",
    r"~p.*\.example",
];
/// Each pattern with a name that only it, a wider one or one that overlaps it takes.
const NAMES: [(&str, &str); 9] = [
    ("admin.test", "admin.test"),
    ("shop.test", "shop.test"),
    ("a.in.test", "a.in.test"),
    ("*.in.test", "b.in.test"),
    ("*.test", "c.test"),
    ("*", "d.example"),
    (r"~adm.+\.test", "adm1.test"),
    (r"~pat\..*", "pat.example"),
    (r"~p.*\.example", "p1.example"),
];
/// What clients of other protocols open with.
const OPENINGS: [&[u8]; 2] = [b"SSH-2.0-client\r\n", b"something else\r\n"];
const OFFERS: [&[&str]; 4] = [&[], &["h2"], &["http/1.1"], &["h2", "http/1.1"]];
const NETWORKS: [&str; 3] = ["10.0.0.0/8", "10.1.0.0/16", "203.0.113.0/24"];
const CLIENTS: [&str; 4] = ["10.1.0.1", "10.2.0.1", "203.0.113.1", "198.51.100.1"];
/// The backend `bN` leads to the server N modulo this, so some share one. Even servers check the Host.
const SERVERS: usize = 4;
const BACKENDS: usize = 6;

/// The manifests of each file.
type Folder = BTreeMap<String, Vec<Value>>;

/// A client, a name that it could ask for inside a connection, and the server that would answer.
type Visit = (IpAddr, &'static str, usize);

fn manifest(kind: &str, name: &str, spec: Value) -> Value {
    // Any key may stand in `labels` and `target`, so a misplaced field is hardest to see there.
    let metadata = json!({"name": name, "labels": {"team": "a"}});
    json!({"apiVersion": "lowops.manifests.v1", "kind": kind, "metadata": metadata, "target": {"cluster": "a"}, "spec": spec})
}

fn maybe_guarded(mut fields: Value, chance: f64, rng: &mut StdRng) -> Value {
    if rng.random_bool(chance) {
        fields[if rng.random_bool(0.8) { "allow" } else { "deny" }] = json!([NETWORKS.choose(rng)]);
    }
    fields
}

fn random_backend(rng: &mut StdRng) -> String {
    format!("b{}", rng.random_range(0..BACKENDS))
}

fn random_destinations(rng: &mut StdRng) -> Value {
    json!({"destinations": [{"deploymentConfig": random_backend(rng)}]})
}

fn random_rule(rng: &mut StdRng) -> Value {
    let pattern = PATTERNS.choose(rng).unwrap();
    let mut condition = match pattern.strip_prefix('~') {
        Some(regex) => json!({"sniRegex": [regex]}),
        None => json!({"sniHost": [pattern]}),
    };
    if rng.random_bool(0.2) {
        condition["alpn"] = json!(OFFERS[1..3].choose(rng));
    }
    if rng.random_bool(0.2) {
        condition["client"] = json!([NETWORKS.choose(rng)]);
    }
    let mut action = maybe_guarded(random_destinations(rng), 0.35, rng);
    match rng.random_range(0..16) {
        0 | 1 => action = json!({"refuse": true}),
        2 => action["httpPort"] = 80.into(),
        3 => action["http"] = random_destinations(rng),
        4 => {
            action["http"] = json!({"paths": ["/.well-known/"]});
            action["httpPort"] = 80.into();
        }
        _ => {}
    }
    json!({"matches": [condition], "action": action})
}

/// The entry of a HostMap leads to the server that its name gives.
fn server_of_entry(pattern: &str) -> usize {
    NAMES.iter().position(|(listed, _)| *listed == pattern).unwrap() % SERVERS
}

fn random_host_map(name: &str, rng: &mut StdRng) -> Value {
    let mut hosts = json!({});
    for _ in 0..rng.random_range(1..3) {
        let pattern = *PATTERNS[..7].choose(rng).unwrap();
        let server = server_of_entry(pattern);
        let endpoint = format!("s{server}.internal");
        hosts[pattern] = match rng.random_range(0..5) {
            0 => json!({"refuse": true}),
            1 => json!(endpoint),
            _ => maybe_guarded(
                json!({"endpoints": endpoint, "checksHost": server.is_multiple_of(2)}),
                0.7,
                rng,
            ),
        };
    }
    let metadata = json!({"name": name, "labels": {"team": "a"}});
    json!({"apiVersion": "snigate.io/v1alpha1", "kind": "HostMap", "metadata": metadata, "spec": {"hosts": hosts}})
}

fn random_folder(rng: &mut StdRng) -> Folder {
    let mut folder = Folder::new();
    for backend in 0..BACKENDS {
        let server = backend % SERVERS;
        // The two backends of a server spell it differently.
        let endpoint = if backend < SERVERS {
            format!("s{server}.internal:443")
        } else {
            format!("S{server}.Internal.")
        };
        let spec = json!({"endpoints": [endpoint], "checksHost": server.is_multiple_of(2)});
        folder.insert(
            format!("b{backend}.yaml"),
            vec![manifest("DeploymentConfig", &format!("b{backend}"), spec)],
        );
    }

    let mut parents = vec![None];
    for (port, name) in [(7001, "default"), (7002, "office")] {
        if rng.random_bool(0.3) {
            continue;
        }
        let mut spec = json!({"listen": [format!(":{port}")], "httpListen": [format!(":{}", port + 10)]});
        let rest = maybe_guarded(json!({"deploymentConfig": random_backend(rng)}), 0.5, rng);
        let mut ssh =
            maybe_guarded(json!({"protocol": "ssh", "deploymentConfig": random_backend(rng)}), 0.5, rng);
        if rng.random_bool(0.4) {
            ssh["client"] = json!([NETWORKS.choose(rng)]);
        }
        match rng.random_range(0..10) {
            0 => spec["nonTls"] = rest,
            1 => spec["nonTls"] = json!([ssh, rest]),
            _ => {}
        }
        let (kind, key) = if rng.random_bool(0.3) {
            ("PrivateIngress", "private-ingress")
        } else {
            ("PublicIngress", "public-ingress")
        };
        folder.insert(format!("{name}.yaml"), vec![manifest(kind, name, maybe_guarded(spec, 0.4, rng))]);
        parents.extend([Some((key, name)); 2]);
    }

    if rng.random_bool(0.2) {
        let spec = json!({"listen": [":7003"], "forward": maybe_guarded(random_destinations(rng), 0.5, rng)});
        folder.insert("tcp.yaml".to_owned(), vec![manifest("PublicIngress", "tcp", spec)]);
    }

    for number in 0..rng.random_range(2..5) {
        let rules: Vec<_> = (0..rng.random_range(1..3)).map(|_| random_rule(rng)).collect();
        let name = format!("r{number}");
        let mut route = match rng.random_bool(0.25) {
            true => random_host_map(&name, rng),
            false => manifest("TlsRoute", &name, json!({"rules": rules})),
        };
        if let Some((key, name)) = parents.choose(rng).unwrap() {
            route["metadata"][key] = json!(name);
        }
        let own = format!("r{number}.yaml");
        let file = *[own.as_str(), &own, &own, "default.yaml", "office.yaml"].choose(rng).unwrap();
        folder.entry(file.to_owned()).or_default().push(route);
    }
    folder
}

fn text(manifests: &[Value]) -> String {
    manifests.iter().map(|manifest| format!("---\n{}", serde_yaml::to_string(manifest).unwrap())).collect()
}

fn save(folder: &Folder, root: &Path) {
    fs::read_dir(root).unwrap().for_each(|file| fs::remove_file(file.unwrap().path()).unwrap());
    folder.iter().for_each(|(name, manifests)| fs::write(root.join(name), text(manifests)).unwrap());
}

/// A connection that the compiled table lets through.
struct Entry {
    client: IpAddr,
    /// `None` unless it is TLS, in which case a server that checks the Host answers for this name alone.
    sni: Option<&'static str>,
    server: usize,
}

/// `None` for a rule that refuses, or leads to a port for plain HTTP.
fn server_of(table: &Table, way: Choice) -> Option<usize> {
    let destination = table.routing.routes[way.route].rules[way.rule].action.destinations().first()?;
    let name = destination.backend.id.name();
    destination.http_port.or(destination.port).is_none().then(|| match name.split_once(':') {
        Some((_, pattern)) => server_of_entry(pattern),
        None => name[1..].parse::<usize>().unwrap() % SERVERS,
    })
}

/// A rule that takes something from a client.
struct Taking {
    client: IpAddr,
    ingress: usize,
    way: Choice,
    /// The name that it was asked for, behind its pattern.
    asked: Option<(&'static str, &'static str)>,
}

fn takings(table: &Table) -> Vec<Taking> {
    let routing = &table.routing;
    let mut takings = Vec::new();
    for (ingress, index) in table.indexes.iter().enumerate() {
        for client in clients() {
            let others = OPENINGS
                .into_iter()
                .filter_map(|bytes| index.lookup_other(bytes, Some(client).into()))
                .chain(index.forward);
            takings.extend(others.map(|way| Taking { client, ingress, way, asked: None }));
            for asked @ (_, name) in NAMES {
                let host = Hostname::parse(name).ok();
                let hello = |ids: &[&str]| Hello {
                    name: host.clone(),
                    alpn: AlpnList::from_ids(ids.iter().map(|id| id.as_bytes())),
                };
                let tls = OFFERS.into_iter().filter_map(|ids| index.lookup(&hello(ids), Some(client)).ok());
                let http = index
                    .lookup_http(routing, host.as_ref(), Some(client))
                    .filter(|_| routing.ingresses[ingress].takes(ListenProtocol::Http));
                takings.extend(tls.chain(http).map(|way| Taking {
                    client,
                    ingress,
                    way,
                    asked: Some(asked),
                }));
            }
        }
    }
    takings
}

fn clients() -> impl Iterator<Item = IpAddr> {
    CLIENTS.into_iter().map(|client| client.parse().unwrap())
}

fn entries(table: &Table) -> Vec<Entry> {
    let mut entries = Vec::new();
    for Taking { client, ingress, way, asked } in takings(table) {
        let action = &table.actions.by_route[way.route][way.rule];
        if !table.routing.ingresses[ingress].guards.admits(client) || !action.scope.admits(client) {
            continue;
        }
        let (sni, ways) = match &table.routing.routes[way.route].rules[way.rule].condition {
            Condition::Hello(_) => (asked.map(|(_, name)| name), vec![way]),
            Condition::Request(_, http) if !http.paths.is_empty() => continue,
            Condition::Request(..) => (None, vec![way, Choice { rule: way.rule - 1, ..way }]),
            Condition::OtherProtocol(_) | Condition::Always => (None, vec![way]),
        };
        entries.extend(
            ways.into_iter().filter_map(|way| Some(Entry { client, sni, server: server_of(table, way)? })),
        );
    }
    entries
}

/// Each client with a name that a rule lists and refuses it, and the route of that rule. No other rule takes the name
/// from the client, and no other route lists it.
fn refusals(table: &Table) -> BTreeSet<(IpAddr, &'static str, String)> {
    let routes = &table.routing.routes;
    let takings = takings(table);
    let refusal = |Taking { client, way, asked, .. }: &Taking| {
        let (pattern, name) = (*asked)?;
        let lists = |at: &usize| routes[*at].names().any(|listed| listed.to_string() == pattern);
        let rule = &routes[way.route].rules[way.rule];
        let mut own = rule.hello_matches().iter().flat_map(|each| &each.names);
        let mut same = takings.iter().filter(|other| (other.client, other.asked) == (*client, *asked));
        let holds = rule.action.destinations().is_empty()
            && own.any(|listed| listed.to_string() == pattern)
            && (0..routes.len()).filter(lists).count() == 1
            && same.all(|other| other.way == *way);
        holds.then(|| (*client, name, manifest_of(table, *way)))
    };
    takings.iter().filter_map(refusal).collect()
}

/// The name of the TlsRoute or the HostMap that has the rule.
fn manifest_of(table: &Table, way: Choice) -> String {
    table.routing.routes[way.route].id.name().split(':').next().unwrap().to_owned()
}

fn is_possible(entries: &[Entry], (client, name, server): Visit) -> bool {
    let answers = |entry: &Entry| !server.is_multiple_of(2) || entry.sni.is_none_or(|sni| sni == name);
    entries.iter().any(|entry| entry.client == client && entry.server == server && answers(entry))
}

/// What a rule says of each client, if it lists `pattern`: the visit, and whether it is welcome.
fn verdicts(table: &Table, way: Choice, (pattern, name): (&str, &'static str)) -> Vec<(Visit, bool)> {
    let route = &table.routing.routes[way.route];
    let rule = &route.rules[way.rule];
    let mut listed = rule.hello_matches().iter().flat_map(|condition| &condition.names);
    let Some(server) = server_of(table, way).filter(|_| listed.any(|name| name.to_string() == pattern))
    else {
        return Vec::new();
    };
    let of_ingress = &table.routing.ingresses[route.ingress].guards;
    let is_welcome = |client| {
        (of_ingress.allow.is_none() || of_ingress.admits(client))
            && rule.action.guards.as_ref().is_none_or(|guards| guards.admits(client))
            && rule.hello_matches()[0].clients.as_ref().is_none_or(|named| named.contains(client))
    };
    clients().map(|client| ((client, name, server), is_welcome(client))).collect()
}

/// The visits that guards forbid, and the routes that have those names. A client is kept from a name if the rule that
/// takes it lists it and refuses the client, and no rule of another ingress lists it for that client and server. That
/// other rule counts even if it never wins, since moving it up only makes it do what it says.
fn forbidden(table: &Table) -> (BTreeSet<Visit>, BTreeSet<String>) {
    let routes = &table.routing.routes;
    let mut granted = Vec::new();
    for (route, written) in routes.iter().enumerate() {
        for way in (0..written.rules.len()).map(|rule| Choice { route, rule }) {
            let all = NAMES.into_iter().flat_map(|asked| verdicts(table, way, asked));
            granted
                .extend(all.filter(|(_, is_welcome)| *is_welcome).map(|(visit, _)| (visit, written.ingress)));
        }
    }
    let mut kept = Vec::new();
    for Taking { ingress: at, way, asked, .. } in takings(table) {
        for (visit, is_welcome) in asked.into_iter().flat_map(|asked| verdicts(table, way, asked)) {
            if !is_welcome && !granted.iter().any(|&(other, there)| other == visit && there != at) {
                kept.push((visit, manifest_of(table, way)));
            }
        }
    }
    kept.into_iter().unzip()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Mistake {
    Misspelling,
    Misplacing,
    Removal,
    Renaming,
    Reordering,
    SyntaxError,
    /// Only a reload can tell this one.
    Truncation,
}

const MISTAKES: [Mistake; 7] = {
    use Mistake::*;
    [Misspelling, Misplacing, Removal, Renaming, Reordering, SyntaxError, Truncation]
};

/// The JSON pointer of each map in `value`.
fn maps(value: &Value, pointer: String, found: &mut Vec<String>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| maps(value, format!("{pointer}/{key}"), found));
            found.push(pointer);
        }
        Value::Array(items) => {
            items.iter().zip(0..).for_each(|(item, at)| maps(item, format!("{pointer}/{at}"), found))
        }
        _ => {}
    }
}

fn misspelt(key: &str, rng: &mut StdRng) -> String {
    let mut letters: Vec<char> = key.chars().collect();
    let at = rng.random_range(0..letters.len() - 1);
    match (rng.random_range(0..6), key) {
        (0, _) => drop(letters.remove(at)),
        (1, _) => letters.swap(at, at + 1),
        (2, _) => letters.insert(at, letters[at]),
        (3, _) => return key.to_uppercase(),
        (_, "allow") => {
            return ["allowlist", "whitelist", "allowFrom", "only"].choose(rng).unwrap().to_string();
        }
        (_, "private-ingress" | "public-ingress") => {
            return ["ingress", "parent"].choose(rng).unwrap().to_string();
        }
        _ => letters.push('s'),
    }
    letters.into_iter().collect()
}

/// Misspells one field, or moves it to another map of its manifest. Fields that bear on access are picked most.
fn spoil_field(manifest: &mut Value, is_moved: bool, rng: &mut StdRng) {
    let mut pointers = Vec::new();
    maps(manifest, String::new(), &mut pointers);
    let keys = |pointer: &String| {
        manifest.pointer(pointer).unwrap().as_object().unwrap().keys().cloned().collect::<Vec<_>>()
    };
    let fields: Vec<_> =
        pointers.iter().flat_map(|map| keys(map).into_iter().map(move |key| (map, key))).collect();
    let weight = |(_, key): &(_, String)| {
        if ["allow", "deny", "client", "refuse"].contains(&&**key) || key.ends_with("-ingress") {
            10
        } else {
            1
        }
    };
    let (from, key) = fields.choose_weighted(rng, weight).unwrap().clone();

    // To move a guard to another place where guards stand makes a different configuration, and no mistake that shows.
    let takes_guards = |map: &str| {
        let is_ingress = manifest["kind"].as_str().is_some_and(|kind| kind.ends_with("Ingress"));
        let steps: Vec<_> = map.split('/').collect();
        matches!(steps[..], [.., "action" | "nonTls" | "forward"] | [.., "nonTls" | "hosts" | "matches", _])
            || (map == "/spec" && is_ingress)
    };
    let is_alike = |map: &str| {
        takes_guards(from) && takes_guards(map) && from.contains("/matches/") == map.contains("/matches/")
    };
    let is_elsewhere = |map: &&String| !(map.starts_with(&format!("{from}/{key}")) || is_alike(map));
    let targets: Vec<_> =
        pointers.iter().filter(is_elsewhere).filter(|map| !keys(map).contains(&key)).collect();
    let (to, new_key) = match targets.choose(rng) {
        // A misspelt name is another name, and no mistake that shows.
        Some(to) if is_moved || from.ends_with("/hosts") => (*to, key.clone()),
        _ => (from, misspelt(&key, rng)),
    };
    let value = manifest.pointer_mut(from).unwrap().as_object_mut().unwrap().remove(&key).unwrap();
    manifest.pointer_mut(to).unwrap()[new_key] = value;
}

/// `guarded` are the routes whose own file must not be removed.
fn make(mistake: Mistake, mut folder: Folder, guarded: &BTreeSet<String>, root: &Path, rng: &mut StdRng) {
    let names: Vec<_> = folder.keys().cloned().collect();
    let name = names.choose_weighted(rng, |name| if name.starts_with('b') { 1 } else { 6 }).unwrap();
    let manifests = folder.get_mut(name).unwrap();
    let has_guarded =
        manifests.iter().any(|manifest| guarded.contains(manifest["metadata"]["name"].as_str().unwrap()));
    let whole = text(manifests);
    let line_ends: Vec<_> = whole.match_indices('\n').map(|(at, _)| at + 1).collect();
    let (head, tail) = whole.split_at(*line_ends.choose(rng).unwrap());
    let path = root.join(name);
    // A new inode shows the change, even within one tick of the clock.
    let replace = |text: &str| {
        fs::write(root.join(".draft"), text).and_then(|()| fs::rename(root.join(".draft"), &path)).unwrap()
    };
    let at = rng.random_range(0..manifests.len());
    match mistake {
        Mistake::Misspelling | Mistake::Misplacing => {
            spoil_field(&mut manifests[at], mistake == Mistake::Misplacing, rng)
        }
        Mistake::Reordering => {
            manifests.shuffle(rng);
            manifests
                .iter_mut()
                .flat_map(|manifest| manifest["spec"].as_object_mut().unwrap())
                .filter_map(|(key, list)| {
                    list.as_array_mut().filter(|_| ["rules", "nonTls"].contains(&&**key))
                })
                .for_each(|rules| rules.reverse());
        }
        Mistake::Removal if !has_guarded => return fs::remove_file(&path).unwrap(),
        Mistake::Removal | Mistake::Renaming => {
            let endings =
                &["ymal", "yam", "YAML", "yaml.txt", "yml", "yaml.bak"][..6 - usize::from(has_guarded)];
            return fs::rename(&path, path.with_extension(endings.choose(rng).unwrap())).unwrap();
        }
        Mistake::SyntaxError => return replace(&format!("{head}\t[\n{tail}")),
        Mistake::Truncation => return replace(head),
    }
    replace(&text(manifests));
}

#[test]
fn no_ordinary_mistake_lets_in_a_client_who_was_kept_out() {
    let root = tempfile::tempdir().unwrap();
    let start = |on_error| {
        let mut loader = Loader::new(root.path(), on_error);
        loader.reload().map(compile).map(|table| (loader, table))
    };
    // By mistake: how many loads were refused, and how many went live.
    let mut tally = BTreeMap::<_, [usize; 2]>::new();
    for seed in 0..std::env::var("SNIGATE_TEST_SEEDS").map_or(60, |seeds| seeds.parse().unwrap()) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (folder, (kept, mut guarded), refused) = loop {
            let folder = random_folder(rng);
            save(&folder, root.path());
            if let Some((_, table)) =
                start(OnError::Refuse).filter(|(_, table)| !forbidden(table).0.is_empty())
            {
                break (folder, forbidden(&table), refusals(&table));
            }
        };
        guarded.extend(refused.iter().map(|(.., route)| route.clone()));
        let assert_closed = |table: &Table, mistake: Option<Mistake>| {
            let entries = entries(table);
            let files = || fs::read_dir(root.path()).unwrap().map(|file| file.unwrap().path());
            let listing = || {
                files()
                    .map(|path| format!("# {path:?}\n{}", fs::read_to_string(&path).unwrap()))
                    .collect::<String>()
            };
            let open = kept.iter().find(|visit| is_possible(&entries, **visit));
            assert!(open.is_none(), "seed {seed}, {mistake:?}: {open:?} in\n{}", listing());

            // A rule for some clients may stand before a refusal, and a route may follow another's ingress.
            if !matches!(mistake, Some(Mistake::Reordering | Mistake::Removal | Mistake::Renaming)) {
                let is_served = |entry: &&Entry| {
                    refused.iter().any(|(client, name, _)| (entry.client, entry.sni) == (*client, Some(name)))
                };
                let served = entries.iter().find(is_served).map(|entry| (entry.client, entry.sni));
                assert!(served.is_none(), "seed {seed}, {mistake:?}: {served:?} in\n{}", listing());
            }
        };

        for mistake in MISTAKES {
            save(&folder, root.path());
            let running =
                [OnError::Refuse, OnError::Skip].map(|on_error| (on_error, start(on_error).unwrap()));
            assert_closed(&running[0].1.1, None);
            make(mistake, folder.clone(), &guarded, root.path(), rng);

            for (on_error, (mut loader, _)) in running {
                let reloaded = loader.reload().map(compile);
                let restarted =
                    (mistake != Mistake::Truncation).then(|| start(on_error).map(|(_, table)| table));
                if let (OnError::Refuse, Some(restarted)) = (on_error, &restarted) {
                    assert_eq!(
                        reloaded.is_some(),
                        restarted.is_some(),
                        "seed {seed}, {mistake:?}: a start and a reload disagree"
                    );
                }
                for result in [reloaded].into_iter().chain(restarted) {
                    tally.entry(mistake).or_default()[usize::from(result.is_some())] += 1;
                    result.iter().for_each(|table| assert_closed(table, Some(mistake)));
                }
            }
        }
    }
    assert!(tally.values().flatten().all(|count| *count > 0), "the cases were too easy: {tally:?}");
}
