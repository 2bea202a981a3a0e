//! The one reader of PEM, and of the private keys in it. It takes a file whole, or says what is wrong with it.
//!
//! The usual parsers skip a block whose markers they don't know or don't find at the start of a
//! line, which turns `cat leaf chain` into a chain that loads and that no client accepts.

use std::sync::Arc;

use data_encoding::BASE64;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::SigningKey;
use x509_parser::asn1_rs::{Any, FromBer, FromDer, Oid, Tag};
use x509_parser::x509::SubjectPublicKeyInfo;
use yasna::models::ObjectIdentifier;

use super::tls;
use crate::model::Shown;

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
const DASHES: &str = "-----";
const NOT_DER: &str = "a part of it is missing or wrong";
const JAVA_KEYSTORE: &[u8] = b"\xfe\xed\xfe\xed";
/// The INTEGER 3.
const PKCS12_VERSION: &[u8] = &[2, 1, 3];
/// serverAuth, clientAuth and anyExtendedKeyUsage.
const TLS_PURPOSES: [&str; 3] = ["1.3.6.1.5.5.7.3.1", "1.3.6.1.5.5.7.3.2", "2.5.29.37.0"];
const RSA: &[u64] = &[1, 2, 840, 113549, 1, 1, 1];
const EC: &[u64] = &[1, 2, 840, 10045, 2, 1];
const P256: &[u64] = &[1, 2, 840, 10045, 3, 1, 7];
const P384: &[u64] = &[1, 3, 132, 0, 34];
const ED25519: &[u64] = &[1, 3, 101, 112];

#[derive(Debug, thiserror::Error)]
pub enum PemError {
    #[error("it is DER, not PEM; convert it with `openssl x509`, `pkey` or `req`, and `-inform der`")]
    Der,
    #[error("it is PKCS#12, not PEM; convert it with `openssl pkcs12 -nodes`")]
    Pkcs12,
    #[error(
        "it is a Java keystore, not PEM; convert it to PKCS#12 with `keytool -importkeystore`, then to PEM"
    )]
    JavaKeystore,
    #[error("it holds a PKCS#7 bundle; convert it with `openssl pkcs7 -print_certs`")]
    Pkcs7,
    #[error("it holds binary data, such as DER; convert each part to PEM")]
    Binary,
    #[error("it mixes UTF-16 with other text, or is UTF-16 without a byte order mark; save it as UTF-8")]
    MixedEncodings,
    #[error("line {line} has a damaged BEGIN marker, or an END without a BEGIN")]
    StrayMarker { line: usize },
    #[error("the block at line {line} is damaged: {damage}")]
    Damaged { line: usize, damage: &'static str },
    #[error("the block at line {line} is of an unknown kind, `{}`", Shown(label))]
    UnknownLabel { line: usize, label: String },
}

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

/// What a file holds, by kind and in its order.
#[derive(Default)]
pub struct Bundle {
    pub certificates: Vec<CertificateDer<'static>>,
    keys: Vec<PrivateKeyDer<'static>>,
    pub requests: Vec<Vec<u8>>,
    /// Why a key in the file isn't read, which matters only where a key is wanted.
    unread_key: Option<KeyError>,
    /// The line of a certificate whose OpenSSL trust settings rule out TLS.
    pub distrusted: Option<usize>,
    pub has_revocation_list: bool,
}

impl Bundle {
    pub fn read(bytes: &[u8]) -> Result<Self, PemError> {
        let text = text(bytes)?;
        let mut bundle = Self::default();
        let mut rest = text.as_str();
        let mut line = 1;
        while let Some((before, block)) = rest.split_once(BEGIN) {
            check_remarks(before, line)?;
            line += before.matches('\n').count();
            let starts_line = before.rsplit('\n').next().is_none_or(|start| start.trim().is_empty());
            let (label, block) = block
                .split_once(DASHES)
                .filter(|(label, _)| starts_line && !label.contains('\n'))
                .ok_or(PemError::StrayMarker { line })?;
            let (body, after) = block
                .split_once(&format!("{END}{label}{DASHES}"))
                .filter(|(body, _)| !body.contains(DASHES))
                .ok_or(PemError::Damaged { line, damage: "it has no END line to match its BEGIN" })?;
            bundle.add(label, body, line)?;
            line += body.matches('\n').count();
            rest = after;
        }
        check_remarks(rest, line)?;
        Ok(bundle)
    }

    /// Whether there is a private key, usable or not.
    pub fn has_key(&self) -> bool {
        !self.keys.is_empty() || self.unread_key.is_some()
    }

    fn add(&mut self, label: &str, body: &str, line: usize) -> Result<(), PemError> {
        let damaged = |damage| PemError::Damaged { line, damage };
        let contents = || decode(body).map_err(damaged);
        match label {
            "CERTIFICATE" | "X509 CERTIFICATE" | "TRUSTED CERTIFICATE" => {
                let mut certificate = contents()?;
                let (_, settings) = der_sequence(&certificate).ok_or(damaged(NOT_DER))?;
                if !settings.is_empty() && !allows_tls(settings).ok_or(damaged(NOT_DER))? {
                    self.distrusted = Some(line);
                }
                certificate.truncate(certificate.len() - settings.len());
                self.certificates.push(certificate.into());
            }
            "CERTIFICATE REQUEST" | "NEW CERTIFICATE REQUEST" => self.requests.push(contents()?),
            "ENCRYPTED PRIVATE KEY" => self.unread_key = Some(KeyError::Encrypted),
            _ if body.contains("Proc-Type: 4,ENCRYPTED") => self.unread_key = Some(KeyError::Encrypted),
            "OPENSSH PRIVATE KEY" => self.unread_key = Some(KeyError::OpenSsh),
            "DSA PRIVATE KEY" => self.unread_key = Some(KeyError::Unsupported("DSA".to_owned())),
            "PRIVATE KEY" => self.keys.push(PrivateKeyDer::Pkcs8(contents()?.into())),
            "RSA PRIVATE KEY" => self.keys.push(PrivateKeyDer::Pkcs1(contents()?.into())),
            "EC PRIVATE KEY" => self.keys.push(PrivateKeyDer::Sec1(contents()?.into())),
            "X509 CRL" => self.has_revocation_list = true,
            // These blocks repeat what the private key says.
            "EC PARAMETERS" | "DSA PARAMETERS" | "PUBLIC KEY" | "RSA PUBLIC KEY" => {}
            // These blocks serve ciphers that are never offered.
            "DH PARAMETERS" | "X9.42 DH PARAMETERS" => {}
            "PKCS7" | "CMS" | "PKCS #7 SIGNED DATA" => return Err(PemError::Pkcs7),
            _ => return Err(PemError::UnknownLabel { line, label: label.chars().take(64).collect() }),
        }
        Ok(())
    }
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
        let mut failure = bundle.unread_key.unwrap_or(KeyError::Missing);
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
        let [_version, algorithm, inner, ..] = &key_fields(bytes)?[..] else {
            return Err(KeyError::Malformed);
        };
        let algorithm = der_values(algorithm.data).unwrap_or_default();
        match algorithm.first().and_then(der_oid).ok_or(KeyError::Malformed)? {
            id if id == oid(RSA).to_string() => Self::rsa(inner.data),
            id if id == oid(EC).to_string() => Self::ec(inner.data, algorithm.get(1), point),
            id if id == oid(ED25519).to_string() => Self::new(bytes.to_vec()).ok_or(KeyError::Malformed),
            id => Err(unsupported(&id)),
        }
    }

    fn rsa(pkcs1: &[u8]) -> Result<Self, KeyError> {
        let [_version, modulus, _, _, ..] = &key_fields(pkcs1)?[..] else { return Err(KeyError::Malformed) };
        let bits = 8 * modulus.data.iter().skip_while(|byte| **byte == 0).count();
        Self::new(wrap(RSA, None, pkcs1)).ok_or_else(|| match bits {
            2048 | 3072 | 4096 => KeyError::Malformed,
            _ => KeyError::Unsupported(format!("RSA of {bits} bits")),
        })
    }

    /// Java leaves the public point out of a key, and ring wants it. So it gets the certificate's, and checks that.
    fn ec(sec1: &[u8], curve: Option<&Any<'_>>, point: &[u8]) -> Result<Self, KeyError> {
        let [_version, secret, optional @ ..] = &key_fields(sec1)?[..] else {
            return Err(KeyError::Malformed);
        };
        let own =
            optional.iter().find(|field| field.tag() == Tag(0)).and_then(|field| der_values(field.data));
        let curve = curve.or(own.as_ref().and_then(|own| own.first())).ok_or(KeyError::Malformed)?;
        let id =
            der_oid(curve).ok_or_else(|| KeyError::Unsupported("on a curve without a name".to_owned()))?;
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
    Bundle::read(pem).is_ok_and(|bundle| bundle.has_key())
}

/// Certificates alone, as every tool reads them.
pub fn write(certificates: &[CertificateDer<'_>]) -> String {
    let mut text = String::new();
    for certificate in certificates {
        text += "-----BEGIN CERTIFICATE-----\n";
        for line in certificate.chunks(48) {
            BASE64.encode_append(line, &mut text);
            text.push('\n');
        }
        text += "-----END CERTIFICATE-----\n";
    }
    text
}

/// The file's text with plain line ends, and without comments and byte order marks.
fn text(bytes: &[u8]) -> Result<String, PemError> {
    let (text, encoding, _) = encoding_rs::UTF_8.decode(bytes);
    // DER is full of these control bytes, and no text has them.
    if text.contains(|c| ('\u{1}'..='\u{6}').contains(&c)) {
        return Err(name_binary(bytes));
    }
    // A marker in another encoding than the file's would pass for a remark.
    let has_narrow_marker = || bytes.windows(BEGIN.len()).any(|bytes| bytes == BEGIN.as_bytes());
    if text.contains("-\0-\0-") || (encoding != encoding_rs::UTF_8 && has_narrow_marker()) {
        return Err(PemError::MixedEncodings);
    }
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n");
    let lines = text.split(['\r', '\n']).map(|line| if line.starts_with('#') { "" } else { line });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

fn name_binary(bytes: &[u8]) -> PemError {
    match Any::from_ber(bytes).ok().filter(|(_, value)| value.tag() == Tag::Sequence) {
        Some((_, value)) if value.data.starts_with(PKCS12_VERSION) => PemError::Pkcs12,
        Some(_) => PemError::Der,
        None if bytes.starts_with(JAVA_KEYSTORE) => PemError::JavaKeystore,
        None => PemError::Binary,
    }
}

/// Tools write remarks between blocks. What is left of a marker there means that a block would be lost.
fn check_remarks(remarks: &str, first_line: usize) -> Result<(), PemError> {
    let is_marker = |text: &str| {
        let word = text.trim_start_matches(['-', '–', '—']);
        word.len() < text.len() && (word.starts_with("BEG") || word.starts_with("END"))
    };
    match remarks.split('\n').position(|text| is_marker(text.trim()) || text.contains(END)) {
        Some(at) => Err(PemError::StrayMarker { line: first_line + at }),
        None => Ok(()),
    }
}

fn decode(body: &str) -> Result<Vec<u8>, &'static str> {
    let base64: String = body.split_whitespace().collect();
    let contents = BASE64.decode(base64.as_bytes()).map_err(|_| "it is not valid base64")?;
    der_sequence(&contents).ok_or(NOT_DER)?;
    Ok(contents)
}

/// OpenSSL follows a trusted certificate with the purposes that it is trusted for, and under tag 0 those that it is not.
fn allows_tls(settings: &[u8]) -> Option<bool> {
    let names_tls = |list: &Any<'_>| {
        let purposes = der_values(list.data)?;
        Some(purposes.iter().filter_map(der_oid).any(|id| TLS_PURPOSES.contains(&id.as_str())))
    };
    let (fields, []) = der_sequence(settings)? else { return None };
    let mut allowed = true;
    for field in &fields {
        match field.tag() {
            Tag::Sequence => allowed &= names_tls(field)?,
            Tag(0) => allowed &= !names_tls(field)?,
            _ => {}
        }
    }
    Some(allowed)
}

fn key_fields(bytes: &[u8]) -> Result<Vec<Any<'_>>, KeyError> {
    der_sequence(bytes).map(|(fields, _)| fields).ok_or(KeyError::Malformed)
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

/// The values that follow each other in `bytes`, if all are whole.
fn der_values(mut bytes: &[u8]) -> Option<Vec<Any<'_>>> {
    let mut values = Vec::new();
    while !bytes.is_empty() {
        let (rest, value) = Any::from_der(bytes).ok()?;
        values.push(value);
        bytes = rest;
    }
    Some(values)
}

/// The fields of the sequence that `bytes` begin with, and what comes after it.
fn der_sequence(bytes: &[u8]) -> Option<(Vec<Any<'_>>, &[u8])> {
    let (rest, value) = Any::from_der(bytes).ok().filter(|(_, value)| value.tag() == Tag::Sequence)?;
    Some((der_values(value.data)?, rest))
}

/// An object identifier, with dots.
fn der_oid(value: &Any<'_>) -> Option<String> {
    (value.tag() == Tag::Oid).then(|| Oid::new(value.data.into()).to_id_string())
}
