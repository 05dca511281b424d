//! How long the webhook takes to answer, with 10,000 claims in a real API server.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use measure::*;
use support::*;

const ROUNDS: usize = 5000;

fn main() {
    let webhook = Webhook::start(BERTH);
    webhook.api.requests();
    println!("\nadmission with {CLAIM_COUNT} claims, {ROUNDS} each   median ms   99th percentile ms");
    for (name, claims) in [("a pod with two unpinned volumes", 2), ("a pod with no claims", 0)] {
        let [median, rare] = webhook.admit(ROUNDS, claims);
        println!("  {name:40}{median:8.2}{rare:21.2}");
    }
    let is_lookup = |request: &&String| request.contains("persistentvolume") && !request.contains("watch=");
    let (lookups, peak) = (webhook.api.requests().iter().filter(is_lookup).count(), webhook.controller.memory("VmHWM"));
    println!("  uncached lookups: {lookups}; the controller's peak resident memory: {peak:.1} MiB");
}
