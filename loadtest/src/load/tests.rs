//! The generator against its backend, through relays that are honest or not.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use super::*;

/// Runs `work` through a relay for one connection, which lets `tamper` edit the backend's bytes.
fn through(
    tamper: impl FnOnce(&mut TcpStream, &mut TcpStream) -> io::Result<u64> + Send + 'static,
    work: impl FnOnce(&mut Load) -> Result<()>,
) -> Result<(), String> {
    let mut backend = Backend::beside_the_clients().unwrap();
    let upstream = backend.address();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut target = Target::new(listener.local_addr().unwrap(), vec!["a.test".into()]);
    thread::spawn(move || {
        let (mut client, _) = listener.accept()?;
        let mut server = TcpStream::connect(upstream)?;
        let mut from = client.try_clone()?;
        let mut to = server.try_clone()?;
        thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write)));
        tamper(&mut server, &mut client)?;
        client.shutdown(Shutdown::Write)
    });
    let mut load = Load::new(&mut target, Some(&mut backend)).unwrap();
    work(&mut load).and_then(|()| load.close()).map_err(|error| format!("{error:#}"))
}

fn one(script: Script) -> impl FnOnce(&mut Load) -> Result<()> {
    move |load| load.run(Operation::Connect(script), 1, Pace::Count(1)).map(drop)
}

fn download(load: &mut Load) -> Result<()> {
    load.start_downloads(1)?;
    while load.downloaded() == 0 {
        load.step(TICK)?;
    }
    Ok(())
}

#[test]
fn an_honest_relay_passes() {
    for script in [Script::Visit, Script::Stay, Script::Handshake] {
        through(io::copy, one(script)).unwrap();
    }
    through(io::copy, download).unwrap();
}

#[test]
fn a_changed_byte_fails() {
    let flip = |server: &mut TcpStream, client: &mut TcpStream| {
        let mut start = [0; 100];
        server.read_exact(&mut start)?;
        start[42] ^= 1;
        client.write_all(&start)?;
        io::copy(server, client)
    };
    let error = through(flip, one(Script::Visit)).unwrap_err();
    assert!(error.contains("wrong byte at offset 42"), "{error}");
}

#[test]
fn a_download_without_its_last_byte_fails() {
    let lag = |server: &mut TcpStream, client: &mut TcpStream| {
        let mut buffer = vec![0; CHUNK];
        server.read_exact(&mut buffer[..1])?;
        while let count @ 1.. = server.read(&mut buffer[1..])? {
            client.write_all(&buffer[..count])?;
            buffer[0] = buffer[count];
        }
        Ok(0)
    };
    let error = through(lag, download).unwrap_err();
    assert!(error.contains("ended early"), "{error}");
}

#[test]
fn a_silent_relay_fails() {
    let swallow = |server: &mut TcpStream, _: &mut TcpStream| io::copy(server, &mut io::sink());
    let error = through(swallow, one(Script::Visit)).unwrap_err();
    assert!(error.contains("stalled"), "{error}");
}
