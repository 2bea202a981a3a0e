//! Admits Pods: those labelled with a Domain get the sidecar.

mod certificate;
mod injection;
mod server;

pub use server::start;
