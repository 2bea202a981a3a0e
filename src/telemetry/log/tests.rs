use std::io::{self, Write};
use std::thread;

use serde_json::Value;

use super::panic::{EXIT_STATUS, install_hook, recover};
use super::testing::in_child;
use super::{Format, Level, start};
use crate::telemetry::sink::LineSink;

fn panic_in_thread(name: &str) {
    let _ = thread::Builder::new().name(name.to_owned()).spawn(|| panic!("two\nlines")).unwrap().join();
}

#[test]
fn a_panic_in_a_thread_ends_the_process_after_what_was_queued() {
    let (status, log) = in_child(|| {
        let _log = start(Level::Info, Format::Json).unwrap();
        tracing::info!("earlier");
        panic_in_thread("reload");
    });
    assert_eq!(status, Some(EXIT_STATUS), "{log}");
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let [earlier, last] = &lines[..] else { panic!("{log}") };
    assert_eq!(earlier["message"], "earlier");
    assert_eq!([&last["level"], &last["thread"], &last["cause"]], ["ERROR", "reload", "two\nlines"]);
    assert!(last["location"].as_str().unwrap().starts_with(file!()), "{log}");
}

#[test]
fn a_panic_in_a_task_ends_the_process() {
    let (status, log) = in_child(|| {
        let _log = start(Level::Error, Format::Text).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let _ = runtime.block_on(runtime.spawn(async { panic!("two\nlines") }));
    });
    assert_eq!((status, log.lines().count()), (Some(EXIT_STATUS), 1), "{log}");
    assert!(log.contains("exiting after a panic") && log.contains(r#"cause="two\nlines""#), "{log}");
}

#[test]
fn a_panic_in_the_logs_own_thread_is_logged_too() {
    let (status, log) = in_child(|| {
        let (held, released) = std::sync::mpsc::channel::<()>();
        let output = move |_: &[u8]| {
            let _locked = (io::stderr().lock(), &held);
            panic!("in the log");
        };
        let queue = LineSink::spawn("log", 100, output).unwrap();
        install_hook(Format::Text, queue.clone());
        queue.push(b"a line".to_vec());
        let _ = released.recv();
    });
    assert_eq!(status, Some(EXIT_STATUS), "{log}");
    assert!(log.contains(r#"thread="log" cause="in the log""#), "{log}");
}

#[test]
fn a_log_that_nobody_reads_does_not_keep_the_process_alive() {
    let (status, _) = in_child(|| {
        let _log = start(Level::Info, Format::Text).unwrap();
        let (blocked, wait) = std::sync::mpsc::channel();
        thread::spawn(move || {
            let mut stderr = io::stderr().lock();
            blocked.send(()).unwrap();
            // More than a pipe holds.
            stderr.write_all(&vec![b'x'; 4 << 20])
        });
        wait.recv().unwrap();
        panic_in_thread("reload");
    });
    assert_eq!(status, Some(EXIT_STATUS));
}

#[test]
fn recovery_covers_only_the_work_that_it_was_asked_for() {
    let (status, log) = in_child(|| {
        let _log = start(Level::Info, Format::Text).unwrap();
        assert_eq!(recover(|| panic!("first")), None::<()>);
        panic!("second");
    });
    assert_eq!(status, Some(EXIT_STATUS), "{log}");
    let [first, second] = log.lines().collect::<Vec<_>>()[..] else { panic!("{log}") };
    assert!(first.contains("a request has failed") && first.contains("first"), "{log}");
    assert!(second.contains("exiting") && second.contains("second"), "{log}");
}
