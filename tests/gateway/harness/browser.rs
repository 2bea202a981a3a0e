//! Chromium, driven over its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use super::{Folder, Gateway, PATIENCE, wait_until};

pub struct Browser {
    child: Child,
    pipe: BufReader<UnixStream>,
    session: Option<Value>,
    calls: u64,
    _profile: Folder,
}

impl Browser {
    /// The gateway's page, once it has had an answer.
    pub fn open(gateway: &Gateway, query: &str, width: u32) -> Self {
        let (profile, (ours, theirs)) = (Folder::empty(), UnixStream::pair().unwrap());
        ours.set_read_timeout(Some(3 * PATIENCE)).unwrap();
        let mut shell = Command::new("sh");
        shell.args([
            "-c",
            r#"exec chromium "$@" 3<&0 4<&0 </dev/null"#,
            "sh",
            "--headless",
            "--remote-debugging-pipe",
        ]);
        shell.args([
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--no-proxy-server",
            "--disable-sync",
        ]);
        shell.args(["--disable-background-networking", "--disable-component-update"]);
        shell.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*");
        shell.arg(format!("--user-data-dir={}", profile.path("").display()));
        shell.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let child =
            shell.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        drop(shell);
        let mut browser =
            Self { child, pipe: BufReader::new(ours), session: None, calls: 0, _profile: profile };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        browser.session = Some(
            browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}))["sessionId"]
                .take(),
        );
        browser.call(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false}),
        );
        browser.call("Page.navigate", json!({"url": format!("http://{}/?{query}", gateway.admin)}));
        browser.wait_for("#state", "serving");
        browser
    }

    #[track_caller]
    pub fn eval(&mut self, script: &str) -> Value {
        let mut answer = self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true}));
        assert!(answer.get("exceptionDetails").is_none(), "{script}: {answer}");
        answer["result"]["value"].take()
    }

    /// The visible text of the first element that `selector` finds.
    #[track_caller]
    pub fn text(&mut self, selector: &str) -> String {
        let text = self.eval(&format!("[document.querySelector({selector:?})].map(node => node?.checkVisibility() ? node.innerText : '')[0]"));
        text.as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn wait_for(&mut self, selector: &str, wanted: &str) {
        super::wait_for(selector, Ok(wanted), || {
            Some(self.text(selector)).filter(|text| !text.contains(wanted)).map_or(Ok(wanted), Err)
        });
    }

    #[track_caller]
    pub fn wait_until(&mut self, script: &str) {
        wait_until(script, || self.eval(script) == true);
    }

    pub fn click(&mut self, selector: &str) {
        self.eval(&format!("document.querySelector({selector:?}).click()"));
    }

    /// Replaces what a box holds.
    pub fn type_in(&mut self, selector: &str, text: &str) {
        self.eval(&format!("document.querySelector({selector:?}).focus(); document.activeElement.select()"));
        self.call("Input.insertText", json!({"text": text}));
    }

    /// The whole page, as a PNG.
    pub fn screenshot(&mut self) -> Vec<u8> {
        let shot = self.call("Page.captureScreenshot", json!({"captureBeyondViewport": true}));
        data_encoding::BASE64.decode(shot["data"].as_str().unwrap().as_bytes()).unwrap()
    }

    fn send(&mut self, method: &str, params: Value) -> std::io::Result<()> {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method, "params": params});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        self.pipe.get_ref().write_all(format!("{request}\0").as_bytes())
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params).unwrap();
        loop {
            let mut bytes = Vec::new();
            self.pipe.read_until(0, &mut bytes).unwrap();
            assert_eq!(bytes.pop(), Some(0), "chromium has ended");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == self.calls {
                assert!(message.get("error").is_none(), "{method}: {message}");
                return message["result"].take();
            }
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.session = None;
        if self.send("Browser.close", json!({})).is_err() {
            let _ = self.child.kill();
        }
        let _ = self.child.wait();
    }
}
