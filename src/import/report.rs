//! What the import did with each directive, for a person and as JSON.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use serde_json::{Value, json};

use crate::model::{Shown, counted};

/// Findings of one kind that the text shows, and places for one finding. The JSON has all.
const SHOWN_FINDINGS: usize = 5;
const SHOWN_PLACES: usize = 5;

/// A directive of the source. Places sort in the order in which they were read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Severity {
    /// It is left behind, and bears on where a connection goes or who may connect.
    Blocking,
    LeftBehind,
    /// It is carried, with a difference that its author should know of.
    Note,
}

struct Directive {
    file: Rc<Path>,
    line: usize,
    /// Its keyword, and only such arguments as can't be secrets. What has no keyword is described in parentheses.
    label: Box<str>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Finding {
    severity: Severity,
    reason: String,
    help: String,
}

#[derive(Default)]
struct Log {
    directives: Vec<Directive>,
    carried: Vec<Place>,
    /// The directives inside blocks that stay in the old proxy.
    staying: Vec<Place>,
    findings: Vec<(Place, Rc<Finding>)>,
    /// A map may give one finding for each of its lines, and again for each listener.
    distinct: HashSet<Rc<Finding>>,
}

/// A directive that is neither carried nor left behind counts as having no bearing on traffic.
#[derive(Default)]
pub struct Report(RefCell<Log>);

/// How much a report held at some moment.
#[derive(Clone, Copy)]
pub struct Mark {
    carried: usize,
    findings: usize,
}

impl Report {
    pub fn add(&self, file: &Rc<Path>, line: usize, label: String) -> Place {
        let directives = &mut self.0.borrow_mut().directives;
        directives.push(Directive { file: file.clone(), line, label: label.into() });
        Place(directives.len() - 1)
    }

    pub fn directive_count(&self) -> usize {
        self.0.borrow().directives.len()
    }

    /// `FILE:LINE`.
    pub fn locate(&self, place: Place) -> String {
        let Directive { file, line, .. } = &self.0.borrow().directives[place.0];
        format!("{}:{line}", Shown(&file.to_string_lossy()))
    }

    /// The directive, and where it is.
    pub fn describe(&self, place: Place) -> String {
        format!("`{}` at {}", self.0.borrow().directives[place.0].label, self.locate(place))
    }

    /// `FILE:LINE`, with the path from the folder of the first file.
    pub fn locate_briefly(&self, place: Place) -> String {
        let directives = &self.0.borrow().directives;
        let Directive { file, line, .. } = &directives[place.0];
        let brief = directives[0].file.parent().and_then(|folder| file.strip_prefix(folder).ok());
        format!("{}:{line}", Shown(&brief.unwrap_or(file).to_string_lossy()))
    }

    pub fn carry(&self, place: Place) {
        self.0.borrow_mut().carried.push(place);
    }

    pub fn carried(&self) -> HashSet<Place> {
        self.0.borrow().carried.iter().copied().collect()
    }

    pub fn note(&self, place: Place, reason: impl Into<String>, help: impl Into<String>) {
        self.find(Severity::Note, place, reason.into(), help.into());
    }

    /// For what changes neither where a connection goes nor who may connect.
    pub fn leave(&self, place: Place, reason: impl Into<String>, help: impl Into<String>) {
        self.find(Severity::LeftBehind, place, reason.into(), help.into());
    }

    /// For what fails the import. The caller has to refuse the connections that it bears on.
    pub fn block(&self, place: Place, reason: impl Into<String>, help: impl Into<String>) {
        self.find(Severity::Blocking, place, reason.into(), help.into());
    }

    pub fn block_unknown(&self, place: Place) {
        let help = "if it has no bearing on where connections go or who may connect, take it out of a copy of the file, and import that";
        self.block(place, "the import doesn't know this directive", help);
    }

    /// Counts the contents of a block as left behind with it.
    pub fn leave_all(&self, places: impl IntoIterator<Item = Place>) {
        self.0.borrow_mut().staying.extend(places);
    }

    pub fn mark(&self) -> Mark {
        let log = self.0.borrow();
        Mark { carried: log.carried.len(), findings: log.findings.len() }
    }

    /// The place and the reason of the first finding since `mark` that fails the import.
    pub fn first_block(&self, mark: Mark) -> Option<(Place, String)> {
        let log = self.0.borrow();
        let found = log.findings[mark.findings..].iter().find(|(_, it)| it.severity == Severity::Blocking);
        found.map(|(place, finding)| (*place, finding.reason.clone()))
    }

    /// Forgets the verdicts since `mark`.
    pub fn rewind(&self, mark: Mark) {
        let mut log = self.0.borrow_mut();
        log.carried.truncate(mark.carried);
        log.findings.truncate(mark.findings);
    }

    pub fn is_whole(&self) -> bool {
        self.first_block(Mark { carried: 0, findings: 0 }).is_none()
    }

    pub fn has_left_behind(&self) -> bool {
        self.0.borrow().findings.iter().any(|(_, finding)| finding.severity != Severity::Note)
    }

    pub fn to_json(&self) -> Value {
        let log = self.0.borrow();
        let entry = |(place, finding): &(Place, Rc<Finding>)| {
            let Directive { file, line, label } = &log.directives[place.0];
            let Finding { severity, reason, help } = &**finding;
            json!({
                "file": file.to_string_lossy(), "line": line, "directive": label,
                "reason": reason, "help": help, "blocking": *severity == Severity::Blocking,
            })
        };
        let (notes, left): (Vec<_>, Vec<_>) =
            log.sorted_findings().into_iter().partition(|(_, finding)| finding.severity == Severity::Note);
        let tally = log.tally();
        let [carried, no_bearing, left_behind] =
            tally.each_ref().map(|keywords| keywords.values().sum::<usize>());
        json!({
            "counts": {"carried": carried, "noBearing": no_bearing, "leftBehind": left_behind},
            "carried": tally[0],
            "noBearing": tally[1],
            "leftBehind": Vec::from_iter(left.iter().map(entry)),
            "notes": Vec::from_iter(notes.iter().map(entry)),
        })
    }

    fn find(&self, severity: Severity, place: Place, reason: String, help: String) {
        let mut log = self.0.borrow_mut();
        let finding = Finding { severity, reason, help };
        let shared = log.distinct.get(&finding).cloned().unwrap_or_else(|| finding.into());
        log.distinct.insert(shared.clone());
        log.findings.push((place, shared));
    }
}

impl Log {
    /// The gravest come first, and each once.
    fn sorted_findings(&self) -> Vec<(Place, Rc<Finding>)> {
        let mut seen = HashSet::default();
        let is_new = |(place, finding): &&(Place, Rc<Finding>)| seen.insert((*place, Rc::as_ptr(finding)));
        let mut all: Vec<_> = self.findings.iter().filter(is_new).cloned().collect();
        all.sort_by_key(|(place, finding)| (finding.severity, *place));
        all
    }

    /// How many directives of each keyword are carried, have no bearing, and are left behind.
    fn tally(&self) -> [BTreeMap<&str, usize>; 3] {
        let [carried, no_bearing, left_behind] = [0, 1, 2];
        let mut verdicts = vec![no_bearing; self.directives.len()];
        self.carried.iter().for_each(|place| verdicts[place.0] = carried);
        let left = self.findings.iter().filter(|(_, finding)| finding.severity != Severity::Note);
        left.map(|(place, _)| place).chain(&self.staying).for_each(|place| verdicts[place.0] = left_behind);
        let mut tally: [BTreeMap<_, _>; 3] = Default::default();
        for (directive, verdict) in self.directives.iter().zip(verdicts) {
            *tally[verdict].entry(directive.keyword()).or_default() += 1;
        }
        tally
    }
}

impl Directive {
    fn keyword(&self) -> &str {
        let described = self.label.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        described.or(self.label.split(' ').next()).unwrap_or_default()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let log = self.0.borrow();
        let headings = ["carried", "no bearing on traffic", "left behind"];
        for (at, (heading, keywords)) in headings.iter().zip(log.tally()).enumerate() {
            write!(f, "{heading}: {}", counted(keywords.values().sum(), "directive"))?;
            if at < 2 && !keywords.is_empty() {
                let listed = keywords.iter().take(40).map(|(keyword, count)| format!("{count} {keyword}"));
                write!(f, " ({})", Vec::from_iter(listed).join(", "))?;
            }
            writeln!(f)?;
        }

        let findings = log.sorted_findings();
        let mut places = HashMap::<_, Vec<_>>::default();
        findings.iter().for_each(|(place, it)| places.entry(Rc::as_ptr(it)).or_default().push(*place));
        let mut shown = HashMap::<_, usize>::default();
        for (_, finding) in &findings {
            let Some(places) = places.remove(&Rc::as_ptr(finding)) else { continue };
            // Findings of one kind differ only in what they quote.
            let kind = String::from_iter(finding.reason.split('`').step_by(2))
                .replace(|c: char| c.is_ascii_digit(), "");
            let count = shown.entry((finding.severity, kind)).or_default();
            *count += 1;
            if *count > SHOWN_FINDINGS {
                continue;
            }
            let heading = match finding.severity {
                Severity::Blocking => "error: left behind",
                Severity::LeftBehind => "left behind",
                Severity::Note => "note",
            };
            writeln!(f, "\n{heading}: {}", finding.reason)?;
            for place in places.iter().take(SHOWN_PLACES) {
                writeln!(f, "  --> {}: {}", self.locate(*place), log.directives[place.0].label)?;
            }
            if let more @ 1.. = places.len().saturating_sub(SHOWN_PLACES) {
                writeln!(f, "  --> and {more} more; --json lists them")?;
            }
            writeln!(f, "   = help: {}", finding.help)?;
        }
        match shown.values().map(|count| count.saturating_sub(SHOWN_FINDINGS)).sum() {
            0 => Ok(()),
            more => writeln!(f, "\nand {}; --json lists them", counted(more, "more finding")),
        }
    }
}

/// A word that stands where a keyword belongs. One that doesn't look like a keyword may be a secret, and isn't shown.
pub fn keyword(word: &str) -> &str {
    let is_one_case = !word.contains(|c: char| c.is_ascii_lowercase()) || word == word.to_ascii_lowercase();
    let is_plain = word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    let digits = word.bytes().filter(u8::is_ascii_digit).count();
    if is_plain && is_one_case && digits <= 2 && (1..=40).contains(&word.len()) {
        word
    } else {
        "(not shown)"
    }
}

/// A directive's keyword, with its first argument if the keyword is among `shown`.
pub fn label(words: &[String], shown: &[&str]) -> String {
    match words {
        [first, second, ..] if shown.contains(&first.as_str()) => format!("{first} {}", address(second)),
        _ => keyword(words.first().map_or("", String::as_str)).to_owned(),
    }
}

/// A word that stands where an address or a name belongs. One like a URL may hold a password, and isn't shown.
pub fn address(word: &str) -> Shown<'_> {
    Shown(if word.contains("://") || word.contains(['@', '=']) { "(not shown)" } else { word })
}
