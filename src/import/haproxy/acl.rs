//! HAProxy's conditions: ACLs, named and anonymous, joined by "and", "or" and "not".

use std::cell::RefCell;

use data_encoding::HEXLOWER_PERMISSIVE;
use foldhash::HashMap;

use super::keywords::block_invalid;
use super::lists::{Method, Patterns};
use super::samples::{Sample, Scope};
use super::syntax::{Line, calls};
use crate::import::logic::{Case, Condition, Decision, Found, Part, Pattern, Solver, Text, ipv4_within};
use crate::import::proxy::Opening;
use crate::import::report::{Place, keyword};
use crate::model::Networks;

/// `None` stands for what can't be told, which has been reported.
pub type Truth = Decision<Option<bool>>;

const PREDEFINED: [(&str, &str); 6] = [
    ("FALSE", "always_false"),
    ("HTTP", "req.proto_http"),
    ("LOCALHOST", "src 127.0.0.0/8 ::1"),
    ("REQ_CONTENT", "req.len gt 0"),
    ("TRUE", "always_true"),
    ("WAIT_END", "wait_end"),
];

/// What every hello begins with.
const TLS_START: [u8; 2] = [0x16, 3];

/// An ACL's name, or the words between braces.
pub struct Term<'a> {
    pub is_negated: bool,
    pub name: Option<&'a str>,
    pub words: &'a [String],
}

/// What follows `if` or `unless`. It holds if all the terms of any branch do.
pub struct Formula<'a> {
    pub is_negated: bool,
    pub branches: Vec<Vec<Term<'a>>>,
}

impl<'a> Formula<'a> {
    /// Splits a rule's words into those before its condition, and the condition. `None` if that is malformed.
    pub fn split(words: &'a [String]) -> Option<(&'a [String], Self)> {
        let at = words.iter().position(|word| word == "if" || word == "unless").unwrap_or(words.len());
        let (before, mut rest) = words.split_at(at);
        let is_negated = rest.split_off_first().is_some_and(|word| word == "unless");
        let mut branches = vec![Vec::new()];
        let mut negates = false;
        while let Some(word) = rest.split_off_first() {
            let bare = word.trim_start_matches('!');
            negates ^= (word.len() - bare.len()) % 2 == 1;
            let (name, words) = match bare {
                "" => continue,
                _ if bare == "||" || bare.eq_ignore_ascii_case("or") => {
                    branches.push(Vec::new());
                    continue;
                }
                "{" => {
                    let inside = rest.split_off(..rest.iter().position(|word| word == "}")?)?;
                    rest.split_off_first();
                    (None, inside)
                }
                name => (Some(name), &[][..]),
            };
            branches.last_mut()?.push(Term { is_negated: std::mem::take(&mut negates), name, words });
        }
        (at == words.len() || branches.iter().all(|terms| !terms.is_empty()))
            .then_some((before, Self { is_negated, branches }))
    }
}

/// Evaluates the conditions of one section.
pub struct Acls<'a> {
    scope: Scope<'a>,
    /// By whether they are inherited, and by name. The rules of `defaults` and those of a proxy each see only their own.
    lines: HashMap<(bool, &'a str), Vec<&'a Line>>,
    known: RefCell<HashMap<(bool, String), Truth>>,
}

impl<'a> Acls<'a> {
    pub fn new(scope: Scope<'a>) -> Self {
        let mut lines = HashMap::<_, Vec<_>>::default();
        for line in scope.section.all(&["acl"]) {
            lines.entry((scope.section.inherits(line.place), line.word(1))).or_default().push(line);
        }
        Self { scope, lines, known: RefCell::default() }
    }

    pub fn scope(&self) -> &Scope<'a> {
        &self.scope
    }

    pub fn set_variable(&mut self, name: &str, value: Decision<Sample>) {
        self.scope.variables.insert(name.to_owned(), value);
        self.known.get_mut().clear();
    }

    /// The lines that define a named ACL for the rule at `place`.
    pub fn lines<'s>(&'s self, name: &'s str, place: Place) -> &'s [&'a Line] {
        let lines: &HashMap<(bool, &str), _> = &self.lines;
        lines.get(&(self.scope.section.inherits(place), name)).map_or(&[], Vec::as_slice)
    }

    /// A rule's words before its condition, and when it applies.
    pub fn rule<'l>(&self, line: &'l Line) -> (&'l [String], Truth) {
        match Formula::split(&line.words) {
            Some((before, formula)) => (before, self.holds(&formula, line.place)),
            None => (&line.words, Truth::always(block_invalid(line, &self.scope.config.source.report))),
        }
    }

    pub fn holds(&self, formula: &Formula<'_>, place: Place) -> Truth {
        let solver = &self.scope.config.source.solver;
        let branch = |terms: &Vec<Term<'_>>| {
            let truths = terms.iter().map(|term| self.term(term, place));
            truths.reduce(|all, next| and(&all, &next, solver)).unwrap_or_else(|| Truth::always(Some(true)))
        };
        negated_if(formula.is_negated, any(formula.branches.iter().map(branch).collect(), solver))
    }

    fn term(&self, term: &Term<'_>, place: Place) -> Truth {
        let Some(name) = term.name else { return negated_if(term.is_negated, self.test(term.words, place)) };
        let key = (self.scope.section.inherits(place), name.to_owned());
        let known = self.known.borrow().get(&key).cloned();
        let truth = known.unwrap_or_else(|| self.named(name, place));
        self.known.borrow_mut().insert(key, truth.clone());
        negated_if(term.is_negated, truth)
    }

    fn named(&self, name: &str, place: Place) -> Truth {
        let source = self.scope.config.source;
        // A rule sees even those lines of an ACL's name that stand below it.
        let test = |line: &&Line| {
            source.report.carry(line.place);
            self.test(line.after(2), line.place)
        };
        match (self.lines(name, place), PREDEFINED.iter().find(|(known, _)| *known == name)) {
            ([], Some((_, words))) => self.test(&Vec::from_iter(words.split(' ').map(str::to_owned)), place),
            ([], None) => Truth::always(self.scope.block(
                &format!(
                    "the ACL `{}`, which is neither in this section nor a built-in one that it knows",
                    keyword(name)
                ),
                place,
            )),
            (lines, _) => any(lines.iter().map(test).collect(), &source.solver),
        }
    }

    /// `words` are a fetch, flags, and patterns.
    fn test(&self, mut words: &[String], place: Place) -> Truth {
        let Scope { config, .. } = self.scope;
        let mut calls = calls(words.split_off_first().map_or("", String::as_str));
        let mut method = None;
        if let Some((fetch @ ("hdr" | "path" | "url" | "ssl_fc_sni"), suffix)) =
            calls[0].0.clone().rsplit_once('_')
            && let Some(implied) = Method::parse(suffix)
        {
            method = Some(implied);
            calls[0].0 = fetch.to_owned();
        }
        let mut ignores_case = false;
        let mut files = Vec::new();
        while let Some(flag) = words.first().filter(|word| word.starts_with('-')) {
            words = &words[1..];
            match (flag.as_str(), words.first()) {
                ("-i", _) => ignores_case = true,
                ("-n", _) => {}
                ("--", _) => break,
                ("-m", Some(name)) if Method::parse(name).is_some() => {
                    method = words.split_off_first().and_then(|name| Method::parse(name));
                }
                ("-f", Some(_)) => files.extend(words.split_off_first()),
                ("-u", Some(_)) => words = &words[1..],
                _ => return Truth::always(self.scope.block("this ACL's flags", place)),
            }
        }
        let lists: Vec<_> = files.iter().map(|file| config.list(file, place)).collect();
        let listed =
            lists.iter().flatten().flat_map(|list| list.iter()).map(|entry| (&*entry.text, entry.place));
        let all: Vec<_> = listed.chain(words.iter().map(|word| (&**word, place))).collect();
        let is_whole = lists.iter().all(Option::is_some);
        self.scope
            .sample(&calls, place)
            .then(&config.source.solver, |sample| {
                let method = method.unwrap_or(match sample {
                    Sample::Text(text) if text.parts() == [Part::Client] || calls[0].0 == "dst" => Method::Ip,
                    Sample::Number(_) if all.is_empty() && files.is_empty() => Method::Bool,
                    Sample::Number(_) | Sample::Positive | Sample::Version => Method::Int,
                    Sample::Payload(_) => Method::Bin,
                    Sample::Resolved(_) => Method::Ip,
                    _ => Method::Str,
                });
                let truth = self.matches(sample, &Patterns { method, ignores_case, all: all.clone() }, place);
                // A list that is missing may have any other pattern.
                if is_whole || *sample == Sample::Absent {
                    truth
                } else {
                    truth.map(|it| it.filter(|it| *it))
                }
            })
            .simplified(&config.source.solver, |_| true)
    }

    fn matches(&self, sample: &Sample, patterns: &Patterns<'_>, place: Place) -> Truth {
        let source = self.scope.config.source;
        let for_all = |numbers: &[f64]| {
            compare(numbers[0], patterns)
                .filter(|first| numbers.iter().all(|it| compare(*it, patterns) == Some(*first)))
        };
        let holds = match (sample, patterns.method) {
            (Sample::Unknown, _) => return Truth::always(None),
            (Sample::Absent, _) => Some(false),
            (Sample::Payload(_), Method::Found) => None,
            (_, Method::Found) if sample.is_offer() => None,
            (_, Method::Found) => Some(true),
            (Sample::Number(number), Method::Bool) => Some(*number != 0),
            (Sample::Number(number), Method::Int) => compare(*number as f64, patterns),
            (Sample::Number(number), Method::Str) => {
                Some(patterns.all.iter().any(|(it, _)| *it == number.to_string()))
            }
            (Sample::Positive, Method::Int)
                if patterns.all.iter().all(|(it, _)| it.parse().unwrap_or(0) <= 1) =>
            {
                for_all(&[1.0, 2.0])
            }
            // These are the versions that hellos state, from TLS 1.0 on.
            (Sample::Version, Method::Int) => for_all(&[3.1, 3.2, 3.3]),
            (Sample::Payload(length), _) => self.starts_with_any(*length, patterns),
            (Sample::Path, _) => self.is_below_any(patterns),
            // No address within the default `reach` is in such networks.
            (Sample::Resolved(_), Method::Ip) => {
                self.scope.uses.resolved.set(Some(place));
                let networks = patterns.networks(&source.report);
                networks.filter(|all| all.iter().all(is_out_of_reach)).map(|_| false)
            }
            (Sample::Text(text), Method::Ip) if text.parts() == [Part::Client] => {
                let Some(networks) = patterns.networks(&source.report) else { return Truth::always(None) };
                let ipv4 = networks.iter().find_map(ipv4_within);
                let condition = Condition::from_clients(
                    source.solver.clients(networks.into_iter().chain(ipv4).collect()),
                );
                return Truth::new(vec![Case { condition, value: Some(true), place: None }], Some(false));
            }
            (Sample::Text(text), Method::Int | Method::Bool) => {
                let number = text.as_literal().and_then(|text| text.parse().ok());
                return match number {
                    Some(number) => self.matches(&Sample::Number(number), patterns, place),
                    None => Truth::always(self.scope.block("this comparison", place)),
                };
            }
            (Sample::Text(text), method)
                if method != Method::Bin && (method != Method::Ip || text.as_literal().is_some()) =>
            {
                return self.look_up(text, patterns);
            }
            _ => None,
        };
        Truth::always(holds.or_else(|| self.scope.block("this comparison", place)))
    }

    fn look_up(&self, text: &Text, patterns: &Patterns<'_>) -> Truth {
        patterns.look_up(text, self.scope.config.source).map(|found| match found {
            Found::At(_) => Some(true),
            Found::Nothing => Some(false),
            Found::Unknown => None,
        })
    }

    /// Whether the connection's first `length` bytes match.
    fn starts_with_any(&self, length: usize, patterns: &Patterns<'_>) -> Option<bool> {
        let mut holds = false;
        for (pattern, _) in &patterns.all {
            let start = match patterns.method {
                Method::Bin => HEXLOWER_PERMISSIVE.decode(pattern.as_bytes()).ok()?,
                Method::Str | Method::Beg if pattern.is_ascii() && !patterns.ignores_case => {
                    pattern.as_bytes().to_vec()
                }
                _ => return None,
            };
            let is_start = patterns.method == Method::Beg;
            if start.is_empty()
                || (length == 0 && !is_start)
                || (start.starts_with(&TLS_START) && start.len() > 2)
            {
                return None;
            }
            if length != 0 && (start.len() > length || (start.len() < length && !is_start)) {
                continue;
            }
            holds |= match self.scope.opening {
                Opening::Tls => TLS_START.starts_with(&start),
                Opening::StartsWith(all) => all.starts_with(&start),
                Opening::Request(_) => return None,
                _ => false,
            };
            if TLS_START.starts_with(&start) {
                self.scope.uses.hello.set(true);
            } else {
                self.scope.uses.tell_apart(Opening::StartsWith(start));
            }
        }
        Some(holds)
    }

    /// Whether the request's path begins with one of the patterns.
    fn is_below_any(&self, patterns: &Patterns<'_>) -> Option<bool> {
        let Opening::Request(path) = self.scope.opening else { return None };
        let mut holds = false;
        for (pattern, _) in &patterns.all {
            let starts = match patterns.method {
                Method::Beg => vec![(*pattern).to_owned()],
                Method::Reg => {
                    let shapes = Pattern::parse(pattern, false).ok()?.shapes()?.into_iter();
                    shapes
                        .map(|it| (!it.is_open_before && it.is_open_after).then_some(it.text))
                        .collect::<Option<_>>()?
                }
                _ => return None,
            };
            for start in starts {
                holds |= start == "/" || path.starts_with(&start);
                if start != "/" {
                    self.scope.uses.tell_apart(Opening::Request(start.starts_with('/').then_some(start)?));
                }
            }
        }
        Some(holds)
    }
}

fn is_out_of_reach(network: &ipnet::IpNet) -> bool {
    let special =
        ["0.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "224.0.0.0/3", "::/127", "fe80::/10", "ff00::/8"];
    let special = special.iter().filter_map(|range| range.parse::<ipnet::IpNet>().ok());
    special.chain(Networks::private().as_slice().iter().copied()).any(|range| range.contains(network))
}

/// Whether a number is among patterns such as `80`, `1024:2048` and `gt 0`.
fn compare(number: f64, patterns: &Patterns<'_>) -> Option<bool> {
    let mut operator = "eq";
    let mut holds = false;
    for (pattern, _) in &patterns.all {
        let bound = |text: &str, open: f64| if text.is_empty() { Some(open) } else { text.parse().ok() };
        holds |= match (pattern.split_once([':', '-']), operator) {
            _ if ["eq", "lt", "le", "gt", "ge"].contains(pattern) => {
                operator = pattern;
                false
            }
            (Some((low, high)), _) => (bound(low, f64::MIN)?..=bound(high, f64::MAX)?).contains(&number),
            (None, "lt") => number < pattern.parse().ok()?,
            (None, "le") => number <= pattern.parse().ok()?,
            (None, "gt") => number > pattern.parse().ok()?,
            (None, "ge") => number >= pattern.parse().ok()?,
            (None, _) => number == pattern.parse::<f64>().ok()?,
        };
    }
    Some(holds)
}

pub fn and(own: &Truth, other: &Truth, solver: &Solver) -> Truth {
    let next = |holds: &Option<bool>| match holds {
        Some(true) => other.clone(),
        Some(false) => Truth::always(Some(false)),
        None => other.map(|holds| holds.filter(|holds| !holds)),
    };
    own.then(solver, next).simplified(solver, |_| true)
}

fn any(mut truths: Vec<Truth>, solver: &Solver) -> Truth {
    if truths.len() == 1 {
        return truths.remove(0);
    }
    let settled = |truth: &Truth| truth.map(|holds| Some(*holds).filter(|holds| *holds != Some(false)));
    let first = Decision::first_of(&Vec::from_iter(truths.iter().map(settled)), solver);
    first.map(|holds| holds.unwrap_or(Some(false))).simplified(solver, |_| true)
}

fn negated_if(is_negated: bool, truth: Truth) -> Truth {
    if is_negated { truth.map(|holds| holds.map(|holds| !holds)) } else { truth }
}
