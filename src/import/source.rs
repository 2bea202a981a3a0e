//! What the readers and the writer share during one import.

use std::cell::RefCell;

use super::files::{Fallible, File, Files};
use super::logic::Solver;
use super::proxy::Socket;
use super::report::{Place, Report};
use crate::model::{ListenAddr, is_invisible};

const MAX_DIRECTIVES: usize = 1_000_000;

pub const MISSING_FILE_HELP: &str =
    "put the file there, or give `--root DIR` for a copy of the proxy's machine, where absolute paths begin";

pub struct Source {
    pub files: Files,
    pub report: Report,
    pub solver: Solver,
    /// Every address that the source listens at, carried or not, with its listener's place.
    pub addresses: RefCell<Vec<(ListenAddr, Place)>>,
}

impl Source {
    pub fn new(files: Files) -> Self {
        Self { files, report: Report::default(), solver: Solver::default(), addresses: RefCell::default() }
    }

    pub fn listens_at(&self, socket: &Socket, listener: Place) {
        self.addresses.borrow_mut().extend(socket.tcp().map(|address| (address, listener)));
    }

    /// Gives a directive its place in the report.
    pub fn directive(&self, file: &File, line: usize, words: &[String], label: String) -> Fallible<Place> {
        if self.report.directive_count() >= MAX_DIRECTIVES {
            let message = "the source has more than the limit of 1,000,000 directives";
            return Err(file.error(line, message, "import it in parts"));
        }
        let first = words.first().map_or("", String::as_str);
        if let Some(c) = first.chars().find(|c| !c.is_ascii() && is_invisible(*c)) {
            let message = format!("this line has the invisible character U+{:04X}", u32::from(c));
            return Err(file.error(line, message, "type a plain space in its place"));
        }
        Ok(self.report.add(&file.path, line, label))
    }
}
