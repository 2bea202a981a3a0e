//! Many patterns in one automaton, so that what it costs to try them all doesn't grow with their number.

use std::collections::BTreeSet;
use std::panic::{RefUnwindSafe, UnwindSafe};

use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::pool::Pool;
use regex_automata::util::start;
use regex_automata::{Anchored, MatchKind};
use regex_syntax::hir::Hir;
use smallvec::SmallVec;

use super::search::{Effort, find_overlapping, matched};

/// What each worker may keep of the automaton. It is built as names come, and a thousand patterns need a few MiB.
const CACHE_BYTES: usize = 16 << 20;

pub struct Set {
    /// It clears a full cache, so a lookup can't fail.
    for_lookups: Lazy,
    /// It fails at a full cache, since a walk holds states that clearing would make meaningless.
    for_walks: Lazy,
}

struct Lazy {
    automaton: DFA,
    caches: Pool<Cache, Box<dyn Fn() -> Cache + Send + Sync + UnwindSafe + RefUnwindSafe>>,
}

impl Set {
    /// `None` only if one of the patterns can't be compiled by itself.
    pub fn new(patterns: &[&Hir]) -> Option<Self> {
        let config =
            thompson::Config::new().utf8(false).which_captures(WhichCaptures::None).nfa_size_limit(None);
        let nfa = thompson::Compiler::new().configure(config).build_many_from_hir(patterns).ok()?;
        let lazy = |most_clearings| {
            let config = DFA::config()
                .match_kind(MatchKind::All)
                .cache_capacity(CACHE_BYTES)
                .skip_cache_capacity_check(true)
                .minimum_cache_clear_count(most_clearings);
            let automaton = DFA::builder().configure(config).build_from_nfa(nfa.clone()).ok()?;
            Some(Lazy {
                automaton: automaton.clone(),
                caches: Pool::new(Box::new(move || automaton.create_cache())),
            })
        };
        Some(Self { for_lookups: lazy(None)?, for_walks: lazy(Some(0))? })
    }

    pub fn matching(&self, name: &str) -> SmallVec<[usize; 4]> {
        let Lazy { automaton, caches } = &self.for_lookups;
        let cache = &mut *caches.get();
        let end = state_at_end(automaton, cache, name)
            .expect("a cache that may be cleared has room for every step");
        let mut places: SmallVec<_> = matched(automaton, cache, end).collect();
        places.sort_unstable();
        places
    }

    pub fn overlapping(&self, own: &DFA, effort: &Effort) -> Option<BTreeSet<usize>> {
        let Lazy { automaton, caches } = &self.for_walks;
        let cache = &mut *caches.get();
        // What earlier walks have built makes this one cheap, as long as it leaves this one room.
        if cache.memory_usage() > CACHE_BYTES / 2 {
            cache.reset(automaton);
        }
        find_overlapping(own, automaton, cache, effort).ok()
    }
}

fn state_at_end(automaton: &DFA, cache: &mut Cache, name: &str) -> Option<LazyStateID> {
    let mut state = automaton.start_state(cache, &start::Config::new().anchored(Anchored::Yes)).ok()?;
    for byte in name.bytes() {
        state = automaton.next_state(cache, state, byte).ok()?;
    }
    automaton.next_eoi_state(cache, state).ok()
}
