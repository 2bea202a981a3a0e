//! Asks the kernel's routing tables about an address, as `ip route get` does.

use std::io;
use std::net::IpAddr;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The sizes of `nlmsghdr`, `rtmsg` and `rtattr`, and the place of `rtm_type` in an answer.
const HEADER: usize = 16;
const ROUTE: usize = 12;
const ATTRIBUTE: usize = 4;
const ROUTE_TYPE: usize = HEADER + 7;

/// Whether a packet to `ip` stays on this machine. A `local` route, or a prefix on the loopback interface, gives the
/// machine addresses that no interface lists.
pub fn is_local(ip: IpAddr) -> io::Result<bool> {
    let (family, address) = match ip {
        IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
    };
    let mut request = Vec::new();
    request.extend(((HEADER + ROUTE + ATTRIBUTE + address.len()) as u32).to_ne_bytes());
    request.extend(libc::RTM_GETROUTE.to_ne_bytes());
    request.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request.resize(HEADER, 0);
    request.extend([family as u8, address.len() as u8 * 8]);
    request.resize(HEADER + ROUTE, 0);
    request.extend(((ATTRIBUTE + address.len()) as u16).to_ne_bytes());
    request.extend(libc::RTA_DST.to_ne_bytes());
    request.extend(address);

    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    rustix::net::send(&socket, &request, SendFlags::empty())?;
    // The kernel has answered by the time that the send returns. It answers with an error where there is no route.
    let mut answer = [0; HEADER + ROUTE];
    rustix::net::recv(&socket, &mut answer, RecvFlags::DONTWAIT)?;
    let is_route = answer[4..6] == libc::RTM_NEWROUTE.to_ne_bytes();
    Ok(is_route && [libc::RTN_LOCAL, libc::RTN_ANYCAST].contains(&answer[ROUTE_TYPE]))
}
