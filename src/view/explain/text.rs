//! An explanation in words. It may have come from a gateway as JSON, so all its text is foreign.

use std::fmt;

use serde_json::{Map, Value};

use super::{
    ExplainedDestination, ExplainedEndpoint, Explanation, GuardsByOwner, HttpAnswer, INGRESS_REFUSES,
    NearMiss, NonTlsEntry, RULE_REFUSES,
};
use crate::model::{Shown, Signature};
use crate::view::objects::{ClosedView, DestinationView, HttpView};
use crate::view::values::{percent, set_fields};

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.sni.as_deref().unwrap_or("no SNI");
        let ids = format!("ALPN {}", self.alpn.join(", "));
        let alpn = if self.alpn.is_empty() { "no ALPN" } else { &ids };
        let transport = if self.quic { ", over QUIC" } else { "" };
        if self.forward {
            writeln!(f, "hello         isn't read, because the ingress has `forward`")?;
        } else if self.http_only {
            writeln!(
                f,
                "hello         isn't taken for {}, because the ingress has `listen: []`",
                Shown(name)
            )?;
        } else {
            writeln!(f, "hello         {}, {}{transport}", Shown(name), Shown(alpn))?;
        }
        writeln!(f, "ingress       {}", Shown(&self.ingress))?;
        self.listen.iter().try_for_each(|addr| writeln!(f, "  listener    {}", Shown(addr)))?;
        self.write_route(f)?;
        self.write_verdicts(f)?;
        self.other_clients.iter().try_for_each(|line| writeln!(f, "other clients {}", Shown(line)))?;
        match &self.http {
            Some(HttpAnswer::NotFound) => writeln!(f, "plain HTTP    gets a 404")?,
            Some(HttpAnswer::Redirect) => writeln!(f, "plain HTTP    is redirected to HTTPS")?,
            Some(HttpAnswer::Forbidden) => writeln!(f, "plain HTTP    gets a 403")?,
            Some(HttpAnswer::Pass {
                route,
                rule,
                port,
                settings: HttpView { destinations, paths, proxy_protocol },
            }) => {
                let to = port.map_or_else(|| labels(destinations), |port| format!("port {port}"));
                writeln!(f, "plain HTTP    is passed to {}, by rule {rule} of {}", Shown(&to), Shown(route))?;
                if !paths.is_empty() {
                    writeln!(
                        f,
                        "  paths       {}; any other is redirected to HTTPS",
                        Shown(&paths.join(", "))
                    )?;
                }
                proxy_protocol
                    .iter()
                    .try_for_each(|version| writeln!(f, "  PROXY       {}", Shown(version)))?;
            }
            None => {}
        }
        let is_list = self.non_tls_entries.len() > 1;
        for NonTlsEntry { matches, destinations, guards } in &self.non_tls_entries {
            let what = if is_list || *matches != Signature::Rest.to_string() {
                format!("{matches} ")
            } else {
                String::new()
            };
            match &destinations[..] {
                [] => writeln!(f, "not TLS       {}is refused", Shown(&what))?,
                all => writeln!(f, "not TLS       {}goes to {}", Shown(&what), Shown(&labels(all)))?,
            }
            if is_list && !guards.is_empty() && !destinations.is_empty() {
                writeln!(f, "  guards      {}", fields_in_words(guards))?;
            }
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
            to.dials.iter().try_for_each(|target| writeln!(f, "  dials       {}", Shown(target)))?;
            let lookups = set_fields(&to.lookups);
            if !lookups.is_empty() {
                writeln!(f, "  lookups     {}", fields_in_words(&lookups))?;
            }
            to.states.iter().flatten().try_for_each(|endpoint| writeln!(f, "  endpoint    {endpoint}"))?;
        }
        Ok(())
    }

    fn write_verdicts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GuardsByOwner { ingress, rule, non_tls } = &self.guards;
        let of_sole_entry = (self.non_tls_entries.len() == 1).then_some(("nonTls", non_tls));
        for (owner, guards) in [("the ingress", ingress), ("the rule", rule)].into_iter().chain(of_sole_entry)
        {
            if !guards.is_empty() {
                writeln!(f, "guards        of {owner}: {}", fields_in_words(guards))?;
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

fn labels(destinations: &[DestinationView]) -> String {
    destinations.iter().map(DestinationView::label).collect::<Vec<_>>().join(", ")
}

fn fields_in_words(fields: &Map<String, Value>) -> String {
    let each: Vec<_> =
        fields.iter().map(|(field, value)| format!("{} {}", Shown(field), words(value))).collect();
    each.join("; ")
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
            (Some(error), None) => write!(f, ": {}", Shown(error)),
            _ => Ok(()),
        }
    }
}
