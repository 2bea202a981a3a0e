//! The ports that Gateways and Ingresses share.

use std::collections::BTreeMap;

use super::fault::StatusFault;
use crate::model::address::ListenAddr;
use crate::model::{Declared, Ingress, Kind, ObjectId, OnNoMatch};
use crate::net::BindError;
use crate::source::ClusterSettings;

pub struct SharedPorts<'a> {
    pub settings: &'a ClusterSettings,
    can_listen: &'a dyn Fn(ListenAddr) -> Result<(), BindError>,
    ingresses: BTreeMap<u16, Result<usize, StatusFault>>,
}

impl<'a> SharedPorts<'a> {
    pub fn new(
        settings: &'a ClusterSettings,
        can_listen: &'a dyn Fn(ListenAddr) -> Result<(), BindError>,
    ) -> Self {
        Self { settings, can_listen, ingresses: BTreeMap::new() }
    }

    /// The place in the model of the port's ingress, which is made by the first call.
    pub fn ingress(&mut self, port: u16, model: &mut Declared) -> Result<usize, StatusFault> {
        if let Some(known) = self.ingresses.get(&port) {
            return known.clone();
        }
        let free =
            self.free(ListenAddr::Every(port), model).and_then(|addr| match self.settings.challenges {
                Some(challenges) if challenges.overlaps(addr) => {
                    Err(format!("the gateway answers ACME challenges on {challenges}"))
                }
                _ => Ok(addr),
            });
        let opened = free.map(|addr| {
            let ingress =
                Ingress::public(ObjectId::unscoped(Kind::GatewayPort, &format!("port-{port}")), vec![addr]);
            model.ingresses.push(Ingress { on_no_match: OnNoMatch::Close, ..ingress });
            model.ingresses.len() - 1
        });
        self.ingresses.entry(port).or_insert(opened.map_err(|why| ("PortUnavailable", why))).clone()
    }

    pub fn opened(&self, port: u16) -> Option<usize> {
        self.ingresses.get(&port)?.clone().ok()
    }

    /// The address as it would be bound, or why it can't be.
    pub fn free(&self, addr: ListenAddr, model: &Declared) -> Result<ListenAddr, String> {
        let addr = match (addr, self.settings.bind) {
            (ListenAddr::Every(port), Some(ip)) => ListenAddr::One((ip, port).into()),
            _ => addr,
        };
        match model.ingresses.iter().find(|ingress| ingress.tcp_addresses().any(|taken| taken.overlaps(addr)))
        {
            Some(other) if other.id.kind() == Kind::GatewayPort => {
                Err(format!("{} has {addr} already", other.id))
            }
            Some(_) => Err(format!("an ingress from the gateway's files listens on {addr}")),
            None => (self.can_listen)(addr).map(|()| addr).map_err(|error| error.to_string()),
        }
    }
}
