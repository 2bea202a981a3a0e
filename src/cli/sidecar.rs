//! `snigate sidecar`

use std::time::Duration;

use super::flags::LogFlags;
use super::output::{CommandError, CommandResult};
use super::run::{Signals, block_on};
use crate::model::{ListenAddr, duration};
use crate::net::bind;
use crate::sidecar::Sidecar;

#[derive(clap::Args)]
pub struct SidecarFlags {
    /// Where TLS is accepted
    #[arg(long, env = "SNIGATE_LISTEN", value_name = "ADDR")]
    listen: ListenAddr,

    #[command(flatten)]
    sidecar: Sidecar,

    /// How long connections get to end after SIGTERM; `0s` waits for ever
    #[arg(long, env = "SNIGATE_DRAIN_TIMEOUT", value_name = "DURATION", default_value = "30s", value_parser = duration::parse)]
    drain_timeout: Duration,

    #[command(flatten)]
    log: LogFlags,
}

pub fn run(flags: SidecarFlags) -> CommandResult {
    block_on(flags.log, async {
        let mut signals = Signals::new()?;
        let listener = bind::listener(flags.listen)?;
        flags.sidecar.answer_probes().map_err(|error| CommandError::new(error.to_string(), error.help()))?;
        tracing::info!(address = %flags.listen, "listening");
        let mut open = flags.sidecar.serve(listener, signals.stop.recv()).await;
        tokio::select! {
            () = async { while open.join_next().await.is_some() {} } => {}
            () = tokio::time::sleep(flags.drain_timeout), if !flags.drain_timeout.is_zero() => {}
            () = signals.stop.recv() => {}
        }
        open.shutdown().await;
        Ok(())
    })
}
