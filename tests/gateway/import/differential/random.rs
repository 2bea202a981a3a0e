//! What the generators of random files share.

use std::env;
use std::ops::RangeInclusive;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::case::Case;
use super::is_isolated;
use super::verdict::Import;

const SEEDS: u64 = 30;
/// Among fewer files, most may be partial by chance.
const ENOUGH_TO_JUDGE: u64 = 10;

pub const HOSTS: [&str; 8] = [
    "example.com",
    "www.example.com",
    "admin.example.com",
    "a.example.com",
    "a.b.example.com",
    "api.example.org",
    "shop.test",
    "www.shop.test",
];
pub const DOMAINS: [&str; 4] = ["example.com", "b.example.com", "example.org", "shop.test"];
/// They nest and overlap, and each has some of the probes' clients.
pub const NETWORKS: [&str; 6] =
    ["127.200.1.5", "127.200.1.0/24", "127.200.2.0/24", "127.200.0.0/16", "127.201.0.0/16", "127.200.0.0/15"];
/// Where a file has this for its hello's timeout, a silent client is among the probes.
pub const SHORT_WAIT: &str = "200ms";

/// Plays the file that `generate` makes of each seed.
pub fn play_seeds(generate: fn(Dice) -> Case) {
    if !is_isolated() {
        return;
    }
    let setting = |name, default| env::var(name).map_or(default, |value| value.parse().unwrap());
    let first = setting("SNIGATE_TEST_FIRST_SEED", 0);
    let count = setting("SNIGATE_TEST_SEEDS", SEEDS);
    let partial = Vec::from_iter((first..first + count).filter(|&seed| {
        let dice = Dice { rng: StdRng::seed_from_u64(seed), labels: 0 };
        generate(dice).begin(&format!("seed {seed}")).import_and_compare() != Import::Whole
    }));
    let summary = format!("of {count} seeds, {} imported only in part: {partial:?}", partial.len());
    assert!(count < ENOUGH_TO_JUDGE || 2 * (partial.len() as u64) < count, "{summary}");
    eprintln!("{summary}");
}

pub struct Dice {
    rng: StdRng,
    labels: usize,
}

impl Dice {
    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    pub fn roll(&mut self, range: RangeInclusive<usize>) -> usize {
        self.rng.random_range(range)
    }

    pub fn pick<'a>(&mut self, words: &[&'a str]) -> &'a str {
        words.choose(&mut self.rng).unwrap()
    }

    /// Different words, in a random order.
    pub fn several<'a>(&mut self, words: &[&'a str], count: RangeInclusive<usize>) -> Vec<&'a str> {
        let count = self.roll(count);
        words.sample(&mut self.rng, count).copied().collect()
    }

    /// `text`, or nothing.
    pub fn maybe<'a>(&mut self, probability: f64, text: &'a str) -> &'a str {
        if self.chance(probability) { text } else { "" }
    }

    /// A name that nothing else in the file has.
    pub fn label(&mut self, prefix: &str) -> String {
        self.labels += 1;
        format!("{prefix}{}", self.labels)
    }

    /// A pattern for names, in the syntax that PCRE and the `regex` crate share.
    pub fn pattern(&mut self) -> String {
        let host = self.pick(&HOSTS);
        let escaped_host = host.replace('.', r"\.");
        let domain = self.pick(&DOMAINS).replace('.', r"\.");
        match self.roll(0..=11) {
            0 | 1 => format!("^{escaped_host}$"),
            2 => format!("^{host}$"),
            3 => format!(r"(^|\.){domain}$"),
            4 => format!(r"{}\.{domain}$", self.pick(&["", ".*", "^.+", "^[^.]+"])),
            5 => format!(r"^(.*\.)?{domain}$"),
            6 => format!("{domain}$"),
            7 => domain,
            8 => format!("^{escaped_host}"),
            9 => format!(r"^(www|admin|a)\.{domain}$"),
            10 => self.pick(&[r"^api-\d+\.example\.org$", r"^api(-[0-9]+)?\.", r"^www\.|\.test$"]).into(),
            _ => self.pick(&["shop", "example.com", "^a", r"\.(org|test)$", ".*", "."]).into(),
        }
    }
}
