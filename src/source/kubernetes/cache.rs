//! A copy of one kind's objects, kept current by a watch.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt};
use kube::api::DynamicObject;
use kube::runtime::watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use tokio::sync::watch;

use super::objects::{ChangeImpact, KubeKind, KubeObject, KubeObjects, ObjectKey, object_key};
use crate::model::with_causes;
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

const RETRY: Duration = Duration::from_secs(1);
/// How soon a CRD that is installed later is noticed.
const ABSENT_RETRY: Duration = Duration::from_secs(10);
/// The time allowed for each page of a list, which has 500 objects.
const LIST_DEADLINE: Duration = Duration::from_secs(15);
/// A watch is renewed this often, which bounds how long a dead connection goes unnoticed.
const WATCH_SECONDS: u32 = 60;

type Watched = Event<DynamicObject>;
/// The objects of a list that is under way.
type ListProgress<K> = Option<KubeObjects<K>>;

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
    /// Why the gateway goes without the kind, after a [`ListOutcome::Excused`].
    excuse: Mutex<Option<&'static str>>,
}

#[derive(Clone)]
struct WatchTrouble {
    why: String,
    /// A watch that is taken up again says nothing, so its trouble is over once it isn't repeated.
    until: Option<Instant>,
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
        let objects = locked(&self.objects);
        objects.iter().flat_map(KubeObjects::values).filter(|object| wanted(object)).cloned().collect()
    }

    /// Why the copy is empty, whatever objects the cluster may have.
    pub fn excuse(&self) -> Option<&'static str> {
        *locked(&self.excuse)
    }

    /// Why the copy may not be current.
    pub fn trouble(&self) -> Option<String> {
        let trouble = locked(&self.trouble).clone();
        let lasting = trouble.filter(|trouble| trouble.until.is_none_or(|until| Instant::now() < until));
        let unlisted = || (!self.is_synced()).then(|| format!("{} haven't been listed yet", K::PLURAL));
        lasting.map(|trouble| trouble.why).or_else(unlisted)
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
                // `None` stands for the deadline.
                let error = match tokio::time::timeout(patience, events.next()).await {
                    Ok(Some(Ok(event))) => {
                        if !matches!(event, Event::Init) {
                            presence = presence.after(ListOutcome::Listed);
                        }
                        self.take(event, version, &mut listing, changes);
                        continue;
                    }
                    Ok(Some(Err(error))) => Some(error),
                    _ => None,
                };
                let is_unserved = error.as_ref().is_some_and(is_not_found);
                if is_unserved && at + 1 < K::VERSIONS.len() {
                    break;
                }
                let help = error.as_ref().is_some_and(is_refusal).then_some(help);
                let answer = if help.is_some() { judge_refusal().await } else { ListOutcome::Failed };
                presence = presence.after(answer);
                let pause = match (presence, answer) {
                    (KindPresence::Absent, ListOutcome::Refused) => self.go_without(None, changes),
                    (KindPresence::Absent, ListOutcome::Excused(why)) => self.go_without(Some(why), changes),
                    (KindPresence::Unknown { .. }, ListOutcome::Refused) => RETRY,
                    (KindPresence::Unknown { .. }, _) => {
                        // If the kind counted as empty until its CRD came, no new table may be built on that.
                        *locked(&self.objects) = None;
                        self.report(error.as_ref(), help, true)
                    }
                    _ => self.report(error.as_ref(), help, listing.is_some()),
                };
                tokio::time::sleep(pause).await;
                if is_unserved {
                    break;
                }
                if error.is_none() {
                    events.set(watch::<K>(client, version));
                }
            }
        }
    }

    fn take(&self, event: Watched, version: &'static str, listing: &mut ListProgress<K>, changes: &Changes) {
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
                let slices = old.iter().chain(&new);
                services.extend(slices.filter_map(|it| Some(object_key(&it.namespace, it.service()?))));
            }),
            ChangeImpact::Endpoints | ChangeImpact::Nothing => {}
        }
    }

    pub fn replace(&self, objects: KubeObjects<K>, changes: &Changes) {
        self.store(objects, None, changes);
    }

    fn store(&self, objects: KubeObjects<K>, excuse: Option<&'static str>, changes: &Changes) {
        *locked(&self.excuse) = excuse;
        *locked(&self.objects) = Some(objects);
        *locked(&self.trouble) = None;
        changes.wanted.send_replace(());
        changes.any.send_replace(());
    }

    /// Gives the time until the next try.
    fn go_without(&self, excuse: Option<&'static str>, changes: &Changes) -> Duration {
        if !self.is_synced() || self.excuse() != excuse {
            let why = excuse.unwrap_or("the cluster lacks a CRD");
            tracing::info!(kind = K::KIND, "{why}; going on without this kind");
            self.store(KubeObjects::new(), excuse, changes);
        }
        *locked(&self.trouble) = None;
        ABSENT_RETRY
    }

    /// Gives the time until the next try.
    fn report(&self, error: Option<&watcher::Error>, help: Option<&str>, is_listing: bool) -> Duration {
        let failure = match error {
            Some(error) => with_causes(error),
            None => format!("the API server didn't answer a list within {LIST_DEADLINE:?}"),
        };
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
) -> impl Stream<Item = watcher::Result<Watched>> + use<K> {
    let mut config = watcher::Config::default().timeout(WATCH_SECONDS);
    config.label_selector = K::LABELS.map(str::to_owned);
    config.field_selector = K::FIELDS.map(str::to_owned);
    watcher::watcher(Api::all_with(client.clone(), &K::resource(version)), config)
}

/// The server doesn't serve this version, or no longer does.
fn is_not_found(error: &watcher::Error) -> bool {
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchError(status) => status.code == 404,
        _ => false,
    }
}

/// How many refusals in a row make an optional kind absent. A server that has just started takes a moment to show its CRDs.
const ABSENT_AFTER: u8 = 3;

/// Whether a list was answered as it is when the kind's CRD, or the right to read it, is missing.
pub fn is_refusal(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if matches!(status.code, 403 | 404))
}

/// Whether the cluster has a kind for us. Only `Absent` lets a kind count as empty without a list.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KindPresence {
    Unknown { refusals: u8 },
    Absent,
    Present,
}

/// What came of asking for a kind's objects.
#[derive(Clone, Copy, Debug)]
pub enum ListOutcome {
    /// A list, or a part of one.
    Listed,
    /// A 403 or a 404 for an optional kind, from a working server that has no CRD for it.
    Refused,
    /// A 403 or a 404 for a kind whose CRD the server has. The kind may have objects.
    Denied,
    /// A 403 or a 404, from a working server, for a kind whose objects only ever let clients in. It says what is missing.
    Excused(&'static str),
    /// Any other error. A server that is starting refuses everything for a moment.
    Failed,
}

impl KindPresence {
    pub const UNKNOWN: Self = Self::Unknown { refusals: 0 };

    pub fn after(self, answer: ListOutcome) -> Self {
        match (self, answer) {
            (_, ListOutcome::Listed) | (Self::Present, _) => Self::Present,
            (_, ListOutcome::Denied) => Self::UNKNOWN,
            (Self::Absent, _) | (_, ListOutcome::Excused(_)) => Self::Absent,
            (Self::Unknown { .. }, ListOutcome::Failed) => Self::UNKNOWN,
            (Self::Unknown { refusals }, ListOutcome::Refused) if refusals + 1 < ABSENT_AFTER => {
                Self::Unknown { refusals: refusals + 1 }
            }
            (Self::Unknown { .. }, ListOutcome::Refused) => Self::Absent,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::KindPresence::{Absent, Present, Unknown};
    use super::ListOutcome::{Denied, Excused, Failed, Listed, Refused};
    use super::*;
    use kube::core::Status;

    #[test]
    fn only_refusals_in_a_row_make_a_kind_absent() {
        let cases: &[(&[ListOutcome], KindPresence)] = &[
            (&[Refused, Refused], Unknown { refusals: 2 }),
            (&[Refused, Refused, Refused], Absent),
            (&[Failed, Failed, Refused], Unknown { refusals: 1 }),
            (&[Failed; 10], Unknown { refusals: 0 }),
            (&[Refused, Refused, Failed, Refused, Refused], Unknown { refusals: 2 }),
            (&[Refused, Failed, Refused, Refused, Refused], Absent),
            (&[Refused, Refused, Refused, Failed], Absent),
            (&[Refused, Refused, Refused, Listed], Present),
            (&[Denied; 10], Unknown { refusals: 0 }),
            (&[Refused, Refused, Refused, Denied], Unknown { refusals: 0 }),
            (&[Listed, Denied], Present),
            (&[Failed, Excused("")], Absent),
            (&[Listed, Excused("")], Present),
            (&[Refused, Refused, Listed, Refused], Present),
            (&[Listed, Refused, Refused, Refused, Failed], Present),
        ];
        for (answers, expected) in cases {
            let presence = answers.iter().copied().fold(KindPresence::UNKNOWN, KindPresence::after);
            assert_eq!(presence, *expected, "{answers:?}");
        }
    }

    #[test]
    fn only_a_list_answered_403_or_404_is_a_refusal() {
        let answer = |code| kube::Error::Api(Status::failure("", "").with_code(code).boxed());
        for code in [401, 403, 404, 410, 429, 500] {
            let expected = [403, 404].contains(&code);
            assert_eq!(is_refusal(&watcher::Error::InitialListFailed(answer(code))), expected, "{code}");
            assert!(!is_refusal(&watcher::Error::WatchStartFailed(answer(code))), "{code}");
        }
    }
}
