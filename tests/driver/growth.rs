//! Volumes with no claim, which their node grows by itself.

use std::fs;

use tonic::Code::*;

use crate::support::*;

fn size_of(berth: &Server) -> i64 {
    let volume = berth.json(&["volume", "get", "data"]);
    if volume["pendingGrowth"].is_null() { volume["sizeBytes"].as_i64().unwrap() } else { 0 }
}

#[test]
fn a_volume_grows_until_its_cap_or_its_pool_stops_it() {
    let berth = Server::with_pool(",size=420Mi");
    let at = berth.provide(&Spec::new("data", "xfs", 300 * MI).with("growAt", "50%").with("growTo", "340Mi"));
    write_data(&at.target, 3).unwrap();
    run("fallocate", &["-l", "200M", text(&at.target.join("filler"))]);
    eventually("it has grown to its cap", || size_of(&berth) == 340 * MI);
    assert_holds(&berth.finding("growth")["finding"], &["it has reached growTo=340Mi"]);

    berth.modify(&at.id, &[("growTo", "unlimited")]).unwrap();
    eventually("it has taken the rest of the pool", || size_of(&berth) == 420 * MI);
    assert_holds(&berth.finding("growth")["finding"], &["its pool has no room left"]);
    assert_data(&at.target, 3);
}

#[test]
fn inodes_count_too() {
    let berth = Server::with_pool("");
    let spec =
        Spec::new("data", "ext4", 16 * MI).with("mkfsOptions", "-N 128").with("growAt", "50").with("growTo", "17Mi");
    let at = berth.provide(&spec);
    (0..100).for_each(|index| fs::write(at.target.join(index.to_string()), "").unwrap());
    eventually("it has grown", || berth.json(&["volume", "get", "data"])["sizeBytes"] == 17 * MI);
}

#[test]
fn a_block_volume_and_a_mistyped_value_are_refused() {
    let berth = Server::with_pool("");
    let raw = Spec::new("raw", "block", MI);
    refused(berth.create(&raw.clone().with("growAt", "80")), InvalidArgument, &["how full a block volume is"]);
    let id = berth.create(&raw).unwrap().volume_id;
    let before = berth.parameters(&id);
    refused(berth.modify(&id, &[("growAt", "80"), ("growTo", "1Gi")]), InvalidArgument, &["block volume"]);
    refused(berth.modify(&id, &[("growAt", "0.8")]), InvalidArgument, &["such as 80"]);
    refused(berth.modify(&id, &[("growTo", "500")]), InvalidArgument, &["did you mean 500Gi"]);
    assert_eq!(berth.parameters(&id), before);
}
