//! The soak's QUIC: the backends that never die, and clients that go through the same faults as the others.

use std::net::Ipv4Addr;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use quinn::Connection;
use tokio::time::{sleep, timeout};

use super::STALL;
use super::client::Client;
use super::routes::{MAIN_PORT, Route, Site};
use crate::wire::quic;

/// Well within the ingress's `quicIdleTimeout`.
const PAUSE: Duration = Duration::from_millis(50);

pub fn serve(near: Ipv4Addr) -> Result<()> {
    let (runtime, (report, started)) = (quic::runtime()?, mpsc::channel());
    thread::spawn(move || {
        runtime.block_on(async {
            let serve = |site: Site| quic::serve((near, site.port()).into(), site as u8).map(drop);
            let _ = report.send(Site::IMMORTAL.into_iter().try_for_each(serve));
            std::future::pending::<()>().await
        })
    });
    started.recv()?
}

impl Client {
    /// Makes one connection, which exchanges checked bytes while `goes_on`, and books how it went.
    pub fn visit_by_quic(&self, seed: u64, goes_on: impl Fn() -> bool) {
        let route = [Route::Fixed, Route::Moving, Route::Resolved][seed as usize % 3];
        let start = Instant::now();
        let mut site = None;
        let mut port = 0;
        let visit = async {
            let endpoint = quic::client(Ipv4Addr::UNSPECIFIED.into())?;
            port = endpoint.local_addr()?.port();
            let connecting = endpoint.connect((self.gateway, MAIN_PORT).into(), &route.host())?;
            let connection = timeout(STALL, connecting).await.context("connecting")??;
            let name = self.exchange(&connection, seed).await?;
            site = Site::IMMORTAL.into_iter().find(|site| *site as u8 == name);
            ensure!(site.is_some_and(|site| self.ledger.lock().allows(route, site, start)), "misrouted");
            while goes_on() {
                sleep(PAUSE).await;
                ensure!(self.exchange(&connection, seed).await? == name, "another backend answered");
            }
            connection.close(0u8.into(), b"");
            Ok(())
        };
        let result = quic::runtime().and_then(|runtime| runtime.block_on(visit));
        let mut ledger = self.ledger.lock();
        match result {
            Ok(()) => ledger.whole_by_quic += 1,
            // Only a refusal is excused, and no silence.
            Err(error) if error.is::<quinn::ConnectionError>() && ledger.excuse(route, site, start) => {}
            Err(error) => ledger.violations.push(format!(
                "QUIC from port {port} to {} ({site:?}) failed after {:.1?}: {error:#}",
                route.host(),
                start.elapsed()
            )),
        }
    }

    async fn exchange(&self, connection: &Connection, seed: u64) -> Result<u8> {
        let [up, down] = [(); 2].map(|()| rand::random_range(0..20_000));
        let name =
            timeout(STALL, quic::exchange(connection, seed, up, down)).await.context("exchanging")??;
        self.ledger.lock().bytes += up + down;
        Ok(name)
    }
}
