//! A source may listen at one address and at the wildcard around it, and the kernel then prefers the one.
//! snigate can't have both, and the wildcard alone would take the other's connections past its guards.

use foldhash::HashMap;

use crate::import::proxy::{Listener, Socket};
use crate::import::source::Source;

/// Takes from each listener the sockets that would get another's connections, whether or not that other is carried.
pub fn drop_overlaps(listeners: &mut Vec<Listener>, source: &Source) {
    let mut holders = HashMap::<_, Vec<_>>::default();
    for (at, listener) in listeners.iter().enumerate() {
        listener
            .sockets
            .iter()
            .filter_map(Socket::tcp)
            .for_each(|address| holders.entry(address).or_default().push(at));
    }
    for (address, owner) in source.addresses.take() {
        let is_own = |at: &usize| {
            listeners[*at].place == owner && holders.get(&address).is_some_and(|all| all.contains(at))
        };
        let others = address
            .with_wider()
            .flat_map(|wider| holders.get(&wider).into_iter().flatten().map(move |at| (wider, *at)));
        let others: Vec<_> =
            others.take_while(|_| source.solver.spend(10)).filter(|(_, at)| !is_own(at)).collect();
        for (wider, at) in others {
            let reason = format!(
                "`{wider}` would also take the connections to `{address}`, which {} has in the source",
                source.report.locate(owner)
            );
            let help = "give each of the two its own IP addresses, and import again";
            source.report.block(listeners[at].place, reason, help);
            listeners[at].sockets.retain(|socket| socket.tcp() != Some(wider));
        }
    }
    listeners.retain(|listener| !listener.sockets.is_empty());
}
