//! What changes from one view to another, as connections would meet it. No I/O.

mod landing;
mod names;
mod reach;
mod settings;
mod summary;
#[cfg(test)]
mod tests;
mod widening;

use serde::Serialize;

use self::landing::IndexedView;
use self::names::{Move, NameChange, follow_names};
use self::settings::{SettingChange, Subject, of_objects, of_rules};
pub use self::summary::Summary;
use super::View;
use crate::model::text::counted;

#[derive(Serialize)]
pub struct Diff<'a> {
    names: Vec<NameChange<'a>>,
    settings: Vec<SettingChange<'a>>,
    #[serde(skip)]
    sides: [IndexedView<'a>; 2],
}

impl<'a> Diff<'a> {
    pub fn new(before: &'a View, after: &'a View) -> Self {
        let views = [before, after];
        let sides = views.map(IndexedView::new);
        let (names, rules) = follow_names(&sides[0], &sides[1]);
        let settings = [
            of_objects(
                views.map(|view| &view.ingresses),
                |each| &each.name,
                |name| Subject::Ingress { name },
            ),
            rules.into_iter().flat_map(of_rules).collect(),
            of_objects(views.map(|view| &view.backends), |each| &each.name, |name| Subject::Backend { name }),
            of_objects(views.map(|view| &view.domains), |each| &each.name, |name| Subject::Domain { name }),
        ];
        Self { names, settings: settings.into_iter().flatten().collect(), sides }
    }

    /// Marks each change that lets in a client who was kept out. Both views must be whole, since any route may
    /// share an endpoint with a changed one.
    pub fn with_widenings(mut self) -> Self {
        widening::mark(&self.sides, &mut self.names, &mut self.settings);
        self
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.settings.is_empty()
    }

    /// A row for each change: what happens, to what, and how that is before and after. Its widening comes with it.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = ([String; 4], Option<&str>)> {
        (0..self.names.len() + self.settings.len()).map(|at| match at.checked_sub(self.names.len()) {
            None => (self.names[at].row(), self.names[at].widening.as_deref()),
            Some(at) => (self.settings[at].row(), self.settings[at].widening.as_deref()),
        })
    }

    pub fn widening_count(&self) -> usize {
        let names = self.names.iter().map(|change| &change.widening);
        names.chain(self.settings.iter().map(|change| &change.widening)).flatten().count()
    }

    /// How many changes there are of each sort.
    pub fn tally(&self) -> String {
        let names = |change| self.names.iter().filter(|name| name.change == change).count();
        let counts = [
            (names(Move::Appears), "name", "added"),
            (names(Move::Vanishes), "name", "removed"),
            (names(Move::Moves), "name", "moved"),
            (self.settings.len(), "setting", "changed"),
        ];
        let some = counts.into_iter().filter(|(count, ..)| *count > 0);
        some.map(|(count, noun, verb)| format!("{} {verb}", counted(count, noun)))
            .collect::<Vec<_>>()
            .join(", ")
    }
}
