//! The patterns of `sniRegex`. Each matches a whole name, without regard to case.

use std::collections::VecDeque;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use foldhash::HashSet;
use regex_automata::hybrid::dfa::DFA;
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::start;
use regex_automata::{Anchored, Input, MatchKind, PatternSet, meta};
use regex_syntax::hir::literal::{ExtractKind, Extractor};
use regex_syntax::hir::{Capture, Class, ClassBytes, ClassBytesRange, Hir, HirKind, Look, Repetition};

const MAX_TEXT: usize = 1024;
/// A label of a DNS name, written as `[a-z0-9-]{1,63}`, takes 6 KiB.
const MAX_COMPILED: usize = 64 << 10;
/// What each worker may keep of a set's automaton. It is built as names come, and a thousand patterns need a few MiB.
const SET_CACHE: usize = 16 << 20;
/// The states that one comparison may visit. Patterns for names have about as many states as letters.
const STATES_PER_SEARCH: usize = 5000;
/// The states that all comparisons of one load may visit, which takes a few seconds.
const STATES_PER_LOAD: usize = 2_000_000;
/// Every byte that the name in a hello can have. The usual ones come first, so that samples read well.
const NAME_BYTES: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789.-_!\"#$%&'()*+,/:;<=>?@[\\]^`{|}~";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RegexError {
    #[error(
        "it is longer than the limit of {MAX_TEXT} bytes; write several patterns, or list the names in `sniHost`"
    )]
    TooLong,
    #[error("it compiles to more than the limit of 64 KiB; write `+` or `*` in place of a large count")]
    TooLarge,
    #[error(
        "it has a control or a non-ASCII character; write an international name as its punycode, `xn--…`"
    )]
    NotAscii,
    #[error("`*` repeats what stands before it; for a wildcard write `sniHost`, and for any text `.*`")]
    Glob,
    #[error("a pattern has no `~` before it, and needs no flag to ignore case; remove that")]
    NginxPrefix,
    #[error("{0}; the syntax is that of Rust's `regex` crate, in ASCII")]
    Syntax(String),
    #[error(
        "it matches no name; a pattern has to match all of a name, which has no port and no dot at either end"
    )]
    MatchesNothing,
}

/// It is cheap to clone, and two are equal if their text is.
#[derive(Clone)]
pub struct NameRegex(Arc<Compiled>);

struct Compiled {
    text: Box<str>,
    hir: Hir,
    /// What every name that it matches begins with, and ends with.
    prefix: Box<str>,
    suffix: Box<str>,
    /// For comparing it with others.
    automaton: DFA,
    sample: Option<Box<str>>,
    /// Most patterns are only ever matched as part of a set.
    matcher: OnceLock<Option<meta::Regex>>,
}

/// Bounds the work of comparing patterns. Once it is used up, patterns count as ones that can't be compared.
pub struct Effort(AtomicUsize);

impl Default for Effort {
    fn default() -> Self {
        Self(STATES_PER_LOAD.into())
    }
}

impl Effort {
    pub fn is_spent(&self) -> bool {
        self.0.load(Relaxed) == 0
    }
}

/// A search has passed its bounds.
struct Undecided;

impl NameRegex {
    pub fn parse(text: &str) -> Result<Self, RegexError> {
        match text.as_bytes() {
            bytes if bytes.len() > MAX_TEXT => return Err(RegexError::TooLong),
            bytes if !bytes.iter().all(|byte| (b' '..=b'~').contains(byte)) => {
                return Err(RegexError::NotAscii);
            }
            [b'*', ..] => return Err(RegexError::Glob),
            [b'~', ..] => return Err(RegexError::NginxPrefix),
            _ => {}
        }
        let mut parser =
            regex_syntax::ParserBuilder::new().case_insensitive(true).unicode(false).utf8(false).build();
        let parsed = parser.parse(text).map_err(|error| match error {
            regex_syntax::Error::Parse(error) => RegexError::Syntax(error.kind().to_string()),
            regex_syntax::Error::Translate(error) => RegexError::Syntax(error.kind().to_string()),
            other => RegexError::Syntax(other.to_string()),
        })?;
        let hir = Hir::concat(vec![Hir::look(Look::Start), for_names(parsed), Hir::look(Look::End)]);
        let automaton = automaton(&hir).ok_or(RegexError::TooLarge)?;
        let sample = match search([&automaton], |_| true, &Effort::default()) {
            Ok(found) => Some(found.ok_or(RegexError::MatchesNothing)?),
            Err(Undecided) => None,
        };
        Ok(Self(Arc::new(Compiled {
            text: text.into(),
            prefix: common_literal(&hir, ExtractKind::Prefix),
            suffix: common_literal(&hir, ExtractKind::Suffix),
            hir,
            automaton,
            sample,
            matcher: OnceLock::new(),
        })))
    }

    /// The pattern for the names below `parent`.
    pub(super) fn below(parent: &str) -> Option<Self> {
        Self::parse(&format!(r".+\.{}", regex_syntax::escape(parent))).ok()
    }

    /// The pattern to write in place of a name in which `*` stands for a part of a label.
    pub fn for_glob(glob: &str) -> String {
        glob.replace('.', r"\.").replace('*', "[^.]*")
    }

    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    /// What every name that it matches ends with.
    pub fn suffix(&self) -> &str {
        &self.0.suffix
    }

    /// One of the shortest names that it matches, unless none was found within the bounds.
    pub fn sample(&self) -> Option<&str> {
        self.0.sample.as_deref()
    }

    pub fn group_count(&self) -> usize {
        self.0.hir.properties().explicit_captures_len()
    }

    /// The memory that it adds to a set.
    pub fn compiled_size(&self) -> usize {
        self.0.automaton.get_nfa().memory_usage()
    }

    pub fn is_match(&self, name: &str) -> bool {
        self.matcher_for(name).is_some_and(|matcher| matcher.is_match(name))
    }

    /// Where its groups lie in `name`, if it matches. A group that took no part in the match is empty.
    pub fn groups(&self, name: &str) -> Option<Vec<Range<usize>>> {
        let matcher = self.matcher_for(name)?;
        let mut captures = matcher.create_captures();
        matcher.captures(name, &mut captures);
        let ranges = captures.iter().skip(1).map(|span| span.map_or(0..0, |span| span.range()));
        captures.is_match().then(|| ranges.collect())
    }

    /// Whether it certainly matches every name that `other` does.
    pub fn covers(&self, other: &Self, effort: &Effort) -> bool {
        self == other || matches!(self.search_with(other, false, effort), Ok(None))
    }

    /// False only if no name matches both.
    pub fn may_overlap(&self, other: &Self, effort: &Effort) -> bool {
        let [own, other_prefix] = [&*self.0.prefix, &other.0.prefix];
        (own.starts_with(other_prefix) || other_prefix.starts_with(own))
            && (self.suffix().ends_with(other.suffix()) || other.suffix().ends_with(self.suffix()))
            && !matches!(self.search_with(other, true, effort), Ok(None))
    }

    /// Looks for a name of `other` that this pattern matches, or one that it doesn't.
    fn search_with(&self, other: &Self, is_match: bool, effort: &Effort) -> SearchResult {
        search([&other.0.automaton, &self.0.automaton], |[_, own]| own == is_match, effort)
    }

    /// `None` if the name can't match.
    fn matcher_for(&self, name: &str) -> Option<&meta::Regex> {
        if !name.starts_with(&*self.0.prefix) || !name.ends_with(self.suffix()) {
            return None;
        }
        // A lazy automaton would cost each worker memory for each pattern.
        let config = meta::Config::new().utf8_empty(false).hybrid(false).auto_prefilter(false);
        let build = || meta::Builder::new().configure(config).build_from_hir(&self.0.hir).ok();
        self.0.matcher.get_or_init(build).as_ref()
    }
}

impl PartialEq for NameRegex {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for NameRegex {}

impl Hash for NameRegex {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl fmt::Debug for NameRegex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// Finds all the patterns that match a name, in one pass over it.
#[derive(Default)]
pub struct NameRegexSet(Option<meta::Regex>);

impl NameRegexSet {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a NameRegex>) -> Self {
        let all: Vec<_> = patterns.into_iter().map(|pattern| &pattern.0.hir).collect();
        let config = meta::Config::new()
            .match_kind(MatchKind::All)
            .which_captures(WhichCaptures::None)
            .utf8_empty(false)
            .auto_prefilter(false)
            .nfa_size_limit(None)
            .hybrid_cache_capacity(SET_CACHE);
        if all.is_empty() {
            return Self(None);
        }
        let set = meta::Builder::new().configure(config).build_many_from_hir(&all);
        Self(Some(set.expect("each pattern has compiled by itself, and the set has no limit")))
    }

    /// The places of the patterns that match, in ascending order.
    pub fn matching(&self, name: &str) -> Vec<usize> {
        let Some(set) = &self.0 else { return Vec::new() };
        let mut found = PatternSet::new(set.pattern_len());
        set.which_overlapping_matches(&Input::new(name).anchored(Anchored::Yes), &mut found);
        found.iter().take(found.len()).map(|id| id.as_usize()).collect()
    }
}

/// Takes the bytes that no name has out of each class. Names are in lower case, so `[Aa]` becomes the literal `a`.
fn for_names(hir: Hir) -> Hir {
    let all = |parts: Vec<Hir>| parts.into_iter().map(for_names).collect();
    match hir.into_kind() {
        HirKind::Empty => Hir::empty(),
        HirKind::Literal(literal) => Hir::literal(literal.0.to_ascii_lowercase()),
        HirKind::Class(class) => {
            let mut bytes = match class {
                Class::Bytes(bytes) => bytes,
                Class::Unicode(chars) => {
                    let ascii = chars.iter().filter(|range| range.start().is_ascii());
                    let range = |first, last: char| ClassBytesRange::new(first as u8, last.min('~') as u8);
                    ClassBytes::new(ascii.map(|chars| range(chars.start(), chars.end())))
                }
            };
            bytes.intersect(&ClassBytes::new(
                [(b'!', b'@'), (b'[', b'~')].map(|(a, b)| ClassBytesRange::new(a, b)),
            ));
            Hir::class(Class::Bytes(bytes))
        }
        HirKind::Look(look) => Hir::look(look),
        HirKind::Repetition(inner) => {
            Hir::repetition(Repetition { sub: for_names(*inner.sub).into(), ..inner })
        }
        HirKind::Capture(inner) => Hir::capture(Capture { sub: for_names(*inner.sub).into(), ..inner }),
        HirKind::Concat(parts) => Hir::concat(all(parts)),
        HirKind::Alternation(parts) => Hir::alternation(all(parts)),
    }
}

fn common_literal(hir: &Hir, kind: ExtractKind) -> Box<str> {
    let is_prefix = kind.is_prefix();
    let literals = Extractor::new().kind(kind).limit_class(0).limit_literal_len(MAX_TEXT).extract(hir);
    let common = if is_prefix { literals.longest_common_prefix() } else { literals.longest_common_suffix() };
    common.and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default().into()
}

/// `None` if it would be too large.
fn automaton(hir: &Hir) -> Option<DFA> {
    let config = thompson::Config::new()
        .utf8(false)
        .which_captures(WhichCaptures::None)
        .nfa_size_limit(Some(MAX_COMPILED));
    let nfa = thompson::Compiler::new().configure(config).build_from_hir(hir).ok()?;
    // To clear a full cache would make the states that a search holds meaningless, so it fails instead.
    let config = DFA::config().match_kind(MatchKind::All).minimum_cache_clear_count(Some(0));
    DFA::builder().configure(config).build_from_nfa(nfa).ok()
}

type SearchResult = Result<Option<Box<str>>, Undecided>;

/// Walks the automata side by side over all valid names, shortest first. It gives the first name that the first of
/// them matches, and whose verdicts are `wanted`.
fn search<const N: usize>(
    automata: [&DFA; N],
    wanted: impl Fn([bool; N]) -> bool,
    effort: &Effort,
) -> SearchResult {
    if effort.is_spent() {
        return Err(Undecided);
    }
    let mut caches = automata.map(DFA::create_cache);
    let mut first = [Default::default(); N];
    for at in 0..N {
        let anchored = start::Config::new().anchored(Anchored::Yes);
        first[at] = automata[at].start_state(&mut caches[at], &anchored).or(Err(Undecided))?;
    }
    // The flag says that a label begins here, so that neither a dot nor the end may follow.
    let mut seen = HashSet::from_iter([(first, true)]);
    let mut queue = VecDeque::from([(first, true, String::new())]);
    while let Some((states, begins_label, name)) = queue.pop_front() {
        let has_effort = effort.0.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        if !has_effort || seen.len() > STATES_PER_SEARCH {
            return Err(Undecided);
        }
        let mut verdicts = [false; N];
        for at in 0..N {
            verdicts[at] =
                automata[at].next_eoi_state(&mut caches[at], states[at]).or(Err(Undecided))?.is_match();
        }
        if !begins_label && verdicts[0] && wanted(verdicts) {
            return Ok(Some(name.into()));
        }
        for &byte in NAME_BYTES.iter().filter(|byte| !(begins_label && **byte == b'.')) {
            let mut next = states;
            for at in 0..N {
                next[at] = automata[at].next_state(&mut caches[at], states[at], byte).or(Err(Undecided))?;
            }
            if !next[0].is_dead() && seen.insert((next, byte == b'.')) {
                queue.push_back((next, byte == b'.', format!("{name}{}", char::from(byte))));
            }
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn regex(text: &str) -> NameRegex {
        NameRegex::parse(text).unwrap()
    }

    #[test]
    fn a_pattern_matches_all_of_a_name_in_any_case() {
        for (pattern, name, is_match) in [
            (r"broker-\d+\.example\.com", "broker-12.example.com", true),
            (r"Broker-[A-F]\.Example\.com", "broker-c.example.com", true),
            (r"(?-i)Broker\.com", "broker.com", true),
            (r"^a\.com$", "a.com", true),
            (r"a\.com", "xa.com", false),
            (r"a\.com", "a.com.evil", false),
            (r"a\.com|b\.com", "a.com.evil", false),
            (r"a\.com|b\.com", "evil.b.com", false),
            (r"a|ab", "ab", true),
            (r"(?x) a \. com # a comment", "a.com", true),
            (r"(?x) a \. com # a comment", "a.comx", false),
        ] {
            assert_eq!(regex(pattern).is_match(name), is_match, "{pattern} {name}");
            assert_eq!(
                NameRegexSet::new([&regex(pattern)]).matching(name) == [0],
                is_match,
                "{pattern} {name}"
            );
        }
    }

    #[test]
    fn bad_patterns_are_refused() {
        for (pattern, cause) in [
            ("a)|(b", "unopened group"),
            ("(?=a)b", "look-around"),
            ("*.example.com", "sniHost"),
            (r"~^a\.com$", "no `~`"),
            (r"bücher\.de", "punycode"),
            (r"a\.com\.", "matches no name"),
            (r"a\.\.com", "matches no name"),
            ("", "matches no name"),
            ("((a{100}){100}){100}", "64 KiB"),
            (&"a".repeat(1025), "1024 bytes"),
        ] {
            let error = NameRegex::parse(pattern).unwrap_err().to_string();
            assert!(error.contains(cause), "{pattern}: {error}");
        }
        regex(r"([a-z0-9-]{1,63}\.){1,5}[a-z]{2,63}");
    }

    #[test]
    fn the_suffix_is_what_every_name_ends_with() {
        for (pattern, suffix) in [
            (r"(?i)^admin-.*\.Example\.com$", ".example.com"),
            (r"(a|b)\.example\.com|cc\.example\.com", ".example.com"),
            (r"(.*\.)?example[.]com", "example.com"),
            (r"a.example.com", "com"),
            (r"a\.(com|org)", ""),
        ] {
            assert_eq!(regex(pattern).suffix(), suffix, "{pattern}");
        }
    }

    #[test]
    fn patterns_that_cannot_be_compared_get_the_safe_answers() {
        let [a, b] = [r"[ab]*a[ab]{20}", r"[ab]*b[ab]{20}"].map(regex);
        let wider = regex(r"[ab]*a[abc]{20}");
        assert!(a.may_overlap(&b, &Effort::default()));
        assert!(!wider.covers(&a, &Effort::default()));
        let none_left = Effort(0.into());
        assert!(regex("x[ab]x").may_overlap(&regex("x[cd]x"), &none_left));
        assert!(!regex(".*").covers(&regex("a"), &none_left));
    }

    /// No pattern here needs more than six bytes to differ from another.
    #[test]
    fn comparisons_agree_with_trying_every_short_name() {
        let mut names = vec![String::new()];
        for _ in 0..7 {
            names =
                names.iter().flat_map(|name| ["", "a", "b", "."].map(|end| format!("{name}{end}"))).collect();
            names.sort();
            names.dedup();
        }
        names.retain(|name| !name.split('.').any(str::is_empty));
        let rng = &mut StdRng::seed_from_u64(1);
        let parts = ["a", "b", "[ab]", r"\.", "a?", "[ab]+", "(a|bb)", r"[ab.]*"];
        let texts =
            (0..30).map(|_| (0..rng.random_range(1..4)).map(|_| *parts.choose(rng).unwrap()).collect());
        let patterns: Vec<_> = texts.filter_map(|text: String| NameRegex::parse(&text).ok()).collect();
        let set = NameRegexSet::new(&patterns);
        let matching: Vec<_> = names.iter().map(|name| set.matching(name)).collect();
        for (a, first) in patterns.iter().enumerate() {
            assert!(first.is_match(first.sample().unwrap()));
            for (b, second) in patterns.iter().enumerate() {
                let mut of_second = matching.iter().filter(|found| found.contains(&b));
                let overlaps = of_second.clone().any(|found| found.contains(&a));
                let covers = of_second.all(|found| found.contains(&a));
                let effort = Effort::default();
                let answers = (first.may_overlap(second, &effort), first.covers(second, &effort));
                assert_eq!(answers, (overlaps, covers), "{first:?} {second:?}");
            }
        }
    }
}
