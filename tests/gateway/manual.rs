//! The manual stays true: its examples work, and its links lead somewhere.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::harness::namespace::is_isolated_as_root;
use crate::harness::*;
use crate::recipes::Reader;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

pub fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(Path::new(ROOT).join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { files_in(&path, extension) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

fn pages() -> Vec<PathBuf> {
    let top = ["README.md", "ARCHITECTURE.md", "CHANGELOG.md"].map(|name| Path::new(ROOT).join(name));
    [top.into(), files_in("docs".as_ref(), "md")].concat()
}

pub fn blocks(page: impl AsRef<Path>, language: &str) -> Vec<String> {
    let text = read(page);
    let start = format!("{language}\n");
    text.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(|block| block.strip_prefix(&start))
        .map(Into::into)
        .collect()
}

#[test]
fn its_manifests_load_without_a_warning() {
    // A recipe's files are loaded by its own test.
    let examples = pages().into_iter().flat_map(|page| blocks(page, "yaml"));
    let ours: Vec<_> = examples
        .filter(|example| {
            ["apiVersion: lowops", "apiVersion: snigate.io/v1alpha1\nkind: HostMap"]
                .iter()
                .any(|start| example.starts_with(start))
        })
        .collect();
    assert!(ours.len() >= 2);
    for example in ours {
        Folder::with(example).snigate(&["check", "--strict"]).exits(0);
    }
}

#[test]
fn its_links_lead_to_files_and_headings() {
    for page in pages() {
        for link in read(&page).split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };

            assert!(target.exists(), "{link} in {page:?}");
            let slug = |heading: &str| {
                let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
                words.replace(|c: char| !c.is_alphanumeric() && c != '-', "")
            };
            let has_heading =
                || read(&target).lines().any(|line| line.starts_with('#') && slug(line) == anchor);
            assert!(anchor.is_empty() || has_heading(), "{link} in {page:?}");
        }
    }
}

#[test]
fn it_names_every_flag() {
    let manual: String = pages().iter().map(read).collect();
    for command in ["run", "check", "explain", "diff", "import", "demo", "status", "sidecar", "identity"] {
        let help = Folder::empty().snigate(&[command, "--help"]).stdout;
        let words = help.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        for flag in words.filter(|word| word.starts_with("--") && *word != "--help") {
            assert!(manual.contains(flag), "{flag} of {command}");
        }
    }
}

#[test]
#[ignore = "needs haproxy, nginx with its stream module, and a network namespace"]
fn its_nginx_and_haproxy_examples_are_valid() {
    if !is_isolated() {
        return;
    }
    let folder = Folder::empty();
    for example in blocks("docs/migrating.md", "nginx") {
        folder.write("main.conf", format!("{NGINX_PREAMBLE}\n{example}"));
        run(&mut shell(&folder, &format!("{NGINX} -t"))).exits(0);
    }
    folder.write("haproxy.cfg", blocks("docs/migrating.md", "haproxy").concat());
    run(&mut shell(&folder, "haproxy -c -f haproxy.cfg")).exits(0);
}

const NGINX: &str = r#"nginx -e stderr -p "$PWD" -c main.conf"#;
const NGINX_PREAMBLE: &str = "load_module /usr/lib/nginx/modules/ngx_stream_module.so; daemon off; master_process off; pid pid; events {}";

#[test]
#[ignore = "needs curl, ss, nginx with its stream module, and a network namespace"]
fn the_change_over_from_nginx_works() {
    if !is_isolated() {
        return;
    }
    let mut reader = Reader::new();
    let example = &blocks("docs/migrating.md", "nginx")[0];
    reader.folder.write("main.conf", format!("{NGINX_PREAMBLE}\n{example}"));
    let _nginx = Process::spawn(&mut shell(&reader.folder, &format!("exec {NGINX}")));
    wait_until("nginx to listen", || TcpStream::connect("127.0.0.1:443").is_ok());
    let page = read("docs/migrating.md");
    let (trial, switch) = page.split("\n## ").nth(1).unwrap().split_once("nginx -s reload\n").unwrap();

    reader.follow(trial);
    reader.folder.write("main.conf", NGINX_PREAMBLE);
    reader.follow(&format!("```sh\n{NGINX} -s reload\n{switch}"));

    let ask = "curl --insecure --connect-to ::127.0.0.1:443 https://blog.example.com/";
    run(&mut shell(&reader.folder, ask)).prints("green");
}

#[test]
#[ignore = "needs curl, openssl and a network namespace"]
fn the_walk_through_domains_works() {
    if !is_isolated() {
        return;
    }
    let mut reader = Reader::new();
    let _workload = plain_workload_at(([127, 0, 0, 1], 8080).into());
    reader.follow(&read("docs/domains.md"));
    let origin =
        || fs::read_to_string(reader.folder.path("state/certificates/demo/api/origin.json")).unwrap();
    wait_until("the request to be signed", || origin().contains(r#""fromRequest":true"#));
}

/// Follows a page from its top to the end of the first section that has commands.
fn follow_opening(page: &str) {
    let mut reader = Reader::new();
    let _main = Main(reader.folder.path("snigate.pid"));
    let _workload = plain_workload_at(([127, 0, 0, 1], 8080).into());
    let text = read(format!("docs/{page}.md"));
    let commands = text.find("```sh\n").unwrap();
    let end = text[commands..].find("\n## ").map_or(text.len(), |length| commands + length);
    let opening = &text[..end];

    assert!(opening.contains("```text\n"), "{page} doesn't show what its example prints");
    reader.follow(opening);
}

macro_rules! openings {
    ($($(#[$attribute:meta])* $name:ident $page:literal,)+) => {
        $(
            #[test]
            #[ignore = "needs root, curl and openssl"]
            $(#[$attribute])*
            fn $name() {
                if is_isolated_as_root() {
                    follow_opening($page);
                }
            }
        )+
    };
}

openings! {
    access_opens_with_a_working_example "access",
    backends_opens_with_a_working_example "backends",
    beside_tls_opens_with_a_working_example "beside-tls",
    by_name_opens_with_a_working_example "by-name",
    commands_opens_with_a_working_example "commands",
    configuration_opens_with_a_working_example "configuration",
    import_opens_with_a_working_example "import",
    observability_opens_with_a_working_example "observability",
    #[cfg(feature = "offload")]
    offload_opens_with_a_working_example "offload",
    operations_opens_with_a_working_example "operations",
    quic_opens_with_a_working_example "quic",
    security_opens_with_a_working_example "security",
    sidecar_opens_with_a_working_example "sidecar",
}

/// With the binary under test on the path, and no proxy in the way.
pub fn shell(folder: &Folder, line: &str) -> Command {
    let path = format!("{}:{}", Path::new(BINARY).parent().unwrap().display(), env::var("PATH").unwrap());
    let mut shell = Command::new("sh");
    shell
        .args(["-c", line])
        .current_dir(folder.path(""))
        .env_clear()
        .env("PATH", path)
        .env("HOME", folder.path(""));
    shell
}
