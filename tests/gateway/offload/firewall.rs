//! A stateful firewall on the gateway's host sees nothing of a switched flow, and that must not matter.

use std::thread;

use serde_json::json;

use super::*;

/// Drops what conntrack doesn't know, and has it pick up no connection in mid-stream.
pub fn raise() {
    for hook in ["input", "output"] {
        nft("gateway", "filter", hook, "ct state invalid drop");
    }
    tune("loose", 0);
}

pub fn tune(name: &str, value: u32) {
    lab::sh("gateway", &format!("echo {value} > /proc/sys/net/netfilter/nf_conntrack_tcp_{name}"));
}

pub fn forget_connections() {
    lab::sh("gateway", "conntrack -F");
}

fn wait_until_none_is_established() {
    wait_until("the firewall to forget", || {
        let known = lab::sh("gateway", "conntrack -L -p tcp --state ESTABLISHED").stdout;
        known.lines().all(|line| line.contains("src=127."))
    });
}

fn site(addresses: (IpAddr, IpAddr)) -> Site {
    let flags = ["--offload=all", "--access-log=log", "--control=control"];
    Site::with(addresses, &flags, |ingress, deployment| yaml![ingress, deployment])
}

#[track_caller]
fn cut(site: &Site) {
    site.gateway
        .ask(&["connections", "--cut", "--control=control", "--route=shop"])
        .exits(0)
        .prints("cut: 1");
}

in_the_lab! {
    /// It sees none of the closing packets, and would keep each connection for days.
    fn it_forgets_a_flow_at_its_end() {
        raise();
        let site = Site::new();
        site.assert_offloaded(&site.link());
        site.gateway.wait_for_outcome("closed", 1);
        wait_until_none_is_established();
    }

    fn every_end_is_noticed_after_the_entries_have_expired() {
        raise();
        tune("timeout_established", 2);
        let cases = [("closed", "client"), ("closed", "backend"), ("reset", "client"), ("reset", "backend")];
        let sites = FAMILIES.map(site);
        let links = sites.each_ref().map(|site| cases.map(|_| site.link()));
        wait_until_none_is_established();
        for (site, links) in sites.iter().zip(links) {
            for (at, ((outcome, by), (client, server))) in cases.into_iter().zip(links).enumerate() {
                exchange(&client, &server);
                let (first, second) = if by == "client" { (client, server) } else { (server, client) };
                if outcome == "reset" { first.reset() } else { drop(first) }
                second.expect_hang_up();
                drop(second);
                let line = &site.gateway.logged("log", at + 1)[at];
                assert_eq!(json!([line["outcome"], line["endedBy"], line["offloaded"]]), json!([outcome, by, true]));
            }
        }
    }

    fn a_cut_reaches_both_ends_of_a_forgotten_flow() {
        raise();
        for addresses in FAMILIES {
            let site = site(addresses);
            let (client, server) = site.link();
            forget_connections();
            exchange(&client, &server);
            while_muted(|| {
                cut(&site);
                client.expect_rest("", End::Reset);
                server.expect_rest("", End::Reset);
            });
        }
    }

    fn an_idle_timeout_reaches_both_ends_of_a_forgotten_flow() {
        raise();
        let backend = Backend::manual();
        let gateway = Gateway::options().relay(RelayPath::Offload).start(yaml![
            Manifest::route("shop", [Rule::host(HOST).to("shop").idle_timeout("2s")]),
            Manifest::deployment("shop", [backend.address]),
        ]);
        let (client, server) = gateway.link(HOST, &backend);
        forget_connections();
        exchange(&client, &server);
        client.expect_rest("", End::Reset);
        server.expect_rest("", End::Reset);
        gateway.wait_for_outcome("idle_timeout", 1);
    }

    /// The streams are far past the window that conntrack knows, and each end has holes in what it has received.
    fn a_cut_reaches_both_ends_in_mid_transfer_with_loss() {
        raise();
        let site = site(FAMILIES[0]);
        let (client, server) = site.link();
        exchange(&client, &server);
        nft("router", "filter", "forward", "meta length > 200 numgen random mod 100 < 20 drop");
        thread::scope(|scope| {
            let senders = [&client, &server].map(|end| scope.spawn(|| end.try_send(flood())));
            for end in [&client, &server] {
                end.receive(64 * KIB);
            }
            cut(&site);
            assert_eq!(senders.map(|sender| sender.join().unwrap()), [false; 2]);
        });
        for machine in ["client", "backend"] {
            assert_eq!(counter(machine, "TcpEstabResets"), 1);
        }
    }

    fn an_end_that_has_missed_its_reset_gets_another_when_it_speaks() {
        raise();
        let site = site(FAMILIES[0]);
        let (client, server) = site.link();
        exchange(&client, &server);
        server.flush();
        forget_connections();
        // One reset has 40 bytes.
        nft("backend", "filter", "input", "tcp flags & rst == rst quota until 50 bytes drop");
        thread::scope(|scope| {
            scope.spawn(|| cut(&site));
            client.expect_rest("", End::Reset);
            server.send("anyone?");
            server.expect_rest("", End::Reset);
        });
    }
}
