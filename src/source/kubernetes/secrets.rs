//! The Domains' store, in Secrets. It reads from the cache, and only the Lease's holder writes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::time::{Duration, Instant};

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::{Api, ResourceExt};

use super::cluster::{ClusterLink, api_error};
use super::objects::{ObjectKey, object_key};
use crate::domain::issuer::is_forgotten;
use crate::domain::store::{Annotation, Files, KEY, REQUEST, Store, StoreKey};
use crate::model::ObjectName;
use crate::pki::Fingerprint;

/// Marks the Secrets that are ours to change.
const LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "snigate");
const TLS_TYPE: &str = "kubernetes.io/tls";
const CHALLENGE_PREFIX: &str = "challenge.";
const PATIENCE: Duration = Duration::from_secs(10);
/// The time that the other replicas' watches get to show a challenge that ours has shown.
const REPLICA_LAG: Duration = Duration::from_secs(1);
/// Several orders may be changing the records at once.
const CONFLICT_RETRIES: usize = 20;

pub struct Secrets(pub ClusterLink);

impl Secrets {
    fn key(&self, slot: &StoreKey) -> ObjectKey {
        let own = |name: &str| object_key(&self.0.settings.namespace, name);
        let beside = |of: &ObjectName, suffix| object_key(of.namespace(), &format!("{}-{suffix}", of.name()));
        match slot {
            StoreKey::Authority => own("snigate-ca"),
            StoreKey::Account(directory) => own(&format!("snigate-acme-{directory}")),
            StoreKey::Platform => own("snigate-platform"),
            StoreKey::Certificate(domain) => beside(domain, "tls"),
            StoreKey::Identity(domain) => beside(domain, "identity"),
        }
    }

    /// Holds notes, open orders and pending challenges, in the gateway's namespace, where no tenant can change them.
    fn records(&self) -> ObjectKey {
        (self.0.settings.namespace.clone(), format!("{}-records", self.0.lease.name))
    }

    fn record(&self, name: &str) -> Option<Vec<u8>> {
        Some(self.0.cluster.secrets.get(&self.records())?.body.data.get(name)?.0.clone())
    }

    fn set_record(&self, name: &str, content: Option<Vec<u8>>) -> io::Result<()> {
        self.change(&self.records(), |secret| {
            let data = secret.data.get_or_insert_default();
            data.retain(|known, content| known != name && !is_forgotten(&content.0));
            data.extend(content.clone().map(|content| (name.to_owned(), ByteString(content))));
            Ok(())
        })
    }

    /// A Secret's keys are short and plain, which a Domain's name or a token needn't be.
    fn note_name(&self, slot: &StoreKey, note: Annotation) -> String {
        format!("{}.{}", &Fingerprint::of(self.place(slot).as_bytes()).as_str()[..32], note.name())
    }

    /// The Secret as the server has it, or a new one. One that we may not or can't write is an error.
    async fn fetch(&self, (namespace, name): &ObjectKey) -> io::Result<Secret> {
        let api = Api::<Secret>::namespaced(self.0.client.clone(), namespace);
        let mut secret = api.get_opt(name).await.map_err(api_error)?.unwrap_or_default();
        let maker = secret.labels_mut().insert(LABEL.0.to_owned(), LABEL.1.to_owned());
        let refuse = |why: &str| Err(io::Error::other(format!("the Secret {namespace}/{name} {why}")));
        if maker.as_deref() != Some(LABEL.1) && secret.metadata.uid.is_some() {
            let label = format!("{}={}", LABEL.0, LABEL.1);
            return refuse(&format!(
                "wasn't made by snigate, and is left alone; remove it, or label it {label}"
            ));
        }
        if secret.immutable == Some(true) {
            return refuse("is immutable; make it anew without that");
        }
        // The other built-in types demand keys of their own.
        if let Some(other) =
            secret.type_.as_deref().filter(|it| it.contains("kubernetes.io/") && *it != TLS_TYPE)
        {
            return refuse(&format!("has the type {other}; make it anew as Opaque"));
        }
        secret.metadata.name = Some(name.clone());
        Ok(secret)
    }

    /// Returns once the cache shows the change, so that nothing is decided on what it replaced.
    fn change(&self, key: &ObjectKey, edit: impl Fn(&mut Secret) -> io::Result<()>) -> io::Result<()> {
        let api = Api::<Secret>::namespaced(self.0.client.clone(), &key.0);
        let params = PostParams::default();
        let written = self.block_on(async {
            for _ in 0..CONFLICT_RETRIES {
                let mut secret = self.fetch(key).await?;
                edit(&mut secret)?;
                if !self.0.lease.is_held() {
                    return Err(io::Error::other("another replica has the Lease"));
                }
                let written = match secret.metadata.uid {
                    Some(_) => api.replace(&key.1, &params, &secret).await,
                    None => api.create(&params, &secret).await,
                };
                match written {
                    Err(kube::Error::Api(status)) if status.code == 409 => {}
                    written => return written.map_err(api_error),
                }
            }
            Err(io::Error::other("the Secret keeps changing"))
        })?;
        // Versions are decimal numbers that only grow.
        let order = |version: &str| (version.len(), version.to_owned());
        let written = order(written.metadata.resource_version.as_deref().unwrap_or_default());
        let started = Instant::now();
        while self.0.cluster.secrets.get(key).is_none_or(|cached| order(&cached.resource_version) < written) {
            if started.elapsed() > PATIENCE {
                return Err(io::Error::other("the watch of Secrets doesn't show what was written"));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    fn block_on<T>(&self, request: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        self.0.runtime.block_on(async { tokio::time::timeout(PATIENCE, request).await? })
    }

    /// Forgets the challenges of a holder that died in the middle of an order.
    pub fn clear_challenges(&self) -> io::Result<()> {
        let Some(records) = self.0.cluster.secrets.get(&self.records()) else { return Ok(()) };
        let mut stale = records.body.data.keys().filter(|name| name.starts_with(CHALLENGE_PREFIX));
        stale.try_for_each(|name| self.set_record(name, None))
    }
}

impl Store for Secrets {
    fn place(&self, slot: &StoreKey) -> String {
        let (namespace, name) = self.key(slot);
        format!("the Secret {namespace}/{name}")
    }

    fn read(&self, slot: &StoreKey) -> io::Result<Files> {
        let secret = self.0.cluster.secrets.get(&self.key(slot));
        // A TLS Secret can't lack its two keys, so an empty one stands for none.
        let present =
            secret.iter().flat_map(|secret| &secret.body.data).filter(|(_, content)| !content.0.is_empty());
        Ok(present.map(|(name, content)| (name.clone(), content.0.clone())).collect())
    }

    fn foreign_certificate(&self, slot: &StoreKey) -> Option<Vec<u8>> {
        Some(self.0.cluster.foreign_secrets.get(&self.key(slot))?.body.data.chain.0.clone())
    }

    fn stamp(&self, slot: &StoreKey) -> u64 {
        let mut stamp = DefaultHasher::new();
        let secret = self.0.cluster.secrets.get(&self.key(slot));
        secret.as_ref().map(|secret| &secret.resource_version).hash(&mut stamp);
        self.foreign_certificate(slot).hash(&mut stamp);
        self.record(&self.note_name(slot, Annotation::Attempts)).hash(&mut stamp);
        stamp.finish()
    }

    fn write(&self, slot: &StoreKey, files: Files) -> io::Result<()> {
        self.change(&self.key(slot), |secret| {
            let old = secret.data.take().unwrap_or_default();
            if *slot == StoreKey::Authority && !old.is_empty() {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            let files = files.iter().map(|(name, content)| (name.clone(), ByteString(content.clone())));
            let data = secret.data.insert(files.collect());
            if let StoreKey::Certificate(domain) | StoreKey::Identity(domain) = slot {
                let owner = self.0.cluster.domains.get(&object_key(domain.namespace(), domain.name()));
                secret.metadata.owner_references =
                    Some(vec![owner.ok_or_else(|| io::Error::other("the Domain is gone"))?.as_owner()]);
                // A Secret's type can't be changed.
                secret.type_.get_or_insert_with(|| TLS_TYPE.to_owned());
                data.extend(old.get(REQUEST).map(|request| (REQUEST.to_owned(), request.clone())));
                // With a request, the key is the workload's, which may keep it here. A TLS Secret can't lack the entry.
                data.entry(KEY.to_owned()).or_insert_with(|| old.get(KEY).cloned().unwrap_or_default());
            }
            Ok(())
        })
    }

    fn annotation(&self, slot: &StoreKey, note: Annotation) -> io::Result<Option<Vec<u8>>> {
        Ok(self.record(&self.note_name(slot, note)))
    }

    fn annotate(&self, slot: &StoreKey, note: Annotation, content: Option<Vec<u8>>) -> io::Result<()> {
        // An order is noted before it is placed, and one whose result couldn't be stored is a waste.
        self.block_on(self.fetch(&self.key(slot)))?;
        self.set_record(&self.note_name(slot, note), content)
    }

    fn is_writer(&self) -> io::Result<bool> {
        Ok(self.0.lease.is_held())
    }

    fn retire(&self) {
        self.0.runtime.block_on(self.0.lease.resign());
    }

    fn copies_platform_certificate(&self) -> bool {
        true
    }

    fn challenge(&self, token: &str) -> Option<String> {
        String::from_utf8(self.record(&challenge_name(token))?).ok()
    }

    fn set_challenge(&self, token: &str, answer: Option<String>) -> io::Result<()> {
        let lag = if answer.is_some() { REPLICA_LAG } else { Duration::ZERO };
        self.set_record(&challenge_name(token), answer.map(String::into_bytes))
            .map(|()| std::thread::sleep(lag))
    }
}

fn challenge_name(token: &str) -> String {
    format!("{CHALLENGE_PREFIX}{}", Fingerprint::of(token.as_bytes()).as_str())
}
