//! HAProxy's grammar: a directive on each line, with a shell's quotes, escapes and variables.

use std::iter::Peekable;
use std::str::Chars;

use foldhash::HashMap;

use crate::import::files::Fallible;
use crate::import::report::{self, Place, keyword};
use crate::import::source::Source;

/// HAProxy's own limit is 64.
const MAX_WORDS: usize = 1000;
const MAX_WORD_BYTES: usize = 64 << 10;

/// The directives whose arguments the report may show.
const SHOWN: [&str; 11] = [
    "backend",
    "balance",
    "bind",
    "default_backend",
    "defaults",
    "frontend",
    "listen",
    "maxconn",
    "mode",
    "source",
    "timeout",
];

/// The directives whose next words are keywords or names too, with the number of those.
const COMPOUND: [(&str, usize); 16] = [
    ("acl", 1),
    ("filter", 1),
    ("http-check", 1),
    ("http-request", 1),
    ("http-response", 1),
    ("no", 2),
    ("option", 1),
    ("redirect", 1),
    ("server", 1),
    ("stats", 1),
    ("stick", 1),
    ("tcp-check", 1),
    ("tcp-request", 2),
    ("tcp-response", 2),
    ("use-server", 1),
    ("use_backend", 1),
];

pub struct Line {
    pub place: Place,
    pub number: usize,
    /// There is at least one.
    pub words: Vec<String>,
    /// An environment variable that it needs, and that has no value.
    pub unset: Option<String>,
    /// One whose default it has taken.
    pub defaulted: Option<String>,
}

impl Line {
    /// A word that isn't there is empty.
    pub fn word(&self, at: usize) -> &str {
        self.words.get(at).map_or("", String::as_str)
    }

    pub fn after(&self, count: usize) -> &[String] {
        self.words.get(count..).unwrap_or_default()
    }

    pub fn starts_with(&self, keywords: &[&str]) -> bool {
        keywords.iter().enumerate().all(|(at, keyword)| self.word(at) == *keyword)
    }
}

/// `environment` gives the variables that the file doesn't set itself.
pub fn parse(source: &Source, environment: &dyn Fn(&str) -> Option<String>) -> Fallible<Vec<Line>> {
    let file = &source.files.main;
    let mut own = HashMap::<String, String>::default();
    let mut lines = Vec::new();
    for (number, text) in (1..).zip(file.text.lines()) {
        let variable = |name: &str| own.get(name).cloned().or_else(|| environment(name));
        let mut lexer = Lexer { variable: &variable, unset: None, defaulted: None };
        let words = lexer.words(text).map_err(|(message, help)| file.error(number, message, help))?;
        let Lexer { unset, defaulted, .. } = lexer;
        if words.is_empty() {
            continue;
        }
        if !source.solver.spend(words.iter().map(String::len).sum()) {
            return Err(file.error(number, "variables make the source larger than the limit", "write fewer"));
        }
        // A value that lacks a variable is no value, and is reported where it is used.
        if let ([keyword, name, value], None) = (&words[..], &unset)
            && (keyword == "setenv" || (keyword == "presetenv" && variable(name).is_none()))
        {
            own.insert(name.clone(), value.clone());
        }
        let place = source.directive(file, number, &words, label(&words))?;
        lines.push(Line { place, number, words, unset, defaulted });
    }
    Ok(lines)
}

fn label(words: &[String]) -> String {
    let Some((_, count)) = COMPOUND.iter().find(|(name, _)| *name == words[0]) else {
        return report::label(words, &SHOWN);
    };
    let next = words[1..].iter().take(*count).map(|word| word.split('(').next().unwrap_or_default());
    let shown = next.take_while(|word| keyword(word) == *word);
    Vec::from_iter([&*words[0]].into_iter().chain(shown)).join(" ")
}

/// A message and its help.
type Mistake = (&'static str, &'static str);

struct Lexer<'a> {
    variable: &'a dyn Fn(&str) -> Option<String>,
    unset: Option<String>,
    defaulted: Option<String>,
}

impl Lexer<'_> {
    fn words(&mut self, line: &str) -> Result<Vec<String>, Mistake> {
        let mut chars = line.chars().peekable();
        let mut words: Vec<String> = Vec::new();
        let mut word: Option<String> = None;
        let mut quote = None;
        while let Some(c) = chars.next() {
            // An address has its variables filled in even without quotes.
            let is_address = matches!(
                (words.first().map(String::as_str), words.len()),
                (Some("bind"), 1) | (Some("server" | "nameserver"), 2)
            );
            match (c, quote) {
                ('#', None) => break,
                (_, None) if c.is_ascii_whitespace() => words.extend(word.take()),
                ('"' | '\'', None) => {
                    quote = Some(c);
                    word.get_or_insert_default();
                }
                _ if quote == Some(c) => quote = None,
                ('\\', None | Some('"')) => {
                    word.get_or_insert_default().push(escaped(&mut chars, quote.is_some())?)
                }
                ('$', None | Some('"')) if quote.is_some() || is_address => {
                    let (value, is_list) = self.variable(&mut chars);
                    let mut pieces = value.split(|c: char| is_list && c.is_ascii_whitespace());
                    word.get_or_insert_default().extend(pieces.next());
                    pieces
                        .filter(|it| !it.is_empty())
                        .for_each(|piece| words.extend(word.replace(piece.to_owned())));
                }
                _ => word.get_or_insert_default().push(c),
            }
            if words.len() > MAX_WORDS || word.as_ref().is_some_and(|word| word.len() > MAX_WORD_BYTES) {
                return Err((
                    "this line has more than the limit of 1,000 words, or a word over 64 KiB",
                    "break it up",
                ));
            }
        }
        words.extend(word);
        if quote.is_some() {
            Err(("this quote is never closed", "close it on the same line"))
        } else {
            Ok(words)
        }
    }

    /// The value of what follows a `$`, and whether it stands for several words.
    fn variable(&mut self, chars: &mut Peekable<Chars<'_>>) -> (String, bool) {
        let written = match chars.next_if_eq(&'{') {
            Some(_) => String::from_iter(chars.by_ref().take_while(|c| *c != '}')),
            None => String::from_iter(std::iter::from_fn(|| {
                chars.next_if(|c| c.is_ascii_alphanumeric() || *c == '_')
            })),
        };
        let (name, default) =
            written.split_once('-').map_or((&*written, None), |(name, it)| (name, Some(it)));
        let (name, is_list) = name.strip_suffix("[*]").map_or((name, false), |name| (name, true));
        let value = match ((self.variable)(name), default) {
            _ if name.is_empty() => "$".to_owned(),
            (Some(value), _) => value,
            (None, Some(default)) => {
                self.defaulted = Some(name.to_owned());
                default.to_owned()
            }
            (None, None) => {
                self.unset = Some(name.to_owned());
                format!("${{{name}}}")
            }
        };
        (value, is_list)
    }
}

/// What a backslash stands for with what follows. Before any other character it stays, as patterns need.
fn escaped(chars: &mut Peekable<Chars<'_>>, is_quoted: bool) -> Result<char, Mistake> {
    if chars.peek().is_none() {
        return Err((
            "this line ends in a backslash, but HAProxy has no continued lines",
            "join it with the next",
        ));
    }
    Ok(match chars.next_if(|c| " \t\\#'\"tnrx".contains(*c) || (*c == '$' && is_quoted)) {
        Some('t') => '\t',
        Some('n') => '\n',
        Some('r') => '\r',
        Some('x') => {
            let byte = u8::from_str_radix(&String::from_iter(chars.take(2)), 16);
            byte.or(Err((r"`\x` isn't followed by two hexadecimal digits", "double the backslash")))?.into()
        }
        Some(c) => c,
        None => '\\',
    })
}

/// A time such as `5s`. A number alone counts milliseconds.
pub fn parse_time(text: &str) -> Option<std::time::Duration> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let micros: u64 = match unit {
        "us" => 1,
        "" | "ms" => 1000,
        "s" => 1_000_000,
        "m" => 60_000_000,
        "h" => 3_600_000_000,
        "d" => 86_400_000_000,
        _ => return None,
    };
    Some(std::time::Duration::from_micros(micros.checked_mul(number.parse().ok()?)?))
}

/// Splits `name(a,b),other` at the commas that stand outside parentheses and quotes, into names with their arguments.
pub fn calls(expression: &str) -> Vec<(String, Vec<String>)> {
    let mut calls = vec![(String::new(), Vec::<String>::new())];
    let mut is_inside = false;
    let mut quote = None;
    for c in expression.chars() {
        let Some((name, arguments)) = calls.last_mut() else { break };
        match (c, is_inside, quote) {
            (',', false, _) => calls.push(Default::default()),
            ('(', false, _) | (',', true, None) => {
                is_inside = true;
                arguments.push(String::new());
            }
            (_, false, _) => name.push(c),
            (')', true, None) => is_inside = false,
            ('"' | '\'', true, None) => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => arguments.last_mut().into_iter().for_each(|argument| argument.push(c)),
        }
    }
    calls
}
