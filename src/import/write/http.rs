//! Plain HTTP. snigate gives it to the rules for TLS, where a source has a listener with rules of its own.

use super::rules::{Action, PlainHttp};
use crate::import::logic::{Decision, Solver};
use crate::import::proxy::{Listener, Opening, Outcome};

/// What the requests for one Host get.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Answer {
    Refuse,
    Redirect,
    Pass(PlainHttp),
}

impl Answer {
    /// Whether snigate redirects any of its requests.
    pub fn redirects(&self) -> bool {
        matches!(self, Self::Redirect) || matches!(self, Self::Pass(http) if !http.paths.is_empty())
    }
}

/// `None` if a Host's paths lead to more than one backend and the redirect.
pub fn answers(listener: &Listener, solver: &Solver) -> Option<Decision<Answer>> {
    let mut by_path =
        listener.way(&Opening::Request(String::new())).map(|outcome| (outcome.clone(), Vec::new()));
    for (opening, way) in &listener.ways {
        let Opening::Request(path) = opening else { continue };
        if !path.is_empty() {
            let with_path = |((rest, paths), outcome): &((Outcome, Vec<_>), Outcome)| {
                (rest.clone(), [&paths[..], &[(path.clone(), outcome.clone())]].concat())
            };
            by_path = by_path.zip(way, solver).map(with_path).without_hidden(solver);
        }
    }
    let answers =
        by_path.map(|(rest, paths)| answer(rest, paths)).simplified(solver, |case| case.value.is_none());
    answers
        .values()
        .all(Option::is_some)
        .then(|| answers.map(|answer| answer.clone().unwrap_or(Answer::Refuse)))
}

fn answer(rest: &Outcome, paths: &[(String, Outcome)]) -> Option<Answer> {
    let (passed, others): (Vec<_>, Vec<_>) =
        paths.iter().partition(|(_, outcome)| outcome.backend().is_some());
    let Some(to) = rest.backend().or(passed.first().and_then(|(_, outcome)| outcome.backend())) else {
        return Some(if *rest == Outcome::Redirect { Answer::Redirect } else { Answer::Refuse });
    };
    let paths: Vec<_> =
        passed.iter().filter(|_| rest.backend().is_none()).map(|(path, _)| path.clone()).collect();
    let is_exception =
        |(path, _): &&(String, _)| paths.is_empty() || paths.iter().any(|it| path.starts_with(it));
    let is_uniform =
        passed.iter().all(|(_, outcome)| outcome.backend() == Some(to)) && !others.iter().any(is_exception);
    is_uniform.then(|| Answer::Pass(PlainHttp { to: to.clone(), paths }))
}

/// One decision for both. `None` if the HTTP needs an ingress of its own.
pub fn merged(tls: &Decision<Action>, http: &Decision<Answer>, solver: &Solver) -> Option<Decision<Action>> {
    let has_redirects = http.values().any(|answer| *answer == Answer::Redirect);
    let pairs =
        tls.zip(&http.edit(|case| case.place = case.place.filter(|_| !case.condition.is_always())), solver);
    let pairs = pairs.simplified(solver, |case| !case.condition.is_writable());
    let fits = |(action, answer): &(Action, Answer)| match (&action.to, answer) {
        (None, Answer::Pass(_)) => false,
        // A rule can't refuse only its plain HTTP. Where the source redirects anyway, one more redirect does no harm.
        (Some(_), Answer::Refuse) => has_redirects,
        _ => true,
    };
    let adds_no_fault = pairs.cases().iter().all(|it| it.condition.is_writable())
        || tls.cases().iter().any(|it| !it.condition.is_writable());
    (adds_no_fault && pairs.values().all(fits)).then(|| {
        pairs.map(|(action, answer)| {
            let http = if let Answer::Pass(http) = answer { Some(http.clone()) } else { None };
            Action { http, ..action.clone() }
        })
    })
}

/// The decision of an ingress for plain HTTP alone. `None` if it redirects a Host that has no backend.
pub fn alone(http: &Decision<Answer>) -> Option<Decision<Action>> {
    let action = |answer: &Answer| match answer {
        Answer::Pass(http) => Action { http: Some(http.clone()), ..Action::to(Some(http.to.clone())) },
        _ => Action::to(None),
    };
    http.values().all(|answer| *answer != Answer::Redirect).then(|| http.map(action))
}
