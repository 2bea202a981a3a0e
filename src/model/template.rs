//! Endpoints that are made from the name that a client asks for, as in `$sni:443` and `kafka-$1.internal:9093`.

use std::fmt::{self, Write};
use std::net::Ipv4Addr;
use std::ops::Range;

use super::text::Shown;

/// The limits of DNS, for a name in text and for one label.
const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TemplateError {
    #[error("`${}` is unknown; write `$sni` for the client's name, or `$1` to `$9` for a group, and braces where a letter or a digit follows, as in `${{1}}0`", Shown(.0))]
    UnknownWord(String),
    #[error("`{}` can't be part of a host name", Shown(&.0.to_string()))]
    BadCharacter(char),
    #[error("a port is a number from 1 to 65535, or is made of digits and groups, as in `:$2`")]
    Port,
    #[error("no name can make a valid host of it; check its dots and its length")]
    NeverValid,
    #[error("an IPv6 address can't stand with a group; give it a name, in DNS or in /etc/hosts")]
    Ipv6,
}

/// Why a client's name leads nowhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpansionError {
    NoName,
    NoGroup,
    BadCharacter,
    NotAHost,
    IsAddress,
    Port,
}

impl ExpansionError {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoName => "the backend is dialled by name, and the client has named none",
            Self::NoGroup => "the endpoint has a group that the name's match lacks",
            Self::BadCharacter => {
                "the name to dial has other characters than letters, digits, `-`, `_` and dots"
            }
            Self::NotAHost => "the name to dial has an empty label, or is too long for DNS",
            Self::IsAddress => "the name to dial is an IP address",
            Self::Port => "the port that the name gives is not among the backend's `ports`",
        }
    }
}

/// The name that a client has asked for, and where the groups of its match lie in it.
#[derive(Clone, Debug, Default)]
pub struct AskedName<'a> {
    pub name: Option<&'a str>,
    pub groups: Vec<Range<usize>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Template {
    host: Pieces,
    /// Set only if the port has a group.
    port: Option<Pieces>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Pieces(Box<[Piece]>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Piece {
    Text(Box<str>),
    Sni,
    /// From 1 to 9.
    Group(usize),
}

impl Template {
    /// Gives the template, and its port if that is a plain number.
    pub fn parse(text: &str) -> Result<(Self, Option<u16>), TemplateError> {
        if text.starts_with('[') {
            return Err(TemplateError::Ipv6);
        }
        let (host, port) = text.rsplit_once(':').map_or((text, None), |(host, port)| (host, Some(port)));
        let host = Pieces::parse(host.strip_suffix('.').unwrap_or(host))?;
        if let Some(bad) = host.text().find(|c| !is_name_char(*c)) {
            return Err(TemplateError::BadCharacter(bad));
        }
        if !is_host(&host.sample("a")) {
            return Err(TemplateError::NeverValid);
        }
        let Some(port) = port else { return Ok((Self { host, port: None }, None)) };
        if let Ok(number @ 1..) = port.parse() {
            return Ok((Self { host, port: None }, Some(number)));
        }
        let port = Pieces::parse(port)?;
        if port.highest_group() == 0
            || port.0.contains(&Piece::Sni)
            || !port.text().all(|c| c.is_ascii_digit())
        {
            return Err(TemplateError::Port);
        }
        Ok((Self { host, port: Some(port) }, None))
    }

    /// Zero if it has no group.
    pub fn highest_group(&self) -> usize {
        self.host.highest_group().max(self.port.as_ref().map_or(0, Pieces::highest_group))
    }

    /// Whether a group gives the end of the host, so that no domain confines it.
    pub fn ends_in_group(&self) -> bool {
        matches!(self.host.0.last(), Some(Piece::Group(_)))
    }

    pub fn has_group_as_port(&self) -> bool {
        self.port.is_some()
    }

    /// The address, where the operator has written one and the client chooses only its port.
    pub fn fixed_address(&self) -> Option<Ipv4Addr> {
        if let [Piece::Text(text)] = &*self.host.0 { text.parse().ok() } else { None }
    }

    /// Whether it builds an address from the name, as `10.0.0.$1` does.
    pub fn builds_address(&self) -> bool {
        let has_digit = self.host.text().any(|c| c.is_ascii_digit());
        has_digit && self.fixed_address().is_none() && self.host.sample("1").parse::<Ipv4Addr>().is_ok()
    }

    /// Whether the text at its two ends allows for this name.
    pub fn may_give(&self, name: &str) -> bool {
        let start = if let [Piece::Text(text), ..] = &*self.host.0 { &**text } else { "" };
        let end = if let [.., Piece::Text(text)] = &*self.host.0 { &**text } else { "" };
        is_host(name) && name.starts_with(start) && name.ends_with(end)
    }

    pub fn host_for(&self, asked: &AskedName<'_>) -> Result<String, ExpansionError> {
        let host = self.host.expand(asked)?;
        match () {
            () if !host.chars().all(is_name_char) => Err(ExpansionError::BadCharacter),
            () if !is_host(&host) => Err(ExpansionError::NotAHost),
            () if ends_in_number(&host) && self.fixed_address().is_none() => Err(ExpansionError::IsAddress),
            () => Ok(host),
        }
    }

    /// `None` if its port has no group.
    pub fn port_for(&self, asked: &AskedName<'_>, allowed: &[u16]) -> Result<Option<u16>, ExpansionError> {
        let Some(pieces) = &self.port else { return Ok(None) };
        let text = pieces.expand(asked)?;
        // A port has one spelling, so that `0443` and `+443` can't get round a rule for a name with `443`.
        let port = allowed.iter().find(|port| text.parse() == Ok(**port) && !text.starts_with(['0', '+']));
        port.map(|port| Some(*port)).ok_or(ExpansionError::Port)
    }

    /// As it is written, with `port` in place of its own unless that is 0.
    pub fn at_port(&self, port: u16) -> String {
        if port == 0 { self.to_string() } else { format!("{}:{port}", self.host) }
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.host.fmt(f)?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}

impl Pieces {
    fn parse(text: &str) -> Result<Self, TemplateError> {
        let mut parts = text.split('$');
        let literal = |text: &str| (!text.is_empty()).then(|| Piece::Text(text.to_ascii_lowercase().into()));
        let mut pieces = Vec::from_iter(parts.next().and_then(literal));
        for part in parts {
            let (word, rest) = match part.strip_prefix('{') {
                Some(braced) => braced.split_once('}').unwrap_or((part, "")),
                None => {
                    let is_group = part.starts_with(|c: char| c.is_ascii_digit());
                    let ends_word = |c: char| if is_group { !c.is_ascii_digit() } else { !is_word_char(c) };
                    part.split_at(part.find(ends_word).unwrap_or(part.len()))
                }
            };
            pieces.push(match word.as_bytes() {
                b"sni" => Piece::Sni,
                [digit @ b'1'..=b'9'] => Piece::Group((digit - b'0').into()),
                _ => return Err(TemplateError::UnknownWord(word.to_owned())),
            });
            pieces.extend(literal(rest));
        }
        Ok(Self(pieces.into()))
    }

    /// The characters that are written out.
    fn text(&self) -> impl Iterator<Item = char> {
        self.0.iter().flat_map(|piece| if let Piece::Text(text) = piece { text.chars() } else { "".chars() })
    }

    /// With `filler` in place of each word.
    fn sample(&self, filler: &str) -> String {
        self.0.iter().map(|piece| if let Piece::Text(text) = piece { text } else { filler }).collect()
    }

    fn highest_group(&self) -> usize {
        self.0
            .iter()
            .map(|piece| if let Piece::Group(number) = piece { *number } else { 0 })
            .max()
            .unwrap_or(0)
    }

    fn expand(&self, AskedName { name, groups }: &AskedName<'_>) -> Result<String, ExpansionError> {
        let name = name.ok_or(ExpansionError::NoName)?;
        let parts = self.0.iter().map(|piece| match piece {
            Piece::Text(text) => Ok(&**text),
            Piece::Sni => Ok(name),
            Piece::Group(number) => groups
                .get(number - 1)
                .and_then(|range| name.get(range.clone()))
                .ok_or(ExpansionError::NoGroup),
        });
        parts.collect()
    }
}

impl fmt::Display for Pieces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, piece) in self.0.iter().enumerate() {
            let word: &dyn fmt::Display = match piece {
                Piece::Text(text) => {
                    f.write_str(text)?;
                    continue;
                }
                Piece::Sni => &"sni",
                Piece::Group(number) => number,
            };
            f.write_char('$')?;
            match self.0.get(at + 1) {
                Some(Piece::Text(next)) if next.starts_with(is_word_char) => write!(f, "{{{word}}}")?,
                _ => word.fmt(f)?,
            }
        }
        Ok(())
    }
}

fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn is_name_char(c: char) -> bool {
    is_word_char(c) || c == '-' || c == '.'
}

fn is_host(name: &str) -> bool {
    name.len() <= MAX_NAME && name.split('.').all(|label| (1..=MAX_LABEL).contains(&label.len()))
}

/// `inet_aton` takes `127.1`, `2130706433`, `0177.0.0.1` and `0x7f.0x1` for addresses. Each ends in a number, and no
/// top-level domain is one.
fn ends_in_number(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    match last.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => last.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(text: &str) -> Template {
        Template::parse(text).unwrap().0
    }

    fn whole(name: &str) -> AskedName<'_> {
        AskedName { name: Some(name), groups: Vec::new() }
    }

    #[test]
    fn words_stand_for_the_name_and_its_groups() {
        let asked = AskedName { name: Some("b12.example.com"), groups: vec![1..3, 0..0] };
        for (text, host, shown) in [
            ("$sni:443", "b12.example.com", "$sni"),
            ("${sni}.", "b12.example.com", "$sni"),
            ("Kafka-$1.internal", "kafka-12.internal", "kafka-$1.internal"),
            ("k${1}0$2.$sni", "k120.b12.example.com", "k${1}0$2.$sni"),
            ("k$1a", "k12a", "k${1}a"),
            ("192.0.2.1:90$1", "192.0.2.1", "192.0.2.1:90$1"),
        ] {
            assert_eq!(template(text).host_for(&asked).as_deref(), Ok(host), "{text}");
            assert_eq!(template(text).to_string(), shown);
            assert_eq!(template(shown), template(text));
        }
        assert_eq!(template("k$3").host_for(&asked), Err(ExpansionError::NoGroup));
        assert_eq!(template("$2.internal").host_for(&asked), Err(ExpansionError::NotAHost));
        assert_eq!(template("10.0.0.$1").host_for(&asked), Err(ExpansionError::IsAddress));
        assert_eq!(template("$sni").host_for(&AskedName::default()), Err(ExpansionError::NoName));
    }

    #[test]
    fn a_bad_template_is_refused() {
        for text in
            ["$host", "$SNI", "$snix", "$0", "$10", "${1", "a$", "$", "${}", "$ssl_preread_server_name:443"]
        {
            assert!(matches!(Template::parse(text), Err(TemplateError::UnknownWord(_))), "{text}");
        }
        for text in ["$sni:", "$sni:0", "$sni:65536", "a:$sni", "a:x$1", "$sni:https"] {
            assert_eq!(Template::parse(text), Err(TemplateError::Port), "{text}");
        }
        for text in ["a..$1", ".$1", ":$1", "[$1]:443", "$1 a", "ü$1"] {
            assert!(Template::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn no_spelling_of_an_address_is_a_name() {
        for name in
            ["127.0.0.1", "127.1", "2130706433", "0177.0.0.1", "0x7f.0.0.0x1", "0x7f000001", "0", "1.0x"]
        {
            assert_eq!(template("$sni").host_for(&whole(name)), Err(ExpansionError::IsAddress), "{name}");
        }
        for name in ["::1", "[::1]", "::ffff:127.0.0.1", "a:22", "a/b", "a%eth0", "a\\.b", "*.a", "a@b"] {
            assert_eq!(template("$sni").host_for(&whole(name)), Err(ExpansionError::BadCharacter), "{name}");
        }
        for name in ["1.example", "127.0.0.1.example", "0xg", "_x.a-b"] {
            assert_eq!(template("$sni").host_for(&whole(name)).as_deref(), Ok(name));
        }
        assert_eq!(template("$sni").host_for(&whole(&"a".repeat(64))), Err(ExpansionError::NotAHost));
    }

    #[test]
    fn a_group_gives_only_an_allowed_port_in_its_one_spelling() {
        for (group, port) in
            [("443", Some(443)), ("22", None), ("0443", None), ("+443", None), ("65979", None)]
        {
            let asked = AskedName { name: Some(group), groups: std::iter::once(0..group.len()).collect() };
            assert_eq!(template("a:$1").port_for(&asked, &[443]).ok().flatten(), port, "{group}");
        }
    }
}
