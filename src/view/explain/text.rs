//! An explanation in words. It may have come from a gateway as JSON, so all its text is foreign.

use std::fmt;

use serde_json::Value;

use super::{
    ExplainedDestination, ExplainedEndpoint, Explanation, GuardsByOwner, HttpAnswer, INGRESS_REFUSES,
    NearMiss, RULE_REFUSES,
};
use crate::model::Shown;
use crate::view::objects::ClosedView;
use crate::view::values::{percent, set_fields};

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.sni.as_deref().unwrap_or("no SNI");
        let ids = format!("ALPN {}", self.alpn.join(", "));
        let alpn = if self.alpn.is_empty() { "no ALPN" } else { &ids };
        let transport = if self.quic { ", over QUIC" } else { "" };
        writeln!(f, "hello         {}, {}{transport}", Shown(name), Shown(alpn))?;
        writeln!(f, "ingress       {}", Shown(&self.ingress))?;
        self.listen.iter().try_for_each(|addr| writeln!(f, "  listener    {}", Shown(addr)))?;
        self.write_route(f)?;
        self.write_verdicts(f)?;
        match &self.http {
            Some(HttpAnswer::NotFound) => writeln!(f, "plain HTTP    gets a 404")?,
            Some(HttpAnswer::Redirect) => writeln!(f, "plain HTTP    is redirected to HTTPS")?,
            Some(HttpAnswer::Pass { route, rule, port }) => {
                writeln!(f, "plain HTTP    is passed to port {port}, by rule {rule} of {}", Shown(route))?
            }
            None => {}
        }
        if let Some(backend) = &self.non_tls {
            writeln!(f, "not TLS       goes to {}", Shown(backend))?;
        }
        self.closed.iter().try_for_each(|ClosedView { route, rule, protocol, why, .. }| {
            let [protocol, route, why] = [&**protocol, route, why].map(Shown);
            writeln!(f, "closed        {protocol} by rule {rule} of {route}: {why}")
        })
    }
}

impl Explanation {
    fn write_route(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Some(route), Some(rule)) = (&self.route, self.rule) else {
            writeln!(f, "route         no match")?;
            return self.nearest.iter().try_for_each(|NearMiss { route, rule, reason }| {
                writeln!(f, "nearest       {}, rule {rule}: {}", Shown(route), Shown(reason))
            });
        };
        writeln!(f, "route         {}", Shown(route))?;
        writeln!(f, "rule          {rule} ({})", Shown(self.matched.as_deref().unwrap_or_default()))?;
        let idle = self.idle_timeout.as_deref().filter(|&timeout| timeout != "0s");
        writeln!(f, "idle timeout  {}", Shown(idle.unwrap_or("never")))?;
        for to in &self.destinations {
            let refusal =
                if self.quic && !to.flags.quic { "; takes no QUIC, so its share is refused" } else { "" };
            writeln!(f, "destination   {to}{refusal}")?;
            to.states.iter().flatten().try_for_each(|endpoint| writeln!(f, "  endpoint    {endpoint}"))?;
        }
        Ok(())
    }

    fn write_verdicts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GuardsByOwner { ingress, rule, non_tls } = &self.guards;
        for (owner, guards) in [("the ingress", ingress), ("the rule", rule), ("nonTls", non_tls)] {
            let fields: Vec<_> =
                guards.iter().map(|(field, value)| format!("{} {}", Shown(field), words(value))).collect();
            if !fields.is_empty() {
                writeln!(f, "guards        of {owner}: {}", fields.join("; "))?;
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
        Value::Array(items) if items.is_empty() => "nobody".to_owned(),
        Value::Array(items) => items.iter().map(words).collect::<Vec<_>>().join(", "),
        Value::String(text) => Shown(text).to_string(),
        other => other.to_string(),
    }
}

impl fmt::Display for ExplainedDestination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = percent(self.view.share);
        write!(f, "{share} {} ({})", Shown(&self.view.deployment_config), Shown(&self.endpoints.join(", ")))?;
        let roles = [self.view.drain.then_some("drained"), self.view.standby.then_some("standby")];
        let flags = set_fields(&self.flags);
        for word in roles.into_iter().flatten().chain(flags.keys().map(String::as_str)) {
            write!(f, ", {word}")?;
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

impl fmt::Display for ExplainedEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let view = &self.view;
        write!(
            f,
            "{} {}, {} open",
            Shown(&view.address),
            Shown(view.shown_state()),
            view.active_connections
        )?;
        if !self.admitted {
            f.write_str(", not seen to demand a certificate")?;
        }
        match (&view.error, view.error_at) {
            (Some(error), Some(at)) => write!(f, "; last error at {at:.0}: {}", Shown(error)),
            _ => Ok(()),
        }
    }
}
