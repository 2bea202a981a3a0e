//! `run --kubernetes` against a real control plane. One takes a while to start, so each test is a
//! sequence of scenarios on one.

mod cluster;
mod domains;
mod gateway_api;
