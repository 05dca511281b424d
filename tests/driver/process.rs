//! The server as a process: its socket, its logs, and how it stops.

use std::{fs, os::unix::fs::PermissionsExt, thread};

use nix::sys::signal::Signal;

use crate::support::*;

#[test]
fn the_socket_and_the_data_are_for_their_owner_only() {
    let berth = Server::with_pool("");
    let id = berth.create(&Spec::new("data", "block", MI)).unwrap().volume_id;
    for path in [berth.socket.clone(), berth.file(&id, "data.img"), berth.path("pool/volumes")] {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[test]
fn an_endpoint_that_is_taken_or_malformed_is_refused() {
    let berth = Server::with_pool("");
    fs::write(berth.path("notes"), "mine").unwrap();
    for (endpoint, cause) in [
        (format!("unix://{}", text(&berth.socket)), "another process is serving"),
        (format!("unix://{}", text(&berth.path("notes"))), "is not a socket"),
        (format!("unix:///{}", "long".repeat(30)), "at most 107 bytes"),
        ("tcp://127.0.0.1:1".into(), "unix://PATH"),
    ] {
        let log =
            Server::prepare(&berth.sandbox, "second", &["serve", "--endpoint", &endpoint]).try_start().unwrap_err();
        assert!(log.contains(cause), "{log}");
    }
    assert_eq!(fs::read_to_string(berth.path("notes")).unwrap(), "mine");
    Client::new(&berth.socket).create(&Spec::new("data", "block", MI)).unwrap();
}

#[test]
fn sigterm_lets_running_calls_finish_and_leaves_volumes_mounted() {
    let mut berth = Server::with_pool("");
    let at = berth.provide(&Spec::new("mounted", "xfs", MI));
    let _silent = std::os::unix::net::UnixStream::connect(&berth.socket).unwrap();
    berth.sandbox.stall_mkfs();
    thread::scope(|scope| {
        let caller = scope.spawn(|| berth.create(&Spec::new("slow", "ext4", MI)));
        eventually("mkfs runs", || berth.path("waiting").exists());
        berth.signal(Signal::SIGTERM);
        eventually("the socket is gone", || !berth.socket.exists());
        fs::write(berth.path("go"), "").unwrap();
        caller.join().unwrap().unwrap();
    });
    assert!(berth.wait().success());
    write_data(&at.target, 1).unwrap();
    berth.start();
    assert_eq!(berth.ids().len(), 2);
    assert_data(&at.target, 1);
}

#[test]
fn json_logs_have_a_span_for_each_call() {
    let mut berth = Server::prepare(&Sandbox::new().into(), "node1", &["serve", "--log-format", "json"]);
    berth.start();
    berth.create(&Spec::new("data", "block", MI)).unwrap();
    berth.expand("nothing", MI).unwrap_err();
    let lines: Vec<serde_json::Value> = berth.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let in_calls = lines.iter().filter(|line| line["span"]["name"] == "call");
    let seen: Vec<_> = in_calls
        .map(|line| {
            [&line["span"]["method"], &line["span"]["volume"], &line["message"], &line["code"]]
                .map(|value| value.as_str().unwrap_or(""))
        })
        .collect();
    let expected = [
        ["CreateVolume", "data", "created", ""],
        ["CreateVolume", "data", "answered", "Ok"],
        ["ControllerExpandVolume", "nothing", "answered", "NotFound"],
    ];
    assert_eq!(seen, expected);
}

/// csi-sanity skips the specs of a capability that is not advertised.
#[test]
fn every_capability_is_advertised() {
    let berth = Server::with_pool("");
    let controller = call(berth.controller().controller_get_capabilities(csi::ControllerGetCapabilitiesRequest {}))
        .unwrap()
        .capabilities;
    let node = call(berth.node().node_get_capabilities(csi::NodeGetCapabilitiesRequest {})).unwrap().capabilities;
    assert_eq!((controller.len(), node.len()), (14, 7));
}

#[test]
fn making_the_image_names_a_program_that_is_missing() {
    let sandbox = Sandbox::new();
    let output =
        std::process::Command::new("scripts/make-rootfs.sh").arg(sandbox.path("root")).arg("absent").output().unwrap();
    assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains("absent is not installed"));
}
