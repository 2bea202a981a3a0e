//! One ACME order, by HTTP-01, from whichever step it has reached, and the account that places it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::StatusCode;
use instant_acme::{
    Account, AuthorizationStatus, CertificateIdentifier, ChallengeStatus, ChallengeType, Error,
    ExternalAccountKey, Identifier, NewAccount, NewOrder, Order, OrderStatus,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Semaphore};

use super::acme_client::{AcmeAnswer, AcmeClient, AcmeSettings};
use super::renewal_info::RenewalInfo;
use crate::domain::reconcile::RenewalAdvice;
use crate::domain::store::{ACCOUNT, ACCOUNT_BINDING, Annotation, Files, Slot, Store, StoreKey};
use crate::model::{Hostname, Shown, with_causes};
use crate::pki::{Fingerprint, SigningRequest};

const ORDERS_AT_ONCE: usize = 4;
/// An order has time for both spells of polling, and the requests around them.
const ORDER_DEADLINE: Duration = Duration::from_secs(240);
const POLLING: Duration = Duration::from_secs(90);
const POLL_PAUSE: std::ops::Range<Duration> = Duration::from_millis(200)..Duration::from_secs(5);

/// Awaits a request of an [`OrderRun`], again for as long as the server only objects to its nonce.
macro_rules! ask {
    ($run:expr, $request:expr) => {{
        // These retries come on top of the ACME library's three tries.
        let mut retries = 0..10;
        loop {
            match $request.await.map_err(|cause| $run.failed(cause)) {
                Err(error) if error.is_refusal(&["badNonce"]) && retries.next().is_some() => {}
                result => break result,
            }
        }
    }};
}

/// What all orders from one ACME server share.
pub struct Acme {
    pub settings: AcmeSettings,
    pub settings_digest: Fingerprint,
    /// Limits the orders under way.
    pub permits: Semaphore,
    renewal_info: RenewalInfo,
    /// Held while an account is looked for or made, so that only one is made.
    account: Mutex<()>,
}

impl Acme {
    pub fn new(settings: AcmeSettings) -> Self {
        Self {
            settings_digest: settings.digest(),
            settings,
            permits: Semaphore::new(ORDERS_AT_ONCE),
            renewal_info: RenewalInfo::default(),
            account: Mutex::default(),
        }
    }

    pub async fn renewal_advice(&self, certificate: &CertificateIdentifier<'_>) -> RenewalAdvice {
        self.renewal_info.advice(&self.settings, certificate).await
    }
}

/// An ACME order whose certificate isn't in its slot yet.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OpenOrder {
    /// What the order is for, as in [`Orders`](super::Orders).
    pub subject: String,
    /// The private key in PEM, unless the workload keeps it.
    pub key: Option<String>,
    /// Set once the order is placed.
    pub url: Option<String>,
    pub profile: Option<String>,
    /// Set once the certificate is fetched.
    pub chain: Option<String>,
    pub saved_at: Timestamp,
}

impl OpenOrder {
    pub async fn save(&mut self, slot: &Slot) -> Result<(), OrderError> {
        self.saved_at = Timestamp::now();
        let note = serde_json::to_vec(self).map_err(io::Error::from)?;
        slot.set_note(Annotation::Order, Some(note)).await.map_err(OrderError::Record)
    }

    pub async fn forget(slot: &Slot) -> Result<(), OrderError> {
        slot.set_note(Annotation::Order, None).await.map_err(OrderError::Record)
    }
}

/// One try to get the certificate of a slot.
pub struct OrderRun<'a> {
    pub acme: &'a Acme,
    pub client: AcmeClient,
    pub slot: &'a Slot,
    pub host: &'a Hostname,
    pub request: &'a SigningRequest,
    pub replaces: Option<&'a CertificateIdentifier<'static>>,
}

impl OrderRun<'_> {
    /// Takes up `open` where it was left, or places it. Gives the chain in PEM.
    pub async fn run(&self, open: &mut OpenOrder) -> Result<String, OrderError> {
        let ordered = async {
            let account = self.account(None).await?;
            match self.complete(&account, open).await {
                Err(error) if error.may_be_the_account() && self.is_closed(&account).await => {
                    let account = self.account(Some(account.id())).await;
                    let account = account.map_err(|error| OrderError::NoNewAccount(error.into()))?;
                    self.complete(&account, open).await
                }
                result => result,
            }
        };
        tokio::time::timeout(ORDER_DEADLINE, ordered).await.unwrap_or(Err(OrderError::TimedOut))
    }

    /// The stored account, unless that is the `closed` one or lacks our binding; else a new one.
    async fn account(&self, closed: Option<&str>) -> Result<Account, OrderError> {
        let _only_one = self.acme.account.lock().await;
        let AcmeSettings { directory, binding, email, .. } = &self.acme.settings;
        let builder = || Account::builder_with_http(Box::new(self.client.clone()));
        let key = StoreKey::Account(Fingerprint::of(directory.as_bytes()).as_str()[..16].to_owned());
        let slot = Slot { store: self.slot.store.clone(), key };
        let stored = slot.store.read(&slot.key)?;
        let kid = binding.as_ref().map(|binding| binding.kid.clone().into_bytes());
        if let Some(credentials) = stored.get(ACCOUNT)
            && (kid.is_none() || kid.as_ref() == stored.get(ACCOUNT_BINDING))
        {
            let read =
                || serde_json::from_slice(credentials).map_err(|_| OrderError::DamagedAccount(slot.place()));
            let account = ask!(self, builder().from_credentials(read()?))?;
            if Some(account.id()) != closed {
                return Ok(account);
            }
        }
        let contact = email.as_ref().map(|email| format!("mailto:{email}"));
        let contact = Vec::from_iter(contact.as_deref());
        let new =
            NewAccount { contact: &contact, terms_of_service_agreed: true, only_return_existing: false };
        let key = binding.as_ref().map(|binding| ExternalAccountKey::new(binding.kid.clone(), &binding.key));
        let (account, credentials) = ask!(self, builder().create(&new, directory.clone(), key.as_ref()))?;
        if stored.contains_key(ACCOUNT) {
            let why = if closed.is_some() { "the CA has closed it" } else { "`--acme-eab-kid` is new" };
            tracing::warn!(place = slot.place(), "replacing the ACME account, since {why}");
        }
        let saved = slot.change(move |store, key| {
            let mut files = Files::from([(ACCOUNT.to_owned(), serde_json::to_vec(&credentials)?)]);
            files.extend(kid.map(|kid| (ACCOUNT_BINDING.to_owned(), kid)));
            store.write(key, files)
        });
        saved.await.map_err(OrderError::WriteAccount)?;
        Ok(account)
    }

    /// `unauthorized` may be about one name. Only a closed account is refused a look at itself (RFC 8555, 7.3.6).
    async fn is_closed(&self, account: &Account) -> bool {
        // This is the library's only way to fetch a URL. An open account's answer just fails to parse.
        ask!(self, account.order(account.id().to_owned())).is_err_and(|error| error.may_be_the_account())
    }

    /// A new order is placed only once the CA has said that the open one will give no certificate.
    async fn complete(&self, account: &Account, open: &mut OpenOrder) -> Result<String, OrderError> {
        if let Some(mut order) = self.resume(account, open).await? {
            match self.finish(&mut order).await {
                Err(error) if error.is_not_found() => {}
                result => return result,
            }
        }
        let mut order = self.place(account).await?;
        open.url = Some(order.url().to_owned());
        open.profile = self.acme.settings.profile.clone();
        open.save(self.slot).await?;
        self.finish(&mut order).await
    }

    async fn resume(&self, account: &Account, open: &OpenOrder) -> Result<Option<Order>, OrderError> {
        let Some(url) = &open.url else { return Ok(None) };
        let mut order = match ask!(self, account.order(url.clone())) {
            // The order has expired, or was another account's.
            Err(error) if error.is_not_found() || error.may_be_the_account() => return Ok(None),
            Err(error) if error.is_refusal(&["malformed"]) => return Ok(None),
            order => order?,
        };
        let is_of_use = match order.state().status {
            OrderStatus::Pending | OrderStatus::Ready => open.profile == self.acme.settings.profile,
            OrderStatus::Processing | OrderStatus::Valid => true,
            OrderStatus::Invalid => false,
        };
        Ok(is_of_use.then_some(order))
    }

    async fn place(&self, account: &Account) -> Result<Order, OrderError> {
        let profile = self.acme.settings.profile.as_deref();
        let mut offered: Vec<_> = account.profiles().map(|profile| profile.name.to_owned()).collect();
        if profile.is_some_and(|profile| !offered.iter().any(|name| name == profile)) {
            offered.sort();
            return Err(OrderError::UnknownProfile(offered));
        }
        let identifiers = [Identifier::Dns(self.host.to_string())];
        let new = || match profile {
            Some(profile) => NewOrder::new(&identifiers).profile(profile),
            None => NewOrder::new(&identifiers),
        };
        if let Some(certificate) = self.replaces {
            let replacing = new().replaces(certificate.clone());
            match ask!(self, account.new_order(&replacing)) {
                // The CA has no renewal information, or holds that this isn't ours to replace.
                Err(OrderError::Failed { cause, .. }) if matches!(*cause, Error::Unsupported(_)) => {}
                Err(error) if !error.is_passing() => {}
                result => return result,
            }
        }
        let plain = new();
        ask!(self, account.new_order(&plain))
    }

    async fn finish(&self, order: &mut Order) -> Result<String, OrderError> {
        if order.state().status == OrderStatus::Pending {
            let mut published = PublishedTokens { store: self.slot.store.clone(), tokens: Vec::new() };
            let mut retries = 0..10;
            while let Err(error) = self.answer_challenges(order, &mut published.tokens).await {
                if !error.is_refusal(&["badNonce"]) || retries.next().is_none() {
                    return Err(error);
                }
            }
            self.poll_while(order, &[OrderStatus::Pending]).await?;
        }
        if order.state().status == OrderStatus::Ready {
            ask!(self, order.finalize_csr(&self.request.der))?;
        }
        self.poll_while(order, &[OrderStatus::Ready, OrderStatus::Processing]).await?;
        if order.state().status != OrderStatus::Valid {
            // Domains that fail for long would otherwise fill the store with orders of no use.
            OpenOrder::forget(self.slot).await?;
            return Err(self.failed(ask!(self, problem_of(order))?));
        }
        ask!(self, order.certificate())?.ok_or(OrderError::Unfinished { retry_after: None })
    }

    async fn poll_while(&self, order: &mut Order, waiting: &[OrderStatus]) -> Result<(), OrderError> {
        let deadline = Instant::now() + POLLING;
        let mut pause = POLL_PAUSE.start;
        while waiting.contains(&order.state().status) {
            let left = deadline.saturating_duration_since(Instant::now());
            let retry_after = self.client.last_answer().and_then(|answer| answer.retry_after);
            if left.is_zero() || retry_after.is_some_and(|wait| wait > POLLING) {
                return Err(OrderError::Unfinished { retry_after });
            }
            tokio::time::sleep(pause.max(retry_after.unwrap_or_default()).min(left)).await;
            pause = (pause * 3 / 2).min(POLL_PAUSE.end);
            ask!(self, order.refresh())?;
        }
        Ok(())
    }

    async fn answer_challenges(&self, order: &mut Order, tokens: &mut Vec<String>) -> Result<(), OrderError> {
        let mut authorizations = order.authorizations();
        while let Some(authorization) = authorizations.next().await {
            let mut authorization = authorization.map_err(|cause| self.failed(cause))?;
            if authorization.status != AuthorizationStatus::Pending {
                continue;
            }
            let mut challenge = authorization
                .challenge(ChallengeType::Http01)
                .ok_or_else(|| self.failed(Error::Str("the CA offers no HTTP-01 challenge")))?;
            let token = challenge.token.clone();
            let answer = challenge.key_authorization().as_str().to_owned();
            tokens.push(token.clone());
            let published = self.slot.change(move |store, _| store.set_challenge(&token, Some(answer)));
            published.await.map_err(OrderError::PublishChallenge)?;
            if challenge.status == ChallengeStatus::Pending {
                challenge.set_ready().await.map_err(|cause| self.failed(cause))?;
            }
        }
        Ok(())
    }

    fn failed(&self, cause: Error) -> OrderError {
        OrderError::Failed { cause: cause.into(), answer: self.client.last_answer() }
    }
}

/// Tokens that are answered until validation ends, however it does.
struct PublishedTokens {
    store: Arc<dyn Store>,
    tokens: Vec<String>,
}

impl Drop for PublishedTokens {
    fn drop(&mut self) {
        let store = self.store.clone();
        let tokens = std::mem::take(&mut self.tokens);
        tokio::task::spawn_blocking(move || {
            for token in tokens {
                let _ = store.set_challenge(&token, None);
            }
        });
    }
}

/// What the CA says of an order that failed, or else of its challenge.
async fn problem_of(order: &mut Order) -> Result<Error, Error> {
    if let Some(problem) = order.state().error.clone() {
        return Ok(Error::Api(problem));
    }
    let mut authorizations = order.authorizations();
    while let Some(mut authorization) = authorizations.next().await.transpose()? {
        let challenges = &authorization.refresh().await?.challenges;
        if let Some(problem) = challenges.iter().find_map(|challenge| challenge.error.clone()) {
            return Ok(Error::Api(problem));
        }
    }
    Ok(Error::Str("the CA refused the order"))
}

/// Why an ACME order failed, and what to do about it.
#[derive(Debug, thiserror::Error)]
pub enum OrderError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the ACME order failed: {}", Shown(&explain(cause, *answer)))]
    Failed { cause: Box<Error>, answer: Option<AcmeAnswer> },
    #[error("the CA no longer accepts the ACME account, and a new one couldn't be made: {0}")]
    NoNewAccount(Box<OrderError>),
    #[error("the CA hasn't finished the ACME order yet; the same order will be picked up")]
    Unfinished { retry_after: Option<Duration> },
    #[error("the ACME server took too long to answer; check `--acme-directory` and `HTTPS_PROXY`")]
    TimedOut,
    #[error("the CA has no such profile as `--acme-profile` names; it offers [{}]", Shown(&.0.join(", ")))]
    UnknownProfile(Vec<String>),
    #[error("the account in {0} is damaged; restore or remove it")]
    DamagedAccount(String),
    #[error("can't store the account: {0}")]
    WriteAccount(io::Error),
    #[error("can't record the order: {0}")]
    Record(io::Error),
    #[error("can't publish the challenge: {0}")]
    PublishChallenge(io::Error),
}

impl OrderError {
    /// For how long the server wants no other try.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Failed { answer, .. } => answer.filter(is_refusal)?.retry_after,
            Self::NoNewAccount(error) => error.retry_after(),
            Self::Unfinished { retry_after } => *retry_after,
            _ => None,
        }
    }

    /// Whether the CA refused a request with a problem of one of these kinds.
    fn is_refusal(&self, kinds: &[&str]) -> bool {
        matches!(self, Self::Failed { cause, answer: Some(answer) }
            if is_refusal(answer) && problem(cause).is_some_and(|kind| kinds.contains(&kind)))
    }

    fn may_be_the_account(&self) -> bool {
        self.is_refusal(&["unauthorized", "accountDoesNotExist"])
    }

    fn is_not_found(&self) -> bool {
        matches!(self, Self::Failed { answer: Some(answer), .. }
            if matches!(answer.status, StatusCode::NOT_FOUND | StatusCode::GONE))
    }

    /// Whether the same request may well succeed later.
    fn is_passing(&self) -> bool {
        match self {
            Self::Failed { answer: Some(answer), .. } => is_busy(answer.status),
            _ => true,
        }
    }
}

fn is_busy(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
}

fn is_refusal(answer: &AcmeAnswer) -> bool {
    !answer.status.is_success()
}

/// The last part of a problem's type, such as `badNonce`.
fn problem(error: &Error) -> Option<&str> {
    match error {
        Error::Api(problem) => problem.r#type.as_deref()?.rsplit(':').next(),
        _ => None,
    }
}

/// A problem inside a successful answer is a challenge's. One in a refusal is the request's own.
fn explain(error: &Error, answer: Option<AcmeAnswer>) -> String {
    let refusal = answer.filter(is_refusal).map(|answer| answer.status);
    let hint = match (problem(error), refusal) {
        (Some("connection" | "dns" | "unauthorized" | "incorrectResponse"), None) => {
            "; check that the host's DNS points here, and that port 80 reaches `--acme-listen`"
        }
        (Some("externalAccountRequired"), _) => {
            "; give the CA's credentials as `--acme-eab-kid` and `--acme-eab-hmac-file`"
        }
        (Some("unauthorized"), Some(_)) => {
            "; check what the CA allows this account, and any `--acme-eab-kid` and `--acme-eab-hmac-file`"
        }
        _ if matches!(error, Error::Api(_)) => "",
        (_, Some(status)) if is_busy(status) => return format!("the CA answered {status}"),
        (_, Some(status)) => return format!("the CA answered {status}; check `--acme-directory`"),
        _ => "; check `--acme-directory` and `--acme-ca`",
    };
    format!("{}{hint}", with_causes(error))
}
