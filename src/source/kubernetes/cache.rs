//! A copy of one kind's objects, kept current by a watch.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kube::api::DynamicObject;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use tokio::sync::watch;

use super::object::{KubeObject, KubeObjects, ObjectKey};
use super::objects::{ChangeImpact, KubeKind};
use super::presence::{KindPresence, ListOutcome, is_refusal};
use crate::model::text::with_causes;
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

const RETRY: Duration = Duration::from_secs(1);
/// How soon a CRD that is installed later is noticed.
const ABSENT_RETRY: Duration = Duration::from_secs(10);
/// The time allowed for each page of a list, which has 500 objects.
const LIST_DEADLINE: Duration = Duration::from_secs(15);
/// A watch is renewed this often, which bounds how long a dead connection goes unnoticed.
const WATCH_SECONDS: u32 = 60;

/// Where caches say that they have changed.
#[derive(Default)]
pub struct Changes {
    /// Something that bears on routing has changed.
    pub wanted: watch::Sender<()>,
    /// Something that has a status, or bears on one, has changed.
    pub any: watch::Sender<()>,
    /// The Services whose endpoints have changed. They stay until a reader takes them out.
    pub services: watch::Sender<HashSet<ObjectKey>>,
}

#[derive(Default)]
pub struct Cache<K> {
    /// `None` until the first list has ended.
    objects: Mutex<Option<KubeObjects<K>>>,
    trouble: Mutex<Option<WatchTrouble>>,
}

struct WatchTrouble {
    why: String,
    /// A watch that is taken up again says nothing, so its trouble is over once it isn't repeated.
    until: Option<Instant>,
}

enum WatchFailure {
    Watcher(Box<watcher::Error>),
    Deadline,
}

impl<K: KubeKind> Cache<K> {
    pub fn snapshot(&self) -> Option<KubeObjects<K>> {
        locked(&self.objects).clone()
    }

    pub fn is_synced(&self) -> bool {
        locked(&self.objects).is_some()
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<KubeObject<K>>> {
        locked(&self.objects).as_ref()?.get(key).cloned()
    }

    pub fn filtered(&self, wanted: impl Fn(&KubeObject<K>) -> bool) -> Vec<Arc<KubeObject<K>>> {
        locked(&self.objects)
            .iter()
            .flat_map(KubeObjects::values)
            .filter(|object| wanted(object))
            .cloned()
            .collect()
    }

    /// Why the copy may not be current.
    pub fn trouble(&self) -> Option<String> {
        match &*locked(&self.trouble) {
            Some(WatchTrouble { why, until }) if until.is_none_or(|until| Instant::now() < until) => {
                Some(why.clone())
            }
            _ => (!self.is_synced()).then(|| format!("{} haven't been listed yet", K::PLURAL)),
        }
    }

    /// While the server is away, and through a new list, the last whole copy stands.
    /// `judge_refusal` says what a 403 or a 404 means, and `help` what to do about one.
    pub async fn follow<Judgement: Future<Output = ListOutcome>>(
        &self,
        client: &Client,
        changes: &Changes,
        help: &str,
        judge_refusal: impl Fn() -> Judgement,
    ) {
        let mut presence = KindPresence::UNKNOWN;
        for (at, version) in K::VERSIONS.iter().enumerate().cycle() {
            let mut events = std::pin::pin!(watch::<K>(client, version));
            let mut listing = Some(KubeObjects::new());
            loop {
                let patience = if listing.is_some() { LIST_DEADLINE } else { Duration::MAX };
                let failure = match tokio::time::timeout(patience, events.next()).await {
                    Ok(Some(Ok(event))) => {
                        if !matches!(event, Event::Init) {
                            presence = presence.after(ListOutcome::Listed);
                        }
                        self.take(event, version, &mut listing, changes);
                        continue;
                    }
                    Ok(Some(Err(error))) => WatchFailure::Watcher(error.into()),
                    _ => WatchFailure::Deadline,
                };
                if failure.is_not_found() && at + 1 < K::VERSIONS.len() {
                    break;
                }
                let answer = if failure.is_refusal() { judge_refusal().await } else { ListOutcome::Failed };
                presence = presence.after(answer);
                let pause = match (presence, answer) {
                    (KindPresence::Absent, ListOutcome::Refused) => self.go_without(changes),
                    (KindPresence::Unknown { .. }, ListOutcome::Refused) => RETRY,
                    (KindPresence::Unknown { .. }, _) => {
                        // If the kind counted as empty until its CRD came, no new table may be built on that.
                        *locked(&self.objects) = None;
                        self.report(&failure, help, true)
                    }
                    _ => self.report(&failure, help, listing.is_some()),
                };
                tokio::time::sleep(pause).await;
                if failure.is_not_found() {
                    break;
                }
                if matches!(failure, WatchFailure::Deadline) {
                    events.set(watch::<K>(client, version));
                }
            }
        }
    }

    fn take(
        &self,
        event: Event<DynamicObject>,
        version: &'static str,
        listing: &mut Option<KubeObjects<K>>,
        changes: &Changes,
    ) {
        let read = |object| KubeObject::<K>::read(object, version);
        let (old, new) = match event {
            Event::Init => return *listing = Some(KubeObjects::new()),
            Event::InitApply(object) => {
                let object = read(object);
                return drop(listing.get_or_insert_default().insert(object.key(), object));
            }
            Event::InitDone => return self.replace(listing.take().unwrap_or_default(), changes),
            Event::Apply(object) => {
                let object = read(object);
                let old = locked(&self.objects).get_or_insert_default().insert(object.key(), object.clone());
                (old, Some(object))
            }
            Event::Delete(object) => {
                (locked(&self.objects).get_or_insert_default().remove(&read(object).key()), None)
            }
        };
        let is_same = old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| old.is_equivalent(new));
        match K::IMPACT {
            ChangeImpact::Routing => {
                changes.wanted.send_if_modified(|()| !is_same);
                changes.any.send_replace(());
            }
            ChangeImpact::Endpoints if !is_same => changes.services.send_modify(|services| {
                let of =
                    |slice: &Arc<KubeObject<K>>| Some((slice.namespace.clone(), slice.service()?.to_owned()));
                services.extend(old.iter().chain(&new).filter_map(of));
            }),
            ChangeImpact::Endpoints | ChangeImpact::Nothing => {}
        }
    }

    pub fn replace(&self, objects: KubeObjects<K>, changes: &Changes) {
        *locked(&self.objects) = Some(objects);
        *locked(&self.trouble) = None;
        changes.wanted.send_replace(());
        changes.any.send_replace(());
    }

    /// Gives the time until the next try.
    fn go_without(&self, changes: &Changes) -> Duration {
        if !self.is_synced() {
            tracing::info!(kind = K::KIND, "the cluster lacks a CRD; going on without this kind");
            self.replace(KubeObjects::new(), changes);
        }
        *locked(&self.trouble) = None;
        ABSENT_RETRY
    }

    /// Gives the time until the next try.
    fn report(&self, failure: &WatchFailure, help: &str, is_listing: bool) -> Duration {
        let help = failure.is_refusal().then_some(help);
        throttled!(warn, kind = K::KIND, error = %failure, help, "can't watch the API server; the last table serves on");
        let help = help.map(|help| format!("; {help}")).unwrap_or_default();
        let until = (!is_listing).then(|| Instant::now() + 3 * RETRY);
        *locked(&self.trouble) =
            Some(WatchTrouble { why: format!("can't watch {}: {failure}{help}", K::PLURAL), until });
        RETRY
    }
}

fn watch<K: KubeKind>(
    client: &Client,
    version: &str,
) -> impl futures_util::Stream<Item = watcher::Result<Event<DynamicObject>>> + use<K> {
    let selector = |selector: &str| (!selector.is_empty()).then(|| selector.to_owned());
    let config = watcher::Config {
        label_selector: selector(K::LABELS),
        field_selector: selector(K::FIELDS),
        ..Default::default()
    };
    watcher::watcher(Api::all_with(client.clone(), &K::resource(version)), config.timeout(WATCH_SECONDS))
}

impl WatchFailure {
    fn is_refusal(&self) -> bool {
        matches!(self, Self::Watcher(error) if is_refusal(error))
    }

    /// The server doesn't serve this version, or no longer does.
    fn is_not_found(&self) -> bool {
        use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
        let Self::Watcher(error) = self else { return false };
        match &**error {
            InitialListFailed(kube::Error::Api(status))
            | WatchStartFailed(kube::Error::Api(status))
            | WatchError(status) => status.code == 404,
            _ => false,
        }
    }
}

impl std::fmt::Display for WatchFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Watcher(error) => f.write_str(&with_causes(&**error)),
            Self::Deadline => write!(f, "the API server didn't answer a list within {LIST_DEADLINE:?}"),
        }
    }
}
