//! Showing text that came from the wire or a manifest, and guessing what was meant.

use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hash, Hasher};

use icu_normalizer::ComposingNormalizerBorrowed;

/// Longer than any DNS name, so a real one is never cut.
const MAX_SHOWN_CHARS: usize = 300;

/// Displays foreign text on one line, bounded, with nothing that a terminal would act on.
pub struct Shown<'a>(pub &'a str);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut chars = self.0.chars();
        for c in chars.by_ref().take(MAX_SHOWN_CHARS) {
            if is_invisible(c) {
                write!(f, "{}", c.escape_default())?;
            } else {
                f.write_char(c)?;
            }
        }
        match chars.next() {
            Some(_) => f.write_char('…'),
            None => Ok(()),
        }
    }
}

/// Controls, and the characters that hide or reorder their neighbours.
pub fn is_invisible(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{a0}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

/// Cuts an overlong name, ending it with a digest so that different names stay different.
pub fn bounded_name(name: String) -> String {
    if name.chars().count() <= MAX_SHOWN_CHARS {
        return name;
    }
    let mut digest = DefaultHasher::new();
    name.hash(&mut digest);
    let start: String = name.chars().take(MAX_SHOWN_CHARS - 17).collect();
    format!("{start}…{:016x}", digest.finish())
}

/// An error with the errors behind it, which often say more.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string).fold(
        error.to_string(),
        |text, cause| {
            if text.contains(&cause) { text } else { format!("{text}: {cause}") }
        },
    )
}

/// `1 route`, `2 routes`.
pub fn counted(count: usize, noun: &str) -> String {
    match (count, noun.ends_with('s')) {
        (1, _) => format!("1 {noun}"),
        (_, true) => format!("{count} {noun}es"),
        (_, false) => format!("{count} {noun}s"),
    }
}

/// The candidate that `word` misses only by case, width, separators, or a slip of one or two letters.
pub fn near_miss<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = fold(word);
    let slips = |candidate: &str| {
        let candidate = fold(candidate);
        if word.len().abs_diff(candidate.len()) > 2 {
            return None;
        }
        let distance = strsim::osa_distance(&word, &candidate);
        // Two letters are half of a short word: `env` is no slip of `deny`.
        let recognisable = candidate.len() > 4 || word.get(..2) == candidate.get(..2);
        (distance <= 1 || (distance == 2 && recognisable)).then_some(distance)
    };
    let close = candidates.into_iter().filter_map(|candidate| Some((slips(candidate)?, candidate)));
    close.min().map(|(_, candidate)| candidate)
}

/// A word in lower case and without separators. Full-width letters and their like become plain ones.
pub fn fold(word: &str) -> String {
    let counts = |c: &char| !matches!(c, '-' | '_' | ' ' | '.') && !is_invisible(*c);
    // Cutting it first bounds the work of normalizing.
    let chars = word.chars().filter(counts).take(MAX_SHOWN_CHARS);
    if word.is_ascii() {
        return chars.map(|c| c.to_ascii_lowercase()).collect();
    }
    let plain = ComposingNormalizerBorrowed::new_nfkc().normalize_iter(chars);
    plain.filter(counts).flat_map(char::to_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shown_text_is_one_bounded_line() {
        assert_eq!(Shown("a\nb\x1b[2J\u{202e}é").to_string(), "a\\nb\\u{1b}[2J\\u{202e}é");
        assert_eq!(Shown(&"x".repeat(5000)).to_string().chars().count(), MAX_SHOWN_CHARS + 1);
    }

    #[test]
    fn bounded_names_stay_distinct() {
        let [a, b] = ["a", "b"].map(|end| bounded_name("x".repeat(999) + end));
        assert_ne!(a, b);
        assert_eq!(a.chars().count(), MAX_SHOWN_CHARS);
    }

    #[test]
    fn near_misses_are_slips_and_not_other_words() {
        let fields = ["sniHost", "deny", "healthCheck"];
        for (word, meant) in [
            ("sni_hosts", "sniHost"),
            ("SNIHOST", "sniHost"),
            ("dney", "deny"),
            ("denie", "deny"),
            ("ｓｎｉ＿Ｈｏｓｔ", "sniHost"),
        ] {
            assert_eq!(near_miss(word, fields), Some(meant), "{word}");
        }
        for word in ["env", "dns", "health", ""] {
            assert_eq!(near_miss(word, fields), None, "{word}");
        }
    }
}
