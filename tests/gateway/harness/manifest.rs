//! Manifests for tests that are about something else. Tests of the format write their own text.

use std::fmt::{self, Display};

use serde_json::{Value, json};

/// A route for `host` and the DeploymentConfig that it leads to, both called `name`.
pub fn site(name: &str, host: &str, endpoint: impl Display) -> String {
    let route = Manifest::route(name, [Rule::host(host).to(name)]);
    format!("{route}{}", Manifest::deployment(name, [endpoint]))
}

/// Displays as one YAML document, with its leading `---`.
#[derive(Clone)]
pub struct Manifest(Value);

impl Manifest {
    pub fn new(kind: &str, name: &str) -> Self {
        Self(json!({
            "apiVersion": "lowops.manifests.v1",
            "kind": kind,
            "metadata": {"name": name},
            "spec": {},
        }))
    }

    /// A Domain or a Route.
    pub fn contract(kind: &str, name: &str, contract: Value) -> Self {
        let mut manifest = Self::new(kind, name).spec("contract", contract);
        manifest.0["apiVersion"] = "networks.blanketops.dev/v1alpha1".into();
        manifest
    }

    pub fn route(name: &str, rules: impl IntoIterator<Item = Rule>) -> Self {
        let rules: Vec<_> = rules.into_iter().map(|rule| rule.0).collect();
        Self::new("TlsRoute", name).spec("rules", rules)
    }

    pub fn deployment(name: &str, endpoints: impl IntoIterator<Item: Display>) -> Self {
        Self::new("DeploymentConfig", name).spec("endpoints", strings(endpoints))
    }

    /// A PublicIngress, on the gateway's `--listen` unless it is given [`listen`](Self::listen).
    pub fn ingress(name: &str) -> Self {
        Self::new("PublicIngress", name)
    }

    pub fn listen(self, addresses: impl IntoIterator<Item: Display>) -> Self {
        self.spec("listen", strings(addresses))
    }

    pub fn meta(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"][key] = value.into();
        self
    }

    pub fn spec(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0["spec"][field] = value.into();
        self
    }
}

impl Display for Manifest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = serde_yaml::to_string(&self.0).unwrap();
        write!(formatter, "---\n{text}")
    }
}

#[derive(Clone)]
pub struct Rule(Value);

impl Rule {
    pub fn host(host: &str) -> Self {
        Self::matching(json!([{"sniHost": [host]}]))
    }

    pub fn matching(matches: Value) -> Self {
        Self(json!({"matches": matches, "action": {"destinations": []}}))
    }

    /// Adds an ALPN condition to the first match.
    pub fn alpn(mut self, ids: &[&str]) -> Self {
        self.0["matches"][0]["alpn"] = ids.into();
        self
    }

    pub fn to(self, deployment: &str) -> Self {
        self.destination(json!({"deploymentConfig": deployment}))
    }

    pub fn weighted(self, deployment: &str, weight: i64) -> Self {
        self.destination(json!({"deploymentConfig": deployment, "weight": weight}))
    }

    pub fn at_port(self, deployment: &str, port: u16) -> Self {
        self.destination(json!({"deploymentConfig": deployment, "port": port}))
    }

    pub fn idle_timeout(self, duration: &str) -> Self {
        self.action("idleTimeout", duration)
    }

    pub fn action(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0["action"][field] = value.into();
        self
    }

    /// Sets a field of the rule itself, one level above its action's.
    pub fn beside_action(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0[field] = value.into();
        self
    }

    /// Sets `drain` or `standby` on the last destination.
    pub fn marked(mut self, field: &str) -> Self {
        self.0["action"]["destinations"].as_array_mut().unwrap().last_mut().unwrap()[field] = true.into();
        self
    }

    fn destination(mut self, destination: Value) -> Self {
        let destinations = self.0["action"]["destinations"].as_array_mut().unwrap();
        destinations.push(destination);
        self
    }
}

fn strings(items: impl IntoIterator<Item: Display>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}
