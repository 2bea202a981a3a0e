//! A pass over a document that builds no tree: it finds positions, and what would be too big to build.

use std::collections::HashMap;
use std::ops::Range;

use crate::manifest::limits::{
    Excess, MAX_ALIASED_BYTES, MAX_ALIASED_NODES, MAX_DEPTH, MAX_MANIFESTS, MAX_NODES, holds_manifests,
};
use crate::sys::yaml::{EventKind, Events, Mark};

/// A shorter document is cheap to parse even in the worst case, which is quadratic in its nesting.
const ALWAYS_CHEAP_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub start: Mark,
    pub end: usize,
}

/// What has been spent so far. One file shares a budget, or many small documents would get past it.
#[derive(Default)]
pub struct NodeBudget {
    /// The nodes of the documents before this one.
    pub nodes: usize,
    aliased_nodes: usize,
    aliased_bytes: usize,
    /// The limit that stopped the reading. The rest of the file is not worth reading either.
    pub excess: Option<Excess>,
}

/// A list or a map whose end hasn't come yet.
struct Open {
    anchor: Option<Vec<u8>>,
    first_node: usize,
    first_byte: usize,
    /// How many manifests it has so far, if it is a list of manifests.
    manifests: Option<usize>,
}

pub fn check_limits(text: &str, budget: &mut NodeBudget) -> Result<(), (Excess, Span)> {
    if text.len() <= ALWAYS_CHEAP_BYTES && !(text.contains('&') && text.contains('*')) {
        return Ok(());
    }
    walk(text, budget, |_| ())
}

/// The span of each node in document order, with aliases expanded as in the tree.
pub fn spans(text: &str) -> Vec<Span> {
    let mut spans = Vec::new();
    // A document over a limit gives the spans before it, which is all there is to point at.
    let _ = walk(text, &mut NodeBudget::default(), |step| match step {
        Step::Node(span) => spans.push(span),
        Step::Repeat(nodes) => spans.extend_from_within(nodes),
    });
    spans
}

enum Step {
    Node(Span),
    Repeat(Range<usize>),
}

fn walk(text: &str, budget: &mut NodeBudget, mut step: impl FnMut(Step)) -> Result<(), (Excess, Span)> {
    // For each anchor its nodes and their bytes, or `None` while it is still open.
    let mut anchors: HashMap<Vec<u8>, Option<(Range<usize>, usize)>> = HashMap::new();
    let mut open: Vec<Open> = Vec::new();
    let mut nodes = 0;
    let mut bytes = 0;
    let mut previous = "";
    for event in Events::new(text) {
        let span = Span { start: event.start, end: event.end };
        if budget.nodes + nodes > MAX_NODES {
            return Err((Excess::Nodes, span));
        }
        let depth = open.len();
        let before =
            std::mem::replace(&mut previous, text.get(span.start.offset..span.end).unwrap_or_default());
        if let Some(Open { manifests: Some(count), .. }) = open.last_mut()
            && !matches!(event.kind, EventKind::Close)
        {
            *count += 1;
            if *count > MAX_MANIFESTS {
                return Err((Excess::Manifests, span));
            }
        }
        match event.kind {
            EventKind::Frame => {}
            EventKind::Scalar => {
                let len = span.end.saturating_sub(span.start.offset);
                anchors.extend(event.anchor.map(|anchor| (anchor, Some((nodes..nodes + 1, len)))));
                step(Step::Node(span));
                nodes += 1;
                bytes += len;
            }
            EventKind::Open { .. } if depth == MAX_DEPTH => return Err((Excess::Depth, span)),
            EventKind::Open { is_list } => {
                anchors.extend(event.anchor.clone().map(|anchor| (anchor, None)));
                let follows_items_key = before.trim_matches(['"', '\'']) == "items";
                let manifests = (is_list && holds_manifests(depth + 1, follows_items_key)).then_some(0);
                open.push(Open { anchor: event.anchor, first_node: nodes, first_byte: bytes, manifests });
                step(Step::Node(span));
                nodes += 1;
            }
            EventKind::Close => {
                // The anchor may have been defined again inside, and the later one counts.
                if let Some(Open { anchor: Some(anchor), first_node, first_byte, .. }) = open.pop() {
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
                budget.aliased_nodes += repeated.len();
                budget.aliased_bytes += len;
                if budget.aliased_nodes > MAX_ALIASED_NODES {
                    return Err((Excess::AliasedNodes, span));
                }
                if budget.aliased_bytes > MAX_ALIASED_BYTES {
                    return Err((Excess::AliasedBytes, span));
                }
                nodes += repeated.len();
                bytes += len;
                step(Step::Repeat(repeated));
            }
        }
    }
    Ok(())
}
