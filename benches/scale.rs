//! An agent with 1,000 volumes and one with 2,000 attached, the cost of routing, and a controller with 1,000 simulated agents.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{sync::Arc, thread, time::Duration};

use measure::*;
use support::*;

const ROUNDS: usize = 501;
const VOLUMES: usize = 1000;

/// The medians of two things, measured in turns.
fn in_turns(first: impl Fn() -> f64, second: impl Fn() -> f64) -> (f64, f64) {
    let (first, second): (Vec<_>, Vec<_>) = (0..ROUNDS).map(|_| (first(), second())).unzip();
    (median(first), median(second))
}

/// An agent, and a controller that follows it.
fn pair(sandbox: &Arc<Sandbox>, name: &str) -> (Server, Server) {
    let (address, pool) = (new_address(), format!("default=dir:{name}"));
    let agent = Server::launch(
        sandbox,
        name,
        &["node", "--node-id", name, "--pool", &pool, "--listen", &address, "--tls-dir", "tls/node"],
    );
    (
        agent,
        Server::launch(
            sandbox,
            &format!("{name}-controller"),
            &["controller", "--tls-dir", "tls/controller", "--peer", &address],
        ),
    )
}

fn agent(sandbox: &Arc<Sandbox>) {
    let ((empty, routed), (mut full, _watching)) = (pair(sandbox, "empty"), pair(sandbox, "full"));
    let id = empty.create(&Spec::new("one", "block", MI)).unwrap().volume_id;
    println!("\nmedian of {ROUNDS}                      direct ms   routed ms   more");
    let get = |berth: &Server| timed(|| berth.get(&id).unwrap()).0;
    let modify = |berth: &Server| timed(|| berth.modify(&id, &[("provisioning", "thick")]).unwrap()).0;
    for (name, (direct, routed)) in [
        ("get", in_turns(|| get(&empty), || get(&routed))),
        ("modify", in_turns(|| modify(&empty), || modify(&routed))),
        ("create", in_turns(|| create_once(&empty), || create_once(&routed))),
    ] {
        println!("  {name:30}{direct:11.2}{routed:12.2}{:7.2}", routed - direct);
    }
    empty.delete(&id).unwrap();

    add_volumes(&full, VOLUMES);
    let (first, later) = in_turns(|| create_once(&empty), || create_once(&full));
    println!("\nan agent with {VOLUMES} volumes, half of them thin, and a controller");
    println!("  create: {later:.2} ms, against {first:.2} ms in an empty pool: {:.2}", later / first);
    let peak = full.memory("VmHWM");
    full.kill();
    let (ready, ()) = timed(|| full.start());
    assert_eq!(full.json(&["pool", "list"])[0]["volumes"], VOLUMES);
    thread::sleep(Duration::from_secs(3));
    println!("  ready after {ready:.0} ms; at most {peak:.1} MiB resident; idle at {:.3}% of a core", idle_load(&full));
}

fn attached(sandbox: &Arc<Sandbox>) {
    let address = new_address();
    let mut berth = Server::serve(sandbox, &["--pool", "default=dir:attached", "--metrics-listen", &address]);
    println!("\nattached volumes, median of 5   scrape reads   scrape ms   doctor ms   restart ms   one more mount ms");
    let (mut all, spec) = (Vec::new(), |name: &str| Spec::new(name, "block", MI));
    for count in [25, 200, 2000] {
        all.extend((all.len()..count).map(|index| berth.provide(&spec(&index.to_string()))));
        let probe = berth.paths(&berth.create(&spec("probe")).unwrap().volume_id, &spec("probe"));
        let [reads, scrape, doctor, restart, mount] = medians(5, |_| {
            let (mount, ()) = timed(|| berth.mount(&probe));
            berth.unmount(&probe);
            let before = berth.counted("syscr");
            let (scrape, _) = timed(|| http_get(&address, "/metrics").unwrap());
            let (reads, (doctor, _)) = (berth.counted("syscr") - before, timed(|| berth.berth(&["doctor"])));
            berth.kill();
            [reads as f64, scrape, doctor, timed(|| berth.start()).0, mount]
        });
        println!("  {count:28}{reads:14.0}{scrape:12.1}{doctor:12.1}{restart:13.1}{mount:20.1}");
    }
    all.iter().for_each(|at| berth.unmount(at));
}

fn controller(sandbox: &Arc<Sandbox>) {
    let agents = SimulatedAgents::start(sandbox);
    let (ready, berth) = timed(|| agents.controller(BERTH, sandbox));
    let (mut count, mut token) = (0, String::new());
    while count == 0 || !token.is_empty() {
        let page = berth.page(&token, 0).unwrap();
        (count, token) = (count + page.entries.len(), page.next_token);
    }
    let (one, all) =
        in_turns(|| timed(|| berth.capacity_at(Some("node-0500"), &[])).0, || timed(|| berth.capacity(&[])).0);
    println!("\na controller with {AGENTS} agents and {count} volumes");
    println!("  all heard after {ready:.0} ms; at most {:.0} MiB resident", berth.memory("VmHWM"));
    println!("  capacity: {one:.2} ms for one node, {all:.2} ms for all");
}

fn main() {
    let sandbox = Arc::new(Sandbox::new());
    run(BERTH, &["certs", text(&sandbox.path("tls"))]);
    run_parts(&[
        ("controller", &|| controller(&sandbox)),
        ("agent", &|| agent(&sandbox)),
        ("attached", &|| attached(&sandbox)),
    ]);
}
