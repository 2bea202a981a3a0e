//! The differences between two outlines.

use serde::Serialize;

use super::landing::Side;
use super::names::{NameChange, follow_names};
use super::settings::{SettingChange, of_objects, of_rules};
use crate::route::outline::Outline;

#[derive(Serialize)]
pub struct Diff<'a> {
    pub names: Vec<NameChange<'a>>,
    pub settings: Vec<SettingChange>,
}

impl<'a> Diff<'a> {
    pub fn new(before: &'a Outline, after: &'a Outline) -> Self {
        let (names, successions) = follow_names(&Side::new(before), &Side::new(after));
        let mut settings =
            of_objects("ingress", &before.ingresses, &after.ingresses, |ingress| &ingress.name);
        settings.extend(successions.iter().flat_map(|(before, after)| of_rules(before, after)));
        settings.extend(of_objects("backend", &before.backends, &after.backends, |backend| &backend.name));
        settings.extend(of_objects("domain", &before.domains, &after.domains, |domain| &domain.name));
        Self { names, settings }
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.settings.is_empty()
    }

    /// A row for each change: what happens, to what, and how that is before and after.
    pub fn rows(&self) -> impl Iterator<Item = [String; 4]> {
        self.names.iter().map(NameChange::row).chain(self.settings.iter().map(SettingChange::row))
    }
}
