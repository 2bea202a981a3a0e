//! Answers questions about all the names of a pattern, by walking its automaton. The work is bounded.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::start;
use regex_automata::{Anchored, MatchKind};
use regex_syntax::hir::Hir;

/// A label of a DNS name, written as `[a-z0-9-]{1,63}`, takes 6 KiB.
const MAX_COMPILED: usize = 64 << 10;
/// The states that one walk may visit. Patterns for names have about as many states as letters.
const STATES_PER_SEARCH: usize = 5000;
/// The states that all comparisons of one load may visit, which takes a few seconds.
const STATES_PER_LOAD: usize = 2_000_000;
/// Every byte but the dot that the name in a hello can have. The usual ones come first, so that samples read well.
const LABEL_BYTES: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789-_!\"#$%&'()*+,/:;<=>?@[\\]^`{|}~";

/// Bounds the work of comparing patterns. Once it is used up, patterns count as ones that can't be compared.
pub struct Effort(pub(super) AtomicUsize);

impl Default for Effort {
    fn default() -> Self {
        Self(STATES_PER_LOAD.into())
    }
}

impl Effort {
    fn spend(&self) -> Result<usize, Undecided> {
        self.0.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).or(Err(Undecided))
    }
}

/// A walk has passed its bounds.
pub struct Undecided;

/// `None` if it would be too large.
pub fn automaton(hir: &Hir) -> Option<DFA> {
    let config = thompson::Config::new()
        .utf8(false)
        .which_captures(WhichCaptures::None)
        .nfa_size_limit(Some(MAX_COMPILED));
    let nfa = thompson::Compiler::new().configure(config).build_from_hir(hir).ok()?;
    // To clear a full cache would make the states that a walk holds meaningless, so it fails instead.
    let config = DFA::config().match_kind(MatchKind::All).minimum_cache_clear_count(Some(0));
    DFA::builder().configure(config).build_from_nfa(nfa).ok()
}

/// The shortest valid name for which each automaton gives the verdict that is `wanted` of it.
pub fn find_name<const N: usize>(
    automata: [&DFA; N],
    wanted: [bool; N],
    effort: &Effort,
) -> Result<Option<Box<str>>, Undecided> {
    effort.spend()?;
    let mut caches = automata.map(DFA::create_cache);
    let mut walk = Walk::new(automata, caches.each_mut(), wanted)?;
    while let Some((Position { states, begins_label }, name)) = walk.queue.pop_front() {
        effort.spend()?;
        let mut verdicts = [false; N];
        for at in 0..N {
            verdicts[at] = accepts(automata[at], walk.caches[at], states[at], "")?;
        }
        if !begins_label && verdicts == wanted {
            return Ok(Some(name.into()));
        }
        walk.go_on(Position { states, begins_label }, &name)?;
    }
    Ok(None)
}

/// The places of the patterns of `set` that share a name with `own`. The set must never clear its `cache`.
pub fn find_overlapping(
    own: &DFA,
    set: &DFA,
    cache: &mut Cache,
    effort: &Effort,
) -> Result<BTreeSet<usize>, Undecided> {
    effort.spend()?;
    let mut own_cache = own.create_cache();
    let mut walk = Walk::new([own, set], [&mut own_cache, cache], [true; 2])?;
    let mut found = BTreeSet::new();
    while let Some((position @ Position { states, begins_label }, name)) = walk.queue.pop_front() {
        effort.spend()?;
        if !begins_label && accepts(own, walk.caches[0], states[0], "")? {
            let end = set.next_eoi_state(walk.caches[1], states[1]).or(Err(Undecided))?;
            found.extend(matched(set, walk.caches[1], end));
        }
        walk.go_on(position, &name)?;
    }
    Ok(found)
}

/// The places of the patterns that have matched, for the state after a name's end.
pub fn matched(set: &DFA, cache: &Cache, end: LazyStateID) -> impl Iterator<Item = usize> {
    let count = if end.is_match() { set.match_len(cache, end) } else { 0 };
    (0..count).map(move |nth| set.match_pattern(cache, end, nth).as_usize())
}

/// Every state that an automaton can be in after one or more labels and their dots. From those, any number of
/// wildcards can be compared with it, each at the cost of reading its parent.
pub struct AfterLabels {
    cache: Cache,
    states: Vec<LazyStateID>,
}

impl AfterLabels {
    pub fn new(automaton: &DFA) -> Result<Self, Undecided> {
        let mut cache = automaton.create_cache();
        let mut walk = Walk::new([automaton], [&mut cache], [false])?;
        let mut states = Vec::new();
        while let Some((position, name)) = walk.queue.pop_front() {
            states.extend(name.ends_with('.').then_some(position.states[0]));
            walk.go_on(position, &name)?;
        }
        Ok(Self { cache, states })
    }

    /// Whether the automaton gives this verdict for some name below `parent`.
    pub fn gives(&mut self, automaton: &DFA, parent: &str, verdict: bool) -> Result<bool, Undecided> {
        for &state in &self.states {
            if accepts(automaton, &mut self.cache, state, parent)? == verdict {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Position<const N: usize> {
    states: [LazyStateID; N],
    /// Neither a dot nor the end may follow.
    begins_label: bool,
}

/// Takes automata side by side over all valid names, shortest first.
struct Walk<'a, const N: usize> {
    automata: [&'a DFA; N],
    caches: [&'a mut Cache; N],
    /// The walk leaves out the names that these automata can't match.
    must_match: [bool; N],
    /// One of each sort of byte that the automata can tell apart.
    label_bytes: Vec<u8>,
    /// Each position comes with the text that first led to it. The start is not among those seen.
    queue: VecDeque<(Position<N>, String)>,
    seen: HashSet<Position<N>>,
}

impl<'a, const N: usize> Walk<'a, N> {
    fn new(
        automata: [&'a DFA; N],
        caches: [&'a mut Cache; N],
        must_match: [bool; N],
    ) -> Result<Self, Undecided> {
        let mut states = [LazyStateID::default(); N];
        for at in 0..N {
            let anchored = start::Config::new().anchored(Anchored::Yes);
            states[at] = automata[at].start_state(caches[at], &anchored).or(Err(Undecided))?;
        }
        let mut sorts = HashSet::default();
        let is_new = |byte: &u8| sorts.insert(automata.map(|each| each.byte_classes().get(*byte)));
        let label_bytes = LABEL_BYTES.iter().copied().filter(is_new).collect();
        let queue = [(Position { states, begins_label: true }, String::new())].into();
        Ok(Self { automata, caches, must_match, label_bytes, queue, seen: HashSet::default() })
    }

    /// Queues the new positions that one more byte leads to.
    fn go_on(&mut self, from: Position<N>, name: &str) -> Result<(), Undecided> {
        'bytes: for &byte in self.label_bytes.iter().chain((!from.begins_label).then_some(&b'.')) {
            let mut next = Position { begins_label: byte == b'.', ..from };
            for (at, state) in next.states.iter_mut().enumerate() {
                *state = self.automata[at].next_state(self.caches[at], *state, byte).or(Err(Undecided))?;
                if self.must_match[at] && state.is_dead() {
                    continue 'bytes;
                }
            }
            if self.seen.insert(next) {
                self.queue.push_back((next, format!("{name}{}", char::from(byte))));
            }
        }
        if self.seen.len() > STATES_PER_SEARCH { Err(Undecided) } else { Ok(()) }
    }
}

/// Whether a name matches that has led to `state` and ends with `rest`.
fn accepts(
    automaton: &DFA,
    cache: &mut Cache,
    mut state: LazyStateID,
    rest: &str,
) -> Result<bool, Undecided> {
    for byte in rest.bytes() {
        if state.is_dead() {
            return Ok(false);
        }
        state = automaton.next_state(cache, state, byte).or(Err(Undecided))?;
    }
    Ok(automaton.next_eoi_state(cache, state).or(Err(Undecided))?.is_match())
}
