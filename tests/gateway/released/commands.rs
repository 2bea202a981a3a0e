//! Commands, flags, variables and exit codes.

use std::collections::BTreeSet;
use std::process::ExitCode;

use super::data::{self, Facts};
use crate::harness::*;

/// The one public item of the library.
const _: fn() -> ExitCode = snigate::main;

/// The entry of each flag in a command's short help, on one line.
fn entries(command: &str) -> Vec<String> {
    let mut entries: Vec<String> = Vec::new();
    for line in run(snigate().args([command, "-h"])).exits(0).stdout.lines() {
        let words = line.split_whitespace().collect::<Vec<_>>().join(" ");
        match entries.last_mut() {
            Some(entry) if line.starts_with("       ") => *entry += &format!(" {words}"),
            _ => entries.push(words),
        }
    }
    entries.retain(|entry| entry.starts_with('-'));
    entries
}

/// A flag, and what its entry says in the words of `commands.txt`.
fn flag_and_facts(entry: &str) -> (String, Vec<String>) {
    let note = |label: &str| Some(entry.split_once(&format!("[{label}: "))?.1.split_once(']')?.0);
    let mut words = entry.split(' ').peekable();
    let mut facts =
        Vec::from_iter(words.next_if(|word| !word.starts_with("--")).map(|short| short.replace(',', "")));
    let flag = words.next().unwrap_or_default().trim_end_matches('.').to_owned();
    facts
        .push(if words.next().is_some_and(|word| word.starts_with('<')) { "value" } else { "switch" }.into());
    facts.extend(note("env").map(|variable| variable.trim_end_matches('=').to_owned()));
    facts.extend(note("default").map(|default| format!("default={default}")));
    facts.extend(
        note("possible values").iter().flat_map(|all| all.split(", ")).map(|value| format!("={value}")),
    );
    (flag, facts)
}

#[test]
fn every_flag_keeps_its_short_form_variable_default_and_values() {
    let rows = data::rows("commands.txt", &[]);
    let mut actual = Facts::new();
    for command in rows.iter().flat_map(|row| row[0].split(',')).collect::<BTreeSet<_>>() {
        for (flag, facts) in entries(command).iter().map(|entry| flag_and_facts(entry)) {
            actual.insert((command.to_owned(), flag), facts);
        }
    }
    data::assert_facts("commands.txt", &actual);
}

#[test]
fn every_invocation_keeps_its_exit_code_and_result() {
    let folder = Folder::with(data::text("manifests.yaml", &[]));
    folder.write("clean.yaml", site("shop", "shop.test", "192.0.2.1"));
    folder.write("mixed/clean.yaml", site("shop", "shop.test", "192.0.2.1"));
    folder.write("mixed/bad.yaml", Manifest::new("TlsRoute", "bad").to_string());
    let variables =
        [("version", env!("CARGO_PKG_VERSION").to_owned()), ("nobody", free_address().to_string())];

    for row in data::rows("invocations.txt", &variables) {
        let mut parts = row[1..].split(|word| word == "=>");
        let line = parts.next().unwrap();
        let result = parts.next();
        let (settings, args) =
            line.split_at(line.iter().take_while(|word| word.starts_with("SNIGATE_")).count());
        let settings = settings.iter().map(|setting| setting.split_once('=').unwrap());
        let output = run(snigate().current_dir(folder.path("")).envs(settings).args(args));
        let prints = result.is_none_or(|result| output.stdout.contains(&result.join(" ")));
        assert!(output.code == row[0].parse().ok() && prints, "{}\n{output}", row.join(" "));
    }
    assert_pair_matches(&folder.path("billing"));
    assert!(folder.path("billing/ca.crt").exists());
}
