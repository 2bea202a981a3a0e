//! snigate's configuration for a test.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::net::SocketAddr;
use std::path::Path;

use crate::names::{DECLARED, Dial, Matching, Routes};

pub const FOLDER: &str = "config";

/// Each is checked for every connection, and none refuses the load.
const GUARDS: &str = "        allow: [127.0.0.0/8, 10.0.0.0/8, 192.168.0.0/16]
        deny: [10.1.0.0/16, 127.9.9.9]
        maxConnections: 1000000
        maxConnectionsPerClient: 1000000
        maxRatePerClient: 1000000
";

/// Writes one file into `folder`, with a TlsRoute for each name, all leading to `backend`. Where they dial by
/// name, `backend` is their nameserver too, and one more route declares it.
pub fn write(folder: &Path, routes: Routes, backend: SocketAddr, is_guarded: bool) -> io::Result<()> {
    let guards = if is_guarded { GUARDS } else { "" };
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
    let field = if let Matching::Regex(_) = routes.matching { "sniRegex" } else { "sniHost" };
    let destination = if routes.dial == Dial::Declared { "backend" } else { "by-name" };
    if routes.dial != Dial::Declared {
        let port = backend.port();
        let spec = format!("endpoints: ['$sni:{port}'], reach: [127.0.0.0/8], nameservers: ['{backend}']");
        write!(file, "{}", manifest("DeploymentConfig", destination, &spec))?;
        write!(file, "{}", tls_route("declared", DECLARED, "backend"))?;
    }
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
        - {field}: ['{pattern}']
      action:
        destinations:
          - deploymentConfig: {destination}
{guards}"#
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
