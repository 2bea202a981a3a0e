//! How a rule divides its connections among its destinations.

use crate::model::address::Target;
use crate::model::{Destination, Endpoints, Role};

/// For each destination, from 0 to 1, while every endpoint works.
pub fn shares(destinations: &[Destination], endpoints: &Endpoints) -> Vec<f64> {
    let rank = |destination: &Destination| {
        let drained = draining(destination, endpoints).len();
        let takes_some = destination.role != Role::Drained
            && (drained == 0 || drained < endpoints.of(&destination.backend.id).len());
        (destination.weight, takes_some.then_some(destination.role == Role::Standby))
    };
    among_first(&destinations.iter().map(rank).collect::<Vec<_>>())
}

/// Takes each destination's weight and rank. Those of the lowest rank share by weight, and the others get nothing.
pub fn among_first<Rank: Ord + Copy>(ranked: &[(u32, Option<Rank>)]) -> Vec<f64> {
    let first = ranked.iter().filter_map(|(_, rank)| *rank).min();
    let weights = ranked
        .iter()
        .map(|&(weight, rank)| if rank.is_some() && rank == first { weight.into() } else { 0.0 });
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total.max(1.0)).collect()
}

/// The endpoints that `drain` names as they are written.
pub fn draining(destination: &Destination, endpoints: &Endpoints) -> Vec<Target> {
    let written = endpoints.of(&destination.backend.id);
    let all = written.iter().zip(destination.targets(&written));
    all.filter(|(endpoint, target)| destination.backend.drains(endpoint, None, target.port))
        .map(|(_, target)| target)
        .collect()
}

pub fn percent(share: f64) -> String {
    format!("{}%", (share * 1000.0).round() / 10.0)
}
