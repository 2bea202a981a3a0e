//! One ACME order, by HTTP-01.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use instant_acme::{
    Account, AuthorizationStatus, ChallengeStatus, ChallengeType, Error, Identifier, NewAccount, NewOrder,
    Order, OrderStatus, RetryPolicy,
};
use jiff::Timestamp;
use rustls::RootCertStore;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

use super::acme_client::{AcmeClient, ClientError};
use crate::domain::store::{ACCOUNT, Files, Store, StoreKey};
use crate::model::hostname::Hostname;
use crate::model::text::{Shown, with_causes};
use crate::pki::{Fingerprint, Request};
use crate::sys::task::blocking;

const ORDERS_AT_ONCE: usize = 4;
const ORDER_DEADLINE: Duration = Duration::from_secs(180);
const POLLING: RetryPolicy = RetryPolicy::new()
    .initial_delay(Duration::from_millis(200))
    .backoff(1.5)
    .timeout(Duration::from_secs(90));
/// On top of the library's three tries for each request.
const NONCE_RETRIES: usize = 10;

#[derive(Debug, thiserror::Error)]
pub enum OrderError {
    #[error(transparent)]
    Client(ClientError),
    #[error("the ACME order failed: {}{}", Shown(&with_causes(cause)), hint(cause))]
    Failed { cause: Error, retry_after: Option<Timestamp> },
}

impl OrderError {
    /// The time before which the server wants no other try.
    pub fn retry_after(&self) -> Option<Timestamp> {
        match self {
            Self::Client(_) => None,
            Self::Failed { retry_after, .. } => *retry_after,
        }
    }
}

/// A failure of our own store in the course of an order.
#[derive(Debug, thiserror::Error)]
enum StoreError {
    #[error(transparent)]
    ReadAccount(io::Error),
    #[error("the account in {place} is damaged; restore or remove it")]
    DamagedAccount { place: String },
    #[error("can't store the account: {0}")]
    WriteAccount(io::Error),
    #[error("can't publish the challenge: {0}")]
    PublishChallenge(io::Error),
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::Other(error.into())
    }
}

#[derive(Clone)]
pub struct AcmeSettings {
    pub directory: String,
    pub roots: Option<RootCertStore>,
    pub email: Option<String>,
}

pub struct Acme {
    settings: AcmeSettings,
    permits: Semaphore,
    /// Held while an account is looked for or made, so that only one is made.
    account: Mutex<()>,
}

/// Repeats a step for as long as the server only objects to its nonce.
macro_rules! with_fresh_nonce {
    ($step:expr) => {{
        let mut retries = 0..NONCE_RETRIES;
        loop {
            match $step {
                Err(error) if is_problem(&error, "badNonce") && retries.next().is_some() => {}
                result => break result,
            }
        }
    }};
}

impl Acme {
    pub fn new(settings: AcmeSettings) -> Self {
        Self { settings, permits: Semaphore::new(ORDERS_AT_ONCE), account: Mutex::default() }
    }

    pub fn directory(&self) -> &str {
        &self.settings.directory
    }

    /// Limits the orders under way. Hold it until the order has ended.
    pub async fn permit(&self) -> Option<SemaphorePermit<'_>> {
        self.permits.acquire().await.ok()
    }

    /// Gives the chain in PEM.
    pub async fn order(
        &self,
        host: &Hostname,
        request: &Request,
        store: &Arc<dyn Store>,
    ) -> Result<String, Box<OrderError>> {
        let client = AcmeClient::new(self.settings.roots.as_ref()).map_err(OrderError::Client)?;
        let ordered =
            tokio::time::timeout(ORDER_DEADLINE, self.try_order(&client, host, request, store)).await;
        ordered.unwrap_or(Err(Error::Timeout(None))).map_err(|error| {
            let retry_after = match error {
                Error::Timeout(Some(at)) => {
                    Timestamp::now().checked_add(at.saturating_duration_since(Instant::now())).ok()
                }
                _ => client.retry_after(),
            };
            Box::new(OrderError::Failed { cause: error, retry_after })
        })
    }

    async fn try_order(
        &self,
        client: &AcmeClient,
        host: &Hostname,
        request: &Request,
        store: &Arc<dyn Store>,
    ) -> Result<String, Error> {
        let identifiers = [Identifier::Dns(host.to_string())];
        let wanted = NewOrder::new(&identifiers);
        let account = self.account(client, store, None).await?;
        let mut order = match with_fresh_nonce!(account.new_order(&wanted).await) {
            Err(error) if is_problem(&error, "accountDoesNotExist") => {
                let account = self.account(client, store, Some(account.id())).await?;
                with_fresh_nonce!(account.new_order(&wanted).await)?
            }
            order => order?,
        };
        let mut pending = PendingChallenges { store: store.clone(), tokens: Vec::new() };
        with_fresh_nonce!(answer_challenges(&mut order, &mut pending).await)?;
        if with_fresh_nonce!(order.poll_ready(&POLLING).await)? != OrderStatus::Ready {
            return Err(with_fresh_nonce!(validation_problem(&mut order).await)?);
        }
        with_fresh_nonce!(order.finalize_csr(&request.der).await)?;
        with_fresh_nonce!(order.poll_certificate(&POLLING).await)
    }

    /// The stored account, unless that is the `forgotten` one; else a new one.
    async fn account(
        &self,
        client: &AcmeClient,
        store: &Arc<dyn Store>,
        forgotten: Option<&str>,
    ) -> Result<Account, Error> {
        let _only_one = self.account.lock().await;
        let builder = || Account::builder_with_http(Box::new(client.clone()));
        let slot = StoreKey::Account(Fingerprint::of(self.directory().as_bytes()).as_str()[..16].to_owned());
        if let Some(stored) = store.read(&slot).map_err(StoreError::ReadAccount)?.get(ACCOUNT) {
            let damaged = |_| StoreError::DamagedAccount { place: store.place(&slot) };
            let account =
                builder().from_credentials(serde_json::from_slice(stored).map_err(damaged)?).await?;
            if Some(account.id()) != forgotten {
                return Ok(account);
            }
        }
        let contact = self.settings.email.as_ref().map(|email| format!("mailto:{email}"));
        let contact = Vec::from_iter(contact.as_deref());
        let new =
            NewAccount { contact: &contact, terms_of_service_agreed: true, only_return_existing: false };
        let (account, credentials) =
            with_fresh_nonce!(builder().create(&new, self.directory().to_owned(), None).await)?;
        let (store, files) =
            (store.clone(), Files::from([(ACCOUNT.to_owned(), serde_json::to_vec(&credentials)?)]));
        blocking(move || store.write(&slot, files)).await.map_err(StoreError::WriteAccount)?;
        Ok(account)
    }
}

/// Tokens that are answered until the order ends, however it does.
struct PendingChallenges {
    store: Arc<dyn Store>,
    tokens: Vec<String>,
}

impl Drop for PendingChallenges {
    fn drop(&mut self) {
        let (store, tokens) = (self.store.clone(), std::mem::take(&mut self.tokens));
        tokio::task::spawn_blocking(move || {
            for token in tokens {
                let _ = store.set_challenge(&token, None);
            }
        });
    }
}

async fn answer_challenges(order: &mut Order, pending: &mut PendingChallenges) -> Result<(), Error> {
    let mut authorizations = order.authorizations();
    while let Some(mut authorization) = authorizations.next().await.transpose()? {
        if authorization.status != AuthorizationStatus::Pending {
            continue;
        }
        let mut challenge = authorization
            .challenge(ChallengeType::Http01)
            .ok_or(Error::Str("the CA offers no HTTP-01 challenge"))?;
        let (store, token, answer) = (
            pending.store.clone(),
            challenge.token.clone(),
            challenge.key_authorization().as_str().to_owned(),
        );
        pending.tokens.push(token.clone());
        blocking(move || store.set_challenge(&token, Some(answer)))
            .await
            .map_err(StoreError::PublishChallenge)?;
        if challenge.status == ChallengeStatus::Pending {
            challenge.set_ready().await?;
        }
    }
    Ok(())
}

/// What the CA says of the challenge that failed.
async fn validation_problem(order: &mut Order) -> Result<Error, Error> {
    let mut authorizations = order.authorizations();
    while let Some(mut authorization) = authorizations.next().await.transpose()? {
        if let Some(problem) =
            authorization.refresh().await?.challenges.iter().find_map(|challenge| challenge.error.clone())
        {
            return Ok(Error::Api(problem));
        }
    }
    Ok(Error::Str("the CA refused the order"))
}

fn is_problem(error: &Error, kind: &str) -> bool {
    matches!(error, Error::Api(problem) if problem.r#type.as_deref().and_then(|urn| urn.rsplit(':').next()) == Some(kind))
}

fn hint(error: &Error) -> &'static str {
    match error {
        _ if ["connection", "dns", "unauthorized", "incorrectResponse"]
            .iter()
            .any(|kind| is_problem(error, kind)) =>
        {
            "; check that the host's DNS points here, and that port 80 reaches `--acme-listen`"
        }
        Error::Api(_) => "",
        _ => "; check `--acme-directory` and `--acme-ca`",
    }
}
