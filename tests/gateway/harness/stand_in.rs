//! An HTTPS server in front of Pebble, where a test can delay, refuse or rewrite each exchange.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use data_encoding::BASE64URL_NOPAD;
use rustls::{ClientConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use super::{Backend, Folder, Pebble, tls};

/// A request or a response.
#[derive(Clone)]
pub struct Message {
    /// The first line and the headers, without those that frame the body.
    head: Vec<String>,
    pub body: Vec<u8>,
}

impl Message {
    pub fn response(status: u16, body: impl ToString) -> Self {
        Self { head: vec![format!("HTTP/1.1 {status} X")], body: body.to_string().into() }
    }

    pub fn problem(status: u16, kind: &str) -> Self {
        Self::response(status, json!({"type": format!("urn:ietf:params:acme:error:{kind}")}))
    }

    pub fn header(mut self, line: &str) -> Self {
        self.head.push(line.to_owned());
        self
    }

    /// A request's path, or a response's status.
    pub fn target(&self) -> &str {
        self.head[0].split(' ').nth(1).unwrap()
    }

    pub fn host(&self) -> &str {
        self.head.iter().find_map(|line| line.strip_prefix("host: ")).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The `protected` or the `payload` of a signed request, or null.
    pub fn signed(&self, part: &str) -> Value {
        let bytes =
            BASE64URL_NOPAD.decode(self.json()[part].as_str().unwrap_or_default().as_bytes()).unwrap();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        let mut json = self.json();
        json[field] = value.into();
        self.body = json.to_string().into();
        self
    }

    /// Without a length, the body is empty unless `to_end`.
    fn read(stream: impl Read, to_end: bool) -> io::Result<Self> {
        let mut reader = BufReader::new(stream);
        let mut head = Vec::new();
        let mut body = Vec::new();
        let mut length = if to_end { u64::MAX } else { 0 };
        for line in (&mut reader).lines() {
            let line = line?;
            match line.to_lowercase().split_once(": ") {
                _ if line.is_empty() => break,
                Some(("content-length", value)) => length = value.parse().unwrap(),
                Some(("connection", _)) => {}
                _ => head.push(line),
            }
        }
        reader.take(length).read_to_end(&mut body)?;
        if head.is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(Self { head, body }) }
    }

    fn write(&self, mut stream: impl Write) -> io::Result<()> {
        let head = self.head.join("\r\n");
        let length = self.body.len();
        let head = format!("{head}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
        stream.write_all(&[head.as_bytes(), &self.body].concat())?;
        stream.flush()
    }
}

pub struct StandIn {
    server: Backend,
    folder: Folder,
    /// Each request that Pebble granted.
    granted: Arc<Mutex<Vec<Message>>>,
}

impl StandIn {
    /// `script` gets each request, and a function that passes it on and gives Pebble's response.
    pub fn start(
        pebble: &Pebble,
        script: impl Fn(&Message, &dyn Fn() -> Message) -> Message + Send + Sync + 'static,
    ) -> Self {
        let authority = tls::Authority::generate();
        let folder = Folder::empty();
        folder.write("ca.crt", authority.pem());
        let config = Arc::new(authority.server("127.0.0.1"));
        let granted = Arc::new(Mutex::new(Vec::new()));
        let api = pebble.api;
        let client = tls::verifying_client(&pebble.ca_file, None);
        let noted = granted.clone();
        let server = Backend::scripted(move |peer| {
            let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), peer.stream);
            let Ok(request) = Message::read(&mut stream, false) else { return };
            let pass = || {
                let response = forward(&request, api, &client).unwrap_or(Message::response(502, ""));
                if response.target().starts_with('2') {
                    noted.lock().unwrap().push(request.clone());
                }
                response
            };
            // The gateway may have been killed meanwhile.
            let _ = script(&request, &pass).write(&mut stream);
        });
        Self { server, folder, granted }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    /// The flags that make a gateway order here, all but `--acme-listen`.
    pub fn flags(&self) -> [String; 2] {
        [
            format!("--acme-directory=https://{}/dir", self.address()),
            format!("--acme-ca={}", self.folder.path("ca.crt").display()),
        ]
    }

    /// The requests under `path` that Pebble has granted.
    pub fn granted(&self, path: &str) -> Vec<Message> {
        let granted = self.granted.lock().unwrap();
        granted.iter().filter(|request| request.target().starts_with(path)).cloned().collect()
    }

    /// How many certificates Pebble has agreed to issue.
    pub fn issued(&self) -> usize {
        self.granted("/finalize-order").len()
    }
}

/// Pebble makes its URLs from the `Host`, so they lead back to the stand-in.
fn forward(request: &Message, api: SocketAddr, config: &ClientConfig) -> io::Result<Message> {
    let mut stream = tls::connect(api, &api.ip().to_string(), &[], config.clone())?;
    let mut request = request.clone();
    // So that the response isn't chunked.
    request.head[0] = request.head[0].replace("HTTP/1.1", "HTTP/1.0");
    request.write(&mut stream)?;
    Message::read(&mut stream, true)
}
