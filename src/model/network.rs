//! A network, as people type it.

use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error("write an IP address or a CIDR, as in 192.0.2.7, 10.0.0.0/8 or 2001:db8::/32")]
    Invalid,
    #[error("it means all of {}; write that, or {} for the one address", .0.trunc(), .0.addr())]
    HostBits(IpNet),
}

pub fn parse_network(text: &str) -> Result<IpNet, NetworkError> {
    let text = text.trim();
    let network = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let network = network.map_err(|_| NetworkError::Invalid)?;
    if network != network.trunc() {
        return Err(NetworkError::HostBits(network));
    }
    // Peers are unmapped before they are judged, so a mapped network has to be too.
    match (network.addr().to_canonical(), network.prefix_len().checked_sub(96)) {
        (ip @ IpAddr::V4(_), Some(prefix)) => IpNet::new(ip, prefix).map_err(|_| NetworkError::Invalid),
        _ => Ok(network),
    }
}
