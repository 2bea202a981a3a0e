//! The flags that bear on Domains and the state folder.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use instant_acme::LetsEncrypt;

use super::output::{CommandError, CommandResult};
use crate::domain::DomainSettings;
use crate::domain::issuer::{AcmeSettings, Binding, Proxy};
use crate::domain::store::StateFolder;
use crate::model::{Hostname, ListenAddr};
use crate::pki::Certificate;

const ACME_LISTEN: &str = ":80";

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

    /// Order `custom` certificates here, agreeing to the CA's terms: a URL, letsencrypt or letsencrypt-staging
    #[arg(long, env = "SNIGATE_ACME_DIRECTORY", value_name = "URL", value_parser = parse_directory)]
    acme_directory: Option<String>,

    /// Where HTTP-01 challenges are answered, with --acme-directory
    #[arg(long, env = "SNIGATE_ACME_LISTEN", value_name = "ADDR", default_value = ACME_LISTEN)]
    acme_listen: ListenAddr,

    /// Trust this for the ACME server [default: the system's roots]
    #[arg(long, env = "SNIGATE_ACME_CA", value_name = "FILE")]
    acme_ca: Option<PathBuf>,

    /// The contact of a new ACME account
    #[arg(long, env = "SNIGATE_ACME_EMAIL", value_name = "ADDRESS")]
    acme_email: Option<String>,

    /// The key id for a CA that wants External Account Binding
    #[arg(long, env = "SNIGATE_ACME_EAB_KID", value_name = "ID", requires = "acme_eab_hmac_file", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    acme_eab_kid: Option<String>,

    /// A file with the HMAC key that goes with --acme-eab-kid, in base64
    #[arg(long, env = "SNIGATE_ACME_EAB_HMAC_FILE", value_name = "FILE", requires = "acme_eab_kid")]
    acme_eab_hmac_file: Option<PathBuf>,

    /// Order certificates of this profile of the CA [default: the CA's choice]
    #[arg(long, env = "SNIGATE_ACME_PROFILE", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    acme_profile: Option<String>,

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
    pub fn offline_settings(&self) -> DomainSettings {
        DomainSettings {
            platform_domain: self.platform_domain.clone(),
            platform_cert: self.platform_cert.clone(),
            builtin_ca: self.builtin_ca,
            acme: None,
            trust_domain: self.state.trust_domain.clone(),
            on_certificate: self.on_certificate.clone(),
        }
    }

    pub fn settings(&self) -> CommandResult<DomainSettings> {
        let help = "give `--acme-ca` a file of certificates in PEM";
        let roots = self.acme_ca.as_ref().map(|path| read(path, Certificate::roots, help)).transpose()?;
        self.warn_of_idle_flags();
        let Some(directory) = self.acme_directory.clone() else { return Ok(self.offline_settings()) };
        let help = "give `--acme-eab-hmac-file` a file with the CA's HMAC key and nothing else";
        let binding = self.acme_eab_kid.clone().zip(self.acme_eab_hmac_file.as_deref());
        let acme = AcmeSettings {
            proxy: proxy_for(&directory)?,
            directory,
            roots,
            email: self.acme_email.clone(),
            binding: binding.map(|(kid, path)| read(path, |key| Binding::new(kid, key), help)).transpose()?,
            profile: self.acme_profile.clone(),
        };
        Ok(DomainSettings { acme: Some(acme), ..self.offline_settings() })
    }

    fn warn_of_idle_flags(&self) {
        let acme = ("--acme-directory", self.acme_directory.is_some());
        let platform = ("--platform-domain", self.platform_domain.is_some());
        for (flag, is_given, (needed, has_it)) in [
            ("--acme-listen", ACME_LISTEN.parse().ok() != Some(self.acme_listen), acme),
            ("--acme-ca", self.acme_ca.is_some(), acme),
            ("--acme-email", self.acme_email.is_some(), acme),
            ("--acme-eab-kid", self.acme_eab_kid.is_some(), acme),
            ("--acme-eab-hmac-file", self.acme_eab_hmac_file.is_some(), acme),
            ("--acme-profile", self.acme_profile.is_some(), acme),
            ("--platform-cert", self.platform_cert.is_some(), platform),
        ] {
            if is_given && !has_it {
                tracing::warn!("`{flag}` has no effect without `{needed}`");
            }
        }
    }
}

impl StateFlags {
    pub fn folder(&self) -> StateFolder {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        // systemd may list several state folders.
        let from_systemd = || std::env::split_paths(&variable("STATE_DIRECTORY")?).next();
        let home = || Some(Path::new(&variable("HOME")?).join(".local/state"));
        let xdg = || Some(variable("XDG_STATE_HOME").map(PathBuf::from).or_else(home)?.join("snigate"));
        StateFolder::new(self.state_dir.clone().or_else(from_systemd).or_else(xdg), self.key_group)
    }
}

/// Reads the file that a flag names.
fn read<T, E: Display>(
    path: &Path,
    parse: impl FnOnce(&[u8]) -> Result<T, E>,
    help: &str,
) -> CommandResult<T> {
    let unusable =
        |why: &dyn Display| CommandError::new(format!("can't use {}: {why}", path.display()), help);
    parse(&std::fs::read(path).map_err(|error| unusable(&error))?).map_err(|error| unusable(&error))
}

fn proxy_for(directory: &str) -> CommandResult<Option<Proxy>> {
    let variable = |name: &str| {
        let values = [name, &name.to_lowercase()].map(std::env::var_os).into_iter().flatten();
        values.map(|value| value.to_string_lossy().trim().to_owned()).find(|value| !value.is_empty())
    };
    let (Some(url), Ok(directory)) = (variable("HTTPS_PROXY"), directory.parse()) else { return Ok(None) };
    Proxy::new(url, variable("NO_PROXY").unwrap_or_default(), &directory).map_err(|error| {
        CommandError::new(
            error.to_string(),
            "write `http://HOST:PORT`, or name the ACME server in `NO_PROXY`",
        )
    })
}

fn parse_platform_domain(text: &str) -> Result<Hostname, crate::model::NameError> {
    Hostname::parse(text.strip_prefix("*.").unwrap_or(text))
}

fn parse_directory(text: &str) -> Result<String, &'static str> {
    let text = match text {
        "letsencrypt" => LetsEncrypt::Production.url(),
        "letsencrypt-staging" => LetsEncrypt::Staging.url(),
        url => url,
    };
    let is_https = text.parse::<hyper::Uri>().is_ok_and(|uri| uri.scheme_str() == Some("https"));
    is_https.then(|| text.to_owned()).ok_or("write an https:// URL, `letsencrypt` or `letsencrypt-staging`")
}

fn parse_group(text: &str) -> Result<u32, &'static str> {
    // The file is read directly, since a static binary can't use the C library's lookup.
    let groups = std::fs::read_to_string("/etc/group").unwrap_or_default();
    let named = groups.lines().find_map(|line| line.strip_prefix(text)?.strip_prefix(':')?.split(':').nth(1));
    named.unwrap_or(text).parse().map_err(|_| "there is no such group in /etc/group; give its number")
}

fn parse_trust_domain(text: &str) -> Result<String, &'static str> {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b".-_".contains(&byte);
    let is_valid = !text.is_empty() && text.bytes().all(allowed);
    is_valid.then(|| text.to_owned()).ok_or("use lower-case letters, digits, `.`, `-` and `_`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_a_known_name_or_an_https_url() {
        for (text, url) in [
            ("letsencrypt", Some("https://acme-v02.api.letsencrypt.org/directory")),
            ("letsencrypt-staging", Some("https://acme-staging-v02.api.letsencrypt.org/directory")),
            ("https://ca.test/dir", Some("https://ca.test/dir")),
            ("http://ca.test/dir", None),
            ("letsencrypt-test", None),
        ] {
            assert_eq!(parse_directory(text).ok().as_deref(), url);
        }
    }
}
