//! Any file gives diagnostics that are safe to print, or a table that finds each of its names.

#![no_main]

use snigate::internals::{AlpnList, Condition, Hello, Hostname, Index, load};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (model, diagnostics) = load(bytes);
    assert!(!diagnostics.contains(|c: char| c.is_control() && c != '\n'), "{diagnostics:?}");
    let Some(model) = model else {
        return assert!(diagnostics.contains("error: "));
    };

    let indexes = Index::build(&model);
    for route in &model.routes {
        assert!(!route.rules.is_empty());
        for rule in &route.rules {
            assert_eq!(rule.hello_matches().is_empty(), !matches!(rule.condition, Condition::Hello(_)));
            let destinations = rule.action.destinations();
            assert!(!destinations.is_empty() || rule.is_guarded());
            assert!(destinations.iter().all(|destination| (1..=100).contains(&destination.weight)));
        }
        for condition in route.rules.iter().flat_map(|rule| rule.hello_matches()) {
            for pattern in &condition.names {
                let Some(name) = pattern.sample().and_then(|name| Hostname::from_wire(name.as_bytes()).ok())
                else {
                    continue;
                };
                let alpn = AlpnList::from_ids(condition.alpn.iter().map(|id| id.as_bytes()));
                let hello = Hello { name: Some(name), alpn };
                let client = condition.clients.as_ref().map(|networks| networks.as_slice()[0].addr());
                assert!(indexes[route.ingress].lookup(&hello, client).is_ok());
            }
        }
    }
});
