//! `--route NAME=ADDRESS[,ADDRESS]`, which is a HostMap's line on the command line. Its route and its backend are called NAME.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use super::action::WrittenAction;
use super::deployment::DeploymentConfig;
use super::file::ManifestFile;
use super::host_map::HostEntry;
use super::metadata::Metadata;
use super::yaml::Document;
use crate::model::{HostPort, Kind, NamePattern, ObjectId};

#[derive(Clone, Debug)]
pub struct RouteFlag {
    name: NamePattern,
    endpoints: Vec<HostPort>,
    /// The flag as it was given.
    text: String,
}

impl RouteFlag {
    /// The file that the flags stand for. It is judged with the others, by the same rules.
    pub fn file(flags: &[Self]) -> ManifestFile {
        let mut file = ManifestFile::empty(Path::new("--route").into());
        let place = Document::detached(file.path.clone()).place(0);
        for Self { name, endpoints, .. } in flags {
            let metadata =
                Metadata::new(ObjectId::unscoped(Kind::TlsRoute, &name.to_string()), place.clone());
            let endpoints = endpoints.iter().map(|endpoint| place.hold(endpoint.clone())).collect();
            let deployment = |metadata| DeploymentConfig::new(metadata, endpoints);
            file.add_host(HostEntry::new(
                metadata,
                place.hold(name.clone()),
                WrittenAction::default(),
                deployment,
            ));
        }
        file
    }
}

impl fmt::Display for RouteFlag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl FromStr for RouteFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, addresses) = text
            .split_once('=')
            .filter(|(_, addresses)| !addresses.trim().is_empty())
            .ok_or("write NAME=ADDRESS, as in `shop.example.com=127.0.0.1:9441`")?;
        if addresses.contains('=') {
            return Err("give each name a `--route` of its own".to_owned());
        }
        let name = NamePattern::parse(name.trim())
            .map_err(|error| format!("what stands before `=` is not a host name: {error}"))?;
        let endpoints: Result<_, _> =
            addresses.split(',').map(|address| HostPort::parse_endpoint(address.trim())).collect();
        let endpoints =
            endpoints.map_err(|error| format!("what stands after `=` is not an address: {error}"))?;
        Ok(Self { name, endpoints, text: text.to_owned() })
    }
}
