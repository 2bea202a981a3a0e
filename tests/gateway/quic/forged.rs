//! Initials whose senders never go on.

use super::wire::*;
use crate::harness::*;

fn resident_kib(gateway: &Gateway) -> usize {
    let status = std::fs::read_to_string(gateway.process.proc("status")).unwrap();
    status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

fn flood_with(count: u32) {
    let backend = Udp::backend();
    let eager = Udp::backend();
    let manifests = shop(ingress().spec("maxConnectionsPerClient", 30), backend.address())
        + &route("eager", "eager.test", eager.address());
    let gateway = Gateway::options().workers(1).ulimit("-n 1024").start(manifests);
    let client = Udp::client(1, gateway.address);
    let seen = client.establish(HOST, b"backend1", &backend);
    let sockets = gateway.process.descriptors("socket");
    let memory = resident_kib(&gateway);
    let victims: Vec<_> = (0..50).map(|_| Udp::client(1, gateway.address)).collect();
    let whole = crypto(0, &hello("eager.test"));
    let mut sent = 0;
    let mut returned = 0;
    for number in 0..count {
        // Whole hellos, the starts of some, and parts that lie far in.
        let frames =
            [&whole, &whole, &crypto(0, &[1, 0, 9, 0]), &crypto(16_000, b"far")][number as usize % 4].clone();
        let datagram = sealed(&u64::from(number).to_be_bytes(), 0, &frames);
        let victim = &victims[number as usize % 50];
        victim.send(&datagram);
        if frames == whole {
            let from = eager.expect(&datagram);
            (0..5)
                .for_each(|_| eager.send_to(from, &long(2, b"", &(!u64::from(number)).to_be_bytes(), 1150)));
            sent += datagram.len();
        }
        returned += victim.drain();
        if number % (count / 10) == 0 {
            assert_eq!(client.chat(b"backend1", &backend), seen);
            Udp::client(1, gateway.address).establish(
                HOST,
                &[&b"real"[..], &number.to_be_bytes()].concat(),
                &backend,
            );
        }
    }
    assert_eq!(client.chat(b"backend1", &backend), seen);
    returned += victims.iter().map(Udp::drain).sum::<usize>();
    assert!(returned > sent && returned <= 3 * sent, "{returned} bytes for {sent}");
    // A sixteenth of the limit on open files, beside the ten real clients.
    wait_until("the share to hold", || gateway.process.descriptors("socket") <= sockets + 64 + 10);
    let grown = resident_kib(&gateway).saturating_sub(memory);
    println!(
        "{count} Initials: {grown} KiB more, and {returned} bytes back for the {sent} that were answered"
    );
    assert!(grown < 8 * KIB, "{grown} KiB more");
    assert_eq!(gateway.metric("snigate_endpoints", &[("state", "healthy")]), 2);
}

#[test]
fn a_flood_is_bounded_and_keeps_nobody_out() {
    flood_with(2_000);
}

#[test]
#[ignore = "takes a minute"]
fn so_is_one_of_100_000() {
    flood_with(100_000);
}

#[test]
fn the_memory_of_unfinished_hellos_is_given_back_over_both_transports() {
    let backend = Udp::backend();
    let gateway =
        Gateway::options().workers(1).start(shop(ingress().spec("helloTimeout", "3s"), backend.address()));
    let client = Udp::client(1, gateway.address);
    client.establish(HOST, b"backend1", &backend);
    let before = resident_kib(&gateway);
    let is_over = |kib| resident_kib(&gateway) > before + kib;

    for number in 0..u64::MAX {
        // The answer to an unknown name shows that the gateway has read what came before it.
        for part in 0..8 {
            client.send(&sealed(&(8 * number + part).to_be_bytes(), 0, &crypto(16_000, &[0; 12_000])));
        }
        client.send(&initial(b"unknown!", "other.test"));
        client.expect_close();
        if is_over(10 * KIB) {
            break;
        }
        assert!(number < 1000, "the hellos take no memory");
    }
    // This session's memory lies above that of the flood, which the allocator alone would so keep.
    client.establish(HOST, b"backend2", &backend);
    wait_until("the memory of QUIC's hellos", || !is_over(3 * KIB));

    let hello = Hello::to(HOST).padded_to(60_000).bytes();
    let _stalled: Vec<_> = (0..250).map(|_| gateway.open(&hello[..59_000])).collect();
    wait_until("the hellos to be read", || is_over(10 * KIB));
    client.establish(HOST, b"backend3", &backend);
    wait_until("the memory of TCP's hellos", || !is_over(3 * KIB));
}

#[test]
fn an_unconfirmed_session_ends_at_hello_timeout() {
    let backend = Udp::backend();
    let gateway = Gateway::start(shop(ingress().spec("helloTimeout", "1s"), backend.address()));
    let client = Udp::client(1, gateway.address);
    let forged = Udp::client(1, gateway.address);
    client.establish(HOST, b"backend1", &backend);
    forged.begin(HOST, b"backend2", &backend);
    forged.send(&short(b"a guess!", "at the id"));
    gateway.wait_for_metric(DROPPED, &[("reason", "unknown_id")], 1);
    forged.send(&sealed(b"12345678", 0, &[1]));
    gateway.wait_for_outcome("hello_timeout", 2);
    client.chat(b"backend1", &backend);
}
