//! Judges a QUIC client by the table. Until its address is confirmed it is only compared with the limits, and counts
//! against none.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::context::{QuicContext, SessionEnd, SessionStep, refuse};
use crate::admission::{Permit, RoutePermit, Transport};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::dataplane::shared::{scope, scopes};
use crate::model::{ListenAddr, ListenProtocol, OnNoMatch};
use crate::protocol::Hello;
use crate::protocol::quic::CloseCode;
use crate::route::{CompiledAction, CompiledIngress, Miss, Routed, Table};
use crate::telemetry::Outcome;

/// The ingress that takes QUIC at this address, with its place in the table.
pub fn ingress_at(table: &Table, server: SocketAddr) -> Option<(usize, &Arc<CompiledIngress>)> {
    let takes = |ingress: &CompiledIngress| {
        ingress.settings.addresses(ListenProtocol::Quic).any(|addr| addr.covers(ListenAddr::One(server)))
    };
    table.ingresses.iter().enumerate().find(|(_, ingress)| takes(ingress))
}

/// Judges a new client by its address alone.
pub fn judge_address(
    ingress: &CompiledIngress,
    client: IpAddr,
    table: &Table,
    cx: &QuicContext<'_>,
) -> SessionStep {
    if cx.shared.quic.is_draining.load(Relaxed) {
        return refuse(Outcome::Drained, "the gateway is stopping");
    }
    // The guards would judge the proxy in place of the client behind it.
    if ingress.settings.proxy_peers.contains(client) {
        let reason = "this peer has to send a PROXY header, which QUIC has no place for";
        return refuse(Outcome::BadProxyHeader, reason);
    }
    Ok(Permit::peek(cx.shared.process(), scope(ingress), scopes(table), client, Transport::Quic, cx.now)?)
}

pub fn route(
    hello: &Hello,
    server: SocketAddr,
    info: &mut ConnectionInfo,
    cx: &QuicContext<'_>,
) -> SessionStep<Routed> {
    info.hello = Hello { name: hello.name.clone(), alpn: hello.alpn.clone().abridged() };
    let routed = find(&cx.shared.table.load(), hello, server, info)?;
    info.note_route(&routed.action);
    RoutePermit::peek(&routed.action.scope, info.client.ip(), Transport::Quic, cx.now)?;
    Ok(routed)
}

/// Takes the permits for a client that has shown its address to be its own.
pub fn admit(
    hello: &Hello,
    server: SocketAddr,
    info: &mut ConnectionInfo,
    cx: &QuicContext<'_>,
) -> SessionStep {
    let table = cx.shared.table.load();
    let process = cx.shared.process();
    let routed = find(&table, hello, server, info)?;
    info.admit(process, &table)?;
    info.acquire_route(&routed.action, process, &table, cx.now)?;
    if process.is_over_limit() {
        // A worker that is woken closes the pending connections that have to make room.
        let _ = cx.shared.wakers[0].wake();
    }
    Ok(())
}

/// Whether a session may go on from another address. Another port at the same IP address is the same client.
pub fn admits_move(client: IpAddr, server: SocketAddr, info: &ConnectionInfo, cx: &QuicContext<'_>) -> bool {
    let table = cx.shared.table.load();
    let is_same = client == info.client.ip();
    let Some((at, ingress)) = ingress_at(&table, server) else { return is_same };
    // By a `client` condition, the new address may belong to another rule than the one that chose the backend.
    let index = &table.indexes[at];
    let choice = index.lookup(&info.hello, Some(client)).ok();
    let rule = choice.filter(|choice| index.lookup(&info.hello, Some(info.client.ip())) == Ok(*choice));
    let rule = rule.map(|choice| table.routed(choice).action);
    let rule = rule.filter(|action| Some(&*action.route.route) == info.route_name());
    // A name may have led to a declared endpoint that admits the old address, and not the new one.
    let is_kept_out = |action: &CompiledAction| {
        let by_name = info.endpoint.as_ref().filter(|endpoint| endpoint.is_by_name && !is_same);
        (action.target.named_pools().zip(by_name))
            .is_some_and(|(names, endpoint)| names.is_guarded(&endpoint.addr, client))
    };
    ingress.settings.guards.admits(client)
        && !ingress.settings.proxy_peers.contains(client)
        && rule.map_or(is_same, |action| action.scope.admits(client) && !is_kept_out(&action))
}

fn find(table: &Table, hello: &Hello, server: SocketAddr, info: &mut ConnectionInfo) -> SessionStep<Routed> {
    let ingress = ingress_at(table, server);
    if let Some((_, ingress)) = ingress {
        scope(ingress).recheck(info.client.ip())?;
    }
    let miss = match ingress.map_or(Err(Miss::Name), |(at, _)| table.route(at, hello, Some(info.client.ip())))
    {
        // The probes that prove an endpoint to demand a certificate speak TCP.
        Ok(routed) if routed.allowlist.is_some() => {
            if info.route_name().is_none() {
                info.note_route(&routed.action);
            }
            return refuse(Outcome::Denied, "mTLS is enforced, which needs TCP");
        }
        Ok(routed) => return Ok(routed),
        Err(miss) => miss,
    };
    let code =
        if miss == Miss::Alpn { CloseCode::NoApplicationProtocol } else { CloseCode::UnrecognizedName };
    let tells_why = info.ingress.settings.on_no_match == OnNoMatch::Alert;
    let code = if tells_why { code } else { CloseCode::ConnectionRefused };
    Err(SessionEnd { ending: Ending::refused(Outcome::NoRoute, miss.reason()), code: Some(code) })
}
