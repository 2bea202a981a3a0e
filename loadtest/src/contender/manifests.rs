//! snigate's configuration for a test.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::net::SocketAddr;
use std::path::Path;

use crate::names::Routes;

pub const FOLDER: &str = "config";

/// Writes one file into `folder`, with a TlsRoute for each name, all leading to `backend`.
pub fn write(folder: &Path, routes: Routes, backend: SocketAddr) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = BufWriter::new(File::create(folder.join("routes.yaml"))?);
    write!(
        file,
        r#"apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {{name: backend}}
spec:
  endpoints: ["{backend}"]
"#
    )?;
    for (index, pattern) in routes.patterns().enumerate() {
        write!(
            file,
            r#"---
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata: {{name: site{index}}}
spec:
  rules:
    - matches:
        - sniHost: ["{pattern}"]
      action:
        destinations:
          - deploymentConfig: backend
"#
        )?;
    }
    file.flush()
}

/// A document to append to others.
pub fn manifest(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: lowops.manifests.v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n"
    )
}

pub fn tls_route(name: &str, host: &str, backend: &str) -> String {
    let action = format!("{{destinations: [{{deploymentConfig: {backend}}}]}}");
    manifest("TlsRoute", name, &format!("rules: [{{matches: [{{sniHost: [{host}]}}], action: {action}}}]"))
}
