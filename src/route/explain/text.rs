//! An explanation in words. It may have come from a gateway as JSON, so all its text is foreign.

use std::fmt;

use serde_json::Value;

use super::destinations::{EndpointState, WeightedBackend};
use super::{Explanation, Http, INGRESS_REFUSES, RULE_REFUSES};
use crate::model::text::Shown;
use crate::route::shares::percent;

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.sni.as_deref().unwrap_or("no SNI");
        let alpn = if self.alpn.is_empty() {
            "no ALPN".to_owned()
        } else {
            format!("ALPN {}", self.alpn.join(", "))
        };
        writeln!(
            f,
            "hello         {}, {}{}",
            Shown(name),
            Shown(&alpn),
            if self.quic { ", over QUIC" } else { "" }
        )?;
        writeln!(f, "ingress       {}", Shown(&self.ingress))?;
        self.write_route(f)?;
        self.write_verdicts(f)?;
        match &self.http {
            Some(Http::NotFound) => writeln!(f, "plain HTTP    gets a 404")?,
            Some(Http::Redirect) => writeln!(f, "plain HTTP    is redirected to HTTPS")?,
            Some(Http::Pass { route, rule, port }) => {
                writeln!(f, "plain HTTP    is passed to port {port}, by rule {rule} of {}", Shown(route))?
            }
            None => {}
        }
        self.non_tls.iter().try_for_each(|backend| writeln!(f, "not TLS       goes to {}", Shown(backend)))
    }
}

impl Explanation {
    fn write_route(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Some(route), Some(rule)) = (&self.route, self.rule) else {
            writeln!(f, "route         no match")?;
            for miss in &self.nearest {
                writeln!(
                    f,
                    "nearest       {}, rule {}: {}",
                    Shown(&miss.route),
                    miss.rule,
                    Shown(&miss.reason)
                )?;
            }
            return Ok(());
        };
        writeln!(f, "route         {}", Shown(route))?;
        writeln!(f, "rule          {rule} ({})", Shown(self.matched.as_deref().unwrap_or_default()))?;
        let idle = self.idle_timeout.as_deref().filter(|&timeout| timeout != "0s");
        writeln!(f, "idle timeout  {}", Shown(idle.unwrap_or("never")))?;
        for backend in &self.destinations {
            let refusal =
                if self.quic && !backend.quic { "; takes no QUIC, so its share is refused" } else { "" };
            writeln!(f, "destination   {backend}{refusal}")?;
            backend
                .states
                .iter()
                .flatten()
                .try_for_each(|endpoint| writeln!(f, "  endpoint    {endpoint}"))?;
        }
        Ok(())
    }

    fn write_verdicts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (owner, guards) in [("ingress", &self.guards.ingress), ("rule", &self.guards.rule)] {
            let fields = guards.as_object().into_iter().flatten();
            let fields: Vec<_> =
                fields.map(|(field, value)| format!("{} {}", Shown(field), words(value))).collect();
            if !fields.is_empty() {
                writeln!(f, "guards        of the {owner}: {}", fields.join("; "))?;
            }
        }
        let of_client = self.refusal.as_deref().filter(|why| [INGRESS_REFUSES, RULE_REFUSES].contains(why));
        match (self.client, of_client) {
            (Some(client), Some(why)) => writeln!(f, "client        {client} is denied: {why}")?,
            (Some(client), None) => writeln!(f, "client        {client} is allowed")?,
            (None, _) => {}
        }
        if let Some(mtls) = &self.mtls {
            let reach =
                if mtls.denied { "no endpoint" } else { "only endpoints seen to demand a certificate" };
            writeln!(f, "mTLS          by the Domain {}: the hello may reach {reach}", Shown(&mtls.domain))?;
        }
        if let (Some(why), None) = (&self.refusal, of_client) {
            writeln!(f, "denied        {}", Shown(why))?;
        }
        self.obstacle.iter().try_for_each(|why| writeln!(f, "failing       {}", Shown(why)))
    }
}

fn words(value: &Value) -> String {
    match value {
        Value::Array(items) => items.iter().map(words).collect::<Vec<_>>().join(", "),
        Value::String(text) => Shown(text).to_string(),
        other => other.to_string(),
    }
}

impl fmt::Display for WeightedBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = percent(self.share);
        write!(f, "{share} {} ({})", Shown(&self.deployment_config), Shown(&self.endpoints.join(", ")))?;
        for (is_set, word) in
            [(self.drain, "drained"), (self.standby, "standby"), (self.transparent, "transparent")]
        {
            if is_set {
                write!(f, ", {word}")?;
            }
        }
        if !self.draining.is_empty() {
            write!(f, "; draining {}", Shown(&self.draining.join(", ")))?;
        }
        match self.share_now.map(percent) {
            Some(now) if now != share => write!(f, "; gets {now} now"),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for EndpointState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}, {} open", Shown(&self.address), Shown(&self.state), self.active_connections)?;
        if !self.admitted {
            f.write_str(", not seen to demand a certificate")?;
        }
        match (&self.error, self.error_at) {
            (Some(error), Some(at)) => write!(f, "; last error at {at:.0}: {}", Shown(error)),
            _ => Ok(()),
        }
    }
}
