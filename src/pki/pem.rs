//! The one reader of PEM. It takes a file whole, or says what is wrong with it.
//!
//! The usual parsers skip a block whose markers they don't know or don't find at the start of a
//! line, which turns `cat leaf chain` into a chain that loads and that no client accepts.

use data_encoding::BASE64;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::asn1_rs::{Any, FromBer, Tag};

use super::der;
use crate::model::text::Shown;

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
const DASHES: &str = "-----";
const JAVA_KEYSTORE: &[u8] = b"\xfe\xed\xfe\xed";
/// The INTEGER 3.
const PKCS12_VERSION: &[u8] = &[2, 1, 3];
/// serverAuth, clientAuth and anyExtendedKeyUsage.
const TLS_PURPOSES: [&str; 3] = ["1.3.6.1.5.5.7.3.1", "1.3.6.1.5.5.7.3.2", "2.5.29.37.0"];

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
    Damaged { line: usize, damage: BlockDamage },
    #[error("the block at line {line} is of an unknown kind, `{}`", Shown(label))]
    UnknownLabel { line: usize, label: String },
}

#[derive(Debug, thiserror::Error)]
pub enum BlockDamage {
    #[error("it has no END line to match its BEGIN")]
    NoEnd,
    #[error("it is not valid base64")]
    NotBase64,
    #[error("a part of it is missing or wrong")]
    NotDer,
}

/// What a file holds, by kind and in its order.
#[derive(Default)]
pub struct Bundle {
    pub certificates: Vec<CertificateDer<'static>>,
    pub keys: Vec<PrivateKeyDer<'static>>,
    pub requests: Vec<Vec<u8>>,
    pub sealed_key: Option<SealedKey>,
    /// The line of a certificate whose OpenSSL trust settings rule out TLS.
    pub distrusted: Option<usize>,
    pub has_revocation_list: bool,
}

/// A key that isn't read, which matters only where a key is wanted.
#[derive(Clone, Copy)]
pub enum SealedKey {
    Encrypted,
    OpenSsh,
    Dsa,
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
                .ok_or(PemError::Damaged { line, damage: BlockDamage::NoEnd })?;
            bundle.add(label, body, line)?;
            line += body.matches('\n').count();
            rest = after;
        }
        check_remarks(rest, line)?;
        Ok(bundle)
    }

    fn add(&mut self, label: &str, body: &str, line: usize) -> Result<(), PemError> {
        let damaged = |damage| PemError::Damaged { line, damage };
        let contents = || decode(body).map_err(damaged);
        match label {
            "CERTIFICATE" | "X509 CERTIFICATE" | "TRUSTED CERTIFICATE" => {
                let mut certificate = contents()?;
                let (_, settings) = der::sequence(&certificate).ok_or(damaged(BlockDamage::NotDer))?;
                if !settings.is_empty() && !allows_tls(settings).ok_or(damaged(BlockDamage::NotDer))? {
                    self.distrusted = Some(line);
                }
                certificate.truncate(certificate.len() - settings.len());
                self.certificates.push(certificate.into());
            }
            "CERTIFICATE REQUEST" | "NEW CERTIFICATE REQUEST" => self.requests.push(contents()?),
            "ENCRYPTED PRIVATE KEY" => self.sealed_key = Some(SealedKey::Encrypted),
            _ if body.contains("Proc-Type: 4,ENCRYPTED") => self.sealed_key = Some(SealedKey::Encrypted),
            "OPENSSH PRIVATE KEY" => self.sealed_key = Some(SealedKey::OpenSsh),
            "DSA PRIVATE KEY" => self.sealed_key = Some(SealedKey::Dsa),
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

fn decode(body: &str) -> Result<Vec<u8>, BlockDamage> {
    let base64: String = body.split_whitespace().collect();
    let contents = BASE64.decode(base64.as_bytes()).map_err(|_| BlockDamage::NotBase64)?;
    der::sequence(&contents).ok_or(BlockDamage::NotDer)?;
    Ok(contents)
}

/// OpenSSL follows a trusted certificate with the purposes that it is trusted for, and under tag 0 those that it is not.
fn allows_tls(settings: &[u8]) -> Option<bool> {
    let names_tls = |list: &Any<'_>| {
        Some(
            der::values(list.data)?.iter().filter_map(der::oid).any(|id| TLS_PURPOSES.contains(&id.as_str())),
        )
    };
    let (fields, []) = der::sequence(settings)? else { return None };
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
