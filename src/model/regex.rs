//! The patterns of `sniRegex`. Each matches a whole name, without regard to case.

mod search;
mod set;

use std::collections::BTreeSet;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use regex_automata::hybrid::dfa::DFA;
use regex_automata::meta;
use regex_syntax::hir::literal::{ExtractKind, Extractor};
use regex_syntax::hir::{Capture, Class, ClassBytes, ClassBytesRange, Hir, HirKind, Look, Repetition};
use smallvec::SmallVec;

pub use self::search::Effort;
use self::search::{AfterLabels, Undecided, automaton, find_name};
use self::set::Set;
use super::text::Shown;

const MAX_TEXT: usize = 1024;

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
    #[error("`*` repeats what stands before it, and `.` is any character; write `sniRegex: '{0}'`")]
    GlobWithin(String),
    #[error("a pattern has no `~` before it, and needs no flag to ignore case; remove that")]
    NginxPrefix,
    #[error("{0}; the syntax is that of Rust's `regex` crate, in ASCII")]
    Syntax(String),
    #[error(
        "it matches no name; a pattern has to match all of a name, which has no port and no dot at either end"
    )]
    MatchesNothing,
    #[error(
        "`\\\\` matches a backslash, which no name has; between single quotes, write each backslash once"
    )]
    Backslash,
    #[error("it looks for `{}`, which no host name has; a name has no port, scheme or path", Shown(&.0.to_string()))]
    NotInNames(char),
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
    is_half_anchored: bool,
    /// Most patterns are only ever matched as part of a set.
    matcher: OnceLock<Option<meta::Regex>>,
    /// For comparing it with wildcards. It holds `None` if the walk passed its bounds.
    after_labels: OnceLock<Option<Box<Mutex<AfterLabels>>>>,
}

impl NameRegex {
    pub fn parse(text: &str) -> Result<Self, RegexError> {
        match text.as_bytes() {
            bytes if bytes.len() > MAX_TEXT => return Err(RegexError::TooLong),
            bytes if !bytes.iter().all(|byte| (b' '..=b'~').contains(byte)) => {
                return Err(RegexError::NotAscii);
            }
            _ if let Some(meant) = Self::meant_by_glob(text) => return Err(RegexError::GlobWithin(meant)),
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
        let properties = parsed.properties();
        let is_half_anchored = properties.maximum_len().is_some()
            && properties.look_set().contains(Look::Start) != properties.look_set().contains(Look::End);
        let hir = Hir::concat(vec![Hir::look(Look::Start), for_names(parsed), Hir::look(Look::End)]);
        match foreign_literal(&hir) {
            Some(b'\\') => return Err(RegexError::Backslash),
            Some(byte) => return Err(RegexError::NotInNames(byte.into())),
            None => {}
        }
        let automaton = automaton(&hir).ok_or(RegexError::TooLarge)?;
        let sample = match find_name([&automaton], [true], &Effort::default()) {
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
            is_half_anchored,
            matcher: OnceLock::new(),
            after_labels: OnceLock::new(),
        })))
    }

    /// The pattern to write in place of a name with stars, with a group for each. A star that is the whole first or
    /// last label stands for one or more labels, and any other stays within its label.
    pub fn for_glob(glob: &str) -> String {
        let labels: Vec<_> = glob.trim_end_matches('.').split('.').collect();
        let pattern = |(at, label): (usize, &&str)| match *label {
            "*" if at == 0 || at + 1 == labels.len() => "(.+)".to_owned(),
            _ => label.replace('*', "([^.]+)"),
        };
        labels.iter().enumerate().map(pattern).collect::<Vec<_>>().join(r"\.")
    }

    /// `admin-*.example.com` is a valid pattern, but it matches none of the names that its author had in mind.
    fn meant_by_glob(text: &str) -> Option<String> {
        let is_name = text.split('.').all(|label| {
            !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_*".contains(c))
        });
        let has_inner_star = text.split('.').any(|label| label.rfind('*').is_some_and(|at| at > 0));
        (is_name && text.contains('.') && has_inner_star).then(|| Self::for_glob(text))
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

    /// Whether it reads like a search for a start or an end, as `^admin` does in other proxies.
    pub fn is_half_anchored(&self) -> bool {
        self.0.is_half_anchored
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
        self == other
            || matches!(find_name([&other.0.automaton, &self.0.automaton], [true, false], effort), Ok(None))
    }

    /// False only if `other` has a name that it doesn't match.
    pub fn may_cover(&self, other: &Self, effort: &Effort) -> bool {
        other.sample().is_none_or(|name| self.is_match(name))
            && !matches!(
                find_name([&other.0.automaton, &self.0.automaton], [true, false], effort),
                Ok(Some(_))
            )
    }

    /// False only if no name matches both.
    pub fn may_overlap(&self, other: &Self, effort: &Effort) -> bool {
        let [own, other_prefix] = [&*self.0.prefix, &other.0.prefix];
        (own.starts_with(other_prefix) || other_prefix.starts_with(own))
            && (self.suffix().ends_with(other.suffix()) || other.suffix().ends_with(self.suffix()))
            && !matches!(find_name([&other.0.automaton, &self.0.automaton], [true, true], effort), Ok(None))
    }

    /// Whether it certainly matches every name below `parent`.
    pub fn covers_below(&self, parent: &str) -> bool {
        self.gives_below(parent, false) == Some(false)
    }

    /// False only if it matches no name below `parent`.
    pub fn may_match_below(&self, parent: &str) -> bool {
        (parent.ends_with(self.suffix()) || self.suffix().ends_with(parent))
            && self.gives_below(parent, true) != Some(false)
    }

    /// Whether some name below `parent` gets this verdict. `None` if that can't be told within the bounds.
    fn gives_below(&self, parent: &str, verdict: bool) -> Option<bool> {
        let Compiled { automaton, after_labels, .. } = &*self.0;
        let walk = || AfterLabels::new(automaton).ok().map(|states| Mutex::new(states).into());
        after_labels.get_or_init(walk).as_ref()?.lock().ok()?.gives(automaton, parent, verdict).ok()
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
pub struct NameRegexSet(Option<Box<Set>>);

impl NameRegexSet {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a NameRegex>) -> Self {
        let all: Vec<_> = patterns.into_iter().map(|pattern| &pattern.0.hir).collect();
        let build =
            || Set::new(&all).expect("each pattern has compiled by itself, and the set has no limit").into();
        Self((!all.is_empty()).then(build))
    }

    /// The places of the patterns that match, in ascending order.
    pub fn matching(&self, name: &str) -> SmallVec<[usize; 4]> {
        self.0.as_ref().map(|set| set.matching(name)).unwrap_or_default()
    }

    /// The places of the patterns that share a name with `regex`. `None` if that can't be told within the bounds.
    pub fn overlapping(&self, regex: &NameRegex, effort: &Effort) -> Option<BTreeSet<usize>> {
        self.0.as_ref().map_or(Some(BTreeSet::new()), |set| set.overlapping(&regex.0.automaton, effort))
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
            bytes.case_fold_simple();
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

/// A byte that the pattern spells out and that no host name has. A hello may have it, but no real client sends one.
fn foreign_literal(hir: &Hir) -> Option<u8> {
    match hir.kind() {
        HirKind::Literal(literal) => {
            literal.0.iter().copied().find(|byte| !byte.is_ascii_alphanumeric() && !b"-_.".contains(byte))
        }
        other => other.subs().iter().find_map(foreign_literal),
    }
}

fn common_literal(hir: &Hir, kind: ExtractKind) -> Box<str> {
    let is_prefix = kind.is_prefix();
    let literals = Extractor::new().kind(kind).limit_class(0).limit_literal_len(MAX_TEXT).extract(hir);
    let common = if is_prefix { literals.longest_common_prefix() } else { literals.longest_common_suffix() };
    common.and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default().into()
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
    fn an_error_escapes_the_byte_that_a_pattern_spells_out() {
        for byte in 0..=u8::MAX {
            let Err(error) = NameRegex::parse(&format!(r"a\x{byte:02x}b")) else { continue };
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
        }
        assert!(NameRegex::parse(r"wiki\table").err().unwrap().to_string().contains(r"`\t`"));
    }

    #[test]
    fn a_pattern_matches_all_of_a_name_in_any_case() {
        for (pattern, name, is_match) in [
            (r"broker-\d+\.example\.com", "broker-12.example.com", true),
            (r"Broker-[A-F]\.Example\.com", "broker-c.example.com", true),
            (r"(?-i)Broker\.com", "broker.com", true),
            (r"(?-i)[A-Z0-9]\.com", "a.com", true),
            (r"api.*.example.com", "api.a.b.example.com", true),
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
                NameRegexSet::new([&regex(pattern)]).matching(name)[..] == [0],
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
            ("admin-*.example.com", r"'admin-([^.]+)\.example\.com'"),
            (r"~^a\.com$", "no `~`"),
            (r"bücher\.de", "punycode"),
            (r"a\.com\.", "matches no name"),
            (r"a\.\.com", "matches no name"),
            (r"(www\\.)?a\.com", "each backslash once"),
            (r"a\.com(:443)?", "`:`"),
            (r"/a\.com/", "`/`"),
            (r"a\.com, b\.com", "`,`"),
            (r"\*\.a\.com", "`*`"),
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
    fn one_anchor_on_a_fixed_text_is_noticed() {
        for pattern in ["^admin", r"example\.com$", "^(admin|ops)", "^admin|^ops"] {
            assert!(regex(pattern).is_half_anchored(), "{pattern}");
        }
        for pattern in ["admin", "^admin$", "^admin.*", r".*\.example\.com$", r"^b\d+\.example\.com"] {
            assert!(!regex(pattern).is_half_anchored(), "{pattern}");
        }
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
    fn a_pattern_takes_all_some_or_none_of_a_wildcard() {
        for (pattern, some, all) in [
            (".*", true, true),
            (r"(.+\.)?example\.com", true, true),
            (r".*\.(com|org)", true, true),
            (r"[^.]+\.example\.com", true, false),
            (r"admin\..*", true, false),
            (r"a\.b\.example\.com", true, false),
            (r"[^.]+\.com", false, false),
            (r".*\.myexample\.com", false, false),
        ] {
            let regex = regex(pattern);
            let answers = (regex.may_match_below("example.com"), regex.covers_below("example.com"));
            assert_eq!(answers, (some, all), "{pattern}");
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
            for parent in ["a", "b", "ab", "a.b"] {
                let below =
                    names.iter().zip(&matching).filter(|(name, _)| name.ends_with(&format!(".{parent}")));
                assert_eq!(
                    first.may_match_below(parent),
                    below.clone().any(|(_, found)| found.contains(&a)),
                    "{first:?} {parent}"
                );
                // No pattern here takes a `c`, which a wildcard does.
                assert!(!first.covers_below(parent), "{first:?} {parent}");
            }
            let overlapping = set.overlapping(first, &Effort::default()).unwrap();
            for (b, second) in patterns.iter().enumerate() {
                let mut of_second = matching.iter().filter(|found| found.contains(&b));
                let overlaps = of_second.clone().any(|found| found.contains(&a));
                let covers = of_second.all(|found| found.contains(&a));
                let effort = Effort::default();
                let answers = (first.may_overlap(second, &effort), first.covers(second, &effort));
                assert_eq!(answers, (overlaps, covers), "{first:?} {second:?}");
                assert_eq!(overlapping.contains(&b), overlaps, "{first:?} {second:?}");
            }
        }
    }
}
