//! An ACME server, and our account there.

use std::sync::Arc;
use std::time::Duration;

use instant_acme::{Account, CertificateIdentifier, ExternalAccountKey, NewAccount};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

use super::acme_client::AcmeClient;
use super::acme_error::OrderError;
use super::acme_order::{OrderRun, Wanted, ask};
use super::acme_settings::AcmeSettings;
use super::records::OpenOrder;
use super::renewal_info::RenewalInfo;
use crate::domain::reconcile::RenewalAdvice;
use crate::domain::store::{ACCOUNT, ACCOUNT_BINDING, Files, Store, StoreKey, in_background};
use crate::pki::Fingerprint;

const ORDERS_AT_ONCE: usize = 4;
/// An order has time for both spells of polling, and the requests around them.
const ORDER_DEADLINE: Duration = Duration::from_secs(240);

pub struct Acme {
    settings: AcmeSettings,
    digest: Fingerprint,
    permits: Semaphore,
    /// Held while an account is looked for or made, so that only one is made.
    account: Mutex<()>,
    renewal_info: RenewalInfo,
}

impl Acme {
    pub fn new(settings: AcmeSettings) -> Self {
        Self {
            digest: settings.digest(),
            settings,
            permits: Semaphore::new(ORDERS_AT_ONCE),
            account: Mutex::default(),
            renewal_info: RenewalInfo::default(),
        }
    }

    pub fn directory(&self) -> &str {
        &self.settings.directory
    }

    pub fn settings_digest(&self) -> &Fingerprint {
        &self.digest
    }

    /// Limits the orders under way. Hold it until the order has ended.
    pub async fn permit(&self) -> Option<SemaphorePermit<'_>> {
        self.permits.acquire().await.ok()
    }

    pub async fn renewal_advice(&self, certificate: &CertificateIdentifier<'_>) -> RenewalAdvice {
        self.renewal_info.advice(&self.settings, certificate).await
    }

    /// Takes up `open` where it was left, or places it. Gives the chain in PEM.
    pub async fn order(
        &self,
        wanted: &Wanted<'_>,
        open: &mut OpenOrder,
        store: &Arc<dyn Store>,
    ) -> Result<String, OrderError> {
        let client = &AcmeClient::new(&self.settings)?;
        let run = OrderRun { client, store, wanted, profile: self.settings.profile.as_deref() };
        let ordered = async {
            let account = self.account(client, store, None).await?;
            match run.complete(&account, open).await {
                Err(error) if error.may_be_the_account() && is_closed(client, &account).await => {
                    let account = self.account(client, store, Some(account.id())).await;
                    let account = account.map_err(|error| OrderError::NoNewAccount(error.into()))?;
                    run.complete(&account, open).await
                }
                result => result,
            }
        };
        tokio::time::timeout(ORDER_DEADLINE, ordered).await.unwrap_or(Err(OrderError::TimedOut))
    }

    /// The stored account, unless that is the `closed` one or lacks our binding; else a new one.
    async fn account(
        &self,
        client: &AcmeClient,
        store: &Arc<dyn Store>,
        closed: Option<&str>,
    ) -> Result<Account, OrderError> {
        let _only_one = self.account.lock().await;
        let builder = || Account::builder_with_http(Box::new(client.clone()));
        let slot = StoreKey::Account(Fingerprint::of(self.directory().as_bytes()).as_str()[..16].to_owned());
        let stored = store.read(&slot).map_err(OrderError::ReadAccount)?;
        let binding = self.settings.binding.as_ref();
        let kid = binding.map(|binding| binding.kid.clone().into_bytes());
        if let Some(credentials) = stored.get(ACCOUNT)
            && (kid.is_none() || kid.as_ref() == stored.get(ACCOUNT_BINDING))
        {
            let damaged = |_| OrderError::DamagedAccount { place: store.place(&slot) };
            let account = ask!(
                client,
                builder().from_credentials(serde_json::from_slice(credentials).map_err(damaged)?)
            )?;
            if Some(account.id()) != closed {
                return Ok(account);
            }
        }
        let contact = self.settings.email.as_ref().map(|email| format!("mailto:{email}"));
        let contact = Vec::from_iter(contact.as_deref());
        let new =
            NewAccount { contact: &contact, terms_of_service_agreed: true, only_return_existing: false };
        let key = binding.map(|binding| ExternalAccountKey::new(binding.kid.clone(), &binding.key));
        let (account, credentials) =
            ask!(client, builder().create(&new, self.directory().to_owned(), key.as_ref()))?;
        if stored.contains_key(ACCOUNT) {
            let why = if closed.is_some() { "the CA has closed it" } else { "`--acme-eab-kid` is new" };
            tracing::warn!(place = store.place(&slot), "replacing the ACME account, since {why}");
        }
        let saved = in_background(store, &slot, move |store, slot| {
            let mut files = Files::from([(ACCOUNT.to_owned(), serde_json::to_vec(&credentials)?)]);
            files.extend(kid.map(|kid| (ACCOUNT_BINDING.to_owned(), kid)));
            store.write(slot, files)
        });
        saved.await.map_err(OrderError::WriteAccount)?;
        Ok(account)
    }
}

/// `unauthorized` may be about one name. Only a closed account is refused a look at itself (RFC 8555, 7.3.6).
async fn is_closed(client: &AcmeClient, account: &Account) -> bool {
    // This is the library's only way to fetch a URL. An open account's answer just fails to parse.
    ask!(client, account.order(account.id().to_owned())).is_err_and(|error| error.may_be_the_account())
}
