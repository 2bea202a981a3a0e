//! quinn at both ends.

use std::net::SocketAddr;
use std::sync::Arc;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Connection, ConnectionError, Endpoint};

use super::wire::*;
use crate::hand_over::Service;
use crate::harness::tls::Authority;
use crate::harness::*;

/// Echoes every stream. `retries` has it validate each address first.
fn server(authority: &Authority, host: &str, retries: bool) -> SocketAddr {
    let mut tls = authority.server(host);
    tls.alpn_protocols = vec![b"h3".to_vec()];
    let config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).unwrap()));
    let endpoint = Endpoint::server(config, free_address()).unwrap();
    let address = endpoint.local_addr().unwrap();
    tokio::spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            if retries && !incoming.remote_address_validated() {
                incoming.retry().unwrap();
                continue;
            }
            tokio::spawn(async move {
                let connection = incoming.await.ok()?;
                while let Ok((mut send, mut receive)) = connection.accept_bi().await {
                    send.write_all(&receive.read_to_end(usize::MAX).await.ok()?).await.ok()?;
                }
                Some(())
            });
        }
    });
    address
}

/// Connects, and takes whatever certificate the server has.
#[tokio::main(flavor = "current_thread")]
pub async fn shake_hands(address: SocketAddr, host: &str) {
    client(tls::trusting_client(), "h3").connect(address, host).unwrap().await.unwrap();
}

fn client(mut tls: rustls::ClientConfig, alpn: &str) -> Endpoint {
    tls.alpn_protocols = vec![alpn.into()];
    let mut endpoint = Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
    endpoint.set_default_client_config(quinn::ClientConfig::new(Arc::new(
        QuicClientConfig::try_from(tls).unwrap(),
    )));
    endpoint
}

async fn echo(connection: &Connection, len: usize) {
    let bytes = &flood()[..len];
    let (mut send, mut receive) = connection.open_bi().await.unwrap();
    send.write_all(bytes).await.unwrap();
    send.finish().unwrap();
    assert!(receive.read_to_end(len).await.unwrap() == bytes);
}

#[tokio::test]
async fn one_client_reaches_two_names_through_a_retry_and_an_upgrade() {
    let authority = Authority::generate();
    let manifests = shop(ingress(), server(&authority, HOST, false))
        + &route("bank", "bank.test", server(&authority, "bank.test", true));
    let mut service = Service::start(Gateway::options().workers(3), manifests);
    let client = client(authority.client(), "h3");
    let address = service.gateway.address;
    let connect = async |host| client.connect(address, host).unwrap().await.unwrap();
    let (shop, bank) = tokio::join!(connect(HOST), connect("bank.test"));
    tokio::join!(echo(&shop, 2 * MIB), echo(&bank, 2 * MIB));
    service.upgrade();
    tokio::join!(echo(&shop, MIB), echo(&bank, MIB));
    assert_eq!(service.gateway.metric("snigate_active_connections", &[]), 2);
}

#[tokio::test]
async fn a_refusal_says_whether_the_name_or_the_alpn_id_is_unknown() {
    let authority = Authority::generate();
    let route = Manifest::route("shop", [Rule::host(HOST).alpn(&["h3"]).to("shop")]);
    let gateway =
        Gateway::start(format!("{}{route}{}", ingress(), Manifest::deployment("shop", [free_address()])));
    for (host, alpn, code) in [("other.test", "h3", 0x170), (HOST, "doq", 0x178), (HOST, "h3", 2)] {
        match client(authority.client(), alpn).connect(gateway.address, host).unwrap().await {
            Err(ConnectionError::ConnectionClosed(close)) => assert_eq!(u64::from(close.error_code), code),
            other => panic!("{other:?}"),
        }
    }
}
