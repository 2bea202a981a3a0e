//! A pass over a document that builds no tree: it finds positions, and what would be too big to build.

use std::collections::HashMap;
use std::ops::Range;

use super::MAX_DEPTH;
use crate::sys::yaml::{EventKind, Events, Mark};

const MAX_ALIASED_NODES: usize = 1_000_000;
/// Few nodes can still be long ones.
const MAX_ALIASED_BYTES: usize = 64 << 20;
/// A shorter document is cheap to parse even in the worst case, which is quadratic in its nesting.
const ALWAYS_CHEAP_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub start: Mark,
    pub end: usize,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Excess {
    #[error("nesting is deeper than the limit of {MAX_DEPTH}")]
    Depth,
    #[error("aliases add more than the limit of 1,000,000 nodes")]
    AliasedNodes,
    #[error("aliases add more than the limit of 64 MiB of text")]
    AliasedBytes,
}

/// What aliases have added so far. One file shares a budget, or many small documents would get past it.
#[derive(Default)]
pub struct AliasBudget {
    nodes: usize,
    bytes: usize,
}

pub fn check_limits(text: &str, budget: &mut AliasBudget) -> Result<(), (Excess, Span)> {
    if text.len() <= ALWAYS_CHEAP_BYTES && !(text.contains('&') && text.contains('*')) {
        return Ok(());
    }
    walk(text, budget, |_| ())
}

/// The span of each node in document order, with aliases expanded as in the tree.
pub fn spans(text: &str) -> Vec<Span> {
    let mut spans = Vec::new();
    // A document over a limit gives the spans before it, which is all there is to point at.
    let _ = walk(text, &mut AliasBudget::default(), |step| match step {
        Step::Node(span) => spans.push(span),
        Step::Repeat(nodes) => spans.extend_from_within(nodes),
    });
    spans
}

enum Step {
    Node(Span),
    Repeat(Range<usize>),
}

fn walk(text: &str, budget: &mut AliasBudget, mut step: impl FnMut(Step)) -> Result<(), (Excess, Span)> {
    // For each anchor its nodes and their bytes, or `None` while it is still open.
    let mut anchors: HashMap<Vec<u8>, Option<(Range<usize>, usize)>> = HashMap::new();
    let mut open = Vec::new();
    let (mut nodes, mut bytes) = (0, 0);
    for event in Events::new(text) {
        let span = Span { start: event.start, end: event.end };
        match event.kind {
            EventKind::Frame => {}
            EventKind::Scalar => {
                let len = span.end.saturating_sub(span.start.offset);
                anchors.extend(event.anchor.map(|anchor| (anchor, Some((nodes..nodes + 1, len)))));
                step(Step::Node(span));
                (nodes, bytes) = (nodes + 1, bytes + len);
            }
            EventKind::Open if open.len() == MAX_DEPTH => return Err((Excess::Depth, span)),
            EventKind::Open => {
                anchors.extend(event.anchor.clone().map(|anchor| (anchor, None)));
                open.push((event.anchor, nodes, bytes));
                step(Step::Node(span));
                nodes += 1;
            }
            EventKind::Close => {
                // The anchor may have been defined again inside, and the later one counts.
                if let Some((Some(anchor), first_node, first_byte)) = open.pop() {
                    anchors.entry(anchor).or_default().get_or_insert((first_node..nodes, bytes - first_byte));
                }
            }
            EventKind::Alias => {
                let (repeated, len) = match event.anchor.and_then(|anchor| anchors.get(&anchor)) {
                    Some(Some(anchored)) => anchored.clone(),
                    // An alias inside its own anchor nests for ever.
                    Some(None) => return Err((Excess::Depth, span)),
                    // serde_yaml stops here too, and says why.
                    None => return Ok(()),
                };
                budget.nodes += repeated.len();
                budget.bytes += len;
                if budget.nodes > MAX_ALIASED_NODES {
                    return Err((Excess::AliasedNodes, span));
                }
                if budget.bytes > MAX_ALIASED_BYTES {
                    return Err((Excess::AliasedBytes, span));
                }
                (nodes, bytes) = (nodes + repeated.len(), bytes + len);
                step(Step::Repeat(repeated));
            }
        }
    }
    Ok(())
}
