//! A copy of one kind's objects, kept current by a watch.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kube::api::DynamicObject;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use tokio::sync::watch;

use super::object::{Key, Object, Objects};
use super::objects::{Bearing, Kind};
use super::presence::{Answer, Presence, is_refusal};
use crate::model::text::with_causes;
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

const RETRY: Duration = Duration::from_secs(1);
/// How soon a CRD that is installed later is noticed.
const ABSENT_RETRY: Duration = Duration::from_secs(10);
/// For each page of a list, which has 500 objects.
const LIST_DEADLINE: Duration = Duration::from_secs(15);
/// A watch is renewed this often, which bounds how long a dead connection goes unnoticed.
const WATCH_SECONDS: u32 = 60;

/// Where caches say that they have changed.
#[derive(Default)]
pub struct Changes {
    /// In what bears on routing.
    pub wanted: watch::Sender<()>,
    /// In anything that has a status, or bears on one.
    pub any: watch::Sender<()>,
    /// In the endpoints of these Services, until they are taken out.
    pub services: watch::Sender<HashSet<Key>>,
}

/// Whether the gateway works without a kind.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Required,
    /// Its CRD, or the right to read it, may be missing.
    Optional,
    Unused,
}

#[derive(Default)]
pub struct Cache<K> {
    /// `None` until the first list has ended.
    objects: Mutex<Option<Objects<K>>>,
    trouble: Mutex<Option<Trouble>>,
}

struct Trouble {
    why: String,
    /// A watch that is taken up again says nothing, so its trouble is over once it isn't repeated.
    until: Option<Instant>,
}

enum Failure {
    Watcher(Box<watcher::Error>),
    Deadline,
}

impl<K: Kind> Cache<K> {
    pub fn snapshot(&self) -> Option<Objects<K>> {
        locked(&self.objects).clone()
    }

    pub fn is_synced(&self) -> bool {
        locked(&self.objects).is_some()
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Object<K>>> {
        locked(&self.objects).as_ref()?.get(key).cloned()
    }

    pub fn filtered(&self, wanted: impl Fn(&Object<K>) -> bool) -> Vec<Arc<Object<K>>> {
        locked(&self.objects)
            .iter()
            .flat_map(Objects::values)
            .filter(|object| wanted(object))
            .cloned()
            .collect()
    }

    /// Why it may not be current.
    pub fn trouble(&self) -> Option<String> {
        match &*locked(&self.trouble) {
            Some(Trouble { why, until }) if until.is_none_or(|until| Instant::now() < until) => {
                Some(why.clone())
            }
            _ => (!self.is_synced()).then(|| format!("{} haven't been listed yet", K::PLURAL)),
        }
    }

    /// While the server is away, and through a new list, the last whole copy stands.
    /// `is_absence` says whether a refusal means that the cluster lacks the kind.
    pub async fn follow<Absence: Future<Output = bool>>(
        &self,
        client: &Client,
        changes: &Changes,
        need: Need,
        is_absence: impl Fn() -> Absence,
    ) {
        if need == Need::Unused {
            return self.replace(Objects::new(), changes);
        }
        let mut presence = Presence::UNKNOWN;
        for (at, version) in K::VERSIONS.iter().enumerate().cycle() {
            let mut events = std::pin::pin!(watch::<K>(client, version));
            let mut listing = Some(Objects::new());
            loop {
                let patience = if listing.is_some() { LIST_DEADLINE } else { Duration::MAX };
                let failure = match tokio::time::timeout(patience, events.next()).await {
                    Ok(Some(Ok(event))) => {
                        if !matches!(event, Event::Init) {
                            presence = presence.after(Answer::Listed);
                        }
                        self.take(event, version, &mut listing, changes);
                        continue;
                    }
                    Ok(Some(Err(error))) => Failure::Watcher(error.into()),
                    _ => Failure::Deadline,
                };
                if failure.is_not_found() && at + 1 < K::VERSIONS.len() {
                    break;
                }
                let is_believed = need == Need::Optional && failure.is_refusal() && is_absence().await;
                presence = presence.after(if is_believed { Answer::Refused } else { Answer::Failed });
                let pause = match presence {
                    Presence::Absent if is_believed => self.go_without(&failure, changes),
                    Presence::Unknown { .. } if is_believed => RETRY,
                    _ => self.report(&failure, listing.is_some()),
                };
                tokio::time::sleep(pause).await;
                if failure.is_not_found() {
                    break;
                }
                if matches!(failure, Failure::Deadline) {
                    events.set(watch::<K>(client, version));
                }
            }
        }
    }

    fn take(
        &self,
        event: Event<DynamicObject>,
        version: &'static str,
        listing: &mut Option<Objects<K>>,
        changes: &Changes,
    ) {
        let read = |object| Object::<K>::read(object, version);
        let (old, new) = match event {
            Event::Init => return *listing = Some(Objects::new()),
            Event::InitApply(object) => {
                let object = read(object);
                return drop(listing.get_or_insert_default().insert(object.key(), object));
            }
            Event::InitDone => return self.replace(listing.take().unwrap_or_default(), changes),
            Event::Apply(object) => {
                let object = read(object);
                (
                    locked(&self.objects).get_or_insert_default().insert(object.key(), object.clone()),
                    Some(object),
                )
            }
            Event::Delete(object) => {
                (locked(&self.objects).get_or_insert_default().remove(&read(object).key()), None)
            }
        };
        let is_same = old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| old.asks_the_same_as(new));
        match K::BEARING {
            Bearing::Routing => {
                changes.wanted.send_if_modified(|()| !is_same);
                changes.any.send_replace(());
            }
            Bearing::Endpoints if !is_same => changes.services.send_modify(|services| {
                let of =
                    |slice: &Arc<Object<K>>| Some((slice.namespace.clone(), slice.service()?.to_owned()));
                services.extend(old.iter().chain(&new).filter_map(of));
            }),
            Bearing::Endpoints | Bearing::Nothing => {}
        }
    }

    fn replace(&self, objects: Objects<K>, changes: &Changes) {
        (*locked(&self.objects), *locked(&self.trouble)) = (Some(objects), None);
        changes.wanted.send_replace(());
        changes.any.send_replace(());
    }

    /// These two give the time until the next try.
    fn go_without(&self, failure: &Failure, changes: &Changes) -> Duration {
        if !self.is_synced() {
            tracing::warn!(kind = K::KIND, error = %failure, "this kind needs its CRD and RBAC; going on without");
            self.replace(Objects::new(), changes);
        }
        *locked(&self.trouble) = None;
        ABSENT_RETRY
    }

    fn report(&self, failure: &Failure, is_listing: bool) -> Duration {
        let help = failure.is_refusal().then_some("install this kind's CRD, and snigate's RBAC for it");
        throttled!(warn, kind = K::KIND, error = %failure, help, "can't watch the API server; the last table serves on");
        let until = (!is_listing).then(|| Instant::now() + 3 * RETRY);
        *locked(&self.trouble) =
            Some(Trouble { why: format!("can't watch {}: {failure}", K::PLURAL), until });
        RETRY
    }
}

fn watch<K: Kind>(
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

impl Failure {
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

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Watcher(error) => f.write_str(&with_causes(&**error)),
            Self::Deadline => write!(f, "the API server didn't answer a list within {LIST_DEADLINE:?}"),
        }
    }
}
