//! nginx looks at a client's ALPN offer as one text. A manifest asks only whether an id is among those offered.

use super::condition::{Condition, Test};

/// The ids in IANA's registry that clients use over TCP. A pattern such as `h2` is tried on these.
const KNOWN_IDS: &str = "http/0.9 http/1.0 http/1.1 spdy/1 spdy/2 spdy/3 stun.turn stun.nat-discovery h2 h2c webrtc \
    c-webrtc ftp imap pop3 managesieve coap xmpp-client xmpp-server acme-tls/1 mqtt dot ntske/1 sunrpc h3 smb irc nntp \
    nnsp sip/2 tds/8.0 dicom postgresql radius/1.0 radius/1.1";

/// Clients offer these together, so a test of the whole offer tells browsers apart.
const OFFERED_TOGETHER: [&str; 4] = ["h2", "h3", "http/1.1", "http/1.0"];

/// The condition for an offer that `matches`. `source` is the key or the pattern, and `spellings` are the texts that it looks for.
/// The text, if any, says how the condition differs from the source's.
pub fn condition_for_offer(
    source: &str,
    spellings: Option<Vec<String>>,
    matches: impl Fn(&str) -> bool,
) -> (Condition, Option<String>) {
    let ids = ids_matching(spellings.as_deref().unwrap_or_default(), &matches);
    let is_in_an_id = |spelt: &String| ids.iter().any(|id| id.contains(spelt.trim_matches(',')));
    let is_among_others = |id: &String| matches(&format!("~,{id}")) && matches(&format!("{id},~"));
    let is_alone_anyway = |id: &String| !OFFERED_TOGETHER.contains(&id.as_str());
    let is_exact = matches(source) && !matches(&format!("~,{source}")) && !matches(&format!("{source},~"));
    let whole = Condition::of(Test::WholeOffer { text: source.into(), is_exact });
    if matches("~") && matches("") {
        return (Condition::always(), None);
    }
    if ids.is_empty()
        || !spellings.is_some_and(|all| all.iter().all(is_in_an_id))
        || matches("~")
        || matches("")
    {
        return (whole, None);
    }
    let listed = ids.iter().map(|id| format!("`{id}`")).collect::<Vec<_>>().join(" or ");
    let difference = match ids.iter().all(is_among_others) {
        true if !ids.iter().any(|id| matches(&format!("{id}-x"))) => None,
        true => Some(format!(
            "this takes clients that offer {listed}, and no longer those with an unregistered id that only contains it"
        )),
        false if ids.iter().all(is_alone_anyway) => Some(format!(
            "this takes clients that offer {listed}, and now also if they offer other ids beside it"
        )),
        false => return (whole, None),
    };
    (Condition::of(Test::Alpn(ids.into())), difference)
}

/// The known ids, and those in `spellings`, for which `matches` holds.
pub fn ids_matching(spellings: &[String], matches: impl Fn(&str) -> bool) -> Vec<String> {
    let spelt = spellings.iter().flat_map(|spelt| spelt.split(','));
    let mut ids: Vec<String> = Vec::new();
    for id in spelt
        .filter(|id| id.len() > 1 && !id.ends_with(['.', '/']))
        .take(32)
        .chain(KNOWN_IDS.split_whitespace())
    {
        if matches(id) && !ids.iter().any(|known| known == id) {
            ids.push(id.to_owned());
        }
    }
    ids
}
