//! The flags that bear on Domains and the state folder.

use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;

use super::failure::Failure;
use crate::domain::Settings;
use crate::domain::issuer::AcmeSettings;
use crate::domain::store::StateFolder;
use crate::model::address::ListenAddr;
use crate::model::hostname::Hostname;
use crate::pki::Certificate;

#[derive(clap::Args)]
#[command(next_help_heading = "Domains")]
pub struct DomainFlags {
    /// Issue certificates from the built-in CA, where no other issuer is named
    #[arg(long, env = "SNIGATE_BUILTIN_CA", value_parser = BoolishValueParser::new())]
    pub builtin_ca: bool,

    /// The wildcard that `platform` hosts are under, such as '*.dev.example.com'
    #[arg(long, env = "SNIGATE_PLATFORM_DOMAIN", value_name = "WILDCARD", value_parser = parse_platform_domain)]
    platform_domain: Option<Hostname>,

    /// The platform's wildcard certificate, without its key
    #[arg(long, env = "SNIGATE_PLATFORM_CERT", value_name = "FILE")]
    platform_cert: Option<PathBuf>,

    /// Order `custom` certificates here, agreeing to the CA's terms
    #[arg(long, env = "SNIGATE_ACME_DIRECTORY", value_name = "URL", value_parser = parse_directory)]
    acme_directory: Option<String>,

    /// Where HTTP-01 challenges are answered, with --acme-directory
    #[arg(long, env = "SNIGATE_ACME_LISTEN", value_name = "ADDR", default_value = ":80")]
    acme_listen: ListenAddr,

    /// Trust this for the ACME server [default: the system's roots]
    #[arg(long, env = "SNIGATE_ACME_CA", value_name = "FILE")]
    acme_ca: Option<PathBuf>,

    /// The contact of a new ACME account
    #[arg(long, env = "SNIGATE_ACME_EMAIL", value_name = "ADDRESS")]
    acme_email: Option<String>,

    /// Run this with the folder of each new certificate, until it succeeds
    #[arg(long, env = "SNIGATE_ON_CERTIFICATE", value_name = "PROGRAM")]
    pub on_certificate: Option<PathBuf>,

    #[command(flatten)]
    pub state: StateFlags,
}

#[derive(clap::Args)]
pub struct StateFlags {
    /// Where the CA and the certificates are kept [default: $STATE_DIRECTORY, else snigate in the XDG state folder]
    #[arg(long, env = "SNIGATE_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// Let this group, by name or number, read workloads' keys
    #[arg(long, env = "SNIGATE_KEY_GROUP", value_name = "GROUP", value_parser = parse_group)]
    pub key_group: Option<u32>,

    /// The trust domain in identities
    #[arg(long, env = "SNIGATE_TRUST_DOMAIN", value_name = "NAME", default_value = "cluster.local", value_parser = parse_trust_domain)]
    pub trust_domain: String,
}

impl DomainFlags {
    pub fn challenge_address(&self) -> Option<ListenAddr> {
        self.acme_directory.as_ref().map(|_| self.acme_listen)
    }

    /// Enough to settle which Domain has which host.
    pub fn offline_settings(&self) -> Settings {
        Settings {
            platform_domain: self.platform_domain.clone(),
            platform_cert: self.platform_cert.clone(),
            builtin_ca: self.builtin_ca,
            acme: None,
            trust_domain: self.state.trust_domain.clone(),
            on_certificate: self.on_certificate.clone(),
        }
    }

    pub fn settings(&self) -> Result<Settings, Failure> {
        let roots = self.acme_ca.as_deref().map(read_roots).transpose()?;
        let acme = self.acme_directory.clone().map(|directory| AcmeSettings {
            directory,
            roots,
            email: self.acme_email.clone(),
        });
        Ok(Settings { acme, ..self.offline_settings() })
    }
}

impl StateFlags {
    pub fn folder(&self) -> StateFolder {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        // systemd may list several.
        let from_systemd = || std::env::split_paths(&variable("STATE_DIRECTORY")?).next();
        let xdg = || {
            variable("XDG_STATE_HOME")
                .map(PathBuf::from)
                .or_else(|| Some(Path::new(&variable("HOME")?).join(".local/state")))
        };
        StateFolder::new(
            self.state_dir.clone().or_else(from_systemd).or_else(|| Some(xdg()?.join("snigate"))),
            self.key_group,
        )
    }
}

fn read_roots(path: &Path) -> Result<rustls::RootCertStore, Failure> {
    let unusable = |why: &dyn std::error::Error| {
        Failure::new(
            format!("can't use {}: {why}", path.display()),
            "give `--acme-ca` a file of certificates in PEM",
        )
    };
    let pem = std::fs::read(path).map_err(|error| unusable(&error))?;
    Certificate::roots(&pem).map_err(|error| unusable(&error))
}

fn parse_platform_domain(text: &str) -> Result<Hostname, crate::model::hostname::NameError> {
    Hostname::parse(text.strip_prefix("*.").unwrap_or(text))
}

#[derive(Debug, thiserror::Error)]
#[error("write an https:// URL")]
struct NotHttps;

fn parse_directory(text: &str) -> Result<String, NotHttps> {
    let is_https = text.parse::<hyper::Uri>().is_ok_and(|uri| uri.scheme_str() == Some("https"));
    is_https.then(|| text.to_owned()).ok_or(NotHttps)
}

#[derive(Debug, thiserror::Error)]
#[error("there is no such group in /etc/group; give its number")]
struct UnknownGroup;

fn parse_group(text: &str) -> Result<u32, UnknownGroup> {
    // The file is read directly, since a static binary can't use the C library's lookup.
    let groups = std::fs::read_to_string("/etc/group").unwrap_or_default();
    let named = groups.lines().find_map(|line| line.strip_prefix(text)?.strip_prefix(':')?.split(':').nth(1));
    named.unwrap_or(text).parse().map_err(|_| UnknownGroup)
}

#[derive(Debug, thiserror::Error)]
#[error("use lower-case letters, digits, `.`, `-` and `_`")]
struct InvalidTrustDomain;

fn parse_trust_domain(text: &str) -> Result<String, InvalidTrustDomain> {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b".-_".contains(&byte);
    (!text.is_empty() && text.bytes().all(allowed)).then(|| text.to_owned()).ok_or(InvalidTrustDomain)
}
