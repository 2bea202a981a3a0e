//! Certificates, keys and requests as real tools write them.

use std::fs;
use std::process::Command;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::harness::*;

const HOST: &str = "api.test";
const BOM: &str = "\u{feff}";
const PAIR: &str = "state/certificates/dev/api";

/// In PEM.
struct Files {
    leaf: String,
    key: String,
    root: String,
}

impl Files {
    fn generate() -> Self {
        let authority = tls::Authority::generate();
        let (leaf, key) = authority.issue_pem(HOST);
        Self { leaf, key, root: authority.pem() }
    }
}

fn der(pem: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()
}

fn utf16(text: &str) -> Vec<u8> {
    format!("{BOM}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn pair(chain: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Folder {
    let folder = Folder::empty();
    folder.write("tls.crt", chain);
    folder.write("tls.key", key);
    folder
}

/// The chain that a sidecar serves from the folder, or its log.
fn served(folder: &Folder) -> Result<Vec<CertificateDer<'static>>, String> {
    let workload = plain_workload();
    let sidecar = Sidecar::start(&folder.path(""), &workload, &[]);
    let log = || sidecar.process.stderr();
    wait_until("a verdict", || log().contains("certificate loaded") || log().contains("can't load"));
    if !log().contains("certificate loaded") {
        return Err(log());
    }
    let client = tls::connect(sidecar.address, HOST, &[], tls::trusting_client()).unwrap();
    Ok(client.conn.peer_certificates().unwrap().to_vec())
}

#[track_caller]
fn assert_refused(folder: &Folder, cause: &str) {
    let log = served(folder).expect_err(cause);
    assert!(log.contains(cause), "no {cause:?} in {log}");
}

#[test]
fn a_chain_is_served_whole_however_it_was_put_together() {
    let Files { leaf, key, root } = Files::generate();
    let chain = format!("{leaf}{root}");
    let remarks = "Bag Attributes\n    localKeyID: 01 00\nsubject=CN = a\n---\n";
    let parameters = "-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n";
    let commented: String = Files::generate().root.lines().map(|line| format!("# {line}\n")).collect();
    let folders = [
        pair(format!("{}{root}", leaf.trim_end()), key.trim_end()),
        pair(format!("{BOM}{leaf}{BOM}{root}"), format!("{BOM}{key}")),
        pair(format!("{}{BOM}{root}", leaf.trim_end()), &key),
        pair(chain.replace('\n', "\r\n"), key.replace('\n', "\r")),
        pair(utf16(&chain), utf16(&key)),
        pair(chain.replace('\n', " \n  "), key.replace('\n', " ")),
        pair(format!("{remarks}{leaf}{commented}{remarks}{root}"), format!("{remarks}{parameters}{key}")),
        pair(chain.replace("CERTIFICATE", "TRUSTED CERTIFICATE"), &key),
        pair(format!("{key}{chain}"), format!("{chain}{key}")),
        pair(&chain, format!("{}{key}", tls::new_key().serialize_pem())),
    ];
    for (at, folder) in folders.iter().enumerate() {
        assert_eq!(served(folder), Ok(vec![der(&leaf), der(&root)]), "pair {at}");
    }

    let alone = Folder::empty();
    alone.write("tls.crt", format!("{chain}{key}"));
    assert_eq!(served(&alone), Ok(vec![der(&leaf), der(&root)]));
}

#[test]
fn a_pair_that_cannot_be_served_whole_gets_its_real_cause() {
    let Files { leaf, key, root } = Files::generate();
    let after_leaf = |rest: &[u8]| pair([leaf.as_bytes(), rest].concat(), &key);
    let lines: Vec<_> = root.split_inclusive('\n').collect();
    let line = leaf.lines().count() + 1;
    for (folder, cause) in [
        (pair(format!("{root}{leaf}"), &key), "wrong order"),
        (pair(&leaf, tls::new_key().serialize_pem()), "doesn't go with the certificate"),
        (pair(&leaf, key.replace("PRIVATE", "ENCRYPTED PRIVATE")), "the key is encrypted"),
        (pair(&leaf, tls::new_key().serialize_der()), "the key can't be read: it is DER"),
        (pair(der(&leaf), &key), "tls.crt: it is DER"),
        (pair(&key, &leaf), "a private key, and no certificate"),
        (pair(&leaf, &leaf), "holds no private key"),
        (pair(&utf16(&leaf)[2..], &key), "UTF-16"),
        (pair([utf16(&leaf), root.clone().into()].concat(), &key), "UTF-16"),
        (after_leaf(&utf16(&root)), "UTF-16"),
        (after_leaf(&der(&root)), "binary data"),
        (after_leaf(lines[..3].concat().as_bytes()), &*format!("line {line} is damaged: it has no END")),
        (after_leaf([&lines[..2], &lines[3..]].concat().concat().as_bytes()), "a part of it is missing"),
        (after_leaf(lines[1..].concat().as_bytes()), "an END without a BEGIN"),
        (after_leaf(root.replace("-----", "—–").as_bytes()), "damaged BEGIN"),
        (after_leaf(root.replacen("MII", "M*I", 1).as_bytes()), "base64"),
        (after_leaf(root.replace("CERTIFICATE", "CERTIFICAT").as_bytes()), "unknown kind, `CERTIFICAT`"),
    ] {
        assert_refused(&folder, cause);
    }
}

#[test]
fn every_root_in_a_client_ca_counts() {
    let (Files { leaf, key, root }, clients) = (Files::generate(), tls::Authority::generate());
    let folder = pair(leaf, key);
    let workload = plain_workload();
    let (identity, identity_key) = clients.issue_identity_pem("spiffe://test/a");
    let identity = pair(identity, identity_key);
    folder.write("root.crt", &root);
    folder.write("ca.crt", format!("{BOM}{}{BOM}{}", root.trim_end(), clients.pem()));
    let ca = folder.path("ca.crt");
    let sidecar =
        Sidecar::start(&folder.path(""), &workload, &["--client-ca", ca.to_str().unwrap(), "--allow", "*"]);

    let client = tls::verifying_client(&folder.path("root.crt"), Some(&identity.path("")));
    assert_eq!(tls::fetch(sidecar.address, HOST, client).unwrap(), "hello");
}

#[test]
fn a_client_ca_with_a_revocation_list_is_refused() {
    let Files { leaf, key, root } = Files::generate();
    let folder = pair(leaf, key);
    let workload = plain_workload();
    // The list is never read, so its label is enough.
    folder.write("ca.crt", format!("{root}{}", root.replace("CERTIFICATE", "X509 CRL")));
    let ca = folder.path("ca.crt");
    let sidecar =
        Sidecar::start(&folder.path(""), &workload, &["--client-ca", ca.to_str().unwrap(), "--allow", "*"]);
    wait_until("the cause", || sidecar.process.stderr().contains("take the list out"));
    let log = sidecar.process.stderr();
    assert!(log.contains("take revoked clients out of `--allow`"), "{log}");
    assert!(!log.contains("certificate loaded"), "{log}");
}

#[test]
fn the_built_in_ca_and_a_request_load_from_an_editors_files() {
    let authority = tls::Authority::generate();
    let key = tls::new_key();
    let folder = Folder::with(Domain::new("api", HOST).at(free_address()));
    let both = utf16(&format!("{}{}", authority.key_pem(), authority.pem()));
    folder.write("state/ca/ca.crt", &both);
    folder.write("state/ca/ca.key", &both);
    let request = tls::request(&[HOST], &key).replace("CERTIFICATE", "NEW CERTIFICATE");
    folder.write(&format!("{PAIR}/tls.csr"), request.repeat(2));
    let gateway = Gateway::options().builtin_ca().start_in(folder);
    gateway.wait_for_domain("api", "Failed", "holds 2 requests");

    gateway.folder.replace(&format!("{PAIR}/tls.csr"), utf16(&request));
    gateway.wait_for_domain("api", "Provisioning", "have the workload serve");
    gateway.folder.write(&format!("{PAIR}/tls.key"), key.serialize_pem());
    assert_pair_matches(&gateway.pair_folder("api"));

    // The CA's key must not travel with its certificate.
    gateway.folder.snigate(&["identity", "dev/a", "--state-dir", "state", "--out", "a"]).exits(0);
    assert_eq!(fs::read_to_string(gateway.folder.path("a/ca.crt")).unwrap(), authority.pem());
}

#[test]
fn a_platform_certificate_is_read_in_the_same_way() {
    let authority = tls::Authority::generate();
    let ((leaf, key), root) = (authority.issue_pem("*.dev.test"), authority.pem());
    let wildcard = pair(utf16(&format!("{}{root}", leaf.trim_end())), key);
    let workload = plain_workload();
    let sidecar = Sidecar::start(&wildcard.path(""), &workload, &[]);
    let domain = Domain::new("api", "api.dev.test").with("tlsStrategy", "platform").at(sidecar.address);
    let start = |file: &str| {
        let options = Gateway::options().stateful().args(&["--platform-domain", "*.dev.test"]);
        options.args(&["--platform-cert", wildcard.path(file).to_str().unwrap()]).start(&domain)
    };
    start("tls.crt").wait_for_domain("api", "Ready", "");

    wildcard.write("reversed.crt", format!("{root}{leaf}"));
    start("reversed.crt").wait_for_domain("api", "Failed", "wrong order");
}

/// A folder in which `script` has run. `cert ARGS` there makes a `tls.crt` for `tls.key`.
#[track_caller]
fn made_by(script: &str) -> Folder {
    let folder = Folder::empty();
    let cert = format!(r#"cert() {{ openssl req -x509 -key tls.key -subj /CN={HOST} -out tls.crt "$@"; }}"#);
    run(Command::new("sh").args(["-ec", &format!("{cert}\n{script}")]).current_dir(folder.path(""))).exits(0);
    folder
}

const P256: &str = "openssl ecparam -genkey -name prime256v1 -out tls.key";
const EXPORT: &str = "cert; openssl pkcs12 -export -in tls.crt -inkey tls.key -passout pass: -out a.p12";

#[test]
#[ignore = "needs openssl"]
fn what_openssl_writes_loads_or_gets_its_real_cause() {
    for script in [
        format!("{P256}; cert -text"),
        format!("{P256}; cert; openssl ec -in tls.key -no_public -text -out k; mv k tls.key"),
        format!(
            "{P256}; cert; openssl x509 -in tls.crt -addtrust serverAuth -setalias a -out c; mv c tls.crt"
        ),
        format!("{P256}; {EXPORT}; openssl pkcs12 -in a.p12 -passin pass: -nodes -out tls.crt; rm tls.key"),
        format!(
            "{P256}; openssl req -new -key tls.key -subj /CN=a | openssl x509 -req -key tls.key -out tls.crt"
        ),
        "openssl ecparam -genkey -name secp384r1 -out tls.key; cert".to_owned(),
        "openssl genrsa -traditional -out tls.key 2048; cert".to_owned(),
        "openssl genrsa -out tls.key 2048; cert".to_owned(),
        "openssl genpkey -algorithm ed25519 -text -out tls.key; cert".to_owned(),
    ] {
        assert_eq!(served(&made_by(&script)).map(|chain| chain.len()), Ok(1), "{script}");
    }
    for (script, cause) in [
        ("openssl ecparam -genkey -name secp521r1 -out tls.key; cert", "the key is P-521"),
        ("openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-521 -out tls.key; cert", "is P-521"),
        ("openssl genpkey -algorithm ed448 -out tls.key; cert", "the key is Ed448"),
        ("openssl genrsa -out tls.key 1024; cert", "RSA of 1024 bits"),
        (&format!("{P256} -param_enc explicit; cert"), "a curve without a name"),
        (
            &format!("{P256}; cert; openssl ec -in tls.key -aes128 -passout pass:test -out k; mv k tls.key"),
            "encrypted",
        ),
        (&format!("{P256}; {EXPORT}; mv a.p12 tls.crt"), "it is PKCS#12"),
        (&format!("{P256}; cert; openssl crl2pkcs7 -nocrl -certfile tls.crt -out c; mv c tls.crt"), "PKCS#7"),
    ] {
        assert_refused(&made_by(script), cause);
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_root_that_openssl_has_marked_as_rejected_is_not_trusted() {
    let folder =
        made_by(&format!("{P256}; cert; openssl x509 -in tls.crt -addreject clientAuth -out ca.crt"));
    let ca = folder.path("ca.crt");
    let workload = plain_workload();
    let sidecar =
        Sidecar::start(&folder.path(""), &workload, &["--client-ca", ca.to_str().unwrap(), "--allow", "*"]);
    wait_until("the cause", || sidecar.process.stderr().contains("marked as not trusted"));
}

#[test]
#[ignore = "needs openssl and keytool"]
fn a_ca_from_openssl_signs_a_request_from_keytool() {
    let store = "-keystore a.p12 -storepass secret -alias a";
    let folder = made_by(&format!(
        "mkdir -p state/ca {PAIR}
        {P256}; cert -text; mv tls.crt state/ca/ca.crt; mv tls.key state/ca/ca.key
        openssl ecparam -genkey -name secp521r1 -out big.key
        openssl req -new -key big.key -subj /CN={HOST} -out {PAIR}/tls.csr
        keytool -genkeypair {store} -keyalg EC -groupname secp256r1 -dname CN={HOST}
        keytool -certreq {store} -file keytool.csr
        openssl pkcs12 -in a.p12 -passin pass:secret -nodes -nocerts -out tls.key"
    ));
    folder.write(Folder::MAIN, Domain::new("api", HOST).at(free_address()));
    let gateway = Gateway::options().builtin_ca().start_in(folder);
    gateway.wait_for_domain("api", "Failed", "not supported");

    gateway.folder.rename("keytool.csr", &format!("{PAIR}/tls.csr"));
    gateway.wait_for_domain("api", "Provisioning", "have the workload serve");
    gateway.folder.write("tls.crt", gateway.certificate("api"));
    let workload = plain_workload();
    let sidecar = Sidecar::start(&gateway.folder.path(""), &workload, &[]);
    let client = tls::verifying_client(&gateway.builtin_root(), None);
    assert_eq!(tls::fetch(sidecar.address, HOST, client).unwrap(), "hello");
}
