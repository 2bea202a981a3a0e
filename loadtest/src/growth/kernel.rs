//! What the kernel spends for a proxy: memory for clients that don't read, and time to find a source port.

use std::fs;
use std::io::{self, BufRead, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::{Bench, MIB};
use crate::contender::Setting;
use crate::contender::gateway::Gateway;
use crate::contender::peer::PEERS;
use crate::contender::process::Process;
use crate::host::usage::Family;
use crate::names::Routes;
use crate::wire::hello;

const STALLED_CLIENTS: usize = 50;
/// Long enough for every buffer on the way to fill.
const SETTLE: Duration = Duration::from_secs(2);
const PORTS: std::ops::RangeInclusive<usize> = 32_768..=60_999;

struct Site {
    process: Process,
    address: SocketAddr,
    hello: Vec<u8>,
    _folder: TempDir,
}

/// `peer` is one of [`PEERS`], or `None` for snigate. `serve` gets each connection to the backend.
fn start(bench: &Bench, peer: Option<usize>, serve: fn(TcpStream)) -> Result<Site> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let backend = listener.local_addr()?;
    let folder = TempDir::with_prefix("snigate-loadtest-")?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            serve(stream);
        }
    });
    let setting = Setting { core: bench.core, routes: Routes::exact(1), connections: 1000 };
    let (process, address) = match peer {
        Some(at) => PEERS[at].1.start(&setting, folder.path(), backend)?,
        None => Gateway::new(bench.program.clone(), Vec::new())
            .start(&setting, folder.path(), backend)
            .map(|(process, address, _)| (process, address))?,
    };
    let mut hello = Vec::new();
    hello::write(
        &mut hello,
        &setting.routes.hosts().collect::<String>(),
        hello::Request { seed: 0, download: false },
    );
    Ok(Site { process, address, hello, _folder: folder })
}

pub fn stalled_readers(bench: &Bench) -> Result<()> {
    let mtu = Command::new("sh")
        .args(["-c", r#"PATH="$PATH:/usr/sbin:/sbin" ip link set lo mtu 1500"#])
        .status()?;
    ensure!(mtu.success(), "can't set the MTU");
    let flood = |mut stream: TcpStream| {
        drop(thread::spawn(move || while stream.write_all(&[0; 64 << 10]).is_ok() {}))
    };
    println!("kernel memory for each of {STALLED_CLIENTS} clients that stop reading a download, at MTU 1500");
    let peers =
        (0..PEERS.len()).filter(|at| PEERS[*at].0.starts_with("haproxy") && PEERS[*at].1.is_installed());
    for peer in [None].into_iter().chain(peers.map(Some)) {
        print!("  {:<16}", peer.map_or("snigate", |at| PEERS[at].0));
        for (read_first, when) in [(0, "from the start"), (8 << 20, "after 8 MiB")] {
            let site = start(bench, peer, flood)?;
            let stall = |_| {
                let mut client = TcpStream::connect(site.address)?;
                client.set_read_timeout(Some(SETTLE))?;
                client.write_all(&site.hello)?;
                io::copy(&mut (&client).take(read_first), &mut io::sink())?;
                client.peek(&mut [0]).map(|_| client)
            };
            let clients = (0..STALLED_CLIENTS).map(stall).collect::<io::Result<Vec<_>>>()?;
            thread::sleep(SETTLE);
            print!("{:6.2} MiB {when}", pinned_by(site.process.id())? as f64 / MIB / clients.len() as f64);
        }
        println!();
    }
    Ok(())
}

/// The memory charged to a process's TCP queues, and the bytes in its pipes.
fn pinned_by(pid: u32) -> Result<u64> {
    let listing =
        Command::new("ss").args(["--tcp", "--numeric", "--memory", "--processes", "--oneline"]).output();
    let listing = String::from_utf8(listing.context("can't run ss")?.stdout)?;
    let ours = listing.lines().filter(|line| line.contains(&format!("pid={pid},")));
    let fields = ours.filter_map(|line| line.split_once("skmem:(")).flat_map(|(_, memory)| memory.split(','));
    let queued: u64 = fields.filter_map(|field| field.strip_prefix(['r', 'w'])?.parse::<u64>().ok()).sum();
    ensure!(queued > 0, "ss shows no memory for the proxy");

    // Both ends of a pipe have the same name.
    let paths = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().map(|entry| entry.path());
    let named = paths.filter_map(|path| {
        Some((fs::read_link(&path).ok()?.to_str()?.strip_prefix("pipe:")?.to_owned(), path))
    });
    let held = |path| Ok(rustix::io::ioctl_fionread(fs::File::options().read(true).write(true).open(path)?)?);
    let piped: io::Result<u64> =
        named.collect::<std::collections::HashMap<_, _>>().into_values().map(held).sum();
    Ok(queued + piped?)
}

/// Each connection leaves the gateway's port in TIME_WAIT, so all of them have to fit in its minute.
pub fn source_ports(bench: &Bench) -> Result<()> {
    let range = format!("{} {}", PORTS.start(), PORTS.end());
    for (name, value) in
        [("tcp_tw_reuse", "0"), ("tcp_max_tw_buckets", "100000"), ("ip_local_port_range", &range)]
    {
        fs::write(format!("/proc/sys/net/ipv4/{name}"), value)
            .with_context(|| format!("can't set {name}"))?;
    }
    let site = start(bench, None, |mut stream| {
        drop(stream.write_all(b"!").and_then(|()| io::copy(&mut stream, &mut io::sink())))
    })?;
    let family = Family::of(site.process.id());
    let step = PORTS.count() / 10;
    println!("CPU per connection as the source ports toward one endpoint fill up");
    for tenth in 0..9 {
        let before = family.cpu()?;
        for connection in tenth * step..(tenth + 1) * step {
            // The client's own ports lie below the range.
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
            socket.bind(&SocketAddr::from(([127, 0, 0, 2], u16::try_from(2000 + connection)?)).into())?;
            socket.connect(&site.address.into())?;
            let mut client = TcpStream::from(socket);
            client.set_read_timeout(Some(SETTLE))?;
            client.write_all(&site.hello)?;
            client.read_exact(&mut [0]).context("a connection wasn't served")?;
            client.shutdown(Shutdown::Write)?;
            io::copy(&mut client, &mut io::sink())?;
        }
        let each = family.cpu()?.since(&before) / u32::try_from(step)?;
        println!("  {:2}% to {}%  {:6} µs", tenth * 10, tenth * 10 + 10, each.as_micros());
    }
    let waiting =
        Command::new("ss").args(["-tnH", "state", "time-wait", "src", "127.0.0.1"]).output()?.stdout;
    println!("  {} of {} ports are in TIME_WAIT at the end", waiting.lines().count(), PORTS.count());
    Ok(())
}
