//! Puts first, in each command's help, the flags that matter to it.

use clap::Command;

/// The flags that decide which configuration is loaded.
const LOADING: [&str; 5] = ["config", "route", "scope", "listen", "strict"];
const THE_REST: &str = "Other flags of `run`, accepted so that one set of arguments serves both";

pub fn arranged(command: Command) -> Command {
    let own: &[&str] = match command.get_name() {
        "check" => &["on_error"],
        "explain" => &["host", "alpn", "ingress", "client", "live", "admin", "json"],
        "diff" => &["config", "against", "admin", "json"],
        _ => return command,
    };
    command.mut_args(|flag| match own.iter().chain(&LOADING).position(|id| flag.get_id() == id) {
        Some(place) => flag.display_order(place),
        None => flag.help_heading(THE_REST),
    })
}
