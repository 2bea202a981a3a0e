//! A value of the source's variables: text, with gaps for what only a connection can fill.

use crate::model::NameRegex;

/// Longer than any address. Variables that double each other would otherwise fill the memory.
const MAX_LEN: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Literal(String),
    /// The hello's name or the request's Host. It is empty where there is none.
    Name {
        is_lower_case: bool,
    },
    /// What a pattern's group, counted from 1, took of the name.
    Group(NameRegex, usize),
    /// The offered ALPN ids, with commas between them.
    Alpn,
    /// The client's address.
    Client,
}

/// No literal is empty, and no two are neighbours.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Text(Vec<Part>);

impl Text {
    pub fn literal(text: impl Into<String>) -> Self {
        Self::from_iter([Part::Literal(text.into())])
    }

    pub fn name() -> Self {
        Self(vec![Part::Name { is_lower_case: false }])
    }

    pub fn parts(&self) -> &[Part] {
        &self.0
    }

    pub fn as_literal(&self) -> Option<&str> {
        match &self.0[..] {
            [] => Some(""),
            [Part::Literal(text)] => Some(text),
            _ => None,
        }
    }

    pub fn is_name(&self) -> bool {
        matches!(self.0[..], [Part::Name { .. }])
    }

    pub fn has_name(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Name { .. }))
    }

    /// Its value for a hello without a name.
    pub fn nameless(&self) -> Self {
        self.0.iter().filter(|part| !matches!(part, Part::Name { .. })).cloned().collect()
    }

    pub fn to_lower_case(&self) -> Self {
        let lower = |part: &Part| match part {
            Part::Literal(text) => Part::Literal(text.to_ascii_lowercase()),
            Part::Name { .. } => Part::Name { is_lower_case: true },
            other => other.clone(),
        };
        self.0.iter().map(lower).collect()
    }

    /// `None` if the result would be too long.
    pub fn join(&self, other: &Self) -> Option<Self> {
        let all = || self.0.iter().chain(&other.0);
        let length: usize =
            all().map(|part| if let Part::Literal(text) = part { text.len() } else { 64 }).sum();
        (length <= MAX_LEN).then(|| all().cloned().collect())
    }
}

impl FromIterator<Part> for Text {
    fn from_iter<I: IntoIterator<Item = Part>>(parts: I) -> Self {
        let mut all = Vec::new();
        for part in parts {
            match (all.last_mut(), part) {
                (_, Part::Literal(text)) if text.is_empty() => {}
                (Some(Part::Literal(before)), Part::Literal(text)) => before.push_str(&text),
                (_, part) => all.push(part),
            }
        }
        Self(all)
    }
}
