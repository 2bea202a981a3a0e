//! What the command line says about Domains.

use std::path::PathBuf;

use super::issuer::AcmeSettings;
use crate::model::hostname::Hostname;

#[derive(Clone, Default)]
pub struct DomainSettings {
    /// What `platform` hosts are one label under.
    pub platform_domain: Option<Hostname>,
    pub platform_cert: Option<PathBuf>,
    pub builtin_ca: bool,
    pub acme: Option<AcmeSettings>,
    pub trust_domain: String,
    pub on_certificate: Option<PathBuf>,
}
