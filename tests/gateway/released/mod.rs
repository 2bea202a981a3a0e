//! What is released keeps working. The expectations are data, in `tests/released/`.

mod commands;
mod data;
mod fixture;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod manifests;
mod state;
mod traffic;
mod upgrade;
