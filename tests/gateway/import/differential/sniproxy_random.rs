//! Random files for sniproxy.

use super::case::Case;
use super::proxy::Proxy;
use super::random::{Dice, HOSTS, play_seeds};

#[test]
#[ignore = "needs sniproxy and a network namespace"]
fn random_files() {
    play_seeds(generate);
}

fn generate(mut dice: Dice) -> Case {
    let main_table = dice.maybe(0.6, "hosts");
    let mut sections = vec![listener(&mut dice, "tls", main_table), table(&mut dice, main_table)];
    for (protocol, chance) in [("http", 0.5), ("tls", 0.2)] {
        if !dice.chance(chance) {
            continue;
        }
        let name = if dice.chance(0.5) { main_table.to_owned() } else { dice.label("table") };
        sections.push(listener(&mut dice, protocol, &name));
        if name != main_table {
            sections.push(table(&mut dice, &name));
        }
    }
    // A table may stand before its listener or after it.
    let turn = dice.roll(0..=sections.len() - 1);
    sections.rotate_left(turn);
    Case::new(Proxy::Sniproxy, &sections.concat())
}

fn listener(dice: &mut Dice, protocol: &str, table: &str) -> String {
    let mut text = format!("{} <{protocol} {}> {{\n", dice.pick(&["listen", "listener"]), dice.label("l"));
    if protocol == "http" || dice.chance(0.7) {
        text += &format!("  {} {protocol}\n", dice.pick(&["proto", "protocol"]));
    }
    if !table.is_empty() {
        text += &format!("  table {table}\n");
    }
    if dice.chance(0.5) {
        let kind = dice.pick(&["to", "to", "to", "ip"]);
        text += &format!("  fallback <{kind} {}>{}\n", dice.label("b"), dice.maybe(0.3, " proxy"));
    }
    text + "}\n"
}

fn table(dice: &mut Dice, name: &str) -> String {
    let mut text = format!("table {name} {{\n");
    for _ in 0..dice.roll(1..=6) {
        let pattern = if dice.chance(0.3) { dice.pick(&HOSTS).into() } else { dice.pattern() };
        // The tokenizer takes one backslash away, in quotes too. Many files forget that, and so mean another pattern.
        let pattern = if dice.chance(0.7) { pattern.replace('\\', r"\\") } else { pattern };
        let quote = dice.maybe(0.2, "\"");
        let tag = dice.label("b");
        let target = match dice.roll(0..=7) {
            0 => format!("<to-words {tag}>"),
            1 => format!("<ip {tag}>"),
            2 => format!("unix:<unix {tag}>"),
            _ => format!("<to {tag}>"),
        };
        let header = dice.maybe(0.2, " proxy_protocol");
        text += &format!(
            "  {quote}{pattern}{quote} {target}{header}{}\n",
            dice.pick(&["", "", ";", " # a note"])
        );
    }
    text + "}\n"
}
