//! A case's files on disk, with real addresses, and the mocks at those addresses.
//!
//! A line `=== NAME` begins another file. These words stand for addresses:
//!
//! | word | stands for |
//! |---|---|
//! | `<tls a>`, `<proxied a>`, `<http a>`, `<tcp a>` | the listener `a`, which gets the probes of that [`Kind`] |
//! | `<port a>` | its port |
//! | `<inner a>` | a free port of 127.0.0.1, for a listener that only the proxy itself dials |
//! | `<to a>`, `<unix a>` | the backend tagged `a`, on TCP or on a Unix socket |
//! | `<to-words a>` | the same as `<to a>`, with a space before the port |
//! | `<ip a>` | an address without a port, with a backend `a-LISTENER` at the port of each listener |
//! | `<resolver>` | the IP of a nameserver, which gives each of [`RESOLVED`] an address |
//! | `<resolved-port>` | the port at which those addresses have backends, tagged by name |
//! | `<dir>` | the folder of the files |
//!
//! Backends tagged `poolX_Y` share the connections of `poolX`. No probe should reach one whose tag begins with `never`.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use super::mock::Mock;
use super::probe::Kind;
use crate::harness::{Folder, Nameserver, free_address};

const RESOLVED: [&str; 3] = ["www.example.com", "example.org", "shop.test"];
/// sniproxy's resolver takes no port, so the nameserver is at 53.
const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

pub struct Listener {
    pub name: String,
    pub kind: Kind,
    pub address: SocketAddr,
}

pub struct Stage {
    pub folder: Folder,
    pub listeners: Vec<Listener>,
    /// Every file, each under its `===` line.
    pub text: String,
    /// What each word stands for, one on a line.
    pub legend: String,
    /// By tag.
    pub mocks: BTreeMap<String, Mock>,
    pub nameserver: Option<Nameserver>,
}

impl Stage {
    pub fn set(main_file: &str, template: &str) -> Self {
        let mut stage = Self {
            folder: Folder::empty(),
            listeners: Vec::new(),
            text: format!("=== {main_file}\n{template}"),
            legend: String::new(),
            mocks: BTreeMap::new(),
            nameserver: None,
        };
        let words = template.split('<').skip(1).map(|rest| rest.split_once('>').unwrap().0);
        let mut words = Vec::from_iter(words.map(|word| (word, word.split_once(' ').unwrap_or((word, "")))));
        // Listeners come first, since other words need their ports.
        words.sort_by_key(|(_, (kind, _))| Kind::named(kind).is_none());
        for (word, (kind, name)) in words {
            let word = format!("<{word}>");
            if stage.text.contains(&word) {
                let value = stage.provide(kind, name);
                stage.text = stage.text.replace(&word, &value);
                stage.legend += &format!("{word} is {value}\n");
            }
        }
        for file in stage.text.split("=== ").skip(1) {
            let (name, content) = file.split_once('\n').unwrap();
            stage.folder.write(name, content);
        }
        stage
    }

    /// Starts what a word stands for, and gives its text.
    fn provide(&mut self, kind: &str, name: &str) -> String {
        let on_localhost = || SocketAddr::from((Ipv4Addr::LOCALHOST, free_address().port()));
        if let Some(kind) = Kind::named(kind) {
            return self.listener(name, kind).to_string();
        }
        match kind {
            "port" => self.listener(name, Kind::Tls).port().to_string(),
            "inner" => on_localhost().to_string(),
            "to" => self.mock(name, on_localhost()).to_string(),
            "to-words" => self.mock(name, on_localhost()).to_string().replace(':', " "),
            "unix" => {
                let path = self.folder.path(&format!("{name}.sock"));
                self.mocks.insert(name.to_owned(), Mock::at_path(&path, name));
                path.display().to_string()
            }
            "ip" => {
                let ip = Ipv4Addr::new(127, 100, 0, self.mocks.len() as u8 + 1);
                for Listener { name: listener, address, .. } in &self.listeners {
                    let tag = format!("{name}-{listener}");
                    self.mocks.insert(tag.clone(), Mock::at((ip, address.port()).into(), &tag));
                }
                ip.to_string()
            }
            "resolver" => {
                let nameserver = self.nameserver.insert(Nameserver::at((RESOLVER, 53).into()));
                nameserver.set_ttl(60);
                resolved().for_each(|(name, ip)| nameserver.answer(name, &[ip]));
                RESOLVER.to_string()
            }
            "resolved-port" => {
                let port = free_address().port();
                resolved().for_each(|(name, ip)| _ = self.mock(name, (ip, port).into()));
                port.to_string()
            }
            "dir" => self.folder.path("").display().to_string().trim_end_matches('/').to_owned(),
            _ => panic!("<{kind}> stands for nothing"),
        }
    }

    fn listener(&mut self, name: &str, kind: Kind) -> SocketAddr {
        if let Some(listener) = self.listeners.iter().find(|listener| listener.name == name) {
            return listener.address;
        }
        let address = free_address();
        self.listeners.push(Listener { name: name.to_owned(), kind, address });
        address
    }

    fn mock(&mut self, tag: &str, address: SocketAddr) -> SocketAddr {
        self.mocks.insert(tag.to_owned(), Mock::at(address, tag));
        address
    }
}

fn resolved() -> impl Iterator<Item = (&'static str, [u8; 4])> {
    RESOLVED.into_iter().zip((1..).map(|host| [127, 101, 0, host]))
}
