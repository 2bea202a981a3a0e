//! Pebble, a real ACME server, with a DNS server that sends every name to one loopback address.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Folder, Process, free_address, is_listening, tls, wait_until};

pub struct Pebble {
    pub process: Process,
    pub api: SocketAddr,
    /// For `--acme-directory`.
    pub directory: String,
    /// For `--acme-ca`: what Pebble's own HTTPS is under.
    pub ca_file: PathBuf,
    /// A file with the root of the certificates that it issues.
    pub issuing_root: PathBuf,
    /// Where it looks for the answers to challenges, whatever the host: for `--acme-listen`.
    pub challenges: SocketAddr,
    _dns: Process,
    _folder: Folder,
}

impl Pebble {
    #[track_caller]
    pub fn start(lifetime: Duration, challenges: SocketAddr) -> Self {
        Self::start_with(lifetime, challenges, json!({}))
    }

    /// The same, with `fields` in its configuration.
    #[track_caller]
    pub fn start_with(lifetime: Duration, challenges: SocketAddr, fields: Value) -> Self {
        let [api, management, dns, dns_management, unused] = [(); 5].map(|()| free_address());
        let folder = Folder::empty();
        let authority = tls::Authority::generate();
        let (certificate, key) = authority.issue_pem(&api.ip().to_string());
        folder.write("ca.crt", authority.pem());
        folder.write("tls.crt", certificate);
        folder.write("tls.key", key);
        let mut config = json!({"pebble": {
            "listenAddress": api,
            "managementListenAddress": management,
            "certificate": "tls.crt",
            "privateKey": "tls.key",
            "httpPort": challenges.port(),
            "tlsPort": unused.port(),
            "certificateValidityPeriod": lifetime.as_secs(),
        }});
        config["pebble"].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        folder.write("pebble.json", config.to_string());

        let dns_process = Process::spawn(
            Command::new("pebble-challtestsrv")
                .args(["-dns01", &dns.to_string(), "-management", &dns_management.to_string()])
                .args(["-http01", "", "-https01", "", "-tlsalpn01", ""])
                .args(["-defaultIPv4", &challenges.ip().to_string(), "-defaultIPv6", ""]),
        );
        let mut process = Process::spawn(
            Command::new("pebble").current_dir(folder.path("")).env("PEBBLE_VA_NOSLEEP", "1").args([
                "-config",
                "pebble.json",
                "-dnsserver",
                &dns.to_string(),
            ]),
        );
        wait_until("Pebble to listen", || {
            assert!(process.is_running(), "Pebble exited as it started");
            [api, management, dns].into_iter().all(is_listening)
        });
        let mut client = tls::connect(management, &api.ip().to_string(), &[], authority.client()).unwrap();
        folder.write("root.crt", tls::get_path(&mut client, "/roots/0").unwrap());
        Self {
            process,
            api,
            directory: format!("https://{api}/dir"),
            ca_file: folder.path("ca.crt"),
            issuing_root: folder.path("root.crt"),
            challenges,
            _dns: dns_process,
            _folder: folder,
        }
    }

    /// The flags that make a gateway order here, all but `--acme-listen`.
    pub fn flags(&self) -> [&str; 4] {
        ["--acme-directory", &self.directory, "--acme-ca", self.ca_file.to_str().unwrap()]
    }

    /// How many orders have been placed.
    pub fn orders(&self) -> usize {
        self.process.stdout().matches("orders in the db").count()
    }

    pub fn accounts(&self) -> usize {
        self.process.stdout().matches("accounts in memory").count()
    }
}
