//! Bytes, FINs and resets arrive as they were sent, whether they are spliced, copied or offloaded.

mod killed;

use std::thread;
use std::time::Duration;

use crate::harness::*;

const HOST: &str = "shop.test";

/// Slow enough for the gateway's send queue to stay full.
const SLOW: Duration = Duration::from_millis(2);

on_every_path!(
    small_messages_go_back_and_forth,
    bulk_flows_both_ways_at_once,
    data_sent_with_the_hello_follows_it,
    the_other_direction_outlives_a_half_close,
    a_slow_reader_gets_the_tail_of_a_large_reply,
    a_reset_is_passed_on_as_a_reset,
    a_reset_after_a_half_close_is_passed_on,
    a_reply_is_not_lost_to_the_reset_behind_it,
    a_reset_waits_for_the_send_queue,
    a_reset_found_by_a_write_is_not_forgotten,
    an_urgent_byte_does_not_stall_the_stream,
    an_urgent_byte_before_a_fin_loses_nothing,
    a_stalled_reader_slows_its_own_sender_only,
    an_aborted_flow_leaves_nothing_for_the_next,
    finished_connections_leave_no_sockets,
    only_bulk_flows_on_the_splice_path_hold_pipes,
);

/// One worker, so that all connections share one buffer and one pool of pipes.
fn start(path: RelayPath) -> (Gateway, Backend) {
    let backend = Backend::manual();
    let options = Gateway::options().workers(1).relay(path);
    (options.start(site("shop", HOST, backend.address)), backend)
}

/// Plays `scenario(gateway, near, far)` with either end as `near`, on new connections and on ones
/// that have carried enough in each direction to be spliced. Each must end with `outcome`.
fn in_every_role(path: RelayPath, outcome: &str, scenario: impl Fn(&Gateway, Peer, Peer)) {
    let (gateway, backend) = start(path);
    let roles = [(false, false), (false, true), (true, false), (true, true)];
    for (count, (after_bulk, client_is_near)) in (1..).zip(roles) {
        println!("after bulk: {after_bulk}, the client is near: {client_is_near}");
        let (client, server) = gateway.link(HOST, &backend);
        if after_bulk {
            // Stopped, so that the gateway's next read is sure to fill its 32 KiB buffer.
            let burst = noise(32 * KIB);
            gateway.process.while_stopped(|| {
                client.send(&burst);
                server.send(&burst);
            });
            client.expect(&burst);
            server.expect(&burst);
        }
        if client_is_near {
            scenario(&gateway, client, server);
        } else {
            scenario(&gateway, server, client);
        }
        gateway.wait_for_outcome(outcome, count);
    }
}

fn small_messages_go_back_and_forth(path: RelayPath) {
    in_every_role(path, "closed", |_, near, far| {
        for length in [1, 2, 255, 4096, 32 * KIB - 1, 32 * KIB, 32 * KIB + 1, 1] {
            near.deliver(&noise(length), &far);
            far.deliver(&noise(length), &near);
        }
    });
}

fn bulk_flows_both_ways_at_once(path: RelayPath) {
    let (gateway, backend) = start(path);
    let links: Vec<_> = (0..4).map(|_| gateway.link(HOST, &backend)).collect();

    thread::scope(|scope| {
        for (client, server) in &links {
            scope.spawn(|| client.deliver(&noise(8 * MIB), server));
            scope.spawn(|| server.deliver(&noise(8 * MIB), client));
        }
    });
}

fn data_sent_with_the_hello_follows_it(path: RelayPath) {
    let (gateway, backend) = start(path);
    let flight = [Hello::to(HOST).bytes(), noise(MIB)].concat();
    let client = Peer::connect(gateway.address);

    thread::scope(|scope| {
        scope.spawn(|| {
            client.send(&flight);
            client.fin();
        });
        backend.accept().expect_rest(&flight, End::Fin);
    });
}

fn the_other_direction_outlives_a_half_close(path: RelayPath) {
    in_every_role(path, "closed", |_, near, far| {
        near.send("request");
        near.fin();
        far.expect_rest("request", End::Fin);

        far.deliver(b"a short reply", &near);
        far.deliver(&noise(MIB), &near);
        far.fin();
        near.expect_rest("", End::Fin);
    });
}

fn a_slow_reader_gets_the_tail_of_a_large_reply(path: RelayPath) {
    let (gateway, backend) = start(path);
    let (client, server) = gateway.link(HOST, &backend);
    let reply = noise(6 * MIB);
    // With both FINs in hand the gateway is free to close, while its send queue is still full.
    client.fin();

    let (received, end) = thread::scope(|scope| {
        scope.spawn(|| {
            server.send(&reply);
            server.fin();
        });
        client.rest_paced(SLOW)
    });

    assert_same(&received, &reply);
    assert_eq!(end, End::Fin);
    gateway.wait_for_outcome("closed", 1);
}

fn a_reset_is_passed_on_as_a_reset(path: RelayPath) {
    in_every_role(path, "reset", |_, near, far| {
        near.reset();
        far.expect_rest("", End::Reset);
    });
}

fn a_reset_after_a_half_close_is_passed_on(path: RelayPath) {
    in_every_role(path, "reset", |_, near, far| {
        far.fin();
        near.expect_rest("", End::Fin);
        near.deliver(b"half a reply", &far);
        near.reset();
        far.expect_rest("", End::Reset);
    });
}

fn a_reply_is_not_lost_to_the_reset_behind_it(path: RelayPath) {
    in_every_role(path, "reset", |gateway, near, far| {
        let reply = noise(16 * KIB);
        gateway.process.while_stopped(|| {
            near.send(&reply);
            near.flush();
            near.reset();
        });
        far.expect_rest(reply, End::Reset);
    });
}

/// Closing with a linger of 0 would throw away what the slow reader hasn't taken yet.
fn a_reset_waits_for_the_send_queue(path: RelayPath) {
    in_every_role(path, "reset", |_, near, far| {
        let reply = &noise(MIB);
        let (received, end) = thread::scope(|scope| {
            scope.spawn(move || {
                near.send(reply);
                near.flush();
                near.reset();
            });
            far.rest_paced(SLOW * 2)
        });
        assert_same(&received, reply);
        assert_eq!(end, End::Reset);
    });
}

/// The kernel reports a reset once. If a write gets it, reads give the data and then a clean end.
fn a_reset_found_by_a_write_is_not_forgotten(path: RelayPath) {
    in_every_role(path, "reset", |gateway, near, far| {
        let reply = noise(16 * KIB);
        gateway.process.while_stopped(|| {
            far.send("more of the request");
            near.send(&reply);
            near.flush();
            near.reset();
        });
        far.expect_rest(reply, End::Reset);
    });
}

/// Sends an urgent byte amid others, enough of them to keep a flow spliced, and returns what is to arrive. The relay
/// leaves the urgent byte out, and the kernel forwards it.
fn send_around_an_urgent_byte(sender: &Peer) -> Vec<u8> {
    let before = noise(16 * KIB);
    let after = noise(KIB);
    sender.send(&before);
    sender.socket().send_out_of_band(b"!").unwrap();
    sender.send(&after);
    [before, Vec::from_iter(lab::is_open().then_some(b'!')), after].concat()
}

fn an_urgent_byte_does_not_stall_the_stream(path: RelayPath) {
    in_every_role(path, "closed", |gateway, near, far| {
        far.socket().set_out_of_band_inline(true).unwrap();
        let sent = gateway.process.while_stopped(|| send_around_an_urgent_byte(&near));
        far.expect(sent);

        near.deliver(&noise(MIB), &far);
    });
}

fn an_urgent_byte_before_a_fin_loses_nothing(path: RelayPath) {
    in_every_role(path, "closed", |gateway, near, far| {
        far.socket().set_out_of_band_inline(true).unwrap();
        let sent = gateway.process.while_stopped(|| {
            let sent = send_around_an_urgent_byte(&near);
            near.fin();
            sent
        });
        far.expect_rest(sent, End::Fin);
    });
}

fn a_stalled_reader_slows_its_own_sender_only(path: RelayPath) {
    let (gateway, backend) = start(path);
    let (client, server) = gateway.link(HOST, &backend);

    let taken = server.fill(flood());

    client.deliver(b"the other direction", &server);
    let (neighbour, its_server) = gateway.link(HOST, &backend);
    its_server.deliver(&noise(MIB), &neighbour);
    server.fin();
    client.expect_rest(taken, End::Fin);
}

/// A pipe that went back to the pool with bytes in it would give them to another client.
fn an_aborted_flow_leaves_nothing_for_the_next(path: RelayPath) {
    let (gateway, backend) = start(path);
    let (client, server) = gateway.link(HOST, &backend);
    server.fill(flood());
    client.reset();
    gateway.wait_for_outcome("reset", 1);

    let (client, server) = gateway.link(HOST, &backend);
    server.deliver(&noise(MIB), &client);
    client.deliver(&noise(MIB), &server);
}

fn finished_connections_leave_no_sockets(path: RelayPath) {
    let (gateway, backend) = start(path);
    let sockets = || gateway.process.descriptors("socket");
    let at_rest = sockets();

    // The test's ends stay open, so only the FINs can tell the gateway that it is over.
    let mut links = Vec::new();
    for round in 0..40 {
        let (mut first, mut second) = gateway.link(HOST, &backend);
        if round % 2 == 0 {
            (first, second) = (second, first);
        }
        first.fin();
        second.expect_rest("", End::Fin);
        second.fin();
        first.expect_rest("", End::Fin);
        links.push((first, second));
    }

    gateway.wait_for_outcome("closed", 40);
    wait_until("the sockets to be closed", || sockets() <= at_rest);
}

fn only_bulk_flows_on_the_splice_path_hold_pipes(path: RelayPath) {
    let (gateway, backend) = start(path);
    let pipes = || gateway.process.descriptors("pipe");
    let at_rest = pipes();
    let (client, server) = gateway.link(HOST, &backend);

    client.deliver(b"small", &server);
    assert_eq!(pipes(), at_rest);

    let taken = server.fill(flood());
    wait_for("pipes in use", path == RelayPath::Splice, || pipes() > at_rest);

    client.expect(taken);
    wait_for("an idle connection to hold no pipe", at_rest, pipes);
    server.deliver(&noise(MIB), &client);
}
