//! A copy of one kind's objects, kept current by a watch.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::DynamicObject;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use serde_json::Value;
use tokio::sync::watch;

use super::objects::Kind;
use crate::model::text::with_causes;
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

const RETRY: Duration = Duration::from_secs(1);
/// How many refusals in a row make an optional kind absent. Rights that were just granted take a moment to apply.
const ABSENT_AFTER: u8 = 3;
/// How soon a CRD that is installed later is noticed.
const ABSENT_RETRY: Duration = Duration::from_secs(10);
/// A watch is renewed this often, which bounds how long a dead connection goes unnoticed.
const WATCH_SECONDS: u32 = 60;

/// A namespace, which is empty for a kind of the cluster, and a name.
pub type Key = (String, String);
pub type Objects<K> = BTreeMap<Key, Arc<Object<K>>>;

pub struct Object<K> {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: Option<i64>,
    pub created: Option<Timestamp>,
    pub labels: BTreeMap<String, String>,
    pub owners: Vec<OwnerReference>,
    pub body: K,
    /// Why the body is only a default.
    pub unreadable: Option<String>,
    pub status: Value,
}

impl<K: Kind> Object<K> {
    pub(super) fn read(DynamicObject { metadata, mut data, .. }: DynamicObject) -> Arc<Self> {
        let body = K::deserialize(&data).map_err(|error| error.to_string());
        Arc::new(Self {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            generation: metadata.generation,
            created: metadata
                .creation_timestamp
                .and_then(|time| Timestamp::from_second(time.0.as_second()).ok()),
            labels: metadata.labels.unwrap_or_default(),
            owners: metadata.owner_references.unwrap_or_default(),
            unreadable: body.as_ref().err().cloned(),
            body: body.unwrap_or_default(),
            status: data.get_mut("status").filter(|_| K::KEEPS_STATUS).map(Value::take).unwrap_or_default(),
        })
    }

    pub fn key(&self) -> Key {
        (self.namespace.clone(), self.name.clone())
    }

    /// Orders the older first, and those of one second by name, as Gateway API breaks ties.
    pub fn seniority(&self) -> (Option<Timestamp>, String) {
        (self.created, format!("{}/{}", self.namespace, self.name))
    }

    pub fn as_owner(&self) -> OwnerReference {
        OwnerReference {
            api_version: K::resource().api_version,
            kind: K::KIND.to_owned(),
            name: self.name.clone(),
            uid: self.uid.clone(),
            ..Default::default()
        }
    }

    fn asks_the_same_as(&self, other: &Self) -> bool {
        (&self.uid, self.generation, &self.labels, &self.body)
            == (&other.uid, other.generation, &other.labels, &other.body)
    }
}

/// Where caches say that they have changed.
#[derive(Clone, Default)]
pub struct Changes {
    /// In what bears on routing.
    pub wanted: watch::Sender<()>,
    /// In anything, status included.
    pub any: watch::Sender<()>,
}

/// `None` until the first list has ended.
#[derive(Default)]
pub struct Cache<K>(Mutex<Option<Objects<K>>>);

impl<K: Kind> Cache<K> {
    pub fn snapshot(&self) -> Option<Objects<K>> {
        locked(&self.0).clone()
    }

    pub fn is_synced(&self) -> bool {
        locked(&self.0).is_some()
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Object<K>>> {
        locked(&self.0).as_ref()?.get(key).cloned()
    }

    /// While the server is away, and through a new list, the last whole copy stands.
    /// `server_works` says whether a refusal can be believed.
    pub async fn follow<Works: Future<Output = bool>>(
        &self,
        client: Client,
        changes: Changes,
        server_works: impl Fn() -> Works,
    ) {
        let config = watcher::Config {
            label_selector: Some(K::SELECTOR.to_owned()).filter(|selector| !selector.is_empty()),
            ..Default::default()
        };
        let mut events = std::pin::pin!(watcher::watcher(
            Api::<DynamicObject>::all_with(client, &K::resource()),
            config.timeout(WATCH_SECONDS)
        ));
        let (mut listing, mut presence) = (Objects::new(), Presence::UNKNOWN);
        while let Some(event) = events.next().await {
            let matters = match event {
                Ok(Event::Init) => {
                    listing.clear();
                    continue;
                }
                Ok(Event::InitApply(object)) => {
                    presence = presence.after(Answer::Listed);
                    let object = Object::read(object);
                    listing.insert(object.key(), object);
                    continue;
                }
                Ok(Event::InitDone) => {
                    presence = presence.after(Answer::Listed);
                    *locked(&self.0) = Some(std::mem::take(&mut listing));
                    true
                }
                Ok(Event::Apply(object)) => {
                    let object = Object::<K>::read(object);
                    let old = locked(&self.0).get_or_insert_default().insert(object.key(), object.clone());
                    old.is_none_or(|old| !old.asks_the_same_as(&object))
                }
                Ok(Event::Delete(object)) => {
                    locked(&self.0).get_or_insert_default().remove(&Object::<K>::read(object).key()).is_some()
                }
                Err(error) => {
                    let is_believed = K::OPTIONAL && is_refusal(&error) && server_works().await;
                    presence = presence.after(if is_believed { Answer::Refused } else { Answer::Failed });
                    tokio::time::sleep(self.bear_with(&error, presence, &changes)).await;
                    continue;
                }
            };
            if matters {
                changes.wanted.send_replace(());
            }
            changes.any.send_replace(());
        }
    }

    /// Reports an error, and gives the time until the next try.
    fn bear_with(&self, error: &watcher::Error, presence: Presence, changes: &Changes) -> Duration {
        match presence {
            Presence::Absent => {
                if !self.is_synced() {
                    tracing::warn!(
                        kind = K::KIND,
                        error = with_causes(error),
                        "Domains need this kind's CRD and RBAC; going on without"
                    );
                    *locked(&self.0) = Some(Objects::new());
                    changes.wanted.send_replace(());
                }
                ABSENT_RETRY
            }
            // An installation without Domains starts this way, and is told once.
            Presence::Unknown { .. } if K::OPTIONAL && is_refusal(error) => RETRY,
            Presence::Unknown { .. } | Presence::Present => {
                let help = match (is_refusal(error), K::OPTIONAL) {
                    (false, _) => None,
                    (true, false) => Some("install the Gateway API CRDs and snigate's RBAC"),
                    (true, true) => {
                        Some("restore the CRDs and the RBAC for Domains, or restart to go on without")
                    }
                };
                throttled!(
                    warn,
                    kind = K::KIND,
                    error = with_causes(error),
                    help,
                    "can't watch the API server; the last table serves on"
                );
                RETRY
            }
        }
    }
}

/// Whether a list was answered as it is when the kind's CRD, or the right to read it, is missing.
fn is_refusal(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if matches!(status.code, 403 | 404))
}

/// Whether the cluster has a kind for us. Only `Absent` lets a kind count as empty without a list.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Presence {
    Unknown { refusals: u8 },
    Absent,
    Present,
}

/// What came of asking for a kind's objects.
#[derive(Clone, Copy, Debug)]
enum Answer {
    /// A list, or a part of one.
    Listed,
    /// A 403 or a 404 for an optional kind, from a server that is known to work.
    Refused,
    /// Any other error. A server that is starting refuses everything for a moment.
    Failed,
}

impl Presence {
    const UNKNOWN: Self = Self::Unknown { refusals: 0 };

    fn after(self, answer: Answer) -> Self {
        match (self, answer) {
            (_, Answer::Listed) | (Self::Present, _) => Self::Present,
            (Self::Absent, _) => Self::Absent,
            (Self::Unknown { .. }, Answer::Failed) => Self::UNKNOWN,
            (Self::Unknown { refusals }, Answer::Refused) if refusals + 1 < ABSENT_AFTER => {
                Self::Unknown { refusals: refusals + 1 }
            }
            (Self::Unknown { .. }, Answer::Refused) => Self::Absent,
        }
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::Answer::{Failed, Listed, Refused};
    use super::Presence::{Absent, Present, Unknown};
    use super::*;

    #[test]
    fn only_refusals_in_a_row_make_a_kind_absent() {
        let cases: &[(&[Answer], Presence)] = &[
            (&[Refused, Refused], Unknown { refusals: 2 }),
            (&[Refused, Refused, Refused], Absent),
            (&[Failed, Failed, Refused], Unknown { refusals: 1 }),
            (&[Failed; 10], Unknown { refusals: 0 }),
            (&[Refused, Refused, Failed, Refused, Refused], Unknown { refusals: 2 }),
            (&[Refused, Failed, Refused, Refused, Refused], Absent),
            (&[Refused, Refused, Refused, Failed], Absent),
            (&[Refused, Refused, Refused, Listed], Present),
            (&[Refused, Refused, Listed, Refused], Present),
            (&[Listed, Refused, Refused, Refused, Failed], Present),
        ];
        for (answers, expected) in cases {
            assert_eq!(
                answers.iter().copied().fold(Presence::UNKNOWN, Presence::after),
                *expected,
                "{answers:?}"
            );
        }
    }

    #[test]
    fn only_a_list_answered_403_or_404_is_a_refusal() {
        let answer = |code| kube::Error::Api(Status::failure("", "").with_code(code).boxed());
        for (code, expected) in
            [(401, false), (403, true), (404, true), (410, false), (429, false), (500, false)]
        {
            assert_eq!(is_refusal(&watcher::Error::InitialListFailed(answer(code))), expected, "{code}");
            assert!(!is_refusal(&watcher::Error::WatchStartFailed(answer(code))), "{code}");
        }
    }
}
