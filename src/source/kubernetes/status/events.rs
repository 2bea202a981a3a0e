//! Writes a warning Event for each notice, once.

use std::collections::HashSet;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, EventSource};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};

use crate::model::text::with_causes;
use crate::pki::Fingerprint;
use crate::source::kubernetes::link::Link;
use crate::source::kubernetes::lower::Notice;
use crate::telemetry::log::throttled;

/// Status comes first, so a flood of faults is told of slowly.
const EVENTS_PER_PASS: usize = 25;
const DEADLINE: Duration = Duration::from_secs(2);
/// The API server forgets an Event after this many seconds, so one that still holds is written again.
const LIFETIME: i64 = 3600;

#[derive(Default)]
pub struct EventWriter {
    /// The names of the Events that have been written, and still hold.
    written: HashSet<String>,
}

impl EventWriter {
    /// Says whether any are left for another pass.
    pub async fn send(&mut self, link: &Link, notices: Vec<Notice>) -> bool {
        let earlier = std::mem::take(&mut self.written);
        let mut unsent = Vec::new();
        let now = k8s_openapi::jiff::Timestamp::now();
        for notice in notices {
            // Every replica makes the same name, so a new leader repeats nothing.
            let essence = format!("{:?} {} {}", notice.about.uid, notice.message, now.as_second() / LIFETIME);
            let name = format!("snigate.{}", &Fingerprint::of(essence.as_bytes()).as_str()[..32]);
            if earlier.contains(&name) { _ = self.written.insert(name) } else { unsent.push((name, notice)) }
        }
        let has_more = unsent.len() > EVENTS_PER_PASS;
        for (name, Notice { about, reason, message }) in unsent.into_iter().take(EVENTS_PER_PASS) {
            let api = Api::namespaced(link.client.clone(), about.namespace.as_deref().unwrap_or_default());
            let event = Event {
                metadata: ObjectMeta { name: Some(name.clone()), ..Default::default() },
                involved_object: about,
                type_: Some("Warning".to_owned()),
                reason: Some(reason.to_owned()),
                message: Some(message),
                source: Some(EventSource { component: Some(link.lease.name.clone()), host: None }),
                first_timestamp: Some(Time(now)),
                last_timestamp: Some(Time(now)),
                count: Some(1),
                ..Default::default()
            };
            match tokio::time::timeout(DEADLINE, api.create(&PostParams::default(), &event)).await {
                Ok(Ok(_)) => {}
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => {}
                Ok(Err(error @ kube::Error::Api(_))) => {
                    throttled!(warn, error = with_causes(&error), "can't write an Event")
                }
                _ => return true,
            }
            self.written.insert(name);
        }
        has_more
    }
}
