//! Measures what snigate costs, side by side with other TLS passthrough proxies.

#![warn(unused_crate_dependencies)]

mod backend;
mod cli;
mod contender;
mod figure;
mod growth;
mod host;
mod load;
mod meter;
mod names;
mod quic;
mod report;
mod rounds;
mod soak;
mod stats;
mod wire;
mod workload;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    match cli::Cli::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
