//! Any file of any proxy gives a report that is safe to print, and manifests that load or none.

#![no_main]

use snigate::internals::{Format, import, load};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for format in [Format::Nginx, Format::Haproxy, Format::Sniproxy] {
        let (manifests, report) = import(bytes, Some(format));
        assert!(!report.contains(|c: char| c.is_control() && c != '\n'), "{report:?}");
        // Text from the source must stay text, whatever else `check` has against the result.
        assert!(!report.contains("unknown field") && !report.contains("invalid YAML"), "{report}");
        let Some(manifests) = manifests else { continue };
        assert!(!manifests.contains(|c: char| c.is_control() && c != '\n'), "{manifests:?}");
        let (model, diagnostics) = load(manifests.as_bytes());
        assert!(model.is_some(), "{manifests}\n{diagnostics}");
    }
});
