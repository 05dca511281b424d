//! The chart's alerts and dashboard, run by a real Prometheus on the real metrics.

use std::{fs, process::Command};

use serde_json::{Value, json};

use super::Lab;
use crate::{block, support::*};

fn expressions(value: &Value) -> Vec<String> {
    match value {
        Value::Object(fields) if fields.contains_key("expr") => {
            vec![value["expr"].as_str().unwrap().replace("$__rate_interval", "1m")]
        }
        Value::Object(fields) => fields.values().flat_map(expressions).collect(),
        Value::Array(items) => items.iter().flat_map(expressions).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn every_query_finds_its_metrics() {
    let [controller, a, b, webhook, prometheus] = [(); 5].map(|()| new_address());
    let mut lab = Lab::start(
        &["128Mi", "128Mi"],
        &["--metrics-listen", &controller, "--webhook", "berth", "--webhook-listen", &webhook],
    );
    let cgroup = Cgroup::new(&lab.controller.sandbox);
    for (node, address) in [(0, &a), (1, &b)] {
        lab.nodes[node].restart_with(&[
            "--metrics-listen",
            address,
            "--workload-cgroup",
            &cgroup.name,
            "--store",
            "far=dir:.",
        ]);
    }
    lab.api.add_webhook(&webhook);
    let name = "odd \"name\" \\ with\na line";
    let claim = [
        ("csi.storage.k8s.io/pvc/namespace", "shop"),
        ("csi.storage.k8s.io/pvc/name", "db-0"),
        ("iops", "5000"),
        ("throughput", "100Mi"),
        ("failover", "durability"),
        ("standbyEvery", "1h"),
        ("growAt", "99"),
    ];
    let spec = claim.iter().fold(Spec::new(name, "ext4", 16 * MI), |spec, (key, value)| spec.with(key, value));
    let volume = lab.controller.create_patiently(&spec.clone().on(&["a"], &[])).unwrap();
    lab.api.bind("data", &volume);
    let volume = (spec, volume.volume_id);
    write_data(&lab.mount(1, &volume).target, 1).unwrap();
    lab.nodes[0].stage(&lab.at(0, &volume)).unwrap_err();
    lab.nodes[0].get(&volume.1).unwrap_err();
    eventually("a pod is placed", || {
        lab.api.try_call("POST".parse().unwrap(), &format!("{PODS}?dryRun=All"), &pod("p", &["data"])).unwrap()["spec"]
            ["affinity"]
            .is_object()
    });

    let scheduled = block("scheduled", 1).with("backupStore", "far").with("backupEvery", "1h");
    lab.nodes[1].create(&scheduled).unwrap();
    // Two metrics are there only after a repair, and for a damaged snapshot.
    lab.nodes[0].create(&Spec::new("repaired", "ext4", 16 * MI)).unwrap();
    let snapshot = lab.nodes[0].json(&["volume", "repair", "repaired"])["snapshot"]["id"].take();
    fs::write(lab.nodes[0].path("pool0/volumes").join(snapshot.as_str().unwrap()).join("data.img"), "").unwrap();

    let alerts = fs::canonicalize("deploy/chart/files/alerts.yaml").unwrap();
    let config = json!({"global": {"scrape_interval": "1s"}, "rule_files": [alerts], "scrape_configs": [{"job_name": "berth", "static_configs": [{"targets": [controller, a, b]}]}]});
    fs::write(lab.controller.path("prometheus.yml"), config.to_string()).unwrap();
    let flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=series",
        "--log.level=error",
        &format!("--web.listen-address={prometheus}"),
    ];
    let _prometheus = Running(
        Command::new("prometheus")
            .args(flags)
            .current_dir(lab.controller.path(""))
            .spawn()
            .expect("`make test` installs prometheus"),
    );
    let query = |expression: &str| {
        let encoded: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer: Value =
            serde_json::from_str(&http_get(&prometheus, &format!("/api/v1/query?query={encoded}"))?).ok()?;
        assert_eq!(answer["status"], "success", "{expression}: {answer}");
        answer["data"]["result"].get(0).cloned()
    };

    let dashboard =
        expressions(&serde_json::from_str(&fs::read_to_string("deploy/chart/files/dashboard.json").unwrap()).unwrap());
    let rules = expressions(&serde_saphyr::from_str(&fs::read_to_string(alerts).unwrap()).unwrap());
    // All is well, so an alert is asked without its threshold.
    let watched: Vec<_> = rules.iter().map(|rule| rule.rsplitn(3, ' ').last().unwrap().to_owned()).collect();
    assert!(dashboard.len() > 10 && watched.len() > 10);
    // Only the emulated machine has NVMe disks that a test may read.
    for expression in dashboard.iter().chain(&watched).filter(|expression| !expression.contains("berth_disk_")) {
        eventually(&format!("{expression} has data"), || query(expression).is_some());
    }
    let written = query(
        r#"berth_volume_io_bytes_total{claim_namespace="shop", claim="db-0", node="b", direction="write"} >= 2^20"#,
    );
    assert_eq!(written.unwrap()["metric"]["volume"], name);
    assert_eq!(query(r#"sum(berth_volume_arrivals_total{outcome="moved"})"#).unwrap()["value"][1], "1");

    lab.nodes[0].kill();
    let output = lab.controller.berth(&["doctor", "-o", "json"]);
    let checks: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let failed: Vec<_> = checks
        .iter()
        .filter(|check| check["level"] == "failure")
        .map(|check| (&check["node"], &check["subject"]))
        .collect();
    assert_eq!(failed, [(&json!("a"), &json!("peer"))]);
    let top = lab.controller.json(&["top", "--count", "1", "--interval", "10ms"]);
    assert_eq!((&top["volumes"][0]["claim"], top["problems"].as_array().unwrap().len()), (&json!("shop/db-0"), 1));
    eventually("the alert's condition holds", || query(&rules[0]).is_some());
}
