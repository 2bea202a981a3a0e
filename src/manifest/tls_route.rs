//! The `TlsRoute` manifest.

use std::collections::HashSet;
use std::sync::Arc;

use ipnet::IpNet;
use smallvec::SmallVec;

use super::action::{ACTION, ACTION_HELP, WrittenAction};
use super::diagnostic::Severity;
use super::field::{Field, Map, Placed};
use super::guards;
use super::metadata::Metadata;
use super::shape::Length::NonEmpty;
use super::shape::{Boolean, List, Object, Text};
use super::table::{FieldSlot, FieldTable, fields};
use super::yaml::Place;
use crate::model::{Hostname, Match, NameError, NamePattern, NameRegex, Networks, parse_network};

const RULES_HELP: &str = "a route needs at least one rule, with `matches` and an `action`";
const MATCHES_HELP: &str = "add a match; to take every connection, write `matches: [{sniHost: [\"*\"]}]`";
const CONDITION_HELP: &str = "list at least one value, or remove the condition";

fields! {
    pub static SPEC = FieldTable { ignores: &["target"], ..FieldTable::new("tlsRoute") };
    struct TlsRouteFields {
        /// Free text, which the page shows.
        description "description": Text,
        /// The first rule that holds wins.
        rules "rules": List(&Object(&RULE), NonEmpty(RULES_HELP)).required(RULES_HELP),
    }

    static RULE = FieldTable::new("rule");
    struct RuleFields {
        /// The rule holds if any match does.
        matches "matches": List(&Object(&MATCH), NonEmpty(MATCHES_HELP)).required(MATCHES_HELP),
        action "action": Object(&ACTION).required(ACTION_HELP),
    }

    pub static MATCH = FieldTable { non_empty: true, ..FieldTable::new("match") };
    struct MatchFields {
        /// Names, "*.example.com" or "*".
        sni_host "sniHost": List(&Text, NonEmpty(CONDITION_HELP)).not_null()
            .synonyms(&["sni", "sniHosts", "hostSNI", "hosts", "hostnames", "serverNames"]),
        /// Patterns in the syntax of the regex crate, in place of sniHost. Each matches a whole name, in any case.
        sni_regex "sniRegex": List(&Text, NonEmpty(CONDITION_HELP)).not_null()
            .synonyms(&["regex", "regexp", "pattern", "patterns", "hostRegex", "hostRegexp", "hostSNIRegexp"]),
        /// Takes hellos without a name.
        no_sni "noSni": Boolean.not_null(),
        /// Holds if the client offers any of these, such as h2 or http/1.1.
        alpn "alpn": List(&Text, NonEmpty(CONDITION_HELP)).not_null(),
        /// Holds for these client IPs or CIDRs. Other clients go on to the next rule or route.
        client "client": List(&Text, NonEmpty(CONDITION_HELP)).not_null()
            .synonyms(&["src", "source", "from", "clientIP", "remoteAddr", "remoteIP", "geo"]),
    }
}

pub struct TlsRouteManifest {
    pub metadata: Metadata,
    /// Few routes have one, so it is behind a thin pointer.
    pub description: Option<Box<Arc<str>>>,
    pub rules: SmallVec<[RuleSpec; 1]>,
    /// The HostMap that it is an entry of.
    pub host_map: Option<Arc<Metadata>>,
}

pub struct RuleSpec {
    pub place: Place,
    /// Every table shares these, so that a reload copies no names.
    pub matches: Arc<[Match]>,
    /// Where each name of `matches` is written, and then each ALPN id.
    places: SmallVec<[Place; 1]>,
    pub action: WrittenAction,
}

impl RuleSpec {
    pub fn new(place: Place, matches: Vec<MatchSpec>, action: WrittenAction) -> Self {
        let lower = |MatchSpec { names, alpn, clients }: &MatchSpec| Match {
            names: names.iter().map(|name| name.value.clone()).collect(),
            alpn: alpn.iter().map(|id| id.value.clone()).collect(),
            clients: clients.clone(),
        };
        let of_names = matches.iter().flat_map(|each| &each.names).map(|name| &name.place);
        let of_ids = matches.iter().flat_map(|each| &each.alpn).map(|id| &id.place);
        let places = of_names.chain(of_ids).cloned().collect();
        Self { place, matches: matches.iter().map(lower).collect(), places, action }
    }

    /// Whether some of it keeps clients out, or limits them.
    pub fn has_guards(&self) -> bool {
        self.action.has_guards() || self.matches.iter().any(|each| each.clients.is_some())
    }

    pub fn names(&self) -> impl Iterator<Item = (&NamePattern, &Place)> {
        self.matches.iter().flat_map(|each| &each.names).zip(&self.places)
    }

    pub fn alpn_ids(&self) -> impl Iterator<Item = (&str, &Place)> {
        let names: usize = self.matches.iter().map(|each| each.names.len()).sum();
        self.matches.iter().flat_map(|each| &each.alpn).map(|id| &**id).zip(&self.places[names..])
    }

    /// Each pair of a name and an ALPN id (or none) that makes the rule hold.
    pub fn conditions(&self) -> impl Iterator<Item = WrittenCondition<'_>> {
        let names = self.matches.iter().flat_map(|each| each.names.iter().map(move |name| (each, name)));
        names.zip(&self.places).flat_map(|((each, name), place)| {
            let ids = each.alpn.iter().map(|id| Some(&**id)).chain(each.alpn.is_empty().then_some(None));
            ids.map(move |alpn| WrittenCondition { name, alpn, clients: each.clients.as_deref(), place })
        })
    }
}

pub struct WrittenCondition<'a> {
    pub name: &'a NamePattern,
    pub alpn: Option<&'a str>,
    pub clients: Option<&'a Networks>,
    /// Where the name is written.
    pub place: &'a Place,
}

pub struct MatchSpec {
    pub names: Vec<Placed<NamePattern>>,
    pub alpn: Vec<Placed<Arc<str>>>,
    pub clients: Option<Arc<Networks>>,
}

impl MatchSpec {
    pub fn of_name(name: Placed<NamePattern>) -> Self {
        Self { names: vec![name], alpn: Vec::new(), clients: None }
    }
}

impl TlsRouteManifest {
    /// A route with errors keeps the rules that can be read, so that their references are checked too.
    pub fn read(spec: Option<Map<'_>>, metadata: Option<Metadata>) -> Option<Self> {
        let spec = spec.map(TlsRouteFields::read);
        // What isn't text is no error, and isn't shown.
        let description = spec
            .as_ref()
            .and_then(|spec| spec.description.field()?.as_str())
            .map(|text| Box::new(text.into()));
        let rules = spec.into_iter().flat_map(|spec| spec.rules.items()).filter_map(read_rule).collect();
        Some(Self { metadata: metadata?, description, rules, host_map: None })
    }
}

fn read_rule(field: Field<'_>) -> Option<RuleSpec> {
    let rule = field.map()?;
    let fields = RuleFields::read(rule);
    let matches = fields.matches.items().filter_map(read_match).collect();
    let read_action = |map| WrittenAction::read(map).with_destinations(map, ACTION_HELP).with_http(map);
    let mut action = fields.action.map().map(read_action).unwrap_or_default();
    // A guard beside `action` refuses the load. Reading it lets that refusal say which name is still open.
    if action.spec.guards.is_none()
        && let guards @ Some(_) = guards::read(rule).shared()
    {
        Arc::make_mut(&mut action.spec).guards = guards;
    }
    let rule = RuleSpec::new(field.place(), matches, action);
    report_half_anchors(&rule, &fields);
    Some(rule)
}

/// Such a pattern takes fewer names than its author means. With a guard, the others would stay open.
fn report_half_anchors(rule: &RuleSpec, fields: &RuleFields<'_>) {
    let suspects = rule.names().filter_map(|(name, _)| match name {
        NamePattern::Regex(regex) if regex.is_half_anchored() => Some(regex.as_str()),
        _ => None,
    });
    let suspects: HashSet<_> = suspects.collect();
    let matches = fields.matches.items().filter(|_| !suspects.is_empty()).filter_map(Field::as_map);
    for item in matches.filter_map(|each| each.get("sniRegex")).flat_map(Field::items) {
        if item.as_str().is_some_and(|text| suspects.contains(text.trim())) {
            item.report(
                if rule.has_guards() { Severity::Error } else { Severity::Warning },
                "this pattern has an anchor at one end only, but it has to match all of a name",
                "write `.*` at the other end to take any text there, or anchor that end too",
            );
        }
    }
}

/// A match with any fault gives `None`: what is left of it would be wider, and clash with others.
fn read_match(field: Field<'_>) -> Option<MatchSpec> {
    let map = field.map()?;
    let fields = MatchFields::read(map);
    let hosts = condition(&fields.sni_host, read_host);
    let patterns = condition(&fields.sni_regex, |item| {
        item.parse("a pattern", NameRegex::parse).map(NamePattern::Regex)
    });
    let alpn = condition(&fields.alpn, |item| item.name().map(Arc::from));
    let clients = read_clients(map, &fields.client);
    let no_sni = match fields.no_sni.field() {
        Some(flag) => fields.no_sni.value()?.then_some(flag),
        None => None,
    };
    let mut names = hosts.filter(|_| MATCH.unknown_fields(map).all(|field| is_meant_as_client(&field)))?;
    let mut alpn = alpn?;
    let mut seen = HashSet::new();
    alpn.retain(|id| seen.insert(Arc::clone(&id.value)));
    let clients = Some(clients?).filter(|all| !all.is_empty()).map(|all| Networks::new(all).into());
    if let Some(field) = fields.sni_regex.field().filter(|_| !names.is_empty()) {
        return field
            .at_key()
            .refuse("`sniRegex` stands in place of `sniHost`", "give each a match of its own");
    }
    let key = if names.is_empty() { "sniRegex" } else { "sniHost" };
    names.extend(patterns?);
    let names = match no_sni {
        Some(flag) if !names.is_empty() => {
            return flag
                .refuse(format!("`noSni` and `{key}` can never both hold"), "give each a match of its own");
        }
        Some(flag) => vec![flag.placed(NamePattern::NoSni)],
        None if !names.is_empty() => names,
        None if !alpn.is_empty() || clients.is_some() => vec![field.placed(NamePattern::Any)],
        None => {
            let help = "add `sniHost`, `sniRegex`, `alpn`, `client` or `noSni`; to take everything, write `sniHost: [\"*\"]`";
            return field.refuse("this match has no condition", help);
        }
    };
    Some(MatchSpec { names, alpn, clients })
}

/// As [`condition`]. A misnamed `client`, or a network with host bits, refuses the load. Reading it lets that refusal
/// say which name is still open.
fn read_clients(map: Map<'_>, slot: &FieldSlot<'_, List>) -> Option<Vec<IpNet>> {
    let read = condition(slot, |item| item.parse("a network", parse_network));
    match slot.field().or_else(|| map.fields().find(is_meant_as_client)) {
        Some(field) if read.as_ref().is_none_or(Vec::is_empty) => {
            Some(guards::networks_in(field)).filter(|networks| !networks.is_empty())
        }
        _ => Some(read?.iter().map(|network| network.value).collect()),
    }
}

fn is_meant_as_client(field: &Field<'_>) -> bool {
    MATCH.meant_by(field.key) == Some("client")
}

fn read_host(item: Field<'_>) -> Option<NamePattern> {
    item.parse("a host name", |text| {
        NamePattern::parse(text).map_err(|error| match error {
            _ if looks_like_pattern(text) => {
                "for a pattern, write `sniRegex` in place of `sniHost`".to_owned()
            }
            NameError::PartialWildcard => glob_help(text, ""),
            error => error.to_string(),
        })
    })
}

pub fn looks_like_pattern(name: &str) -> bool {
    name.starts_with(['~', '^']) || name.starts_with(".*") || name.contains(['\\', '(', '|', '+'])
}

/// For a name with a `*` that isn't its whole first label. `place` says where a pattern can be written.
pub fn glob_help(glob: &str, place: &str) -> String {
    if let Err(error) = Hostname::parse(&glob.replace('*', "x")) {
        return error.to_string();
    }
    let in_ascii = |label: &str| Hostname::parse(label).map_or(label.to_owned(), |label| label.to_string());
    let pattern = NameRegex::for_glob(&glob.split('.').map(in_ascii).collect::<Vec<_>>().join("."));
    let error = NameError::PartialWildcard;
    match NameRegex::parse(&pattern) {
        Ok(_) => format!("{error}; for this one, write `sniRegex: '{pattern}'`{place}"),
        Err(_) => error.to_string(),
    }
}

/// The values of a condition: none where it isn't written, and `None` where it is wrong.
fn condition<T>(slot: &FieldSlot<'_, List>, read: impl Fn(Field<'_>) -> Option<T>) -> Option<Vec<Placed<T>>> {
    let Some(field) = slot.field() else { return Some(Vec::new()) };
    let values: Vec<_> = slot.items().filter_map(|item| item.read_placed(&read)).collect();
    (!values.is_empty() && values.len() == field.items().count()).then_some(values)
}
