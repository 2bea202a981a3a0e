//! nginx's grammar: words, quotes and blocks, with each `include` replaced by what it names.

use std::iter::Peekable;
use std::path::Path;
use std::rc::Rc;
use std::str::Chars;

use crate::import::files::{Fallible, File};
use crate::import::report::{self, Place};
use crate::import::source::Source;

/// Blocks and includes count alike.
const MAX_DEPTH: usize = 32;

/// The directives whose arguments the report may show.
const SHOWN: [&str; 19] = [
    "allow",
    "deny",
    "geo",
    "hash",
    "include",
    "limit_conn",
    "listen",
    "map",
    "pass",
    "proxy_bind",
    "proxy_download_rate",
    "proxy_next_upstream",
    "proxy_pass",
    "proxy_upload_rate",
    "resolver",
    "server",
    "server_name",
    "set_real_ip_from",
    "upstream",
];

pub struct Directive {
    pub place: Place,
    /// There is at least one.
    pub words: Vec<String>,
    pub block: Vec<Directive>,
    /// For an `include`, why it can't be followed.
    pub missing: Option<String>,
}

impl Directive {
    pub fn name(&self) -> &str {
        &self.words[0]
    }

    pub fn arguments(&self) -> &[String] {
        &self.words[1..]
    }

    /// An argument that isn't there is empty.
    pub fn argument(&self, at: usize) -> &str {
        self.arguments().get(at).map_or("", String::as_str)
    }

    pub fn is_access(&self) -> bool {
        ["allow", "deny"].contains(&self.name())
    }

    /// A server's `return`, unless a `proxy_pass` follows it.
    pub fn answer(&self) -> Option<&Self> {
        let last = self.block.iter().rfind(|it| ["return", "proxy_pass"].contains(&it.name()));
        last.filter(|it| it.name() == "return")
    }

    /// Itself and all within it.
    pub fn flattened(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.block.iter().flat_map(Self::flattened)).collect()
    }

    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.flattened().into_iter().map(|directive| directive.place)
    }
}

pub fn parse(source: &Source) -> Fallible<Vec<Directive>> {
    Parser { source, open_files: Vec::new() }.file(&source.files.main, "", 0)
}

struct Parser<'a> {
    source: &'a Source,
    open_files: Vec<Rc<Path>>,
}

impl Parser<'_> {
    /// `parent` is the name of the block that it stands in.
    fn file(&mut self, file: &File, parent: &str, depth: usize) -> Fallible<Vec<Directive>> {
        self.open_files.push(file.path.clone());
        let mut lexer = Lexer { file, chars: file.text.chars().peekable(), line: 1 };
        let directives = self.block(&mut lexer, parent, None, depth);
        self.open_files.pop();
        directives
    }

    /// `opened` is the line of the `{` that has to be closed.
    fn block(
        &mut self,
        lexer: &mut Lexer<'_>,
        parent: &str,
        opened: Option<usize>,
        depth: usize,
    ) -> Fallible<Vec<Directive>> {
        let file = lexer.file;
        if depth > MAX_DEPTH {
            let message = "blocks and includes are nested deeper than the limit of 32";
            return Err(file.error(lexer.line, message, "look for a file that includes itself"));
        }
        let mut directives = Vec::new();
        loop {
            let (line, words, end) = lexer.statement()?;
            match (end, words.is_empty(), opened) {
                (Some('}'), true, Some(_)) | (None, true, None) => return Ok(directives),
                (None, true, Some(line)) => {
                    return Err(file.error(line, "this block is never closed", "add its `}`"));
                }
                (Some('}') | None, false, _) => {
                    return Err(file.error(
                        line,
                        "this directive doesn't end",
                        "add a `;`, or fill the template in",
                    ));
                }
                (Some(mark), true, _) => {
                    let help = "remove it; if the file is a template, import what it is filled in to";
                    return Err(file.error(line, format!("unexpected `{mark}`"), help));
                }
                _ => {}
            }
            let is_entry =
                matches!(parent, "map" | "geo" | "split_clients" | "types") && words[0] != "include";
            let label = if is_entry { format!("({parent} entry)") } else { report::label(&words, &SHOWN) };
            let place = self.source.directive(file, line, &words, label)?;
            let mut directive = Directive { place, words, block: Vec::new(), missing: None };
            match end {
                Some('{') if directive.name().ends_with("_by_lua_block") => lexer.skip_lua(line)?,
                Some('{') => directive.block = self.block(lexer, directive.name(), Some(line), depth + 1)?,
                _ if directive.name() == "include" && directive.words.len() == 2 => {
                    match self.source.files.matching(directive.argument(0))? {
                        Ok(files) => {
                            self.source.report.carry(place);
                            if files.is_empty()
                                && matches!(parent, "stream" | "server" | "map" | "geo" | "upstream")
                            {
                                let help = "if it does on the proxy's machine, copy those files too, and import again";
                                self.source.report.note(place, "this include matches no file", help);
                            }
                            directives.extend(self.include(&files, (file, line), parent, depth)?);
                            continue;
                        }
                        Err(cause) => directive.missing = Some(cause),
                    }
                }
                _ => {}
            }
            directives.push(directive);
        }
    }

    fn include(
        &mut self,
        files: &[File],
        (from, line): (&File, usize),
        parent: &str,
        depth: usize,
    ) -> Fallible<Vec<Directive>> {
        let mut directives = Vec::new();
        for file in files {
            if self.open_files.contains(&file.path) {
                return Err(from.error(
                    line,
                    "this `include` leads back to a file that includes it",
                    "break the cycle",
                ));
            }
            directives.extend(self.file(file, parent, depth + 1)?);
        }
        Ok(directives)
    }
}

struct Lexer<'a> {
    file: &'a File,
    chars: Peekable<Chars<'a>>,
    line: usize,
}

impl Lexer<'_> {
    /// The next words, the line of the first, and the `;`, `{` or `}` that ends them, unless the file does.
    fn statement(&mut self) -> Fallible<(usize, Vec<String>, Option<char>)> {
        let mut words = Vec::new();
        let mut first_line = None;
        loop {
            match self.chars.peek().copied() {
                Some(' ' | '\t' | '\n') => drop(self.next()),
                Some('#') => self.skip_line(),
                None | Some(';' | '{' | '}') => {
                    return Ok((first_line.unwrap_or(self.line), words, self.next()));
                }
                Some(_) => {
                    first_line.get_or_insert(self.line);
                    words.push(self.word()?);
                }
            }
            if words.len() > 10_000 {
                let message = "this directive has more than the limit of 10,000 words";
                return Err(self.file.error(first_line.unwrap_or(1), message, "look for a missing `;`"));
            }
        }
    }

    /// Within a word, `#`, `}` and quotes are plain characters.
    fn word(&mut self) -> Fallible<String> {
        let line = self.line;
        let quote = self.chars.next_if(|c| matches!(c, '"' | '\''));
        let mut word = String::new();
        loop {
            match (self.chars.peek().copied(), quote) {
                (None, Some(_)) => {
                    return Err(self.file.error(line, "this quote is never closed", "close it"));
                }
                (Some('{'), None) if word.ends_with('$') => {}
                (None | Some(' ' | '\t' | '\n' | ';' | '{'), None) => return Ok(word),
                (c, _) if c == quote => break,
                _ => {}
            }
            match self.next() {
                Some('\\') => match self.next() {
                    Some('t') => word.push('\t'),
                    Some('r') => word.push('\r'),
                    Some('n') => word.push('\n'),
                    Some(c @ ('"' | '\'' | '\\')) => word.push(c),
                    other => word.extend(['\\'].into_iter().chain(other)),
                },
                c => word.extend(c),
            }
        }
        self.next();
        match self.chars.peek() {
            None | Some(' ' | '\t' | '\n' | ';' | '{' | ')') => Ok(word),
            _ => Err(self.file.error(
                self.line,
                "text follows a closing quote",
                "put a space or a `;` after it",
            )),
        }
    }

    /// Passes the rest of a block of Lua, in whose strings and comments braces don't count.
    fn skip_lua(&mut self, opened: usize) -> Fallible<()> {
        let mut depth = 1_usize;
        while depth > 0 {
            match self.next() {
                None => return Err(self.file.error(opened, "this block is never closed", "add its `}`")),
                Some('{') => depth += 1,
                Some('}') => depth -= 1,
                Some(quote @ ('"' | '\'')) => {
                    while let Some(c) = self.next().filter(|c| ![quote, '\n'].contains(c)) {
                        if c == '\\' {
                            self.next();
                        }
                    }
                }
                Some('[') if self.chars.peek() == Some(&'[') => {
                    while self.next().is_some_and(|c| c != ']' || self.chars.peek() != Some(&']')) {}
                }
                Some('-') if self.chars.next_if_eq(&'-').is_some() && self.chars.peek() != Some(&'[') => {
                    self.skip_line()
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn skip_line(&mut self) {
        while self.next().is_some_and(|c| c != '\n') {}
    }

    fn next(&mut self) -> Option<char> {
        self.chars.next().inspect(|c| self.line += usize::from(*c == '\n'))
    }
}
