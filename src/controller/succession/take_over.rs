//! The new process's side of an upgrade. If the old process stalls or dies, the new one serves without it.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::parent_id;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::mpsc;

use super::{STALL_TIMEOUT, no_common_format};
use crate::controller::gateway::{Gateway, UpgradeState};
use crate::dataplane::handover::{
    Ack, Arrival, Arrivals, Channel, Format, Held, Message, OldProcess, SavedState, is_hang_up, looks_within,
};
use crate::sys::task::{blocking, within};

/// How long to wait for first DNS answers that couldn't be inherited. The old process allows 60 s for this and the load.
const WARM_UP: Duration = Duration::from_secs(40);
/// A stalled old process gets this long to come back before it is killed, where its death would lose something.
const LAST_CHANCE: Duration = Duration::from_secs(30);
/// A killed process runs no further, but a system call that it was in may still end.
const KILL_GRACE: Duration = Duration::from_millis(300);

type Received = io::Result<(Message, Vec<OwnedFd>)>;

/// The old process, as the new one sees it.
pub struct Predecessor {
    channel: Channel,
    /// A thread reads the messages, so that a wait can end in the middle of one and begin again.
    messages: mpsc::UnboundedReceiver<Received>,
    process: OldProcess,
    format: Format,
    /// The old process didn't send its DNS answers in time.
    has_stalled: bool,
    /// An old process that gives up kills its child. If that is a script and not this process, its later end proves
    /// nothing: it may have served on, and handed over to another.
    may_outlive: bool,
    is_stopping: Box<dyn Fn() -> bool>,
}

impl Predecessor {
    /// Must come before the first load, which starts from the old process's DNS answers.
    /// `is_stopping` says whether this process has been told to stop.
    pub async fn greet(
        gateway: &Arc<Gateway>,
        mut channel: Channel,
        is_stopping: impl Fn() -> bool + 'static,
    ) -> io::Result<Self> {
        gateway.set_upgrade(UpgradeState::Moving);
        let offer = channel.has_message().then(|| channel.receive()).transpose()?;
        let Some((Message::Offer { formats }, _)) = offer else { return Err(no_common_format()) };
        let format = formats.into_iter().filter_map(Format::numbered).max().ok_or_else(no_common_format)?;
        // If the old process has gone, the next read shows it.
        let _ = channel.accept(format);
        let process = OldProcess::at_other_end(&channel)?;
        let mut old = Self {
            may_outlive: parent_id() == process.pid || process.ends_within(KILL_GRACE).await,
            process,
            messages: read_in_background(channel.try_clone()?)?,
            channel,
            format,
            has_stalled: false,
            is_stopping: Box::new(is_stopping),
        };
        match old.next(STALL_TIMEOUT).await {
            Ok((Message::Answers(answers), _)) => gateway.upstreams.inherit(answers),
            Ok(_) => return Err(out_of_turn()),
            Err(error) if is_stall(&error) => old.has_stalled = true,
            Err(error) if is_hang_up(&error) => {}
            Err(error) => return Err(error),
        }
        Ok(old)
    }

    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    /// Returns when this process serves, and the old one has let go. After an error, the old one has all that it had.
    /// `announce` is called once, and makes this process the one that takes signals and commands.
    pub async fn take_over(mut self, gateway: &Arc<Gateway>, announce: impl FnOnce()) -> io::Result<()> {
        let mut announce = once(announce);
        let mut arrivals = Arrivals::default();
        let state = match self.receive_all(gateway, &mut arrivals, &mut announce).await {
            Ok(state) => Some(state),
            Err(error) => self.outlive(error, &mut announce).await.map(|()| None)?,
        };
        let offloaded = arrivals.offloaded();
        let is_whole = state.is_some();
        if is_whole && offloaded > gateway.dataplane.offload().map_or(0, |offload| offload.occupancy().1) {
            return Err(io::Error::other(format!("there is no room for {offloaded} offloaded connections")));
        }
        let held = on_thread(gateway, move |gateway| hold(gateway, arrivals, state)).await?;
        if is_whole && let Err(error) = self.commit(&mut announce).await {
            self.outlive(error, &mut announce).await?;
        }
        held.start();
        on_thread(gateway, |gateway| gateway.dataplane.start_accepting()).await?;
        announce();
        // The log may have been rotated since it was opened, with the signal going to the old process.
        gateway.dataplane.reopen_access_log();

        // In the older format, the last message comes only once every interface has been detached from.
        let patience = if self.format == Format::StartsAtCommit { LAST_CHANCE } else { STALL_TIMEOUT };
        let flows = match self.next(patience).await {
            Ok((Message::Flows(flows), _)) => flows,
            Err(error) if is_stall(&error) => {
                // While it has copies of the sockets, a close here tells nobody.
                self.kill().await;
                Vec::new()
            }
            _ => Vec::new(),
        };
        if offloaded > 0 {
            on_thread(gateway, |gateway| gateway.dataplane.catch_up(flows)).await?;
        }
        gateway.set_upgrade(UpgradeState::None);
        tokio::spawn(self.process.kill_unless_it_ends(LAST_CHANCE));
        Ok(())
    }

    /// Receives every connection, and then the state. While the old process stalls, this one takes the new clients.
    async fn receive_all(
        &mut self,
        gateway: &Arc<Gateway>,
        arrivals: &mut Arrivals,
        announce: &mut impl FnMut(),
    ) -> io::Result<SavedState> {
        if !self.has_stalled && !self.messages.is_closed() {
            on_thread(gateway, |gateway| gateway.upstreams.wait_for_first_lookups(WARM_UP)).await?;
        }
        // If the old process has gone, the next read shows it.
        let _ = self.channel.ack(Ack::Ready);
        let patience = if self.has_stalled { Duration::ZERO } else { STALL_TIMEOUT };
        match self.receive(arrivals, patience).await {
            Err(error) if is_stall(&error) => {
                tracing::warn!("the old process has stalled; taking new clients while it is waited for");
                on_thread(gateway, |gateway| gateway.dataplane.accept_early()).await?;
                announce();
                self.receive(arrivals, LAST_CHANCE).await
            }
            result => result,
        }
    }

    async fn receive(&mut self, arrivals: &mut Arrivals, patience: Duration) -> io::Result<SavedState> {
        loop {
            match self.next(patience).await? {
                (Message::State(mut state), _) => {
                    // A process of that format serves from unhealthy endpoints, and fails checks that pass here.
                    if self.format == Format::StartsAtCommit {
                        state.health.forget_failed_checks();
                    }
                    return Ok(*state);
                }
                (Message::Connections(connections), sockets) => {
                    let more = Arrival::of(connections, sockets, |saved| saved.socket_count())?;
                    arrivals.connections.extend(more);
                }
                (Message::Sessions(sessions), sockets) => {
                    arrivals.sessions.extend(Arrival::of(sessions, sockets, |saved| saved.socket_count())?);
                }
                (Message::Answers(_), _) if self.has_stalled => {}
                _ => return Err(out_of_turn()),
            }
        }
    }

    /// Once this has worked, the connections are this process's.
    async fn commit(&mut self, announce: &mut impl FnMut()) -> io::Result<()> {
        // A service manager that is stopping the old process would take no other for the main one, and so wait for no drain.
        if (self.is_stopping)() && !self.messages.is_closed() {
            return Err(io::Error::other("this process has been told to stop"));
        }
        self.channel.ack(Ack::Received)?;
        let Message::Commit = self.next(STALL_TIMEOUT).await?.0 else { return Err(out_of_turn()) };
        announce();
        self.channel.ack(Ack::Serving)
    }

    /// Makes sure that the old process, which has stalled or hung up, will touch no connection again.
    /// Otherwise it gives `error` back.
    async fn outlive(&mut self, error: io::Error, announce: &mut impl FnMut()) -> io::Result<()> {
        if is_stall(&error) && self.process.can_be_killed() {
            // A service manager ends a service whose main process is killed.
            announce();
            self.kill().await;
            Ok(())
        } else if is_hang_up(&error) && self.may_outlive && self.process.ends_within(LAST_CHANCE).await {
            tracing::error!(
                "the old process ended during the upgrade; serving the connections that it had sent"
            );
            Ok(())
        } else {
            Err(error)
        }
    }

    async fn kill(&mut self) {
        tracing::error!(pid = self.process.pid, "the old process has stalled; killing it");
        self.process.kill();
        self.process.ends_within(KILL_GRACE).await;
        self.messages.close();
    }

    /// Fails with `TimedOut` after `patience`. A signal to stop shortens a long wait.
    async fn next(&mut self, patience: Duration) -> Received {
        for (waited, look) in looks_within(patience) {
            let message = async { Ok(self.messages.recv().await) };
            match within(look, message).await {
                Ok(message) => return message.unwrap_or(Err(io::ErrorKind::UnexpectedEof.into())),
                Err(_) if waited >= STALL_TIMEOUT && (self.is_stopping)() => break,
                Err(_) => {}
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

/// Takes in the old process's state, and has the workers prepare its connections.
fn hold(gateway: &Gateway, arrivals: Arrivals, state: Option<SavedState>) -> Held {
    let Gateway { dataplane, upstreams, stats, .. } = gateway;
    stats.upgrades_ok.fetch_add(1, Relaxed);
    let Some(state) = state else { return dataplane.hold(arrivals, Vec::new(), None, stats, upstreams) };
    stats.restore(&state.stats);
    upstreams.restore(state.health);
    dataplane.table().restore(state.table);
    dataplane.hold(arrivals, state.refused, Some(state.last_id), stats, upstreams)
}

/// The thread ends after the first error, which the end of the stream is too.
fn read_in_background(mut channel: Channel) -> io::Result<mpsc::UnboundedReceiver<Received>> {
    let (sender, messages) = mpsc::unbounded_channel();
    std::thread::Builder::new().name("hand-over".to_owned()).spawn(move || {
        loop {
            let received = channel.receive();
            let is_last = received.is_err();
            if sender.send(received).is_err() || is_last {
                return;
            }
        }
    })?;
    Ok(messages)
}

async fn on_thread<T: Send + 'static>(
    gateway: &Arc<Gateway>,
    work: impl FnOnce(&Gateway) -> T + Send + 'static,
) -> io::Result<T> {
    let gateway = gateway.clone();
    blocking(move || Ok(work(&gateway))).await
}

/// A function that calls `action` the first time, and then does nothing.
fn once(action: impl FnOnce()) -> impl FnMut() {
    let mut action = Some(action);
    move || action.take().map_or((), |action| action())
}

fn is_stall(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::TimedOut
}

fn out_of_turn() -> io::Error {
    io::Error::other("the old process sent a message out of turn")
}
