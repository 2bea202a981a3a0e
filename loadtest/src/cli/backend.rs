//! `loadtest backend`

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;

use crate::backend::Backend;
use crate::host;
use crate::wire::reactor::Reactor;

#[derive(clap::Args)]
pub struct Serve {
    /// Where to listen. Whoever can connect can download without end
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9443")]
    listen: SocketAddr,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        host::raise_file_limit()?;
        let mut backend = Backend::bind(self.listen)?;
        let mut reactor = Reactor::new()?;
        backend.attach(&reactor)?;
        eprintln!("listening on {}", backend.address());
        loop {
            if let Some(ready) = reactor.next(Duration::from_secs(60))?
                && let Err(error) = backend.handle(&mut reactor, ready)
            {
                eprintln!("error: {error:#}");
            }
        }
    }
}
