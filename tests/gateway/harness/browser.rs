//! Chromium, driven over its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use super::{Folder, Gateway, PATIENCE, wait_until};

/// Runs before the page's own script. It notes what goes wrong, and counts the requests for `/status`.
const WATCH: &str = r#"
    window.watched = {faults: [], polls: 0};
    addEventListener("error", event => watched.faults.push(event.message));
    addEventListener("unhandledrejection", event => watched.faults.push(String(event.reason)));
    addEventListener("securitypolicyviolation", event => watched.faults.push(event.violatedDirective));
    window.fetch = (real => (url, options) => {
        watched.polls += url.startsWith("status");
        return real(url, options);
    })(fetch);
"#;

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
        browser.resize(width);
        browser.call("Page.enable", json!({}));
        browser.call("Page.addScriptToEvaluateOnNewDocument", json!({"source": WATCH}));
        browser.call("Page.navigate", json!({"url": format!("http://{}/?{query}", gateway.admin)}));
        browser.wait_for("#state", "serving");
        browser
    }

    pub fn resize(&mut self, width: u32) {
        let metrics = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", metrics);
    }

    /// Loads the page's address anew, and waits for the first answer.
    #[track_caller]
    pub fn reload(&mut self) {
        self.assert_no_fault();
        self.eval("window.isOld = true");
        self.call("Page.reload", json!({}));
        self.wait_until("window.isOld === undefined");
        self.wait_for("#state", "serving");
    }

    /// Waits until the page has shown an answer to a request that it has yet to make.
    #[track_caller]
    pub fn wait_for_refresh(&mut self) {
        let polls = self.eval("watched.polls");
        self.wait_until(&format!("watched.polls >= {polls} + 2"));
    }

    /// Checks that no script has thrown, and that the content security policy has had nothing to block.
    #[track_caller]
    pub fn assert_no_fault(&mut self) {
        assert_eq!(self.eval("watched.faults"), json!([]));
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

    pub fn focus(&mut self, selector: &str) {
        self.eval(&format!("document.querySelector({selector:?}).focus()"));
    }

    /// Presses a key of the keyboard.
    pub fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Tab" => (9, ""),
            "Enter" => (13, "\r"),
            "ArrowDown" => (40, ""),
            " " => (32, " "),
            _ => panic!("the code of {key} is not known here"),
        };
        for kind in ["keyDown", "keyUp"] {
            let event = json!({"type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text});
            self.call("Input.dispatchKeyEvent", event);
        }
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
