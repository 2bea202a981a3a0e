use std::path::Path;

use super::*;
use crate::model::Hostname;

fn prefixed(width: usize, content: &[u8]) -> Vec<u8> {
    [&content.len().to_be_bytes()[8 - width..], content].concat()
}

fn extension(kind: u16, content: &[u8]) -> Vec<u8> {
    [kind.to_be_bytes().to_vec(), prefixed(2, content)].concat()
}

fn sni(names: &[&[u8]]) -> Vec<u8> {
    let list: Vec<u8> = names.iter().flat_map(|name| [vec![0], prefixed(2, name)].concat()).collect();
    extension(0, &prefixed(2, &list))
}

fn alpn(list: &[u8]) -> Vec<u8> {
    extension(16, &prefixed(2, list))
}

fn message(extensions: &[Vec<u8>]) -> Vec<u8> {
    let body =
        [&[3, 3][..], &[7; 32], &[0, 0, 2, 0x13, 1, 1, 0], &prefixed(2, &extensions.concat())].concat();
    [vec![1], prefixed(3, &body)].concat()
}

fn records(message: &[u8], size: usize) -> Vec<u8> {
    message.chunks(size).flat_map(|chunk| [vec![22, 3, 1], prefixed(2, chunk)].concat()).collect()
}

fn read(bytes: &[u8]) -> Result<Option<Hello>, HelloError> {
    HelloReader::default().read(bytes)
}

fn assert_folder_reads_as_indexed(folder: &Path) {
    let index: Vec<serde_json::Value> =
        serde_json::from_slice(&std::fs::read(folder.join("index.json")).unwrap()).unwrap();
    assert!(index.len() > 30);
    for entry in index {
        let file = entry["file"].as_str().unwrap();
        let bytes = std::fs::read(folder.join(file)).unwrap();
        if bytes[0] != 22 {
            assert_eq!(read(&bytes[..1]), Err(HelloError::NotTls), "{file}");
            continue;
        }
        let ids = entry["alpn"].as_array().unwrap().iter().map(|id| id.as_str().unwrap());
        let ids: Vec<Vec<u8>> = ids
            .map(|id| match id.strip_prefix("hex:") {
                Some(hex) => data_encoding::HEXLOWER.decode(hex.as_bytes()).unwrap(),
                None => id.into(),
            })
            .collect();
        let expected = Ok(Some(Hello {
            name: entry["sni"].as_str().map(|name| Hostname::parse(name).unwrap()),
            alpn: AlpnList::from_ids(ids.iter().map(Vec::as_slice)),
        }));
        assert_eq!(read(&bytes), expected, "{file}");
        for cut in 0..entry["hello_end"].as_u64().unwrap() as usize {
            let mut reader = HelloReader::default();
            assert_eq!(reader.read(&bytes[..cut]), Ok(None), "{file} cut at {cut}");
            assert_eq!(reader.read(&bytes), expected, "{file} cut at {cut}");
        }
    }
}

#[test]
fn captured_hellos_read_the_same_cut_at_every_offset() {
    assert_folder_reads_as_indexed(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/hellos"));
}

#[test]
#[ignore = "needs SNIGATE_PUBLIC_HELLOS, a folder of other projects' hellos"]
fn public_hellos_read_the_same_cut_at_every_offset() {
    assert_folder_reads_as_indexed(std::env::var("SNIGATE_PUBLIC_HELLOS").unwrap().as_ref());
}

#[test]
fn a_malformed_extension_does_not_hide_a_later_name() {
    let message =
        message(&[extension(10, &[0xff]), extension(0x0a0a, &[]), sni(&[b"A.test."]), alpn(b"\x02h2")]);
    for size in [1, 3, 100, 16384] {
        let hello = read(&records(&message, size)).unwrap().unwrap();
        assert_eq!(hello.name.unwrap().as_str(), "a.test");
        assert!(hello.alpn.offers("h2") && !hello.alpn.offers("h"));
    }
}

#[test]
fn unreadable_hellos_are_refused() {
    let mut cases = vec![
        vec![sni(&[b"a"]), sni(&[b"b"])],
        vec![alpn(b"\x02h2"), alpn(b"\x02h2")],
        vec![sni(&[b"a", b"b"])],
        vec![sni(&[])],
        vec![extension(0, &[])],
        vec![extension(0, &prefixed(2, b"\0\0\x01a\0\0"))],
        vec![extension(0, b"\0\x04\0\0\x01aZ")],
        vec![alpn(b"")],
        vec![alpn(b"\x02h2\0")],
        vec![alpn(b"\x02h2\x08http")],
        vec![sni(&[b"a"]), vec![0, 21, 0, 9, 0]],
    ];
    let long = [b'a'; 256];
    for name in [&b""[..], b".", b"a..b", b".a", b"a..", b"a b", b"a\0", b"a\x7f", "é".as_bytes(), &long] {
        cases.push(vec![sni(&[name])]);
    }
    for extensions in cases {
        let result = read(&records(&message(&extensions), 16384));
        assert!(matches!(result, Err(HelloError::Malformed(_))), "{extensions:?} gave {result:?}");
    }
}

#[test]
fn an_overlong_extension_block_is_not_taken_for_none() {
    let mut message = message(&[sni(&[b"a"])]);
    message[46] += 1;
    assert!(matches!(read(&records(&message, 16384)), Err(HelloError::Malformed(_))));
}

#[test]
fn size_is_judged_on_declared_lengths() {
    let largest = message(&[extension(21, &vec![0; 65536 - 47])]);
    assert!(matches!(read(&records(&largest, 16384)), Ok(Some(_))));
    assert_eq!(read(&[22, 3, 1, 64, 0, 1, 1, 0, 1]), Err(HelloError::TooLarge));
    assert_eq!(read(&records(&largest, 4)), Err(HelloError::TooLarge));
}

/// The parts of a flight that arrives `size` bytes at a time, and the bytes left for the backend.
fn parts(bytes: &[u8], size: usize) -> Result<(Vec<Part>, Vec<u8>), HelloError> {
    let mut flight = FirstFlight::new(true, true);
    let mut parts = Vec::new();
    for piece in bytes.chunks(size) {
        flight.push(piece);
        while !matches!(parts.last(), Some(Part::Hello(_) | Part::Other(_)))
            && let Some(part) = flight.next_part()?
        {
            parts.push(part);
        }
    }
    Ok((parts, flight.take_bytes()))
}

#[test]
fn a_proxy_header_and_a_preamble_may_be_split_anywhere() {
    let hello = records(&message(&[sni(&[b"db.test"])]), 16384);
    let name = Hostname::parse("db.test").ok();
    let addresses = |client: &str, server: &str| {
        Some(proxy::Addresses { client: client.parse().unwrap(), server: server.parse().unwrap() })
    };
    let gss = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x30];
    for version in [crate::model::ProxyVersion::V1, crate::model::ProxyVersion::V2] {
        for addresses in [
            None,
            addresses("192.0.2.1:1", "192.0.2.2:2"),
            addresses("[2001:db8::1]:1", "[::1]:2"),
            addresses("192.0.2.1:1", "[::1]:2"),
        ] {
            let flight =
                [&proxy::header(version, addresses, name.as_ref())[..], &gss, &postgres::SSL_REQUEST, &hello]
                    .concat();
            for size in 1..=flight.len() {
                let last = Part::Hello(Hello { name: name.clone(), alpn: AlpnList::default() });
                let expected =
                    vec![Part::ProxyHeader(addresses), Part::Answer(b"N"), Part::Answer(b"S"), last];
                assert_eq!(
                    parts(&flight, size),
                    Ok((expected, hello.clone())),
                    "{version:?} in pieces of {size}"
                );
            }
        }
    }
}

#[test]
fn another_protocol_is_told_from_broken_tls_and_from_a_proxy_header() {
    let other = |protocol| Ok(Some(Part::Other(protocol)));
    for (bytes, expected) in [
        (&b"SSH-2.0"[..], other(OtherProtocol::Unknown)),
        (b"\0\0\0\x29\0\x03\0\0", other(OtherProtocol::PlainPostgres)),
        (b"PRO", Ok(None)),
        (b"PROP", other(OtherProtocol::Unknown)),
        (b"PROXY ", Err(HelloError::NotTls)),
        (b"\x17", Ok(None)),
        (b"\x17\x03", Err(HelloError::NotTls)),
        (b"\x16\x02\0\0\x01\x01\x16", Err(HelloError::NotTls)),
        (b"\x17\x9c", other(OtherProtocol::Unknown)),
        (b"\x16\x9c\x9c\x9c\x9c\x01", Ok(None)),
        (b"\x16\x9c\x9c\x9c\x9c\x01\0", Err(HelloError::NotTls)),
        (b"\x16\x9c\x9c\x9c\x9c\x01\x9c", other(OtherProtocol::Unknown)),
        (b"\0\0\0\x10\x04\xd2\x16\x2epid.key", Ok(None)),
        (b"\0\0\0\x10\x04\xd2\x16\x2epid.key.more", other(OtherProtocol::PostgresCancel { len: 16 })),
        (b"\0\0\x02\0\x04\xd2\x16\x2e", other(OtherProtocol::PlainPostgres)),
        (b"\x80\x20\x01", Ok(None)),
        (b"\x80\x20\x01\x03", Err(HelloError::NotTls)),
    ] {
        let mut flight = FirstFlight::new(false, true);
        flight.push(bytes);
        assert_eq!(flight.next_part(), expected, "{bytes:?}");
        assert!(expected != Ok(None) || flight.is_undetected(), "{bytes:?}");
    }
}

#[test]
fn broken_proxy_headers_are_refused_without_waiting() {
    let endless = [&b"PROXY UNKNOWN "[..], &[b'x'; 93]].concat();
    for header in [
        &b"\x16"[..],
        b"PROXYX",
        b"PROXY TCP4 1.1.1.1\r\n",
        b"PROXY TCP4 ::1 ::1 1 2\r\n",
        b"PROXY TCP6 ::1 1.1.1.1 1 2\n",
        b"PROXY TCP6 ::1 1.1.1.1 1 2 3\r\n",
        b"PROXY TCP6 ::1 1.1.1.1 1 65536\r\n",
        b"PROXY UDP4 1.1.1.1 1.1.1.1 1 2\r\n",
        &endless,
        b"\r\n\r\n\0\r\nQUIT\n\x31\x11\0\0",
    ] {
        assert!(matches!(parts(header, 1), Err(HelloError::BadProxyHeader(_))), "{header:?}");
    }
}

#[test]
fn no_version_2_header_panics() {
    for (command, family, len) in
        (0..=255).flat_map(|family| [0, 5, 12, 36, 216].map(|len| (0x20 + family % 3, family, len)))
    {
        let header =
            [&b"\r\n\r\n\0\r\nQUIT\n"[..], &[command, family, 0, len], &vec![1; len.into()]].concat();
        if let Ok(Some((_, read))) = proxy::read(&header) {
            assert_eq!(read, header.len());
        }
    }
}
