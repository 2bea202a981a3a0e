//! Compiles the BPF programs of the feature `offload`.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCES: &str = "src/dataplane/offload/bpf";

fn main() {
    println!("cargo::rerun-if-changed={SOURCES}");
    println!("cargo::rerun-if-env-changed=CLANG");
    if env::var_os("CARGO_FEATURE_OFFLOAD").is_none() {
        return;
    }
    let target = if env::var("CARGO_CFG_TARGET_ENDIAN").as_deref() == Ok("big") { "bpfeb" } else { "bpfel" };
    let mut clang = Command::new(env::var_os("CLANG").unwrap_or("clang".into()));
    // The loader needs the types that `-g` writes.
    clang.args(["-target", target, "-mcpu=v3", "-O2", "-g", "-fdebug-compilation-dir=.", "-Wall", "-c"]);
    clang.arg(Path::new(SOURCES).join("main.c"));
    clang.arg("-o").arg(Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("offload.o"));
    match clang.status() {
        Ok(status) if status.success() => {}
        Ok(status) => println!("cargo::error=clang ended with {status}; `offload` needs clang 14 or later"),
        Err(error) => {
            println!("cargo::error=the feature `offload` needs clang, on the PATH or in CLANG: {error}")
        }
    }
}
