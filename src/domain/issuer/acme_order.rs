//! One ACME order, by HTTP-01, from whichever step it has reached.

use std::sync::Arc;
use std::time::{Duration, Instant};

use instant_acme::{
    Account, AuthorizationStatus, CertificateIdentifier, ChallengeStatus, ChallengeType, Error, Identifier,
    NewOrder, Order, OrderStatus,
};

use super::acme_client::AcmeClient;
use super::acme_error::OrderError;
use super::records::OpenOrder;
use crate::domain::store::{Store, StoreKey};
use crate::model::hostname::Hostname;
use crate::pki::SigningRequest;
use crate::sys::task::blocking;

const POLLING: Duration = Duration::from_secs(90);
const POLL_PAUSE: std::ops::Range<Duration> = Duration::from_millis(200)..Duration::from_secs(5);

/// Awaits a request, again for as long as the server only objects to its nonce.
macro_rules! ask {
    ($client:expr, $request:expr) => {{
        // These retries come on top of the ACME library's three tries.
        let mut retries = 0..10;
        loop {
            let result = $request.await;
            let answer = $client.last_answer();
            match result.map_err(|cause| OrderError::Failed { cause: cause.into(), answer }) {
                Err(error) if error.is_refusal(&["badNonce"]) && retries.next().is_some() => {}
                result => break result,
            }
        }
    }};
}
pub(super) use ask;

/// The certificate that an order is for.
pub struct Wanted<'a> {
    pub slot: &'a StoreKey,
    pub host: &'a Hostname,
    pub request: &'a SigningRequest,
    pub replaces: Option<&'a CertificateIdentifier<'static>>,
}

pub struct OrderRun<'a> {
    pub client: &'a AcmeClient,
    pub store: &'a Arc<dyn Store>,
    pub wanted: &'a Wanted<'a>,
    pub profile: Option<&'a str>,
}

impl OrderRun<'_> {
    /// A new order is placed only once the CA has said that the open one will give no certificate.
    pub async fn complete(&self, account: &Account, open: &mut OpenOrder) -> Result<String, OrderError> {
        if let Some(mut order) = self.resume(account, open).await? {
            match self.finish(&mut order).await {
                Err(error) if error.is_not_found() => {}
                result => return result,
            }
        }
        let mut order = self.place(account).await?;
        open.url = Some(order.url().to_owned());
        open.profile = self.profile.map(str::to_owned);
        open.save(self.store, self.wanted.slot).await.map_err(OrderError::Record)?;
        self.finish(&mut order).await
    }

    async fn resume(&self, account: &Account, open: &OpenOrder) -> Result<Option<Order>, OrderError> {
        let Some(url) = &open.url else { return Ok(None) };
        let mut order = match ask!(self.client, account.order(url.clone())) {
            // The order has expired, or was another account's.
            Err(error)
                if error.is_not_found() || error.may_be_the_account() || error.is_refusal(&["malformed"]) =>
            {
                return Ok(None);
            }
            order => order?,
        };
        let is_of_use = match order.state().status {
            OrderStatus::Pending | OrderStatus::Ready => open.profile.as_deref() == self.profile,
            OrderStatus::Processing | OrderStatus::Valid => true,
            OrderStatus::Invalid => false,
        };
        Ok(is_of_use.then_some(order))
    }

    async fn place(&self, account: &Account) -> Result<Order, OrderError> {
        let mut offered: Vec<_> = account.profiles().map(|profile| profile.name.to_owned()).collect();
        if self.profile.is_some_and(|profile| !offered.iter().any(|name| name == profile)) {
            offered.sort();
            return Err(OrderError::UnknownProfile(offered));
        }
        let identifiers = [Identifier::Dns(self.wanted.host.to_string())];
        let new = || match self.profile {
            Some(profile) => NewOrder::new(&identifiers).profile(profile),
            None => NewOrder::new(&identifiers),
        };
        if let Some(certificate) = self.wanted.replaces {
            let replacing = new().replaces(certificate.clone());
            match ask!(self.client, account.new_order(&replacing)) {
                // The CA has no renewal information, or holds that this isn't ours to replace.
                Err(OrderError::Failed { cause, .. }) if matches!(*cause, Error::Unsupported(_)) => {}
                Err(error) if !error.is_passing() => {}
                result => return result,
            }
        }
        let plain = new();
        ask!(self.client, account.new_order(&plain))
    }

    async fn finish(&self, order: &mut Order) -> Result<String, OrderError> {
        if order.state().status == OrderStatus::Pending {
            let mut published = PublishedTokens { store: self.store.clone(), tokens: Vec::new() };
            let mut retries = 0..10;
            while let Err(error) = self.answer_challenges(order, &mut published).await {
                if !error.is_refusal(&["badNonce"]) || retries.next().is_none() {
                    return Err(error);
                }
            }
            self.poll_while(order, &[OrderStatus::Pending]).await?;
        }
        if order.state().status == OrderStatus::Ready {
            ask!(self.client, order.finalize_csr(&self.wanted.request.der))?;
        }
        self.poll_while(order, &[OrderStatus::Ready, OrderStatus::Processing]).await?;
        if order.state().status != OrderStatus::Valid {
            // Domains that fail for long would otherwise fill the store with orders of no use.
            OpenOrder::forget(self.store, self.wanted.slot).await.map_err(OrderError::Record)?;
            let problem = ask!(self.client, problem_of(order))?;
            return Err(self.failed(problem));
        }
        ask!(self.client, order.certificate())?.ok_or(OrderError::Unfinished { retry_after: None })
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
            ask!(self.client, order.refresh())?;
        }
        Ok(())
    }

    async fn answer_challenges(
        &self,
        order: &mut Order,
        published: &mut PublishedTokens,
    ) -> Result<(), OrderError> {
        let mut authorizations = order.authorizations();
        while let Some(authorization) = authorizations.next().await {
            let mut authorization = authorization.map_err(|cause| self.failed(cause))?;
            if authorization.status != AuthorizationStatus::Pending {
                continue;
            }
            let mut challenge = authorization
                .challenge(ChallengeType::Http01)
                .ok_or_else(|| self.failed(Error::Str("the CA offers no HTTP-01 challenge")))?;
            let store = self.store.clone();
            let token = challenge.token.clone();
            let answer = challenge.key_authorization().as_str().to_owned();
            published.tokens.push(token.clone());
            blocking(move || store.set_challenge(&token, Some(answer)))
                .await
                .map_err(OrderError::PublishChallenge)?;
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
        if let Some(problem) =
            authorization.refresh().await?.challenges.iter().find_map(|challenge| challenge.error.clone())
        {
            return Ok(Error::Api(problem));
        }
    }
    Ok(Error::Str("the CA refused the order"))
}
