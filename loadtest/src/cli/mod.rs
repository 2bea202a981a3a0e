//! The command line: one file a command.

mod backend;
mod by_name;
mod check;
mod common;
mod compare;
mod domains;
mod files;
mod flood;
mod growth;
mod kernel;
mod patterns;
mod quic;
mod scale;
mod soak;
mod upgrade;

use anyhow::Result;

use crate::contender::process::Launch;

/// Measures what snigate costs, side by side with other TLS passthrough proxies.
///
/// Without a command: starts a backend, snigate and the peers that are installed, gives them short
/// turns in shuffled order, checks every byte, and prints a table.
#[derive(clap::Parser)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    compare: compare::Compare,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Compare snigate's cost per connection with few routes and with many
    Scale(scale::Scale),
    /// Compare the cost per connection with many patterns and with as many exact names
    Patterns(patterns::Patterns),
    /// Compare the cost of dialling a cached name with that of a declared endpoint, and with nginx's
    ByName(by_name::ByName),
    /// Measure what a flood of distinct names does to a declared route's latency, and to memory
    Flood(flood::Flood),
    /// Measure reloads and scrapes of large tables, the workers' shares, and many idle connections
    Growth(growth::Growth),
    /// Measure a configuration of many files: its start, one file's change, and its cost at rest
    Files(files::Files),
    /// Compare the time of `snigate check` with few Domains and with many
    Check(check::Check),
    /// Measure how soon many Domains have their certificates, and what they cost once Ready
    Domains(domains::Domains),
    /// Measure the kernel memory that stalled readers pin, and the cost of scarce source ports
    Kernel(kernel::Kernel),
    /// Measure how long an upgrade takes to move many connections
    Upgrade(upgrade::Upgrade),
    /// Compare the cost of QUIC with that of nginx's UDP proxy
    Quic(quic::Quic),
    /// Check every byte of mixed traffic through reloads, failures and upgrades
    Soak(soak::Soak),
    /// Run the backend alone, behind a gateway that --target aims at
    Backend(backend::Serve),
    #[command(hide = true)]
    Launch(Launch),
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match self.command {
            None => self.compare.run(),
            Some(Command::Scale(scale)) => scale.run(),
            Some(Command::Patterns(patterns)) => patterns.run(),
            Some(Command::ByName(by_name)) => by_name.run(),
            Some(Command::Flood(flood)) => flood.run(),
            Some(Command::Growth(growth)) => growth.run(),
            Some(Command::Files(files)) => files.run(),
            Some(Command::Check(check)) => check.run(),
            Some(Command::Domains(domains)) => domains.run(),
            Some(Command::Kernel(kernel)) => kernel.run(),
            Some(Command::Upgrade(upgrade)) => upgrade.run(),
            Some(Command::Quic(quic)) => quic.run(),
            Some(Command::Soak(soak)) => soak.run(),
            Some(Command::Backend(serve)) => serve.run(),
            Some(Command::Launch(launch)) => launch.exec(),
        }
    }
}
