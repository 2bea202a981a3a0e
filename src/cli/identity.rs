//! `snigate identity`

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;

use super::domain_flags::StateFlags;
use super::output::{CommandError, CommandResult, OrCant, print, report};
use crate::domain::issuer::builtin;
use crate::domain::store::{CA_CERTIFICATE, CERTIFICATE, KEY, Store, StoreKey, write_atomically};
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::model::{ObjectName, duration};
use crate::pki::{Subject, spiffe_id, tls};

#[derive(clap::Args)]
pub struct IdentityFlags {
    /// Whom it is for
    #[arg(value_name = "NAMESPACE/NAME")]
    workload: ObjectName,

    /// The folder that gets tls.crt, tls.key and ca.crt
    #[arg(long, env = "SNIGATE_OUT", value_name = "DIR")]
    out: PathBuf,

    /// How long it is valid
    #[arg(long, env = "SNIGATE_LIFETIME", value_name = "DURATION", default_value = "720h", value_parser = parse_lifetime)]
    lifetime: Duration,

    #[command(flatten)]
    state: StateFlags,
}

pub fn run(flags: IdentityFlags) -> CommandResult {
    let store = flags.state.folder();
    if builtin::open(&store).map_err(unusable_ca)?.is_none() {
        let message = format!("making a new CA in {}", store.place(&StoreKey::Authority));
        let help = "if the gateway has one already, give its `--state-dir`";
        report(&[Diagnostic::new(Severity::Note, message, help)]);
    }
    let authority = builtin::open_or_create(&store).map_err(unusable_ca)?;
    let id = spiffe_id(&flags.state.trust_domain, &flags.workload);
    let key = tls::new_key().or_cant("make a key")?;
    let public_key = rcgen::PublicKeyData::subject_public_key_info(&key);
    let certificate = authority
        .sign(&Subject::Identity(id.clone()), &public_key, flags.lifetime, Timestamp::now())
        .map_err(unusable_ca)?;
    let files = [(CERTIFICATE, certificate), (KEY, key.serialize_pem()), (CA_CERTIFICATE, authority.pem)];
    let files = files.into_iter().map(|(name, pem)| (name.to_owned(), pem.into())).collect();
    write_atomically(&flags.out, &files, store.access_for(&flags.out))
        .or_cant(&format!("write to {:?}", flags.out))?;
    print(format_args!("{id}\n"));
    Ok(())
}

fn unusable_ca(error: impl std::error::Error) -> CommandError {
    CommandError::new(error.to_string(), "`--state-dir` must be the gateway's, and readable")
}

fn parse_lifetime(text: &str) -> Result<Duration, Box<dyn std::error::Error + Send + Sync>> {
    let lifetime = duration::parse(text)?;
    if lifetime.as_secs() == 0 { Err("it must be at least `1s`".into()) } else { Ok(lifetime) }
}
