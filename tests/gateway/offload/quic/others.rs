//! Chromium, Caddy and ngtcp2, through the kernel.

use super::*;
use crate::quic::others::Site;

/// Checks that the kernel forwards most of the bytes of `action`, which has to make one session.
#[track_caller]
fn assert_mostly_offloaded(site: &Site, action: impl FnOnce()) {
    forget_rules("gateway");
    nft("gateway", "filter", "input", "meta l4proto udp counter");
    let offloaded = || site.gateway.metric("snigate_quic_offload_total", &[("result", "offloaded")]);
    let total = || bytes(&site.gateway).iter().sum::<u64>();
    let sessions_before = offloaded();
    let bytes_before = total();
    action();
    let rules = lab::sh("gateway", "nft list ruleset").stdout;
    let relayed: u64 =
        rules.split_whitespace().skip_while(|word| *word != "bytes").nth(1).unwrap().parse().unwrap();
    let counted = total() - bytes_before;
    assert!(counted > 300 * KIB as u64 && relayed < counted / 2, "{relayed} of {counted} bytes were relayed");
    assert_eq!(offloaded(), sessions_before + 1);
}

#[test]
#[ignore = "needs root, nft, ngtcp2-client and ngtcp2-server"]
fn ngtcp2_passes_a_retry_a_rebinding_a_key_update_and_loss() {
    if !lab::enter() {
        return;
    }
    let site = Site::ngtcp2(wire::ingress(), &["-V"]);
    assert_mostly_offloaded(&site, || _ = site.download(&["--delay-stream=50ms"]).says("type=Retry"));
    let moving = ["-q", "--change-local-addr=100ms", "--nat-rebinding", "--delay-stream=400ms"];
    assert_mostly_offloaded(&site, || _ = site.download(&moving));
    assert_eq!(site.gateway.metric("snigate_quic_rebindings_total", &[]), 1);
    let lossy = ["-q", "--key-update=20ms", "--delay-stream=50ms", "--rx-loss=0.03"];
    assert_mostly_offloaded(&site, || _ = site.download(&lossy));
}

#[test]
#[ignore = "needs root, nft, Chromium, Caddy and ngtcp2-client"]
fn caddy_serves_chromium_and_ngtcp2() {
    if !lab::enter() {
        return;
    }
    let site = Site::caddy();
    assert_mostly_offloaded(&site, || _ = site.download(&["-q", "--delay-stream=50ms"]));
    site.folder.write("www/long.html", "<p>filler</p>".repeat(80_000) + "<p>the end</p>");
    assert_mostly_offloaded(&site, || _ = site.browse("/long.html").prints("<p>the end</p>"));
}
