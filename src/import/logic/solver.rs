//! Sets of clients by number, and the bound on the work of one import.

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;

use foldhash::HashMap;
use ipnet::{IpNet, Ipv4Net};

use crate::model::{ClientSet, Effort, Networks, parse_network};

/// Chained lookups can multiply each other's cases. This many steps take a few seconds, and a map of 100,000 names
/// is well within them.
const MAX_STEPS: usize = 200_000_000;

/// A set of clients. Equal sets have equal numbers, so that many names can share a long list cheaply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Clients(usize);

impl Clients {
    pub const EVERYONE: Self = Self(0);
    pub const NOBODY: Self = Self(1);
}

pub struct Solver {
    sets: RefCell<Vec<Rc<ClientSet>>>,
    numbers: RefCell<HashMap<Rc<ClientSet>, Clients>>,
    differences: RefCell<HashMap<(Clients, Clients), Clients>>,
    steps: Cell<usize>,
    pub effort: Effort,
}

impl Default for Solver {
    fn default() -> Self {
        let sets = vec![Rc::new(ClientSet::everyone()), Rc::default()];
        let numbers = sets.iter().cloned().zip([Clients::EVERYONE, Clients::NOBODY]).collect();
        Self {
            sets: sets.into(),
            numbers: RefCell::new(numbers),
            differences: RefCell::default(),
            steps: Cell::default(),
            effort: Effort::default(),
        }
    }
}

impl Solver {
    /// Counts work, and says whether more may be done. After that, results are meaningless and the import fails.
    pub fn spend(&self, steps: usize) -> bool {
        self.steps.update(|spent| spent.saturating_add(steps));
        !self.is_exhausted()
    }

    pub fn is_exhausted(&self) -> bool {
        self.steps.get() > MAX_STEPS
    }

    pub fn clients(&self, networks: Vec<IpNet>) -> Clients {
        self.number(ClientSet::of(&Networks::new(networks)))
    }

    pub fn set(&self, clients: Clients) -> Rc<ClientSet> {
        self.sets.borrow()[clients.0].clone()
    }

    pub fn contains(&self, clients: Clients, client: IpAddr) -> bool {
        self.set(clients).contains(client)
    }

    pub fn without(&self, own: Clients, other: Clients) -> Clients {
        match other {
            Clients::NOBODY => return own,
            _ if other == own || other == Clients::EVERYONE || self.is_exhausted() => return Clients::NOBODY,
            _ => {}
        }
        if let Some(known) = self.differences.borrow().get(&(own, other)) {
            return *known;
        }
        let left = self.number(self.set(own).without(&self.set(other)));
        self.spend(self.set(own).ranges().len());
        self.differences.borrow_mut().insert((own, other), left);
        left
    }

    pub fn both(&self, own: Clients, other: Clients) -> Clients {
        if own == Clients::EVERYONE { other } else { self.without(own, self.without(own, other)) }
    }

    pub fn either(&self, own: Clients, other: Clients) -> Clients {
        self.others(self.without(self.others(own), other))
    }

    pub fn any_of(&self, sets: &[Clients]) -> Clients {
        match sets.split_at(sets.len() / 2) {
            ([], rest) => rest.first().copied().unwrap_or(Clients::NOBODY),
            (early, late) => self.either(self.any_of(early), self.any_of(late)),
        }
    }

    pub fn others(&self, own: Clients) -> Clients {
        self.without(Clients::EVERYONE, own)
    }

    fn number(&self, set: ClientSet) -> Clients {
        let mut sets = self.sets.borrow_mut();
        *self.numbers.borrow_mut().entry(set.into()).or_insert_with_key(|set| {
            // The cost stands for the memory that the set keeps.
            self.spend(10 * set.ranges().len());
            sets.push(set.clone());
            Clients(sets.len() - 1)
        })
    }
}

/// An address or a network as the proxies take it: host bits are ignored, and a mask may be written out.
pub fn parse_clients(text: &str) -> Option<IpNet> {
    let Some((address, mask)) = text.split_once('/') else { return parse_network(text).ok() };
    let length = match mask.parse::<IpAddr>() {
        Ok(mask) => ipnet::ip_mask_to_prefix(mask).ok()?,
        Err(_) => mask.parse().ok()?,
    };
    parse_network(&IpNet::new(address.parse().ok()?, length).ok()?.trunc().to_string()).ok()
}

/// All of IPv4, if `network` has the addresses as which a proxy may compare those clients with an IPv6 pattern.
pub fn ipv4_within(network: &IpNet) -> Option<IpNet> {
    let mapped = IpAddr::V6(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped());
    (network.contains(&mapped) && network.prefix_len() <= 96).then(|| Ipv4Net::default().into())
}
