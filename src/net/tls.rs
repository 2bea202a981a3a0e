//! TLS for a server of our own, whose certificate the built-in CA signs on the spot.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use rcgen::PublicKeyData;
use rustls::ServerConfig;
use rustls::sign::SingleCertAndKey;

use crate::pki::{Authority, Certificate, Subject, tls};

pub fn server_config(
    authority: &Authority,
    host: &str,
    lifetime: Duration,
) -> Result<ServerConfig, Box<dyn Error + Send + Sync>> {
    let key = tls::new_key()?;
    let subject = Subject::Host(host.to_owned());
    let leaf = authority.sign(&subject, &key.subject_public_key_info(), lifetime, Timestamp::now())?;
    let pair = Certificate::with_key((leaf + &authority.pem).as_bytes(), key.serialize_pem().as_bytes())?;
    Ok(tls::server()?.with_no_client_auth().with_cert_resolver(Arc::new(SingleCertAndKey::from(pair))))
}
