//! Picks out open connections, to list or to cut them.

use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use super::connection_info::ConnectionInfo;
use crate::model::address::{AddressError, Host, HostPort};
use crate::model::hostname::NamePattern;

/// A connection must meet every condition that is set.
#[derive(Clone, Default)]
pub struct Filter {
    pub client: Option<IpNet>,
    /// Its full name.
    pub route: Option<String>,
    pub sni: Option<NamePattern>,
    pub endpoint: Option<EndpointFilter>,
}

/// Without a port, any port of that address.
#[derive(Clone, Copy)]
pub struct EndpointFilter(IpAddr, Option<u16>);

impl FromStr for EndpointFilter {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        match text.parse()? {
            HostPort { host: Host::Ip(ip), port } => Ok(Self(ip, port)),
            _ => Err(AddressError::Ip(text.to_owned())),
        }
    }
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.client.is_none() && self.route.is_none() && self.sni.is_none() && self.endpoint.is_none()
    }

    pub(super) fn matches(&self, info: &ConnectionInfo) -> bool {
        let is_at = |EndpointFilter(ip, port)| {
            let addr = info.endpoint.as_ref().map(|endpoint| endpoint.addr);
            addr.is_some_and(|addr| addr.ip() == ip && port.is_none_or(|port| port == addr.port()))
        };
        self.client.is_none_or(|network| network.contains(&info.client.ip()))
            && self.route.as_deref().is_none_or(|route| info.route_name() == Some(route))
            && self.sni.as_ref().is_none_or(|pattern| pattern.matches(info.hello.name.as_ref()))
            && self.endpoint.is_none_or(is_at)
    }
}
