//! What HAProxy's fetches and converters give, for one way in which a connection opens.

use std::cell::{Cell, RefCell};

use foldhash::HashMap;

use super::lists::{Method, read_map};
use super::sections::{Config, Section};
use super::syntax::calls;
use crate::import::logic::{Case, Condition, Decision, Part, Test, Text};
use crate::import::proxy::{Dns, Opening, Socket};
use crate::import::report::{Place, keyword};
use crate::model::NamePattern;

/// The variables that stand for the connection's destination. No variable of HAProxy's can have these names.
pub const DESTINATION: &str = "(dst)";
pub const DESTINATION_PORT: &str = "(dst_port)";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Sample {
    /// The fetch has failed, so that no pattern matches.
    Absent,
    /// It can't be told, which has been reported.
    Unknown,
    /// It can't be told, which is to be reported at this line if anything depends on it.
    Untold(Place),
    Text(Text),
    /// A truth is 0 or 1.
    Number(i64),
    /// A number above zero, such as the length of what has arrived.
    Positive,
    /// The version in a hello.
    Version,
    /// So many of the connection's first bytes, or with 0 all that have arrived.
    Payload(usize),
    Path,
    /// An address of the client's name.
    Resolved(Dns),
}

impl Sample {
    /// Only an ACL tries each offered ALPN id. Anything else takes the first, which no manifest can ask for.
    pub fn is_offer(&self) -> bool {
        matches!(self, Self::Text(text) if text.parts() == [Part::Alpn])
    }
}

/// What all evaluations for one listener have depended on.
#[derive(Default)]
pub struct Uses {
    pub socket: Cell<bool>,
    /// The address or the port that the client has connected to, which a PROXY header replaces.
    pub destination: Cell<Option<Place>>,
    /// A test of an address of the client's name.
    pub resolved: Cell<Option<Place>>,
    /// The first bytes, in any way.
    pub content: Cell<bool>,
    pub hello: Cell<bool>,
    pub request: Cell<bool>,
    /// The openings that conditions tell apart, beside those that every listener has.
    pub openings: RefCell<Vec<Opening>>,
}

impl Uses {
    pub fn tell_apart(&self, opening: Opening) {
        let mut openings = self.openings.borrow_mut();
        if !openings.contains(&opening) && openings.len() <= MAX_OPENINGS {
            openings.push(opening);
        }
    }
}

/// An ingress has room for no more entries in `nonTls`.
pub const MAX_OPENINGS: usize = 60;

/// A connection on its way through a section.
#[derive(Clone)]
pub struct Scope<'a> {
    pub config: &'a Config<'a>,
    pub section: &'a Section<'a>,
    pub socket: &'a Socket,
    pub opening: &'a Opening,
    pub uses: &'a Uses,
    pub variables: HashMap<String, Decision<Sample>>,
}

impl Scope<'_> {
    pub fn variable(&self, name: &str) -> Decision<Sample> {
        self.variables.get(name).cloned().unwrap_or_else(|| Decision::always(Sample::Absent))
    }

    /// The socket, for what the line at `place` makes depend on it.
    pub fn socket(&self, place: Place) -> &Socket {
        self.uses.socket.set(true);
        self.uses.destination.set(Some(place));
        self.socket
    }

    /// The value of a variable that something depends on.
    fn assigned(&self, name: &str, otherwise: impl Fn() -> Sample) -> Decision<Sample> {
        self.variable(name).map(|sample| match sample {
            Sample::Untold(place) => self.unknown("the value that this gives its variable", *place),
            Sample::Absent => otherwise(),
            other => other.clone(),
        })
    }

    /// The value of a fetch with its converters.
    pub fn sample(&self, calls: &[(String, Vec<String>)], place: Place) -> Decision<Sample> {
        let Some(((name, arguments), converters)) = calls.split_first() else {
            return Decision::always(Sample::Absent);
        };
        let solver = &self.config.source.solver;
        converters.iter().fold(self.fetch(name, arguments, place), |samples, (name, arguments)| {
            samples.then(solver, |sample| self.convert(sample, name, arguments, place))
        })
    }

    /// The value of a text with `%[…]` in it. `None` stands for one that can't be told.
    pub fn format(&self, format: &str, place: Place) -> Decision<Option<Text>> {
        let solver = &self.config.source.solver;
        if format.replace("%[", "").contains('%') {
            return Decision::always(self.block("a log format's alias in a backend's name", place));
        }
        let mut pieces = format.split("%[");
        let mut value = Decision::always(pieces.next().map(Text::literal));
        for piece in pieces {
            let (expression, literal) = piece.rsplit_once(']').unwrap_or((piece, ""));
            let next = self.sample(&calls(expression), place);
            let join = |before: &Option<Text>, sample: &Sample| {
                let own = match sample {
                    Sample::Absent => Some(Text::default()),
                    Sample::Text(text) if !sample.is_offer() => Some(text.clone()),
                    Sample::Number(number) => Some(Text::literal(number.to_string())),
                    Sample::Unknown => return None,
                    _ => None,
                };
                let before = before.as_ref()?;
                let joined = own.and_then(|own| before.join(&own)?.join(&Text::literal(literal)));
                joined.or_else(|| self.block("this expression", place))
            };
            value = value.then(solver, |before| next.map(|sample| join(before, sample)));
        }
        value
    }

    /// Whether the connection is plain HTTP.
    pub fn is_http(&self) -> bool {
        const METHODS: [&str; 9] = ["GET", "POS", "PUT", "HEA", "DEL", "OPT", "PAT", "CON", "TRA"];
        self.uses.content.set(true);
        self.uses.tell_apart(Opening::Http);
        match self.opening {
            Opening::Http | Opening::Request(_) => true,
            Opening::StartsWith(start) => METHODS.iter().any(|method| start.starts_with(method.as_bytes())),
            _ => false,
        }
    }

    pub fn block<T>(&self, what: &str, place: Place) -> Option<T> {
        let help = "snigate routes by name, ALPN, client, port and first bytes. Write these connections' rules by hand, after `--partial`";
        self.config.source.report.block(place, format!("the import can't carry {what}"), help);
        None
    }

    fn fetch(&self, name: &str, arguments: &[String], place: Place) -> Decision<Sample> {
        let uses = self.uses;
        let argument = |at: usize| arguments.get(at).map_or("", String::as_str);
        let of_hello = |sample| {
            uses.content.set(true);
            uses.hello.set(true);
            if *self.opening == Opening::Tls { sample } else { Sample::Absent }
        };
        let of_request = |sample| {
            uses.request.set(true);
            match (self.is_http(), self.opening) {
                (true, Opening::Request(_)) => sample,
                (true, _) => {
                    self.unknown("a choice by HTTP's Host or path on a port that takes TLS too", place)
                }
                (false, _) => Sample::Absent,
            }
        };
        let sample = match name {
            "req.ssl_sni" | "req_ssl_sni" => of_hello(Sample::Text(Text::name())),
            "req.ssl_alpn" => of_hello(Sample::Text(Text::from_iter([Part::Alpn]))),
            "req.ssl_hello_type" | "req_ssl_hello_type" => of_hello(Sample::Number(1)),
            "req.ssl_ver" | "req_ssl_ver" => of_hello(Sample::Version),
            "hdr" | "req.hdr" | "req.fhdr" if argument(0).eq_ignore_ascii_case("host") => {
                of_request(Sample::Text(Text::name()))
            }
            "path" | "url" => of_request(Sample::Path),
            "req.proto_http" | "req_proto_http" => Sample::Number(self.is_http().into()),
            "req.len" | "req_len" => {
                uses.content.set(true);
                if matches!(self.opening, Opening::Silence(_)) { Sample::Number(0) } else { Sample::Positive }
            }
            "req.payload" | "payload" if let ("0", Ok(length)) = (argument(0), argument(1).parse()) => {
                uses.content.set(true);
                if matches!(self.opening, Opening::Silence(_)) {
                    Sample::Absent
                } else {
                    Sample::Payload(length)
                }
            }
            "src" => Sample::Text(Text::from_iter([Part::Client])),
            "dst_port" => {
                return self.assigned(DESTINATION_PORT, || Sample::Number(self.socket(place).port().into()));
            }
            "dst" => {
                let own = || match self
                    .socket(place)
                    .tcp()
                    .and_then(|it| it.ip())
                    .filter(|ip| !ip.is_unspecified())
                {
                    Some(ip) => Sample::Text(Text::literal(ip.to_string())),
                    None => self.unknown("`dst` where the frontend listens at every address", place),
                };
                return self.assigned(DESTINATION, own);
            }
            // `wait_end` holds a rule back until the delay is over, and is then true.
            "always_true" | "wait_end" => Sample::Number(1),
            "always_false" | "ssl_fc" => Sample::Number(0),
            "ssl_fc_sni" | "ssl_fc_alpn" => {
                let reason = "this fetch is empty where HAProxy doesn't end TLS, so it matches nothing here or in the source";
                self.config.source.report.note(
                    place,
                    reason,
                    "if the hello was meant, write `req.ssl_sni` and import again",
                );
                Sample::Absent
            }
            "str" => Sample::Text(Text::literal(argument(0))),
            "int" | "bool"
                if let Ok(number) = argument(0).replace("true", "1").replace("false", "0").parse() =>
            {
                Sample::Number(number)
            }
            "var" if arguments.len() == 1 && !argument(0).starts_with("proc.") => {
                return self.assigned(argument(0), || Sample::Absent);
            }
            _ => self.unknown(&format!("the fetch `{}` as it is used here", keyword(name)), place),
        };
        if sample != Sample::Text(Text::name()) {
            return Decision::always(sample);
        }
        let nameless = Case {
            condition: Condition::of(Test::Name(NamePattern::NoSni)),
            value: Sample::Absent,
            place: None,
        };
        Decision::new(vec![nameless], sample)
    }

    fn convert(&self, sample: &Sample, name: &str, arguments: &[String], place: Place) -> Decision<Sample> {
        let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
        // snigate reads a Host without its port.
        let drops_port = matches!(
            (name, &arguments[..]),
            ("field" | "word", ["1", ":"])
                | ("host_only", [])
                | ("regsub", [":[0-9]+$" | r":\d+$" | ":.*$" | ":.*", "", ..])
        );
        let method = name.strip_prefix("map").and_then(Method::of_map);
        Decision::always(match (sample, name) {
            (Sample::Absent | Sample::Unknown, _) => sample.clone(),
            (Sample::Text(text), "lower" | "host_only") => Sample::Text(text.to_lower_case()),
            (Sample::Text(text), _) if drops_port && text.is_name() => sample.clone(),
            (Sample::Text(text), _)
                if let (Some(method), [file, default @ ..]) = (method, &arguments[..])
                    && !sample.is_offer() =>
            {
                let value = |text: &str| Sample::Text(Text::literal(text));
                let otherwise = default.first().map_or(Sample::Absent, |default| value(default));
                return read_map(self.config, text, method, file, place).map(|found| match found {
                    Some(Some(text)) => value(text),
                    Some(None) => otherwise.clone(),
                    None => Sample::Unknown,
                });
            }
            _ => self.unknown(&format!("the converter `{}` as it is used here", keyword(name)), place),
        })
    }

    fn unknown(&self, what: &str, place: Place) -> Sample {
        self.block(what, place).unwrap_or(Sample::Unknown)
    }
}
