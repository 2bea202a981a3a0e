//! Private keys: finds a certificate's key in a file, or says why none can be used.

use std::sync::Arc;

use rustls::pki_types::PrivateKeyDer;
use rustls::sign::SigningKey;
use x509_parser::asn1_rs::{Any, Tag};
use x509_parser::x509::SubjectPublicKeyInfo;
use yasna::models::ObjectIdentifier;

use super::pem::{Bundle, PemError, SealedKey};
use super::{der, tls};

const RSA: &[u64] = &[1, 2, 840, 113549, 1, 1, 1];
const EC: &[u64] = &[1, 2, 840, 10045, 2, 1];
const P256: &[u64] = &[1, 2, 840, 10045, 3, 1, 7];
const P384: &[u64] = &[1, 3, 132, 0, 34];
const ED25519: &[u64] = &[1, 3, 101, 112];

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("the key can't be read: {0}")]
    Pem(#[from] PemError),
    #[error("the key's file holds no private key in PEM")]
    Missing,
    #[error("the key is encrypted; take its passphrase off with `openssl pkey`")]
    Encrypted,
    #[error("the key is in OpenSSH's format; convert it with `ssh-keygen -p -m pkcs8`")]
    OpenSsh,
    #[error(
        "the key is {0}, which is not supported; use P-256, P-384, Ed25519, or RSA of 2048, 3072 or 4096 bits"
    )]
    Unsupported(String),
    #[error("the key is damaged, or has parameters that are not supported")]
    Malformed,
    #[error("the key doesn't go with the certificate")]
    Mismatch,
}

pub struct PrivateKey {
    /// Always PKCS#8, which alone can sign certificates.
    pub der: PrivateKeyDer<'static>,
    pub signer: Arc<dyn SigningKey>,
}

impl PrivateKey {
    /// The key in `pem` that belongs to `public`.
    pub fn find(pem: &[u8], public: &SubjectPublicKeyInfo<'_>) -> Result<Self, KeyError> {
        let bundle = Bundle::read(pem)?;
        let mut failure = match bundle.sealed_key {
            Some(SealedKey::Encrypted) => KeyError::Encrypted,
            Some(SealedKey::OpenSsh) => KeyError::OpenSsh,
            Some(SealedKey::Dsa) => KeyError::Unsupported("DSA".to_owned()),
            None => KeyError::Missing,
        };
        for key in &bundle.keys {
            match Self::load(key, public) {
                Ok(key) => return Ok(key),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn load(key: &PrivateKeyDer<'_>, public: &SubjectPublicKeyInfo<'_>) -> Result<Self, KeyError> {
        let bytes = key.secret_der();
        let point = &*public.subject_public_key.data;
        let key = match key {
            PrivateKeyDer::Pkcs1(_) => Self::rsa(bytes),
            PrivateKeyDer::Sec1(_) => Self::ec(bytes, None, point),
            _ => Self::pkcs8(bytes, point),
        }?;
        let matches = key.signer.public_key().is_some_and(|own| *own == *public.raw);
        if matches { Ok(key) } else { Err(KeyError::Mismatch) }
    }

    fn pkcs8(bytes: &[u8], point: &[u8]) -> Result<Self, KeyError> {
        let [_version, algorithm, inner, ..] = &fields(bytes)?[..] else { return Err(KeyError::Malformed) };
        let algorithm = der::values(algorithm.data).unwrap_or_default();
        match algorithm.first().and_then(der::oid).ok_or(KeyError::Malformed)? {
            id if id == oid(RSA).to_string() => Self::rsa(inner.data),
            id if id == oid(EC).to_string() => Self::ec(inner.data, algorithm.get(1), point),
            id if id == oid(ED25519).to_string() => Self::new(bytes.to_vec()).ok_or(KeyError::Malformed),
            id => Err(unsupported(&id)),
        }
    }

    fn rsa(pkcs1: &[u8]) -> Result<Self, KeyError> {
        let [_version, modulus, _, _, ..] = &fields(pkcs1)?[..] else { return Err(KeyError::Malformed) };
        let bits = 8 * modulus.data.iter().skip_while(|byte| **byte == 0).count();
        Self::new(wrap(RSA, None, pkcs1)).ok_or_else(|| match bits {
            2048 | 3072 | 4096 => KeyError::Malformed,
            _ => KeyError::Unsupported(format!("RSA of {bits} bits")),
        })
    }

    /// Java leaves the public point out of a key, and ring wants it. So it gets the certificate's, and checks that.
    fn ec(sec1: &[u8], curve: Option<&Any<'_>>, point: &[u8]) -> Result<Self, KeyError> {
        let [_version, secret, optional @ ..] = &fields(sec1)?[..] else { return Err(KeyError::Malformed) };
        let own =
            optional.iter().find(|field| field.tag() == Tag(0)).and_then(|field| der::values(field.data));
        let curve = curve.or(own.as_ref().and_then(|own| own.first())).ok_or(KeyError::Malformed)?;
        let id =
            der::oid(curve).ok_or_else(|| KeyError::Unsupported("on a curve without a name".to_owned()))?;
        let curve = [P256, P384].into_iter().find(|curve| oid(curve).to_string() == id);
        let curve = curve.ok_or_else(|| unsupported(&id))?;
        if matches!(point, [2 | 3, ..]) && point.len() == secret.data.len() + 1 {
            return Err(KeyError::Unsupported("certified as a compressed point".to_owned()));
        }
        let whole = yasna::construct_der(|writer| {
            writer.write_sequence(|key| {
                key.next().write_u8(1);
                key.next().write_bytes(secret.data);
                key.next().write_tagged(yasna::Tag::context(1), |field| {
                    field.write_bitvec_bytes(point, 8 * point.len());
                });
            });
        });
        Self::new(wrap(EC, Some(curve), &whole)).ok_or(KeyError::Mismatch)
    }

    fn new(pkcs8: Vec<u8>) -> Option<Self> {
        let der = PrivateKeyDer::Pkcs8(pkcs8.into());
        Some(Self { signer: tls::provider().key_provider.load_private_key(der.clone_key()).ok()?, der })
    }
}

/// Whether there is a private key in the file, usable or not.
pub fn holds_key(pem: &[u8]) -> bool {
    Bundle::read(pem).is_ok_and(|bundle| !bundle.keys.is_empty() || bundle.sealed_key.is_some())
}

fn fields(bytes: &[u8]) -> Result<Vec<Any<'_>>, KeyError> {
    der::sequence(bytes).map(|(fields, _)| fields).ok_or(KeyError::Malformed)
}

fn oid(arcs: &[u64]) -> ObjectIdentifier {
    ObjectIdentifier::from_slice(arcs)
}

/// Puts a key into PKCS#8.
fn wrap(algorithm: &[u64], curve: Option<&[u64]>, key: &[u8]) -> Vec<u8> {
    yasna::construct_der(|writer| {
        writer.write_sequence(|info| {
            info.next().write_u8(0);
            info.next().write_sequence(|identifier| {
                identifier.next().write_oid(&oid(algorithm));
                match curve {
                    Some(curve) => identifier.next().write_oid(&oid(curve)),
                    None => identifier.next().write_null(),
                }
            });
            info.next().write_bytes(key);
        });
    })
}

fn unsupported(id: &str) -> KeyError {
    let name = match id {
        "1.3.132.0.35" => "P-521",
        "1.3.132.0.33" => "P-224",
        "1.3.132.0.10" => "secp256k1",
        "1.3.101.110" => "X25519",
        "1.3.101.113" => "Ed448",
        "1.2.840.10040.4.1" => "DSA",
        "1.2.840.113549.1.1.10" => "RSA-PSS",
        _ if id.starts_with("1.3.36.3.3.2.8.1.") => "on a Brainpool curve",
        _ => return KeyError::Unsupported(format!("of the kind {id:.64}")),
    };
    KeyError::Unsupported(name.to_owned())
}
