//! The built-in CA, and the SPIFFE ids that it certifies.

use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, SanType, SerialNumber, SubjectPublicKeyInfo,
};
use time::OffsetDateTime;

use super::certificate::{Certificate, CertificateError, read_pair};
use super::{pem, tls};
use crate::model::ObjectName;

const OWN_LIFETIME: Duration = Duration::from_secs(20 * 365 * 24 * 3600);
/// A new certificate starts this long ago, so that a client whose clock is a little behind accepts it.
const BACKDATING: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum AuthorityError {
    #[error(transparent)]
    Certificate(#[from] CertificateError),
    #[error("the CA expired at {0}")]
    Expired(Timestamp),
    #[error(transparent)]
    Signing(#[from] rcgen::Error),
}

pub struct Authority {
    pub certificate: Certificate,
    /// The CA's certificates and nothing else of their file, which may hold the key too. Workloads get this.
    pub pem: String,
    issuer: Issuer<'static, KeyPair>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    /// A DNS name or a wildcard, for a server.
    Host(String),
    /// A SPIFFE id, for either end of a connection.
    Identity(String),
}

pub fn spiffe_id(trust_domain: &str, workload: &ObjectName) -> String {
    format!("spiffe://{trust_domain}/ns/{}/sa/{}", workload.namespace(), workload.name())
}

impl Authority {
    /// A new CA's certificate and key, in PEM.
    pub fn generate(now: Timestamp) -> Result<(String, String), rcgen::Error> {
        // Two CAs with one name would confuse a client that trusts both.
        let mut params =
            params(&format!("snigate CA {:08x}", rand::random::<u32>()), now, now + OWN_LIFETIME);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = tls::new_key()?;
        Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
    }

    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Self, AuthorityError> {
        let (chain, key) = read_pair(certificate, key)?;
        Ok(Self {
            certificate: Certificate::from_der(&chain[0])?,
            issuer: Issuer::from_ca_cert_der(&chain[0], KeyPair::try_from(&key.der)?)?,
            pem: pem::write(&chain),
        })
    }

    /// Certifies a public key, given as a SubjectPublicKeyInfo in DER. Nothing else of a request is used.
    pub fn sign(
        &self,
        subject: &Subject,
        public_key: &[u8],
        lifetime: Duration,
        now: Timestamp,
    ) -> Result<String, AuthorityError> {
        if self.certificate.not_after <= now {
            return Err(AuthorityError::Expired(self.certificate.not_after));
        }
        let not_after = now.checked_add(lifetime).unwrap_or(Timestamp::MAX).min(self.certificate.not_after);
        let (Subject::Host(name) | Subject::Identity(name)) = subject;
        let mut params = params(name, now, not_after);
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.subject_alt_names.push(match subject {
            Subject::Host(name) => SanType::DnsName(name.as_str().try_into()?),
            Subject::Identity(id) => {
                params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
                SanType::URI(id.as_str().try_into()?)
            }
        });
        Ok(params.signed_by(&SubjectPublicKeyInfo::from_der(public_key)?, &self.issuer)?.pem())
    }
}

/// A SPIFFE id to admit. With a trailing `*` it is a prefix.
#[derive(Clone, Debug)]
pub struct IdentityPattern(String);

impl IdentityPattern {
    pub fn covers(&self, id: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == id, |start| id.starts_with(start))
    }
}

impl FromStr for IdentityPattern {
    type Err = InvalidIdentity;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let start = text.strip_suffix('*').unwrap_or(text);
        let valid = text == "*" || (start.starts_with("spiffe://") && !start.contains('*'));
        valid.then(|| Self(text.to_owned())).ok_or(InvalidIdentity)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("write an id such as spiffe://cluster.local/ns/dev/sa/billing, which may end in `*`")]
pub struct InvalidIdentity;

fn params(name: &str, now: Timestamp, not_after: Timestamp) -> CertificateParams {
    let time = |time: Timestamp| {
        OffsetDateTime::from_unix_timestamp(time.as_second()).unwrap_or(OffsetDateTime::UNIX_EPOCH)
    };
    let mut params = CertificateParams::default();
    params.not_before = time(now - BACKDATING);
    params.not_after = time(not_after);
    // By default the serial comes from the key, and would repeat when a request is signed again.
    params.serial_number = Some(SerialNumber::from_slice(&(rand::random::<u128>() >> 1).to_be_bytes()));
    params.distinguished_name = DistinguishedName::new();
    // A common name holds 64 characters; clients read the alternative names.
    params.distinguished_name.push(DnType::CommonName, if name.len() <= 64 { name } else { "snigate" });
    params
}
