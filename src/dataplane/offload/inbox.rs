//! Tells a worker which of its connections have news from the programs.

use std::sync::{Arc, Mutex};

use crate::sys::task::locked;

pub struct FlowInbox {
    /// Places in the worker's slab. One may hold another connection by the time it is read, which one more run doesn't harm.
    places: Mutex<Vec<usize>>,
    wake_worker: Box<dyn Fn() + Send + Sync>,
}

impl FlowInbox {
    pub fn new(wake_worker: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { places: Mutex::default(), wake_worker: Box::new(wake_worker) })
    }

    pub fn take(&self) -> Vec<usize> {
        std::mem::take(&mut locked(&self.places))
    }
}

/// The connection that a flow belongs to.
#[derive(Clone)]
pub struct FlowOwner {
    pub inbox: Arc<FlowInbox>,
    pub place: usize,
}

/// Has these connections run. Each worker is woken once, when all of its share is in its inbox.
pub(super) fn notify(owners: Vec<FlowOwner>) {
    let mut to_wake = Vec::new();
    for FlowOwner { inbox, place } in owners {
        let mut places = locked(&inbox.places);
        places.push(place);
        if places.len() == 1 {
            to_wake.push(inbox.clone());
        }
    }
    to_wake.iter().for_each(|inbox| (inbox.wake_worker)());
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_worker_is_woken_once_for_all_that_it_has_yet_to_take() {
        let (sender, wakeups) = mpsc::channel();
        let inboxes = [0, 1].map(|worker| {
            let sender = sender.clone();
            FlowInbox::new(move || sender.send(worker).unwrap())
        });
        let owner = |worker: usize, place| FlowOwner { inbox: inboxes[worker].clone(), place };
        notify(vec![owner(0, 7), owner(1, 8), owner(0, 9)]);
        assert_eq!(inboxes[0].take(), [7, 9]);
        notify(vec![owner(0, 3), owner(1, 4)]);
        assert_eq!(wakeups.try_iter().collect::<Vec<_>>(), [0, 1, 0]);
        assert_eq!(inboxes.map(|inbox| inbox.take()), [vec![3], vec![8, 4]]);
    }
}
