//! `run --kubernetes`, against a real control plane, and against a mock for what a real one can't be made to say.

pub mod cluster;
mod domains;
mod enforced;
mod gateway_api;
mod listing;
mod mock;
mod shared;
