//! Works out the values of nginx's variables, for one way in which a connection opens.

use std::cell::{Cell, RefCell};

use foldhash::HashMap;

use super::geo::read_geo;
use super::map::{Map, variable_at};
use super::stream::{Stream, block_invalid};
use super::syntax::Directive;
use crate::import::logic::{Decision, Found, Key, Part, Pattern, Text};
use crate::import::report::Place;
use crate::model::Shown;

/// How many variables may depend on each other in a chain.
const MAX_DEPTH: usize = 32;

/// `None` stands for a value that can't be told, which has been reported.
pub type Value = Decision<Option<Text>>;

/// What all evaluations for one listener have depended on.
#[derive(Default)]
pub struct Uses {
    pub port: Cell<bool>,
    pub version: Cell<Option<Place>>,
    pub hello: Cell<Option<Place>>,
    pub peer: Cell<bool>,
    pub header: Cell<bool>,
    /// The client's address as a text, in a map.
    pub spelt_address: Cell<bool>,
}

#[derive(Clone, Copy)]
pub struct Connection {
    pub port: u16,
    /// As `$ssl_preread_protocol` gives it. It is empty if no hello has been read.
    pub version: &'static str,
    pub has_proxy_header: bool,
}

pub struct Variables<'a> {
    stream: &'a Stream<'a>,
    connection: Connection,
    uses: &'a Uses,
    known: RefCell<HashMap<String, Value>>,
    depth: Cell<usize>,
}

/// The pattern that has matched, and what it was tried on.
type Matched<'a> = Option<(&'a Pattern, &'a Text)>;

impl<'a> Variables<'a> {
    pub fn new(stream: &'a Stream<'a>, connection: Connection, uses: &'a Uses) -> Self {
        Self { stream, connection, uses, known: RefCell::default(), depth: Cell::default() }
    }

    /// nginx runs `set` before it reads the hello, and keeps each variable that it has worked out for it.
    pub fn set(&mut self, directive: &Directive) {
        let report = &self.stream.source.report;
        let version = std::mem::take(&mut self.connection.version);
        let read_hello = self.uses.hello.take();
        let value = self.expand(directive.argument(1), directive.place);
        if self.uses.hello.replace(read_hello).is_some() {
            let reason = "nginx runs `set` before it reads the hello, so the hello's variables that this uses stay empty";
            report.note(
                directive.place,
                reason,
                "if routing by them was meant, use them in `proxy_pass` and import again",
            );
        }
        self.connection.version = version;
        report.carry(directive.place);
        self.known
            .get_mut()
            .insert(directive.argument(0).trim_start_matches('$').to_ascii_lowercase(), value);
    }

    /// The value of a word with variables in it.
    pub fn expand(&self, word: &str, place: Place) -> Value {
        self.expand_with(word, None, place)
    }

    fn expand_with(&self, word: &str, matched: Matched<'_>, place: Place) -> Value {
        let solver = &self.stream.source.solver;
        let mut pieces = word.split('$');
        let mut value = Value::always(pieces.next().map(Text::literal));
        for (name, literal) in pieces.map(variable_at) {
            let next = match matched.and_then(|(pattern, text)| Some((pattern, text, pattern.group(name)?))) {
                Some((pattern, text, number)) => Value::always(self.group(pattern, text, number, place)),
                None => self.get(&name.to_ascii_lowercase(), place),
            };
            let literal = Text::literal(literal);
            let join = |before: &Option<Text>, own: &Option<Text>| {
                let joined = before.as_ref()?.join(own.as_ref()?).and_then(|it| it.join(&literal));
                joined.or_else(|| {
                    self.block(place, "this value is longer than the limit of 4,096 bytes".to_owned())
                })
            };
            value = value.then(solver, |before| next.map(|own| join(before, own)));
        }
        value
    }

    fn group(&self, pattern: &Pattern, text: &Text, number: usize, place: Place) -> Option<Text> {
        match (text.as_literal(), pattern.to_name_regex()) {
            (Some(text), _) => pattern.captures(text)?.get(number).map(Text::literal),
            (None, Ok(Some(regex))) if text.is_name() && number <= 9 => {
                Some(Text::from_iter([Part::Group(regex, number)]))
            }
            _ => self
                .block(place, "snigate has only the first nine groups of a pattern for the name".to_owned()),
        }
    }

    fn get(&self, name: &str, place: Place) -> Value {
        if let Some(known) = self.known.borrow().get(name) {
            return known.clone();
        }
        let Connection { port, version, has_proxy_header } = self.connection;
        let of_hello = |text: Text| {
            self.uses.hello.set(Some(place));
            if version.is_empty() { Text::default() } else { text }
        };
        let text = match name {
            "ssl_preread_server_name" => of_hello(Text::name()),
            "ssl_preread_alpn_protocols" => of_hello(Text::from_iter([Part::Alpn])),
            "ssl_preread_protocol" => {
                self.uses.version.set(Some(place));
                of_hello(Text::literal(version))
            }
            "server_port" => {
                self.uses.port.set(true);
                Text::literal(port.to_string())
            }
            "remote_addr" => {
                self.uses.peer.set(true);
                Text::from_iter([Part::Client])
            }
            "proxy_protocol_addr" if has_proxy_header => {
                self.uses.header.set(true);
                Text::from_iter([Part::Client])
            }
            // Only a server that ends TLS has these.
            "proxy_protocol_addr" | "ssl_server_name" | "ssl_protocol" | "ssl_alpn_protocol" => {
                Text::default()
            }
            "protocol" => Text::literal("TCP"),
            _ => return self.defined(name, place),
        };
        self.known.borrow_mut().entry(name.to_owned()).or_insert(Value::always(Some(text))).clone()
    }

    /// The value of a variable that the file defines.
    fn defined(&self, name: &str, place: Place) -> Value {
        let value = match self.stream.variables.get(name) {
            None => {
                let reason = format!(
                    "the import can't tell the value of `${}`, which no `map`, `geo` or `set` here defines",
                    Shown(name)
                );
                return Value::always(self.block(place, reason));
            }
            Some(_) if !self.stream.source.solver.spend(100) => return Value::always(None),
            Some(_) if self.depth.get() >= MAX_DEPTH => {
                let reason = "variables depend on each other in a circle, or in a chain of more than 32";
                Value::always(self.block(place, reason.to_owned()))
            }
            Some(directive) => {
                self.stream.source.report.carry(directive.place);
                self.depth.update(|depth| depth + 1);
                let value = if directive.name() == "map" { self.map(directive) } else { self.geo(directive) };
                self.depth.update(|depth| depth - 1);
                value
            }
        };
        // What `set` changes later reaches only a variable that is volatile.
        if !self.stream.variables[name].block.iter().any(|entry| entry.words == ["volatile"]) {
            self.known.borrow_mut().insert(name.to_owned(), value.clone());
        }
        value
    }

    fn map(&self, directive: &Directive) -> Value {
        let source = self.stream.source;
        if directive.words.len() != 3 || !source.solver.spend(10 * directive.block.len()) {
            return Value::always(block_invalid(directive, &source.report));
        }
        let map = Map::read(directive, &source.report);
        let value_for = |text: &Text, found: &Found| match (found, map.default) {
            (Found::At(at), _) => {
                let (key, place) = map.table.key(*at);
                let matched = if let Key::Groups(pattern) = key { Some((&**pattern, text)) } else { None };
                self.expand_with(map.values[*at], matched, *place).placed(*place)
            }
            (Found::Nothing, Some(default)) => {
                self.expand(default.argument(0), default.place).placed(default.place)
            }
            (Found::Nothing, None) => Value::always(Some(Text::default())),
            (Found::Unknown, _) => Value::always(None),
        };
        self.expand(directive.argument(0), directive.place).then(&source.solver, |text| {
            let Some(text) = text else { return Value::always(None) };
            self.uses.spelt_address.update(|uses| uses || text.parts().contains(&Part::Client));
            let found = map.table.look_up(text, &source.solver, &source.report);
            found.then(&source.solver, |found| value_for(text, found))
        })
    }

    fn geo(&self, directive: &Directive) -> Value {
        let address = if directive.words.len() > 2 { directive.argument(0) } else { "$remote_addr" };
        let is_client =
            |text: &Option<Text>| text.as_ref().is_some_and(|text| text.parts() == [Part::Client]);
        if !self.expand(address, directive.place).values().all(is_client) {
            let reason = "this `geo` looks up another address than the client's";
            return Value::always(self.block(directive.place, reason.to_owned()));
        }
        let values = read_geo(directive, self.stream.source);
        values.map_or(Value::always(None), |values| values.map(|value| Some(Text::literal(*value))))
    }

    fn block(&self, place: Place, reason: String) -> Option<Text> {
        let help = "snigate routes by name, ALPN, client and port. Write these connections' rules by hand, after `--partial`";
        self.stream.source.report.block(place, reason, help);
        None
    }
}
