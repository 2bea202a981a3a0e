//! The server names that a proxy routes and that clients ask for.

/// Beside the routes that dial by name, this name has a route to a declared endpoint.
pub const DECLARED: &str = "declared.load.test";

/// What the first route's wildcard is over.
const FIRST_SITE: &str = "site000000.load.test";

/// The most that a name and a label can have (RFC 1035, section 2.3.4).
const LONGEST_NAME: usize = 253;
const LONGEST_LABEL: usize = 63;

/// The names that stay in use during a flood.
pub const STEADY: [SteadyName; 2] = [
    SteadyName { name: "often.site000000.load.test", period: 1_000 },
    SteadyName { name: "seldom.site000000.load.test", period: 20_000 },
];

#[derive(Clone, Copy)]
pub struct SteadyName {
    pub name: &'static str,
    /// How many new names come between two connections for it.
    pub period: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matching {
    Exact,
    Wildcard,
    /// Patterns of `sniRegex` that differ from each other only in this part.
    Regex(Part),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Prefix,
    Suffix,
    Middle,
}

/// How a proxy finds the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dial {
    Declared,
    /// It looks up the name that the client has asked for, which is one of [`Routes::hosts`].
    ByName,
    /// The same, but each connection has a new name. `warm_up` connections come before the first turn.
    Flooded {
        answers: Answers,
        warm_up: usize,
    },
}

/// How much there is to keep of each name in a flood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answers {
    /// A short name, and the one address that all names have.
    Usual,
    /// The longest name, and many addresses that no other name has.
    Worst,
}

/// A numbered set of routes, each with a name of its own.
#[derive(Clone, Copy, Debug)]
pub struct Routes {
    pub count: usize,
    pub matching: Matching,
    pub dial: Dial,
}

impl Routes {
    pub fn exact(count: usize) -> Self {
        Self { count, matching: Matching::Exact, dial: Dial::Declared }
    }

    pub fn wildcards(count: usize, dial: Dial) -> Self {
        Self { count, matching: Matching::Wildcard, dial }
    }

    /// One name for each route, as a client asks for it. All have one length, so that tables differ in nothing else.
    pub fn hosts(self) -> impl Iterator<Item = String> {
        (0..self.count).map(move |index| match self.matching {
            Matching::Exact | Matching::Wildcard => format!("www.site{index:06}.load.test"),
            Matching::Regex(Part::Prefix) => format!("{}.www.load.test", word(index)),
            Matching::Regex(Part::Suffix | Part::Middle) => format!("www.{}.load.test", word(index)),
        })
    }

    /// What each route matches.
    pub fn patterns(self) -> impl Iterator<Item = String> {
        (0..self.count).map(move |index| match self.matching {
            Matching::Exact => format!("www.site{index:06}.load.test"),
            Matching::Wildcard => format!("*.site{index:06}.load.test"),
            Matching::Regex(Part::Prefix) => format!(r"{}\.[a-z0-9-]+\.load\.test", word(index)),
            Matching::Regex(Part::Suffix) => format!(r"[a-z0-9-]+\.{}\.load\.test", word(index)),
            Matching::Regex(Part::Middle) => format!(r"[a-z0-9-]+\.{}\.[a-z0-9-]+\.test", word(index)),
        })
    }
}

impl Answers {
    /// A name that no other serial has, under the first route's wildcard.
    pub fn name(self, serial: u64) -> String {
        let mut name = format!("n{serial:09}.{FIRST_SITE}");
        while self == Self::Worst && name.len() < LONGEST_NAME {
            let length = LONGEST_LABEL.min(LONGEST_NAME - name.len() - 1);
            name = format!("{}.{name}", "x".repeat(length));
        }
        name
    }
}

/// Ten letters that no other index has. Numbered labels would share most of their states in an automaton.
fn word(index: usize) -> String {
    // This has no factor in common with 26, so no two indexes give one remainder.
    const STRIDE: u128 = 87_245_901_338_477;
    let number = (index as u128 + 1) * STRIDE;
    (0..10).map(|place| char::from(b'a' + (number / 26u128.pow(place) % 26) as u8)).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use rustls::pki_types::DnsName;

    use super::*;

    #[test]
    fn the_worst_names_are_valid_and_as_long_as_can_be() {
        let name = Answers::Worst.name(999_999);
        assert_eq!(name.len(), LONGEST_NAME);
        assert!(name.ends_with(&Answers::Usual.name(999_999)));
        DnsName::try_from(name).unwrap();
    }

    #[test]
    fn no_two_patterns_have_one_word() {
        assert_eq!((0..10_000).map(word).collect::<HashSet<_>>().len(), 10_000);
    }
}
