//! The one writer: from the neutral description to manifests that pass `check`.

mod backends;
mod hops;
mod http;
mod manifests;
mod networks;
mod overlaps;
mod plan;
mod rules;
mod verify;
mod yaml;

use foldhash::{HashMap, HashSet};

use super::proxy::{Listener, Outcome};
use super::source::Source;

/// Each round refuses what `check` has found fault with. One fault can hide another, but seldom twice.
const MAX_ROUNDS: usize = 8;

/// `None` if there is nothing to write, or if something is left behind and the rest isn't wanted.
pub fn write(listeners: Vec<Listener>, is_partial: bool, source: &Source) -> Option<String> {
    let mut listeners = without_twins(listeners);
    overlaps::drop_overlaps(&mut listeners, source);
    let mut listeners = hops::fold(listeners, source);
    refuse_lost_balancing(&mut listeners, source);
    let mut closed = HashSet::default();
    for _ in 0..MAX_ROUNDS {
        let (first, yaml) = {
            let ingresses = plan::plan(&listeners, &closed, source);
            (ingresses.first()?.place, manifests::write(&ingresses, source))
        };
        if source.solver.is_exhausted() {
            return None;
        }
        let faulty = verify::check(&yaml, first, &source.report);
        if !is_partial && !source.report.is_whole() {
            return None;
        }
        if faulty.is_empty() {
            return Some(yaml.text().to_owned());
        }
        // A listener that is still at fault when it refuses everything has to go.
        listeners.retain(|listener| !(closed.contains(&listener.place) && faulty.contains(&listener.place)));
        closed.extend(faulty);
    }
    None
}

/// Joins the listeners that were read apart for their ports, and have turned out alike.
fn without_twins(listeners: Vec<Listener>) -> Vec<Listener> {
    let mut joined: Vec<Listener> = Vec::new();
    for listener in listeners {
        match joined.last_mut().filter(|last| last.is_like(&listener)) {
            Some(last) => last.sockets.extend(listener.sockets),
            None => joined.push(listener),
        }
    }
    joined
}

fn refuse_lost_balancing(listeners: &mut [Listener], source: &Source) {
    let mut verdicts = HashMap::default();
    for (_, way) in listeners.iter_mut().flat_map(|listener| &mut listener.ways) {
        *way = way.map(|outcome| match outcome.backend().filter(|backend| backend.servers.len() > 1) {
            Some(it)
                if !*verdicts
                    .entry(it.clone())
                    .or_insert_with(|| backends::can_balance(it, &source.report)) =>
            {
                Outcome::Refuse
            }
            _ => outcome.clone(),
        });
    }
}
