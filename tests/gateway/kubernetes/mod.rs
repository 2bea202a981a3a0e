//! `run --kubernetes`, against a real control plane, and against a mock for what a real one can't be made to say.

mod access;
pub mod cluster;
mod conformance;
mod domains;
mod enforced;
mod files;
mod gateway_api;
mod ingresses;
mod injection;
mod installations;
mod listing;
mod mock;
mod policies;
mod policy_fields;
mod shared;
mod sidecars;
mod tcp_routes;
mod truth;
mod upgrades;
