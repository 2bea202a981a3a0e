//! What an operator relies on holds for a connection that the process never sees a byte of.

use std::thread;

use serde_json::json;

use super::*;
use crate::hand_over::Service;

in_the_lab! {
    fn it_is_listed_counted_cut_and_logged() {
        let site = Site::with(FAMILIES[0], &["--offload=all", "--access-log=log", "--control=control"], |ingress, deployment| yaml![ingress, deployment]);
        let (client, server) = site.link();
        client.deliver(&noise(3 * MIB), &server);
        server.deliver(&noise(MIB), &client);
        let expected = json!([true, Hello::to(HOST).bytes().len() + 3 * MIB, "server hello".len() + MIB]);
        let shown = |record: &serde_json::Value| json!([record["offloaded"], record["bytesIn"], record["bytesOut"]]);
        assert_eq!(shown(&site.gateway.json("/connections")["connections"][0]), expected);

        while_muted(|| {
            site.gateway.ask(&["connections", "--cut", "--control=control", "--route=shop"]).exits(0).prints("cut: 1");
            client.expect_rest("", End::Reset);
            server.expect_rest("", End::Reset);
        });
        let line = &site.gateway.logged("log", 1)[0];
        assert_eq!((shown(line), &line["outcome"]), (expected, &json!("cut")));
    }

    fn the_log_says_which_end_closed_or_reset() {
        let site = Site::with(FAMILIES[0], &["--offload=all", "--access-log=log"], |ingress, deployment| yaml![ingress, deployment]);
        let cases = [("closed", "client"), ("closed", "backend"), ("reset", "client"), ("reset", "backend")];
        for (count, (outcome, by)) in (1..).zip(cases) {
            let (client, server) = site.link();
            let (first, second) = if by == "client" { (client, server) } else { (server, client) };
            if outcome == "reset" { first.reset() } else { drop(first) }
            second.expect_hang_up();
            drop(second);
            let line = &site.gateway.logged("log", count)[count - 1];
            assert_eq!(json!([line["outcome"], line["endedBy"], line["offloaded"]]), json!([outcome, by, true]));
        }
        site.gateway.wait_for_metric("snigate_offload_flows", &[], 0);
    }

    fn it_holds_its_place_in_limits_and_at_its_endpoint() {
        let [first, second] = ["first", "second"].map(Backend::named);
        let gateway = Gateway::options().relay(RelayPath::Offload).start(yaml![
            Manifest::route("shop", [Rule::host(HOST).to("shop").action("maxConnections", 2)]),
            Manifest::deployment("shop", [first.address, second.address]).spec("balance", "leastConnections"),
        ]);
        let hello = Hello::to(HOST).bytes();
        let held = gateway.open(&hello);
        let busy = held.greeting().unwrap();
        for ended in 1..=4 {
            assert!(![&*busy, "nobody"].contains(&&*gateway.who_serves(HOST)));
            gateway.wait_for_metric("snigate_connections_total", &[], ended);
        }
        let other = gateway.open(&hello);
        other.greeting().unwrap();
        assert_eq!(gateway.who_serves(HOST), "nobody");
    }

    fn an_upgrade_moves_it_in_mid_stream_and_those_that_end_meanwhile_are_counted() {
        let backend = Backend::manual();
        let mut service = Service::start(Gateway::options().relay(RelayPath::Offload), site("shop", HOST, backend.address));
        let link = || service.gateway.link(HOST, &backend);
        let (client, server) = link();
        let mut ending = Vec::from_iter((0..60).map(|_| link()));
        let undecided = service.gateway.open(Hello::to(HOST).bytes());
        let its_server = backend.accept();
        its_server.expect(Hello::to(HOST).bytes());

        // So much that a close whose acknowledgements went unseen would pass for a reset.
        let goodbye = noise(64 * 1024);
        let mut streamed = 0;
        for _ in 0..3 {
            thread::scope(|scope| {
                let upgrade = scope.spawn(|| service.upgrade());
                let mut left = 20;
                while !upgrade.is_finished() || left > 0 {
                    server.deliver(&flood()[..8 * MIB], &client);
                    streamed += 8 * MIB;
                    if left > 0 && let Some((client, server)) = ending.pop() {
                        client.deliver(&goodbye, &server);
                        left -= 1;
                        if left % 2 == 0 { client.reset() }
                    }
                }
            });
        }
        service.main.signal(Signal::STOP);
        exchange(&client, &server);
        service.main.signal(Signal::CONT);
        its_server.deliver(b"late", &undecided);
        drop((client, server));

        let gateway = &service.gateway;
        let hello = Hello::to(HOST).bytes().len();
        let lines = gateway.logged("log", 61);
        // Connections that end at about the same time are logged in any order.
        let ends = Vec::from_iter(lines.iter().map(|line| json!([line["outcome"], line["bytesIn"], line["bytesOut"]])));
        let long = json!(["closed", hello + 1401 + MIB, 1 + streamed + 1401 + MIB]);
        let [closed, reset] = ["closed", "reset"].map(|outcome| json!([outcome, hello + goodbye.len(), 1]));
        let counts = [&long, &closed, &reset].map(|expected| ends.iter().filter(|end| *end == expected).count());
        assert_eq!(counts, [1, 30, 30], "{long} {}", json!(ends));
        assert_eq!(["offloaded", "upgrade"].map(|result| gateway.metric("snigate_offload_total", &[("result", result)])), [61, 1]);
        gateway.wait_for_metric("snigate_offload_flows", &[], 0);
    }

    fn an_upgrade_to_a_process_without_offload_fails_and_loses_nothing() {
        let backend = Backend::manual();
        let service = Service::start(Gateway::options().args(&["--offload=all"]), site("shop", HOST, backend.address));
        let (client, server) = service.gateway.link(HOST, &backend);
        service.install(&format!(r#"exec {BINARY} ${{@/--offload=all}}"#));
        service.main.signal(Signal::USR2);
        service.gateway.wait_for_log("the upgrade failed");
        service.gateway.wait_for_log("no room for 1 offloaded connections");
        service.gateway.process.while_stopped(|| exchange(&client, &server));
    }
}
