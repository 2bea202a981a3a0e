//! An ordered list of keys, as in a map, an ACL or a table, and what looking a text up in it decides.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};

use foldhash::HashMap;
use ipnet::IpNet;

use super::alpn::condition_for_offer;
use super::condition::{Condition, Test};
use super::decision::{Case, Decision};
use super::pattern::{Pattern, Shape};
use super::solver::{Clients, Solver};
use super::text::{Part, Text};
use crate::import::report::{Place, Report};
use crate::model::{Hostname, NamePattern, NameRegex, Shown};

/// What authors put between the variables that they look up together. No host name has one.
const SEPARATORS: [char; 8] = [':', '|', '@', ';', '=', ' ', '#', '+'];

/// What compiling a pattern costs. It lets an import have somewhat more patterns than a gateway may.
const PATTERN_STEPS: usize = 5000;

pub enum Key {
    Shape(Shape),
    Pattern(Box<Pattern>),
    /// A pattern whose groups are used, so that it can't be written as names.
    Groups(Box<Pattern>),
    /// A pattern that can't be read. It has been reported, and whatever comes as far as this key is refused.
    Unknown,
    /// The same for lines that can't be had, which may hold keys of any kind.
    Missing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Found {
    /// The key's place in the table.
    At(usize),
    Nothing,
    Unknown,
}

pub struct Table {
    keys: Vec<(Key, Place)>,
    /// It is for shapes. A pattern says it for itself.
    ignores_case: bool,
    exact: HashMap<String, usize>,
    inexact: Vec<usize>,
    /// nginx tries no pattern on an empty text.
    pub skips_patterns_if_empty: bool,
}

impl Key {
    pub fn exact(text: &str) -> Self {
        Self::Shape(Shape::new(false, text, false))
    }

    pub fn pattern(text: &str, ignores_case: bool, place: Place, report: &Report) -> Self {
        let parsed = Pattern::parse(text, ignores_case);
        parsed.map(|pattern| Self::Pattern(pattern.into())).unwrap_or_else(|cause| {
            block_pattern(&cause, place, report);
            Self::Unknown
        })
    }
}

impl Table {
    pub fn new(mut keys: Vec<(Key, Place)>, ignores_case: bool) -> Self {
        let mut exact = HashMap::default();
        let mut inexact = Vec::new();
        for (at, (key, _)) in keys.iter_mut().enumerate() {
            if let (Key::Shape(shape), true) = (&mut *key, ignores_case) {
                shape.text.make_ascii_lowercase();
            }
            match key {
                Key::Shape(shape) if shape.is_exact() => drop(exact.entry(shape.text.clone()).or_insert(at)),
                _ => inexact.push(at),
            }
        }
        Self { keys, ignores_case, exact, inexact, skips_patterns_if_empty: false }
    }

    pub fn key(&self, at: usize) -> &(Key, Place) {
        &self.keys[at]
    }

    pub fn find(&self, text: &str, solver: &Solver) -> Found {
        let folded = self.folded(text);
        let exact = self.exact.get(&*folded).copied();
        for &at in self.inexact.iter().take_while(|at| exact.is_none_or(|exact| **at < exact)) {
            let holds = match &self.keys[at].0 {
                _ if !solver.spend(5) => return Found::Unknown,
                Key::Shape(shape) => shape.matches(&folded),
                Key::Pattern(_) | Key::Groups(_) if text.is_empty() && self.skips_patterns_if_empty => false,
                Key::Pattern(pattern) | Key::Groups(pattern) => pattern.is_match(text),
                Key::Unknown | Key::Missing => return Found::Unknown,
            };
            if holds {
                return Found::At(at);
            }
        }
        exact.map_or(Found::Nothing, Found::At)
    }

    /// A hello without a name looks up the text with an empty one.
    pub fn look_up(&self, text: &Text, solver: &Solver, report: &Report) -> Decision<Found> {
        if let Some(text) = text.as_literal() {
            return Decision::always(self.find(text, solver));
        }
        let mut cases = Vec::new();
        if text.has_name() {
            let nameless = Condition::of(Test::Name(NamePattern::NoSni));
            for case in self.look_up(&text.nameless(), solver, report).cases() {
                let both = nameless.and(&case.condition, solver);
                cases.extend(both.map(|condition| Case { condition, ..case.clone() }));
            }
        }
        for (at, (key, place)) in self.keys.iter().enumerate().take_while(|_| solver.spend(1)) {
            let matcher = Matcher { table: self, place: *place, solver, report };
            let (conditions, value) = match matcher.conditions(text, key) {
                Some(conditions) => (conditions, Found::At(at)),
                None => (vec![Condition::always()], Found::Unknown),
            };
            cases.extend(conditions.into_iter().map(|condition| Case {
                condition,
                value,
                place: Some(*place),
            }));
        }
        Decision::new(cases, Found::Nothing)
    }

    fn folded<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.ignores_case { text.to_ascii_lowercase().into() } else { text.into() }
    }
}

/// Works out when one key matches.
struct Matcher<'a> {
    table: &'a Table,
    place: Place,
    solver: &'a Solver,
    report: &'a Report,
}

impl Matcher<'_> {
    /// The key matches if any of these holds. `None` if that can't be told, which has then been reported.
    fn conditions(&self, text: &Text, key: &Key) -> Option<Vec<Condition>> {
        let holds = |holds: bool| Some(holds.then(Condition::always).into_iter().collect());
        match (text.parts(), key) {
            (_, Key::Unknown | Key::Missing) => None,
            (_, Key::Shape(shape)) if let Some(text) = text.as_literal() => {
                holds(shape.matches(&self.table.folded(text)))
            }
            (_, Key::Pattern(pattern)) if let Some(text) = text.as_literal() => holds(pattern.is_match(text)),
            ([Part::Name { is_lower_case }], _) => {
                let names = self.names(key, *is_lower_case)?;
                Some(names.into_iter().map(|name| Condition::of(Test::Name(name))).collect())
            }
            ([Part::Alpn], Key::Shape(shape)) => {
                self.offers(&shape.text, Some(vec![shape.text.clone()]), |offer| shape.matches(offer))
            }
            ([Part::Alpn], Key::Pattern(pattern)) => {
                self.offers(pattern.as_str(), pattern.spellings(), |it| pattern.is_match(it))
            }
            ([Part::Client], Key::Shape(shape)) => self.clients(Some(vec![shape.clone()])),
            ([Part::Client], Key::Pattern(pattern)) => self.clients(pattern.shapes()),
            _ => self.by_fields(text, key),
        }
    }

    fn names(&self, key: &Key, is_lower_case: bool) -> Option<Vec<NamePattern>> {
        let (names, written, ignores_case) = match key {
            Key::Shape(shape) => (Ok(Vec::from_iter(shape.to_name())), &*shape.text, self.table.ignores_case),
            Key::Pattern(pattern) => (pattern.to_names(), pattern.as_str(), pattern.ignores_case()),
            Key::Groups(pattern) => {
                let names =
                    pattern.to_name_regex().map(|it| it.map(NamePattern::Regex).into_iter().collect());
                (names, pattern.as_str(), pattern.ignores_case())
            }
            Key::Unknown | Key::Missing => return None,
        };
        let names: Vec<_> = names.map_err(|cause| block_pattern(&cause, self.place, self.report)).ok()?;
        if !written.is_ascii() {
            let help = "write an international name as its punycode, `xn--…`, and retype quotes and dashes";
            self.report.block(
                self.place,
                "this name has a character outside ASCII, which no hello has",
                help,
            );
            return None;
        }
        let has_capitals = written.contains(|c: char| c.is_ascii_uppercase()) && !written.contains('\\');
        match &names[..] {
            [] if written.is_empty() || written == "^$" => {}
            [] => self.report.note(
                self.place,
                "no host name matches this, so it takes no connection",
                "if a wildcard was meant, add it to the manifests, as in `\"*.example.com\"`",
            ),
            [NamePattern::Any] => {}
            _ if !ignores_case && (!is_lower_case || has_capitals) => self.report.note(
                self.place,
                "the source matches this name only in the case in which it is written, and snigate in any case",
                "nothing, unless names that differ in case have to go apart",
            ),
            _ => {}
        }
        if let [NamePattern::Regex(regex)] = &names[..] {
            self.solver.spend(PATTERN_STEPS);
            self.note_breadth(regex, written);
        }
        Some(names)
    }

    /// Says so where a key is a domain, but takes names outside that domain too.
    fn note_breadth(&self, regex: &NameRegex, written: &str) {
        let bare = written.replace('\\', "");
        let domain = bare.trim_end_matches('$').trim_start_matches(['^', '.', '*', '+', '(', '|', ')', '?']);
        if !domain.contains('.') || domain.ends_with('.') || Hostname::parse(domain).is_err() {
            return;
        }
        let dashed = domain.replacen('.', "-", 1);
        let strangers =
            [format!("not{domain}"), format!("{domain}.other.test"), dashed.clone(), format!("a.{dashed}")];
        let Some(stranger) = strangers.iter().find(|name| regex.is_match(name)) else { return };
        let forms =
            [(domain.to_owned(), domain.to_owned()), (format!("a.{domain}"), format!("\"*.{domain}\""))];
        let forms = forms.into_iter().filter(|(name, _)| regex.is_match(name)).map(|(_, form)| form);
        self.report.note(
            self.place,
            format!(
                "`{}` also matches names such as `{stranger}`, in the source and in the manifests",
                Shown(written)
            ),
            format!("the narrower form is `sniHost: [{}]`", Vec::from_iter(forms).join(", ")),
        );
    }

    fn offers(
        &self,
        source: &str,
        spellings: Option<Vec<String>>,
        matches: impl Fn(&str) -> bool,
    ) -> Option<Vec<Condition>> {
        self.solver.spend(PATTERN_STEPS);
        let (condition, difference) = condition_for_offer(source, spellings, matches);
        if let Some(difference) = difference {
            self.report.note(
                self.place,
                difference,
                "add any other id that your clients send to `alpn` and `extraAlpn`",
            );
        }
        Some(vec![condition])
    }

    /// Takes whole addresses, and the starts of IPv4 ones that end in a dot.
    fn clients(&self, shapes: Option<Vec<Shape>>) -> Option<Vec<Condition>> {
        if shapes.iter().flatten().any(|shape| shape.text.is_empty() && !shape.is_exact()) {
            return Some(vec![Condition::always()]);
        }
        let network = |shape: &Shape| match shape.text.matches('.').count() {
            _ if shape.is_exact() => Some(shape.text.parse::<IpAddr>().ok().map(IpNet::from)),
            octets @ 1..=3 if !shape.is_open_before && shape.text.ends_with('.') => {
                let first: Ipv4Addr = format!("{}0{}", shape.text, ".0".repeat(3 - octets)).parse().ok()?;
                Some(IpNet::new(first.into(), 8 * octets as u8).ok())
            }
            _ => None,
        };
        let Some(networks) = shapes.and_then(|all| all.iter().map(network).collect::<Option<Vec<_>>>())
        else {
            let reason = "this pattern for the client's address can't be written as networks";
            self.report.block(self.place, reason, "list the networks in a `geo`, and import again");
            return None;
        };
        let clients = self.solver.clients(networks.into_iter().flatten().collect());
        Some(Vec::from_iter((clients != Clients::NOBODY).then(|| Condition::from_clients(clients))))
    }

    /// Matches a text of several parts piece by piece.
    fn by_fields(&self, text: &Text, key: &Key) -> Option<Vec<Condition>> {
        let (separators, fields) = split_text(text);
        let keys = match key {
            Key::Shape(shape) if shape.is_exact() && separators.is_empty() => {
                return self.by_affixes(text, shape);
            }
            Key::Shape(shape) if shape.is_exact() => {
                let own: Vec<_> = shape.text.chars().filter(|c| SEPARATORS.contains(c)).collect();
                // Only an IPv6 address brings separators of its own.
                if own != separators
                    && (own.len() <= separators.len() || !text.parts().contains(&Part::Client))
                {
                    return Some(Vec::new());
                }
                (own == separators).then(|| shape.text.split(SEPARATORS).map(Key::exact).collect::<Vec<_>>())
            }
            Key::Pattern(pattern) if !separators.is_empty() => {
                let pieces = pattern.split(&SEPARATORS).filter(|(own, _)| *own == separators);
                pieces.map(|(_, pieces)| pieces.into_iter().map(|it| Key::Pattern(it.into())).collect())
            }
            _ => None,
        };
        let mut all = vec![Condition::always()];
        for (field, key) in fields.iter().zip(keys.or_else(|| self.block_mixture())?) {
            let own = self.conditions(field, &key)?;
            if !self.solver.spend(20 * all.len() * own.len()) {
                return None;
            }
            all = all.iter().flat_map(|a| own.iter().filter_map(|b| a.and(b, self.solver))).collect();
        }
        Some(all)
    }

    /// For one variable between fixed texts.
    fn by_affixes(&self, text: &Text, key: &Shape) -> Option<Vec<Condition>> {
        let (before, part, after) = match text.parts() {
            [Part::Literal(before), part, Part::Literal(after)] => (&**before, part, &**after),
            [Part::Literal(before), part] => (&**before, part, ""),
            [part, Part::Literal(after)] => ("", part, &**after),
            _ => return self.block_mixture(),
        };
        let inner = key.text.strip_prefix(&*self.table.folded(before));
        match inner.and_then(|rest| rest.strip_suffix(&*self.table.folded(after))) {
            Some(inner) => self.conditions(&Text::from_iter([part.clone()]), &Key::exact(inner)),
            None => Some(Vec::new()),
        }
    }

    fn block_mixture<T>(&self) -> Option<T> {
        let reason = "this key is matched against a mixture of variables that the import can't take apart";
        let help = "look each variable up by itself, join the results with `:`, and import again";
        self.report.block(self.place, reason, help);
        None
    }
}

fn split_text(text: &Text) -> (Vec<char>, Vec<Text>) {
    let mut separators = Vec::new();
    let mut fields = vec![Vec::new()];
    for part in text.parts() {
        let Part::Literal(literal) = part else {
            fields.last_mut().into_iter().for_each(|field| field.push(part.clone()));
            continue;
        };
        separators.extend(literal.chars().filter(|c| SEPARATORS.contains(c)));
        let mut pieces = literal.split(SEPARATORS).map(|piece| Part::Literal(piece.to_owned()));
        fields.last_mut().into_iter().for_each(|field| field.extend(pieces.next()));
        fields.extend(pieces.map(|piece| vec![piece]));
    }
    (separators, fields.into_iter().map(Text::from_iter).collect())
}

fn block_pattern(cause: &str, place: Place, report: &Report) {
    let help = "write it without that, and import again; in place of a look-around, put the exceptions first";
    report.block(place, format!("snigate can't take this pattern: {cause}"), help);
}
