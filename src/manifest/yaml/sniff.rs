//! What text seems to declare, judged by its words alone, since it may be too broken to parse.

use crate::model::near_miss;

/// How each of our `apiVersion`s has one word.
const API_WORDS: [&str; 3] = ["lowops", "blanketops", "snigate"];
const INGRESS_KINDS: [&str; 2] = ["PublicIngress", "PrivateIngress"];

/// Whether text holds our manifests and no other program's, whose values may be secrets.
pub fn is_ours(text: &str) -> bool {
    let is_ours = |version: &str| version.split('.').any(|word| API_WORDS.contains(&word));
    let (ours, others): (Vec<_>, Vec<_>) =
        values_of("apiVersion", text).partition(|version| is_ours(version));

    let kinds = || INGRESS_KINDS.into_iter().chain(["TlsRoute", "DeploymentConfig"]);
    // Another program's file may hold one of our manifests as a value, but starts with a key of its own.
    let first = text.lines().flat_map(words).find(|word| !word.starts_with('-')).unwrap_or_default();
    near_miss(first, ["apiVersion", "kind", "metadata", "spec"]).is_some()
        && others.is_empty()
        && (!ours.is_empty() || values_of("kind", text).any(|kind| near_miss(kind, kinds()).is_some()))
}

/// Whether a file seems to declare an ingress.
pub fn mentions_ingress(bytes: &[u8]) -> bool {
    // Without its zeros, a file that mixes encodings still shows its ASCII keywords.
    let ascii: String = bytes
        .iter()
        .filter(|byte| **byte != 0)
        .map(|&byte| if byte.is_ascii() { byte.into() } else { ' ' })
        .collect();
    let mentions = |text: &str| values_of("kind", text).any(|kind| near_miss(kind, INGRESS_KINDS).is_some());
    mentions(&ascii) || mentions(&encoding(bytes).decode(bytes).0)
}

/// The encoding unless a BOM names one. By YAML's rule, the zero half of a first ASCII character means UTF-16.
pub fn encoding(bytes: &[u8]) -> &'static encoding_rs::Encoding {
    match bytes {
        [1..0x80, 0, ..] => encoding_rs::UTF_16LE,
        [0, 1..0x80, ..] => encoding_rs::UTF_16BE,
        _ => encoding_rs::UTF_8,
    }
}

/// The word after each `key`, or after a slip for it, outside comments.
fn values_of<'a>(key: &'a str, text: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().flat_map(move |line| {
        let pairs = words(line).zip(words(line).skip(1));
        let is_key = move |word: &str| {
            (word.len().abs_diff(key.len()) <= 2 || !word.is_ascii()) && near_miss(word, [key]).is_some()
        };
        pairs.filter(move |(word, _)| is_key(word)).map(|(_, value)| value)
    })
}

/// The words of a line, up to its comment.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let code = line.split('#').next().unwrap_or_default();
    code.split(|c: char| !c.is_alphanumeric() && !"-_.".contains(c)).filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_file_shows_its_ingress_in_any_spelling_and_encoding() {
        for text in ["kind: PrivateIngress\n[", "ｋｉｎｄ： ＰｒｉｖａｔｅＩｎｇｒｅｓｓ\n["]
        {
            let utf_16: Vec<u8> =
                format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
            assert!(mentions_ingress(text.as_bytes()) && mentions_ingress(&utf_16), "{text}");
        }
        assert!(!mentions_ingress(b"kind: TlsRoute # kind: PrivateIngress"));
    }
}
