//! `--route NAME=ADDRESS[,ADDRESS]`, which stands for a TlsRoute and a DeploymentConfig of that name.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use super::file::ManifestFile;
use super::kinds::LOWOPS;
use super::limits::Room;
use super::options::Options;
use crate::model::address::{AddressError, HostPort};
use crate::model::hostname::{NameError, NamePattern};

#[derive(Clone, Debug)]
pub struct RouteFlag {
    name: NamePattern,
    endpoints: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum RouteFlagError {
    #[error("write NAME=ADDRESS, as in `shop.example.com=127.0.0.1:9441`")]
    NoAddress,
    #[error("what stands before `=` is not a host name: {0}")]
    Name(#[from] NameError),
    #[error("what stands after `=` is not an address: {0}")]
    Address(#[from] AddressError),
    #[error("give each name a `--route` of its own")]
    Several,
}

impl RouteFlag {
    /// The file that the flags stand for. It is judged with the others, by the same rules.
    pub fn file(flags: &[Self]) -> ManifestFile {
        let text: String = flags.iter().map(Self::manifests).collect();
        ManifestFile::read(Path::new("--route").into(), text.into_bytes(), &Options::default(), Room::ALL)
    }

    fn manifests(&self) -> String {
        let (name, endpoints) = (serde_json::json!(self.name.to_string()), serde_json::json!(self.endpoints));
        let head =
            |kind| format!("---\napiVersion: {LOWOPS}\nkind: {kind}\nmetadata: {{name: {name}}}\nspec:\n");
        let rule = format!(
            "  - matches: [{{sniHost: {name}}}]\n    action: {{destinations: [{{deploymentConfig: {name}}}]}}\n"
        );
        format!("{}  rules:\n{rule}{}  endpoints: {endpoints}\n", head("TlsRoute"), head("DeploymentConfig"))
    }
}

impl fmt::Display for RouteFlag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.endpoints.join(","))
    }
}

impl FromStr for RouteFlag {
    type Err = RouteFlagError;

    fn from_str(text: &str) -> Result<Self, RouteFlagError> {
        let (name, addresses) = text
            .split_once('=')
            .filter(|(_, addresses)| !addresses.trim().is_empty())
            .ok_or(RouteFlagError::NoAddress)?;
        if addresses.contains('=') {
            return Err(RouteFlagError::Several);
        }
        let endpoints = addresses
            .split(',')
            .map(str::trim)
            .map(|address| address.parse::<HostPort>().map(|_| address.to_owned()));
        Ok(Self { name: NamePattern::parse(name.trim())?, endpoints: endpoints.collect::<Result<_, _>>()? })
    }
}
