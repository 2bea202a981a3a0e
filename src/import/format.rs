//! Tells which proxy a file is for.

use super::files::{Fallible, File};
use crate::manifest::diagnostic::Diagnostic;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Nginx,
    Haproxy,
    Sniproxy,
}

impl Format {
    /// The content decides, since a folder of one proxy's name often holds another's file. The name settles a tie.
    pub fn of(file: &File) -> Fallible<Self> {
        let mut votes = [(Self::Nginx, 0_usize), (Self::Haproxy, 0), (Self::Sniproxy, 0)];
        for line in file.text.lines() {
            let format = Self::of_line(line.split('#').next().unwrap_or_default().trim());
            votes.iter_mut().filter(|(own, _)| Some(*own) == format).for_each(|(_, count)| *count += 1);
        }
        let path = file.path.to_string_lossy().to_ascii_lowercase();
        let named_at = |format: Self| path.rfind(&format!("{format:?}").to_ascii_lowercase());
        votes.sort_by_key(|(format, count)| (*count, named_at(*format)));
        let [_, second, best] = votes;
        if (best.1, named_at(best.0)) == (second.1, named_at(second.0)) {
            let help = "say so with `--from nginx`, `--from haproxy` or `--from sniproxy`";
            return Err(Diagnostic::error(
                "neither the name nor the content tells which proxy this file is for",
                help,
            )
            .in_file(&file.path)
            .into());
        }
        Ok(best.0)
    }

    /// The proxy that alone has such a line.
    fn of_line(line: &str) -> Option<Self> {
        let mut words = line.split([' ', '\t', '{']);
        let has_block = line.contains('{');
        match words.next()? {
            "stream" | "events" | "http" | "upstream" | "map" | "geo" if has_block => Some(Self::Nginx),
            "proxy_pass" | "ssl_preread" | "worker_processes" | "include" | "load_module" => {
                Some(Self::Nginx)
            }
            "server" if has_block => Some(Self::Nginx),
            "global" | "defaults" | "frontend" | "backend" | "bind" | "use_backend" | "default_backend"
            | "tcp-request" => Some(Self::Haproxy),
            "listen" | "table" if has_block => Some(Self::Sniproxy),
            "listener" | "proto" | "protocol" | "fallback" => Some(Self::Sniproxy),
            _ => None,
        }
    }
}
