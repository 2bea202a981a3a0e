//! The sections of a file, each with the `defaults` that it inherits, and the lists that it names.

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;

use super::syntax::Line;
use crate::import::files::Fallible;
use crate::import::report::Place;
use crate::import::source::{MISSING_FILE_HELP, Source};

const KINDS: &str = "acme backend cache crt-store defaults fcgi-app frontend global healthcheck http-errors listen \
    log-forward log-profile mailers peers program resolvers ring traces userlist";

pub struct Section<'a> {
    pub head: &'a Line,
    pub own: &'a [Line],
    /// The inherited lines, and then its own.
    pub lines: Vec<&'a Line>,
    /// The same, sorted by their first words.
    by_keyword: Vec<&'a Line>,
}

impl<'a> Section<'a> {
    fn new(head: &'a Line, own: &'a [Line], inherited: &[&'a Line]) -> Self {
        let lines: Vec<_> = inherited.iter().copied().chain(own).collect();
        let mut by_keyword = lines.clone();
        by_keyword.sort_by_key(|line| line.word(0));
        Self { head, own, lines, by_keyword }
    }

    pub fn kind(&self) -> &'a str {
        self.head.word(0)
    }

    pub fn name(&self) -> &'a str {
        self.head.word(1)
    }

    /// Whether one of its lines stands in a `defaults`.
    pub fn inherits(&self, place: Place) -> bool {
        place < self.head.place
    }

    pub fn places(&self) -> impl Iterator<Item = Place> {
        [self.head].into_iter().chain(self.own).map(|line| line.place)
    }

    pub fn all(&self, keywords: &[&str]) -> impl DoubleEndedIterator<Item = &'a Line> {
        let from = &self.by_keyword[self.by_keyword.partition_point(|line| line.word(0) < keywords[0])..];
        let alike = &from[..from.partition_point(|line| line.word(0) == keywords[0])];
        alike.iter().copied().filter(move |line| line.starts_with(keywords))
    }

    pub fn last(&self, keywords: &[&str]) -> Option<&'a Line> {
        self.all(keywords).next_back()
    }

    /// The line that turns an option on, unless a later one turns it off.
    pub fn option(&self, name: &str) -> Option<&'a Line> {
        self.switch(&["option", name], &["no", "option", name])
    }

    pub fn is_http(&self) -> bool {
        self.last(&["mode"]).is_some_and(|mode| mode.word(1) == "http")
    }

    pub fn is_disabled(&self) -> bool {
        self.switch(&["disabled"], &["enabled"]).is_some()
    }

    fn switch(&self, on: &[&str], off: &[&str]) -> Option<&'a Line> {
        self.last(on).filter(|on| self.last(off).is_none_or(|off| off.place < on.place))
    }
}

/// A line of a file for `-f`, or of a map.
pub struct ListEntry {
    pub place: Place,
    pub text: String,
}

/// The error says why the file can't be had.
type List = Result<Rc<[ListEntry]>, String>;

pub struct Config<'a> {
    pub source: &'a Source,
    pub sections: Vec<Section<'a>>,
    pub chroot: Option<&'a Line>,
    /// By kind and name. A `listen` counts as a `backend`.
    named: HashMap<(&'a str, &'a str), usize>,
    lists: RefCell<HashMap<String, List>>,
}

impl<'a> Config<'a> {
    pub fn new(lines: &'a [Line], source: &'a Source) -> Fallible<Self> {
        let is_head = |line: &Line| KINDS.split_whitespace().any(|kind| kind == line.word(0));
        let error = |line: &Line, message: &str, help| source.files.main.error(line.number, message, help);
        let mut config = Self {
            source,
            sections: Vec::new(),
            chroot: None,
            named: HashMap::default(),
            lists: RefCell::default(),
        };
        let mut defaults = None;
        for lines in lines.chunk_by(|_, next| !is_head(next)) {
            let (head, own) = (&lines[0], &lines[1..]);
            if !is_head(head) {
                let help = "begin it with `frontend NAME`, `backend NAME` or `listen NAME`; if the file is a template, import what it is filled in to";
                return Err(error(head, "this line stands before any section", help));
            }
            let kind = if head.word(0) == "listen" { "backend" } else { head.word(0) };
            let parent =
                match head.words.iter().skip(1).skip_while(|word| *word != "from").nth(1) {
                    Some(name) => {
                        let found = config.named.get(&("defaults", name)).copied();
                        Some(found.ok_or_else(|| {
                            error(head, "no `defaults` of this name stands above", "add it")
                        })?)
                    }
                    None => defaults.filter(|_| ["frontend", "backend"].contains(&kind)),
                };
            let inherited = parent.map_or(&[][..], |at| &config.sections[at].lines);
            if !source.solver.spend(10 * inherited.len()) {
                return Err(error(
                    head,
                    "the sections inherit more lines than the limit",
                    "shorten `defaults`",
                ));
            }
            let section = Section::new(head, own, inherited);
            let earlier = config.named.insert((kind, head.word(1)), config.sections.len());
            if kind == "backend" && earlier.is_some() {
                return Err(error(head, "another backend has this name", "rename or remove one of them"));
            }
            if kind == "defaults" {
                defaults = Some(config.sections.len());
            }
            config.chroot = config.chroot.or(section.last(&["chroot"]));
            config.sections.push(section);
        }
        Ok(config)
    }

    pub fn section(&self, kind: &str, name: &str) -> Option<&Section<'a>> {
        let named: &HashMap<(&str, &str), usize> = &self.named;
        named.get(&(kind, name)).map(|at| &self.sections[*at])
    }

    pub fn of_kinds(&self, kinds: &[&str]) -> impl Iterator<Item = &Section<'a>> {
        self.sections.iter().filter(move |section| kinds.contains(&section.kind()))
    }

    /// The entries of a file that the line at `place` names. `None` if it is missing, which has then been reported.
    pub fn list(&self, name: &str, place: Place) -> Option<Rc<[ListEntry]>> {
        let mut lists = self.lists.borrow_mut();
        let read = || self.read_list(name).unwrap_or_else(|error| Err(error.one_line()));
        match lists.entry(name.to_owned()).or_insert_with(read) {
            Ok(entries) => {
                self.source.solver.spend(10 * entries.len()).then_some(())?;
                entries.iter().for_each(|entry| self.source.report.carry(entry.place));
                Some(entries.clone())
            }
            Err(cause) => {
                self.source.report.block(place, format!("this list is missing: {cause}"), MISSING_FILE_HELP);
                None
            }
        }
    }

    fn read_list(&self, name: &str) -> Fallible<List> {
        if name.starts_with("virt@") {
            return Ok(Err("it is filled while HAProxy runs".to_owned()));
        }
        let file =
            match self.source.files.named(name.trim_start_matches("opt@").trim_start_matches("file@"))? {
                Ok(file) => file,
                Err(cause) => return Ok(Err(cause)),
            };
        let lines = (1..).zip(file.text.lines().map(str::trim));
        let entry = |(number, text): (usize, &str)| {
            let text = [text.to_owned()];
            let place = self.source.directive(&file, number, &text, "(list entry)".to_owned())?;
            let [text] = text;
            Ok(ListEntry { place, text })
        };
        lines
            .filter(|(_, text)| !text.is_empty() && !text.starts_with('#'))
            .map(entry)
            .collect::<Fallible<_>>()
            .map(Ok)
    }
}
