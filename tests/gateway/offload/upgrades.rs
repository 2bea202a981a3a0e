//! An upgrade doesn't wait for the old programs to leave their interfaces, which takes tens of milliseconds for each.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use super::*;
use crate::hand_over::Service;

fn among_many_interfaces(backend: &Backend) -> Service {
    lab::sh(
        "gateway",
        "for n in $(seq 30); do echo link add left$n type veth peer name right$n; done | ip -batch -",
    );
    let options = Gateway::options().relay(RelayPath::Offload).args(&["--control=control"]);
    Service::start(options, site("shop", HOST, backend.address))
}

in_the_lab! {
    fn closes_and_cuts_reach_their_ends_while_the_old_process_is_still_leaving() {
        let backend = Backend::manual();
        let mut service = among_many_interfaces(&backend);
        let gateway = &service.gateway;
        let offloaded = gateway.link(HOST, &backend);
        exchange(&offloaded.0, &offloaded.1);
        let closing = gateway.link(HOST, &backend);
        let early = [&Hello::to(HOST).bytes()[..], b"early"].concat();
        let relayed = (gateway.open(&early), backend.accept());
        relayed.1.expect(&early);
        relayed.0.deliver(b"more", &relayed.1);

        service.main.upgrade();
        gateway.ask(&["wait"]).exits(0);
        drop(closing);
        gateway.wait_for_outcome("closed", 1);
        gateway.ask(&["connections", "--cut", "--control=control", "--route=shop"]).exits(0).prints("cut: 2");
        for end in [offloaded.0, offloaded.1, relayed.0, relayed.1] {
            end.expect_rest("", End::Reset);
        }
        assert!(service.gateway.process.is_running(), "they came only after the old process had left");
    }

    fn no_close_is_lost_to_upgrades_that_follow_each_other_at_once() {
        let backend = Backend::manual();
        let service = among_many_interfaces(&backend);
        let gateway = &service.gateway;
        let hello = Hello::to(HOST).bytes();
        let link = || {
            let client = gateway.open(&hello);
            let server = backend.accept();
            server.expect(&hello);
            server.deliver(b"!", &client);
            (client, server)
        };
        let is_done = AtomicBool::new(false);
        let count = thread::scope(|scope| {
            // While the workers stand still no connection opens, so some are kept to be closed just then.
            let (opened, open) = std::sync::mpsc::sync_channel(200);
            let links = std::iter::repeat_with(link).take_while(|_| !is_done.load(Relaxed));
            scope.spawn(move || links.for_each(|link| opened.send(link).unwrap()));
            let closer = scope.spawn(|| open.into_iter().inspect(|(client, server): &(Peer, Peer)| {
                client.deliver(b"goodbye", server);
                thread::sleep(std::time::Duration::from_millis(1));
            }).count());
            let upgrades = scope.spawn(|| (0..3).for_each(|_| service.main.upgrade())).join();
            is_done.store(true, Relaxed);
            upgrades.unwrap();
            closer.join().unwrap()
        });
        // One more was opened after the last upgrade.
        gateway.wait_for_outcome("closed", count as u64 + 1);
        service.wait_for_open(0);
        gateway.wait_for_metric("snigate_offload_flows", &[], 0);
    }
}
