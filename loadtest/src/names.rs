//! The server names that a proxy routes and that clients ask for.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matching {
    Exact,
    Wildcard,
}

/// A numbered set of routes, each with a name of its own.
#[derive(Clone, Copy, Debug)]
pub struct Routes {
    pub count: usize,
    pub matching: Matching,
}

impl Routes {
    pub fn exact(count: usize) -> Self {
        Self { count, matching: Matching::Exact }
    }

    /// One name for each route, as a client asks for it.
    pub fn hosts(self) -> impl Iterator<Item = String> {
        self.under("www")
    }

    /// What each route matches.
    pub fn patterns(self) -> impl Iterator<Item = String> {
        self.under(match self.matching {
            Matching::Exact => "www",
            Matching::Wildcard => "*",
        })
    }

    // Of one length, so that a large table differs from a small one in size alone.
    fn under(self, label: &'static str) -> impl Iterator<Item = String> {
        (0..self.count).map(move |index| format!("{label}.site{index:06}.load.test"))
    }
}
