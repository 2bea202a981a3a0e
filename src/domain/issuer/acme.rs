//! One ACME order, by HTTP-01.

use std::sync::Arc;
use std::time::{Duration, Instant};

use instant_acme::{
    Account, AuthorizationStatus, ChallengeStatus, ChallengeType, Error, Identifier, NewAccount, NewOrder,
    Order, OrderStatus, RetryPolicy,
};
use jiff::Timestamp;
use rustls::RootCertStore;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

use super::acme_client::AcmeClient;
use crate::domain::store::{ACCOUNT, Files, Slot, Store};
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

#[derive(Clone)]
pub struct AcmeSettings {
    pub directory: String,
    pub roots: Option<RootCertStore>,
    pub email: Option<String>,
}

pub struct Acme {
    settings: AcmeSettings,
    turns: Semaphore,
    /// Held while an account is looked for or made, so that there is one.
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
        Self { settings, turns: Semaphore::new(ORDERS_AT_ONCE), account: Mutex::default() }
    }

    pub fn directory(&self) -> &str {
        &self.settings.directory
    }

    /// To be held through an order.
    pub async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.turns.acquire().await.ok()
    }

    /// Gives the chain in PEM, or why not and until when the server wants no other try.
    pub async fn order(
        &self,
        host: &Hostname,
        request: &Request,
        store: &Arc<dyn Store>,
    ) -> Result<String, (String, Option<Timestamp>)> {
        let client = AcmeClient::new(self.settings.roots.as_ref()).map_err(|error| (error, None))?;
        let ordered =
            tokio::time::timeout(ORDER_DEADLINE, self.try_order(&client, host, request, store)).await;
        ordered.unwrap_or(Err(Error::Timeout(None))).map_err(|error| {
            let not_before = match error {
                Error::Timeout(Some(at)) => {
                    Timestamp::now().checked_add(at.saturating_duration_since(Instant::now())).ok()
                }
                _ => client.retry_after(),
            };
            (format!("the ACME order failed: {}", Shown(&with_causes(&error))) + hint(&error), not_before)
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
        let mut pending = Pending { store: store.clone(), tokens: Vec::new() };
        with_fresh_nonce!(offer_answers(&mut order, &mut pending).await)?;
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
        let other = |message: String| Error::Other(message.into());
        let slot = Slot::Account(Fingerprint::of(self.directory().as_bytes()).as_str()[..16].to_owned());
        if let Some(stored) = store.read(&slot).map_err(|error| other(error.to_string()))?.get(ACCOUNT) {
            let damaged =
                |_| other(format!("the account in {} is damaged; restore or remove it", store.place(&slot)));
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
        blocking(move || {
            store.write(&slot, files).map_err(|error| format!("can't store the account: {error}"))
        })
        .await
        .map_err(other)?;
        Ok(account)
    }
}

/// Tokens that are answered until the order ends, however it does.
struct Pending {
    store: Arc<dyn Store>,
    tokens: Vec<String>,
}

impl Drop for Pending {
    fn drop(&mut self) {
        let (store, tokens) = (self.store.clone(), std::mem::take(&mut self.tokens));
        tokio::task::spawn_blocking(move || {
            tokens.iter().for_each(|token| drop(store.set_challenge(token, None)))
        });
    }
}

async fn offer_answers(order: &mut Order, pending: &mut Pending) -> Result<(), Error> {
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
        let publish = move || {
            store
                .set_challenge(&token, Some(answer))
                .map_err(|error| format!("can't publish the challenge: {error}"))
        };
        blocking(publish).await.map_err(|error| Error::Other(error.into()))?;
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
