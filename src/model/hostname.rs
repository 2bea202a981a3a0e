//! Server names, and the patterns that manifests match them with.

use std::borrow::Cow;
use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;

use crate::model::regex::{Effort, NameRegex};
use crate::model::text::Shown;

/// The limit of a DNS name, which RFC 6066 adopts for SNI.
const MAX_LEN: usize = 255;

/// A name in the form in which names compare: ASCII, lower case, no trailing dot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Hostname(Arc<str>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error("it is empty")]
    Empty,
    #[error("it is longer than {MAX_LEN} bytes")]
    TooLong,
    #[error("it has an empty label; remove the extra dot (for subdomains, write `*.example.com`)")]
    EmptyLabel,
    #[error("it has a space, a control or a non-ASCII byte")]
    BadByte,
    #[error("it is a URL; write the host alone, as in `{}`", Shown(.0))]
    Url(String),
    #[error("it has a port; write the host alone, as in `{}`", Shown(.0))]
    Port(String),
    #[error("a wildcard must be the whole first label, as in `*.example.com`")]
    PartialWildcard,
    #[error("it holds several names; write a list, as in `[a.example.com, b.example.com]`")]
    Several,
    #[error("`{}` can't be part of a host name", Shown(&.0.to_string()))]
    BadCharacter(char),
    #[error("`{0}` is typographic, as word processors write it; type a plain `-` or `\"`")]
    Typographic(char),
    #[error("it is not a valid international domain name")]
    BadUnicode,
}

impl Hostname {
    /// Reads the name in a ClientHello.
    pub fn from_wire(bytes: &[u8]) -> Result<Self, NameError> {
        if bytes.len() > MAX_LEN {
            return Err(NameError::TooLong);
        }
        let bytes = bytes.strip_suffix(b".").unwrap_or(bytes);
        if bytes.is_empty() {
            return Err(NameError::Empty);
        }
        if !bytes.iter().all(u8::is_ascii_graphic) {
            return Err(NameError::BadByte);
        }
        if bytes.split(|&byte| byte == b'.').any(<[u8]>::is_empty) {
            return Err(NameError::EmptyLabel);
        }
        let mut name = Arc::<str>::from(str::from_utf8(bytes).map_err(|_| NameError::BadByte)?);
        Arc::make_mut(&mut name).make_ascii_lowercase();
        Ok(Self(name))
    }

    /// Reads a name that a person wrote. Unicode means its punycode.
    pub fn parse(text: &str) -> Result<Self, NameError> {
        if text.contains('/') {
            let rest = text.split_once("://").map_or(text, |(_, rest)| rest);
            return Err(NameError::Url(rest.split(['/', ':']).next().unwrap_or(rest).to_owned()));
        }
        if text.contains(',') {
            return Err(NameError::Several);
        }
        if text.contains('*') {
            return Err(NameError::PartialWildcard);
        }
        if let Some((host, _)) = text.rsplit_once(':')
            && text.parse::<Ipv6Addr>().is_err()
        {
            return Err(NameError::Port(host.to_owned()));
        }
        if let Some(c) = text.chars().find(|c| matches!(c, '\u{2010}'..='\u{201f}' | '\u{2212}' | '«' | '»'))
        {
            return Err(NameError::Typographic(c));
        }
        let name = if text.is_ascii() {
            Self::from_wire(text.as_bytes())?
        } else if text.len() > 4 * MAX_LEN {
            return Err(NameError::TooLong);
        } else {
            let ascii = idna::domain_to_ascii(text).map_err(|_| NameError::BadUnicode)?;
            Self::from_wire(ascii.as_bytes())?
        };
        // Unicode has other colons, which have only now become plain ones.
        let signs = if name.0.parse::<Ipv6Addr>().is_ok() { "-_.:" } else { "-_." };
        match name.0.chars().find(|&c| !c.is_ascii_alphanumeric() && !signs.contains(c)) {
            Some(c) => Err(NameError::BadCharacter(c)),
            None => Ok(name),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The names above this one, longest first: `b.c` and `c` for `a.b.c`.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('.').map(|(dot, _)| &self.0[dot + 1..])
    }
}

impl std::borrow::Borrow<str> for Hostname {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Hostname {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a match asks of a hello's name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum NamePattern {
    Exact(Hostname),
    /// `*.example.com`, holding `example.com`: one or more labels below it.
    Below(Hostname),
    /// It ranks below every wildcard, and above `*`. It is shown behind a `~`.
    Regex(NameRegex),
    /// `*`: every hello, with or without a name.
    Any,
    NoSni,
}

impl NamePattern {
    pub fn parse(text: &str) -> Result<Self, NameError> {
        match text.strip_prefix("*.") {
            _ if text == "*" => Ok(Self::Any),
            Some(parent) => Hostname::parse(parent).map(Self::Below),
            None => Hostname::parse(text).map(Self::Exact),
        }
    }

    pub fn matches(&self, name: Option<&Hostname>) -> bool {
        match (self, name) {
            (Self::Any, _) | (Self::NoSni, None) => true,
            (Self::Exact(exact), Some(name)) => exact == name,
            (Self::Below(parent), Some(name)) => name.parents().any(|above| above == parent.as_str()),
            (Self::Regex(regex), Some(name)) => regex.is_match(name.as_str()),
            _ => false,
        }
    }

    /// How many groups an endpoint may use. A wildcard has one, which is what its `*` stood for.
    pub fn group_count(&self) -> usize {
        match self {
            Self::Below(_) | Self::Any => 1,
            Self::Regex(regex) => regex.group_count(),
            Self::Exact(_) | Self::NoSni => 0,
        }
    }

    /// Whether whoever owns some name could make one that matches: no domain below a top-level one confines it.
    pub fn is_broad(&self) -> bool {
        match self {
            Self::Exact(_) => false,
            Self::Below(parent) => parent.parents().next().is_none(),
            Self::Regex(_) | Self::Any | Self::NoSni => true,
        }
    }

    /// Whether `regex` certainly matches all the names of this pattern.
    pub fn is_covered_by(&self, regex: &NameRegex, effort: &Effort) -> bool {
        match self {
            Self::Exact(name) => regex.is_match(name.as_str()),
            Self::Below(parent) => regex.covers_below(parent.as_str()),
            Self::Regex(own) => regex.covers(own, effort),
            Self::Any | Self::NoSni => false,
        }
    }

    /// False only if `regex` matches none of the names of this pattern.
    pub fn may_overlap(&self, regex: &NameRegex, effort: &Effort) -> bool {
        match self {
            Self::Exact(name) => regex.is_match(name.as_str()),
            Self::Below(parent) => regex.may_match_below(parent.as_str()),
            Self::Regex(own) => own.may_overlap(regex, effort),
            Self::Any => true,
            Self::NoSni => false,
        }
    }

    /// One of its names, unless it stands for hellos without one too. A wildcard's has `*` as its first label.
    pub fn sample(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Exact(name) => Some(name.as_str().into()),
            Self::Below(_) => Some(self.to_string().into()),
            Self::Regex(regex) => regex.sample().map(Cow::from),
            Self::Any | Self::NoSni => None,
        }
    }

    /// This pattern, and then the wildcards that match all that it does, from the narrowest to `*`.
    pub fn with_wider(&self) -> impl Iterator<Item = Self> {
        let end = match self {
            Self::Exact(name) | Self::Below(name) => name.as_str(),
            Self::Regex(regex) => regex.suffix(),
            Self::Any | Self::NoSni => "",
        };
        let wildcards = end.match_indices('.').map(|(dot, _)| Self::Below(Hostname(end[dot + 1..].into())));
        [self.clone()].into_iter().chain(wildcards).chain([Self::Any])
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(name) => name.fmt(f),
            Self::Below(parent) => write!(f, "*.{parent}"),
            Self::Regex(regex) => write!(f, "~{}", regex.as_str()),
            Self::Any => f.write_str("*"),
            Self::NoSni => f.write_str("(no SNI)"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_normalised() {
        for (text, name) in [
            ("WwW.Example.COM.", "www.example.com"),
            ("_svc.my_host.test", "_svc.my_host.test"),
            ("Bücher.example", "xn--bcher-kva.example"),
            ("_x.bücher.example", "_x.xn--bcher-kva.example"),
            ("127.0.0.1", "127.0.0.1"),
            ("::1", "::1"),
        ] {
            assert_eq!(Hostname::parse(text).unwrap().as_str(), name);
        }
    }

    #[test]
    fn mistakes_in_patterns_are_named() {
        use NameError::*;
        for (text, error) in [
            ("https://a.test:8/x", Url("a.test".into())),
            ("a.test:443", Port("a.test".into())),
            ("a*.test", PartialWildcard),
            ("*.*.test", PartialWildcard),
            (".a.test", EmptyLabel),
            ("a.test..", EmptyLabel),
            ("a.test,b.test", Several),
            ("a b", BadByte),
            ("~^a$", BadCharacter('~')),
            ("a.test：443", BadCharacter(':')),
            ("“a.test”", Typographic('“')),
            ("my–app.test", Typographic('–')),
            ("*.", Empty),
        ] {
            assert_eq!(NamePattern::parse(text), Err(error), "{text}");
        }
    }

    #[test]
    fn a_wildcard_covers_labels_below_its_parent() {
        let pattern = NamePattern::parse("*.example.com").unwrap();
        let covers = |name| pattern.matches(Some(&Hostname::parse(name).unwrap()));
        assert!(covers("a.example.com") && covers("a.b.example.com"));
        assert!(!covers("example.com") && !covers("badexample.com") && !pattern.matches(None));
    }
}
