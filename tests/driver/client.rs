//! `berth volume` and `berth pool`.

use crate::support::*;

#[track_caller]
fn fails(berth: &Server, args: &[&str], cause: &str) {
    let output = berth.berth(args);
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && output.stdout.is_empty() && message.contains(cause), "{message}");
}

#[test]
fn a_person_can_take_a_volume_through_its_life() {
    let berth = Server::with_pool(",size=1Gi");
    for (name, kind) in [("db", "--fs=xfs"), ("raw", "--block")] {
        let made = berth.json(&["volume", "create", name, "--size", "300Mi", kind, "-p", "provisioning=thin"]);
        assert_eq!(berth.json(&["volume", "list"])[0]["id"], made["id"]);
        berth.json(&["volume", "mount", name, "here"]);
        berth.json(&["volume", "mount", name, "view", "--read-only"]);
        write_data(&berth.path("here"), 1).unwrap();
        write_data(&berth.path("view"), 1).unwrap_err();

        assert_eq!(
            berth.json(&["volume", "modify", name, "provisioning=thick"])["parameters"]["provisioning"],
            "thick"
        );
        fails(&berth, &["volume", "modify", name, "iosp=5"], "did you mean \"iops\"");
        assert_eq!(berth.json(&["volume", "expand", name, "--size", "0.5Gi"])["sizeBytes"], 512 * MI);
        fails(&berth, &["volume", "expand", name, "--size", "1Mi"], "cannot shrink");
        assert_eq!(berth.json(&["pool", "list"])[0]["availableThickBytes"], 512 * MI);
        let shown = String::from_utf8(berth.berth(&["volume", "get", name]).stdout).unwrap();
        assert!(["512Mi", "thick", "unlimited", "view (read-only)"].iter().all(|word| shown.contains(word)), "{shown}");

        fails(&berth, &["volume", "delete", name], "in use");
        fails(&berth, &["volume", "unmount", name, "elsewhere"], "has not mounted");
        berth.json(&["volume", "unmount", name, "here"]);
        assert_data(&berth.path("view"), 1);
        berth.json(&["volume", "unmount", name]);
        berth.json(&["volume", "delete", made["id"].as_str().unwrap()]);
        fails(&berth, &["volume", "get", name], "no such volume");
    }
    assert_eq!((berth.sandbox.mounts().len(), berth.sandbox.devices().len()), (0, 0));
}

#[test]
fn a_failed_mount_leaves_the_volume_unstaged() {
    let berth = Server::with_pool("");
    berth.json(&["volume", "create", "db", "--size", "16Mi"]);
    fails(&berth, &["volume", "mount", "db", "node1.log"], "not a directory");
    berth.json(&["volume", "delete", "db"]);
}

#[test]
fn an_orchestrators_mount_is_not_unmounted() {
    let berth = Server::with_pool("");
    berth.provide(&Spec::new("db", "ext4", MI));
    fails(&berth, &["volume", "unmount", "db"], "orchestrator");
    assert_eq!(berth.sandbox.mounts().len(), 2);
}

#[test]
fn a_forbidden_or_missing_server_is_explained() {
    let mut berth = Server::with_pool("");
    // Root with no capabilities is kept from another user's socket as anyone is.
    run("chown", &["nobody", text(&berth.socket)]);
    berth.launcher = vec!["setpriv", "--bounding-set=-all", "--inh-caps=-all"];
    let output = berth.command().args(["pool", "list"]).output().unwrap();
    assert_holds(String::from_utf8_lossy(&output.stderr), &["Permission denied", "try sudo"]);
    berth.launcher.clear();
    berth.kill();
    fails(&berth, &["pool", "list"], "start `berth serve`");
}
