//! The state folder that the release wrote, and an ACME server to stand in for the one it used.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use super::data;
use crate::harness::*;

/// Where Pebble was when the folder was written.
const ACME_ADDRESS: &str = "127.77.0.1:14000";

/// A folder with the released state in `state/`.
pub fn unpack() -> Folder {
    unpack_listing(&data::text("state.json", &[]))
}

fn unpack_listing(listing: &str) -> Folder {
    let folder = Folder::empty();
    fs::create_dir(folder.path("state")).unwrap();
    for entry in serde_json::from_str::<Vec<Value>>(listing).unwrap() {
        let path = folder.path("state").join(entry["path"].as_str().unwrap());
        match (entry["link"].as_str(), entry["content"].as_str()) {
            (Some(target), _) => symlink(target, &path).unwrap(),
            (None, Some(content)) => fs::write(&path, content).unwrap(),
            (None, None) => fs::create_dir(&path).unwrap(),
        }
        if let Some(mode) = entry["mode"].as_str() {
            fs::set_permissions(path, Permissions::from_mode(u32::from_str_radix(mode, 8).unwrap())).unwrap();
        }
    }
    folder
}

#[track_caller]
pub fn read(folder: &Folder, name: &str) -> String {
    fs::read_to_string(folder.path("state").join(name)).expect(name)
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes.as_ref());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The first certificate of a chain.
pub struct Leaf {
    pub fingerprint: String,
    pub not_after: i64,
    renewed_at: i64,
}

impl Leaf {
    pub fn of(pem: &str) -> Self {
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        let (_, certificate) = x509_parser::parse_x509_certificate(&der).unwrap();
        let start = certificate.validity.not_before.timestamp();
        let end = certificate.validity.not_after.timestamp();
        Self { fingerprint: sha256(&der), not_after: end, renewed_at: end - (end - start) / 3 }
    }

    /// Whether it is to be renewed by now; `None` within an hour of that time, when either is right.
    pub fn is_due(&self) -> Option<bool> {
        let overdue = jiff::Timestamp::now().as_second() - self.renewed_at;
        (overdue.abs() > 3600).then_some(overdue > 0)
    }
}

/// Checks a pair that has had its chance to be renewed. `now` reads one of its files.
#[track_caller]
pub fn assert_reused_or_renewed(pair: &str, now: impl Fn(&str) -> String) {
    let old = read(&unpack(), &format!("{pair}/tls.crt"));
    match Leaf::of(&old).is_due() {
        Some(false) => assert_eq!(now("tls.crt"), old, "{pair} was to be reused"),
        Some(true) => {
            wait_until(&format!("{pair} to be renewed"), || now("tls.crt") != old);
            let expected = json!({"predecessors": [Leaf::of(&old).fingerprint]});
            data::assert_holds(pair, &expected, &serde_json::from_str(&now("origin.json")).unwrap());
        }
        None => {}
    }
}

/// Serves a directory and nonces. A new order or a new account dials a backend that never answers.
pub struct Acme {
    pub orders: Backend,
    pub accounts: Backend,
    directory: Backend,
    url: String,
    _trust: Folder,
    root: String,
}

impl Acme {
    pub fn start() -> Self {
        let orders = Backend::manual();
        let accounts = Backend::manual();
        let address = free_address();
        let url = |address| format!("https://{address}/dir");
        let body = json!({"newNonce": url(address), "newOrder": url(orders.address), "newAccount": url(accounts.address)});
        let authority = tls::Authority::generate();
        let trust = Folder::empty();
        trust.write("ca.crt", authority.pem());
        let server = authority.server(&address.ip().to_string());
        let directory = tls::backend_at(address, server, "200 OK\r\nReplay-Nonce: nonce", body.to_string());
        let root = trust.path("ca.crt").display().to_string();
        Self { orders, accounts, directory, url: url(address), _trust: trust, root }
    }

    pub fn flags(&self) -> [&str; 4] {
        ["--acme-directory", &self.url, "--acme-ca", &self.root]
    }

    /// The name under which an account at this server is stored.
    pub fn id(&self) -> String {
        account_id(&self.url)
    }

    /// The released state, as if it had been written for this server. The failed order may be
    /// tried again in `year`.
    pub fn unpack(&self, year: u16) -> Folder {
        let listing = data::text("state.json", &[])
            .replace(&account_id(&format!("https://{ACME_ADDRESS}/dir")), &self.id())
            .replace(ACME_ADDRESS, &self.directory.address.to_string())
            .replace(r#"retryAt\":\"2026"#, &format!(r#"retryAt\":\"{year}"#));
        unpack_listing(&listing)
    }
}

fn account_id(directory: &str) -> String {
    sha256(directory)[..16].to_owned()
}
