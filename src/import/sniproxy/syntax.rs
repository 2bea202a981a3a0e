//! sniproxy's grammar: a statement ends with its line or a `;`, and may have a block.

use std::iter::Peekable;
use std::str::Chars;

use crate::import::files::{Fallible, File};
use crate::import::report::{self, Place};
use crate::import::source::Source;

/// A listener has a block for its log, and nothing has more.
const MAX_DEPTH: usize = 8;

const SHOWN: [&str; 7] = ["listen", "listener", "table", "fallback", "source", "nameserver", "search"];

pub struct Statement {
    pub place: Place,
    /// There is at least one.
    pub words: Vec<String>,
    pub block: Vec<Statement>,
    /// Whether a `}` follows it on its line.
    pub is_cut_off: bool,
}

impl Statement {
    /// The first of `keywords` that begins with its first word, since sniproxy takes any abbreviation.
    pub fn keyword<'a>(&self, keywords: &[&'a str]) -> &'a str {
        keywords.iter().find(|keyword| keyword.starts_with(&self.words[0])).unwrap_or(&"")
    }

    /// An argument that isn't there is empty.
    pub fn argument(&self, at: usize) -> &str {
        self.words.get(at + 1).map_or("", String::as_str)
    }
}

pub fn parse(source: &Source) -> Fallible<Vec<Statement>> {
    let file = &source.files.main;
    Parser { source, file, chars: file.text.chars().peekable(), line: 1, has_lost_escape: false }
        .block(false, 0)
}

struct Parser<'a> {
    source: &'a Source,
    file: &'a File,
    chars: Peekable<Chars<'a>>,
    line: usize,
    /// Whether the statement has a `\.`.
    has_lost_escape: bool,
}

impl Parser<'_> {
    fn block(&mut self, is_table: bool, depth: usize) -> Fallible<Vec<Statement>> {
        let opened = self.line;
        let mut statements = Vec::new();
        loop {
            let line = self.line;
            let (words, end) = self.statement()?;
            if !words.is_empty() {
                let label = if is_table { "(table entry)".to_owned() } else { report::label(&words, &SHOWN) };
                let place = self.source.directive(self.file, line, &words, label)?;
                if std::mem::take(&mut self.has_lost_escape) && is_table {
                    let reason = r"sniproxy takes a single backslash away, so `\.` matches any character, there and in the manifests";
                    self.source.report.note(place, reason, r"write `\\.` for a dot, and import again");
                }
                let block = match end {
                    Some('{') if depth >= MAX_DEPTH => {
                        return Err(self.file.error(
                            line,
                            "blocks are nested deeper than the limit of 8",
                            "close some",
                        ));
                    }
                    Some('{') if is_table => {
                        let help = "quote a pattern that has braces; if the file is a template, import what it is filled in to";
                        return Err(self.file.error(line, "unexpected `{` in a table", help));
                    }
                    Some('{') => self.block(depth == 0 && "table".starts_with(&words[0]), depth + 1)?,
                    _ => Vec::new(),
                };
                statements.push(Statement { place, words, block, is_cut_off: end == Some('}') });
            } else if end == Some('{') {
                return Err(self.file.error(
                    line,
                    "unexpected `{`",
                    "put it on the line of the block's keyword",
                ));
            }
            match (end, depth) {
                (None, 0) | (Some('}'), 1..) => return Ok(statements),
                (None, _) => {
                    return Err(self.file.error(opened, "this block is never closed", "add its `}`"));
                }
                (Some('}'), 0) => return Err(self.file.error(line, "unexpected `}`", "remove it")),
                _ => {}
            }
        }
    }

    /// The next words, and what ends them, unless the file does.
    fn statement(&mut self) -> Fallible<(Vec<String>, Option<char>)> {
        let mut words = Vec::new();
        loop {
            match self.chars.peek() {
                Some(' ' | '\t') => drop(self.next()),
                Some('#') => while self.chars.next_if(|c| *c != '\n').is_some() {},
                None | Some('\n' | ';' | '{' | '}') => return Ok((words, self.next())),
                Some(_) if words.len() < 100 => words.push(self.word()?),
                Some(_) => {
                    return Err(self.file.error(
                        self.line,
                        "this line has more than the limit of 100 words",
                        "break it",
                    ));
                }
            }
        }
    }

    /// A backslash is always taken away, so a pattern's `\.` matches any character.
    fn word(&mut self) -> Fallible<String> {
        let line = self.line;
        let mut word = String::new();
        let mut is_quoted = false;
        while self.chars.peek().is_some_and(|c| is_quoted || !" \t\n;#{}".contains(*c)) {
            match self.next() {
                Some('\\') => {
                    self.has_lost_escape |= self.chars.peek() == Some(&'.');
                    word.extend(self.next());
                }
                Some('"') => is_quoted = !is_quoted,
                c => word.extend(c),
            }
        }
        if is_quoted {
            Err(self.file.error(line, "this quote is never closed", "close it"))
        } else {
            Ok(word)
        }
    }

    fn next(&mut self) -> Option<char> {
        self.chars.next().inspect(|c| self.line += usize::from(*c == '\n'))
    }
}
