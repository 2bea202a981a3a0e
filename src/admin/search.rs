//! The text of `/status?q=`: what it finds, and how well.

use std::borrow::Cow;

use icu_normalizer::ComposingNormalizerBorrowed;

use crate::model::{Host, HostPort, Hostname, NamePattern, Target};
use crate::telemetry::Record;

/// What a label starts with if the rest of it is Punycode.
const PUNYCODE_PREFIX: &str = "xn--";
/// DNS has no longer label, and the time to decode one grows with the square of its length.
const MAX_LABEL_LEN: usize = 63;

/// How well a row fits a search, from the loosest to the closest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// The text is somewhere in it.
    Part,
    /// It serves the host only as it serves every name.
    CatchAll,
    /// The text is the name or the address of a backend that it leads to.
    Backend,
    /// The text is its name without some of its scope.
    LastPart,
    /// It serves the host. A narrower pattern has a higher number.
    Host(usize),
    /// The text is its full name but for case, spelling, or a port or a kind that follows.
    FullName,
    Verbatim,
}

/// A search without text finds everything.
pub struct Search {
    text: String,
    /// The text in the forms in which it is compared.
    spellings: Vec<String>,
    /// The host and the port in the text, which may be a URL, as an endpoint's address spells them.
    address: Option<String>,
    /// The host name in the text, unless the text is a plain word. Every word would find the route for `*`.
    host: Option<Hostname>,
}

impl Search {
    pub fn new(text: &str) -> Self {
        let server = server_in(text);
        let host = server.as_ref().and_then(|server| match &server.host {
            Host::Name(name) if name.contains('.') || text.contains(':') => Hostname::parse(name).ok(),
            _ => None,
        });
        Self {
            text: text.to_owned(),
            spellings: spellings(text).map(Cow::into_owned).collect(),
            address: server.as_ref().map(spell_address),
            host,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    /// For the full name of an object.
    pub fn name(&self, name: &str) -> Option<Fit> {
        if self.is_empty() {
            return Some(Fit::Part);
        }
        if name == self.text {
            return Some(Fit::Verbatim);
        }
        let best = |name: Cow<str>| self.spellings.iter().filter_map(|text| compare(&name, text)).max();
        spellings(name).filter_map(best).max()
    }

    /// For text that names nothing, such as a description.
    pub fn prose(&self, prose: &str) -> Option<Fit> {
        self.name(prose).map(|_| Fit::Part)
    }

    /// For a host with a port, or the path of a socket.
    pub fn address(&self, address: &str) -> Option<Fit> {
        let of_server = self.address.as_ref().and_then(|wanted| compare(&address.replace(".:", ":"), wanted));
        self.name(address).max(of_server.filter(|fit| *fit == Fit::FullName))
    }

    pub fn hostname(&self, name: &Hostname) -> Option<Fit> {
        let fit = if self.host.as_ref() == Some(name) { Fit::FullName } else { self.name(name.as_str())? };
        Some(if fit >= Fit::FullName { Fit::Host(usize::MAX) } else { Fit::Part })
    }

    pub fn pattern(&self, pattern: &NamePattern) -> Option<Fit> {
        match pattern {
            _ if self.is_empty() => Some(Fit::Part),
            NamePattern::Exact(name) => self.hostname(name),
            NamePattern::Any if self.is_served_by(pattern) => Some(Fit::CatchAll),
            NamePattern::Regex(_) if self.is_served_by(pattern) => Some(Fit::Host(0)),
            _ if self.is_served_by(pattern) => Some(Fit::Host(pattern.with_wider().count())),
            _ => {
                let fit = self.name(&pattern.to_string())?;
                Some(if fit >= Fit::FullName { Fit::Host(usize::MAX) } else { Fit::Part })
            }
        }
    }

    pub fn is_served_by(&self, pattern: &NamePattern) -> bool {
        self.host.is_some() && pattern.matches(self.host.as_ref())
    }

    pub fn finds_connection(&self, record: &Record) -> bool {
        let failures = || record.failures.iter();
        let backends = failures().map(|failure| &failure.deployment_config).chain(&record.deployment_config);
        let endpoints = failures().flat_map(|failure| &failure.endpoint).chain(&record.endpoint);
        let mut names = backends.chain(&record.route).chain([&record.ingress]);
        let mut addresses = endpoints.map(ToString::to_string).chain([record.client.to_string()]);
        names.any(|name| self.name(name).is_some())
            || addresses.any(|address| self.address(&address).is_some())
            || record.sni.as_ref().is_some_and(|name| self.hostname(name).is_some())
    }
}

/// The Unicode spelling of an international name, or of a wildcard over one.
pub fn unicode_name(name: &str) -> Option<String> {
    let (unicode, validity) = name.contains(PUNYCODE_PREFIX).then(|| idna::domain_to_unicode(name))?;
    (validity.is_ok() && unicode != name).then_some(unicode)
}

/// Both arguments are among the [`spellings`] of something.
fn compare(name: &str, text: &str) -> Option<Fit> {
    if !name.contains(text) {
        return None;
    }
    // A label may go on with a kind, as in `a/b (TlsRoute)`, and a Service or an address with a port.
    let stems = [name.split_once(" ("), name.rsplit_once(':')].into_iter().flatten().map(|(stem, _)| stem);
    let fit = |name: &str| match name.strip_suffix(text) {
        Some("") => Fit::FullName,
        Some(scope) if scope.ends_with('/') => Fit::LastPart,
        _ => Fit::Part,
    };
    stems.chain([name]).map(fit).max()
}

/// The text in lower case and in one normal form, and then the same with its Punycode decoded, if it has any.
fn spellings(text: &str) -> impl Iterator<Item = Cow<'_, str>> {
    let plain = if text.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        Cow::Borrowed(text)
    } else {
        let normal = ComposingNormalizerBorrowed::new_nfkc().normalize_iter(text.chars());
        normal.flat_map(char::to_lowercase).collect()
    };
    let decoded = plain.contains(PUNYCODE_PREFIX).then(|| Cow::Owned(decode_labels(&plain)));
    [plain].into_iter().chain(decoded)
}

fn decode_labels(text: &str) -> String {
    let ends_label = |c: char| !c.is_ascii_alphanumeric() && c != '-';
    let mut decoded = String::new();
    for piece in text.split_inclusive(ends_label) {
        let (label, end) = piece.split_at(piece.trim_end_matches(ends_label).len());
        let punycode = label.strip_prefix(PUNYCODE_PREFIX).filter(|_| label.len() <= MAX_LABEL_LEN);
        let unicode = punycode.and_then(idna::punycode::decode_to_string).filter(|label| !label.is_empty());
        decoded.extend([unicode.as_deref().unwrap_or(label), end]);
    }
    decoded
}

/// Reads `host`, `host:port`, or a URL with or without its scheme.
fn server_in(text: &str) -> Option<HostPort> {
    if let Ok(server) = text.parse() {
        return Some(server);
    }
    let after_scheme = text.split_once("://").map(|(_, rest)| rest);
    let authority = after_scheme.unwrap_or(text).split(['/', '?', '#']).next()?.rsplit('@').next()?;
    // `team/shop` is a full name, and not a path at the host `team`.
    (after_scheme.is_some() || authority.contains(['.', ':'])).then(|| authority.parse().ok())?
}

/// Without a port, this is what an address has before its last colon.
fn spell_address(HostPort { host, port }: &HostPort) -> String {
    let address = Target::new(host.clone(), port.unwrap_or(0)).to_string().replace(".:", ":");
    address.strip_suffix(":0").unwrap_or(&address).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_name_fits_better_than_a_last_part() {
        for (text, name, fit) in [
            ("api", "api", Some(Fit::Verbatim)),
            ("API", "api", Some(Fit::FullName)),
            ("a/api", "a/api:443", Some(Fit::FullName)),
            ("a/api", "a/api (TlsRoute namespace=a)", Some(Fit::FullName)),
            ("api", "tenant/api", Some(Fit::LastPart)),
            ("api", "tenant/api:443", Some(Fit::LastPart)),
            ("api", "rapid", Some(Fit::Part)),
            ("a/api", "a/web", None),
            ("CAFE\u{301}", "café", Some(Fit::FullName)),
            ("xn--", "shop", None),
        ] {
            assert_eq!(Search::new(text).name(name), fit, "{text} in {name}");
        }
    }

    #[test]
    fn a_host_is_found_however_it_is_written() {
        let exact = NamePattern::parse("www.bücher.test").unwrap();
        let wildcard = NamePattern::parse("*.bücher.test").unwrap();
        for text in [
            "www.bücher.test",
            "WWW.BÜCHER.test.",
            "www.bu\u{308}cher.test",
            "www.xn--bcher-kva.test",
            "www.bücher.test:8443",
            "www.bücher.test/cart?next=a/b",
            "https://www.xn--bcher-kva.test",
            "HTTPS://user:secret@www.bücher.test:8443/a@b#c",
        ] {
            let search = Search::new(text);
            let fits = [&exact, &wildcard, &NamePattern::Any].map(|pattern| search.pattern(pattern));
            assert!(fits[0] > fits[1] && fits[1] > fits[2] && fits[2].is_some(), "{text}: {fits:?}");
        }
        for text in ["büch", "xn--bch", "ücher.t"] {
            assert_eq!(Search::new(text).pattern(&exact), Some(Fit::Part), "{text}");
        }
        assert_eq!(Search::new("*.bücher.test").pattern(&wildcard), Some(Fit::Host(usize::MAX)));
        assert_eq!(Search::new("xn--bcher-kva").prose("Für Bücher"), Some(Fit::Part));
        assert_eq!(unicode_name(&wildcard.to_string()).as_deref(), Some("*.bücher.test"));
    }

    #[test]
    fn only_a_host_finds_the_route_for_every_name() {
        for text in ["shop", "team/shop", "10.0.0.1", "10.0.0.1:443", "10.0", "://", "unix:/run/a.sock"] {
            assert_eq!(Search::new(text).pattern(&NamePattern::Any), None, "{text}");
        }
        assert_eq!(Search::new("https://shop/").pattern(&NamePattern::Any), Some(Fit::CatchAll));
    }

    #[test]
    fn an_address_is_found_however_it_is_written() {
        for (text, address, fit) in [
            ("10.0.0.1", "10.0.0.1:443", Some(Fit::FullName)),
            ("10.0.0.1", "10.0.0.10:443", Some(Fit::Part)),
            ("https://10.0.0.1:443/up", "10.0.0.1:443", Some(Fit::FullName)),
            ("https://10.0.0.1:443/up", "10.0.0.1:4430", None),
            ("2001:DB8:0::1", "[2001:db8::1]:443", Some(Fit::FullName)),
            ("postgres://me@db.internal:5432/shop", "db.internal.:5432", Some(Fit::FullName)),
            ("shop.sock", "unix:/run/shop.sock", Some(Fit::LastPart)),
        ] {
            assert_eq!(Search::new(text).address(address), fit, "{text} in {address}");
        }
    }
}
