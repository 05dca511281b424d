//! An agent with 1,000 volumes and one with 2,000 attached, the cost of routing, and a controller with 1,000 simulated agents.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{convert::Infallible, fs, sync::Arc, thread, time::Duration};

use measure::*;
use support::*;
use tokio_stream::StreamExt;
use tonic::transport::{self, Certificate, Identity, ServerTlsConfig, server::TcpIncoming};

const ROUNDS: usize = 501;
const VOLUMES: usize = 1000;
const AGENTS: usize = 1000;
const VOLUMES_EACH: usize = 100;
const IDLE: Duration = Duration::from_secs(60);

/// The medians of two things, measured in turns.
fn in_turns(first: impl Fn() -> f64, second: impl Fn() -> f64) -> (f64, f64) {
    let (first, second): (Vec<_>, Vec<_>) = (0..ROUNDS).map(|_| (first(), second())).unzip();
    (median(first), median(second))
}

fn create_once(berth: &Client) -> f64 {
    let (time, volume) = timed(|| berth.create(&Spec::new("probe", "block", MI)).unwrap());
    berth.delete(&volume.volume_id).unwrap();
    time
}

/// In percent of one core.
fn idle_load(berth: &Server) -> f64 {
    let ticks = || {
        let stat = fs::read_to_string(format!("/proc/{}/stat", berth.pid())).unwrap();
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
    };
    let before = ticks();
    thread::sleep(IDLE);
    (ticks() - before) / IDLE.as_secs_f64()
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

    for index in 0..VOLUMES {
        full.create(&Spec::new(&index.to_string(), "block", MI).with("provisioning", ["thick", "thin"][index % 2]))
            .unwrap();
    }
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

/// Serves `Agent.Watch` with one inventory, modelled on a real agent's report of a real volume.
fn simulate(number: usize, model: &own::Volume, pool: &own::Pool, tls: ServerTlsConfig) -> String {
    let node = format!("node-{number:04}");
    let volume = |index: usize| {
        let serial = number * VOLUMES_EACH + index;
        own::Volume {
            id: format!(
                "v-{number:016x}-{}-{:016x}-{serial:016x}",
                &model.id[19..27],
                xxhash_rust::xxh3::xxh3_64(&serial.to_le_bytes())
            ),
            name: format!("pvc-{serial:036}"),
            claim: format!("production/data-database-{serial}"),
            cluster: format!("{:036}", 0),
            node: node.clone(),
            ..model.clone()
        }
    };
    let pools = vec![own::Pool { node: node.clone(), ..pool.clone() }];
    let inventory = Arc::new(own::Inventory {
        changed: (0..VOLUMES_EACH).map(volume).collect(),
        node,
        pools,
        ..Default::default()
    });
    let watch = tower::service_fn(move |_: tonic::Request<own::WatchRequest>| {
        let stream = tokio_stream::once(Ok(own::Inventory::clone(&inventory))).chain(tokio_stream::pending());
        std::future::ready(Ok(tonic::Response::new(stream)))
    });
    let service = tower::service_fn(move |request: axum::http::Request<tonic::body::Body>| {
        let watch = watch.clone();
        async move {
            Ok::<_, Infallible>(
                tonic::server::Grpc::new(tonic_prost::ProstCodec::default()).server_streaming(watch, request).await,
            )
        }
    });
    let address = new_address();
    let incoming = RUNTIME.block_on(async { TcpIncoming::bind(address.parse().unwrap()).unwrap() });
    RUNTIME.spawn(transport::Server::builder().tls_config(tls).unwrap().serve_with_incoming(service, incoming));
    address
}

fn controller(sandbox: &Arc<Sandbox>) {
    let real = Server::serve(sandbox, &["--pool", "default=dir:model"]);
    real.create(&Spec::new("model", "ext4", MI)).unwrap();
    let mut admin = own::admin_client::AdminClient::new(real.0.clone());
    let model = call(admin.list_volumes(own::ListVolumesRequest::default())).unwrap().volumes.remove(0);
    let pool = call(admin.list_pools(own::ListPoolsRequest {})).unwrap().pools.remove(0);
    let [ca, certificate, key] =
        ["ca.crt", "tls.crt", "tls.key"].map(|name| fs::read(sandbox.path("tls/node").join(name)).unwrap());
    let tls =
        ServerTlsConfig::new().identity(Identity::from_pem(certificate, key)).client_ca_root(Certificate::from_pem(ca));
    let peers: Vec<_> = (0..AGENTS).map(|number| simulate(number, &model, &pool, tls.clone())).collect();

    let (ready, berth) = timed(|| {
        let berth = Server::launch(
            sandbox,
            "large",
            &["controller", "--tls-dir", "tls/controller", "--peer", &peers.join(",")],
        );
        eventually("all agents are heard", || {
            berth.capacity(&[]).unsigned_abs() == pool.available_thick_bytes * AGENTS as u64
        });
        berth
    });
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
    // The simulated agents take two descriptors each.
    run("prlimit", &["--pid", &std::process::id().to_string(), "--nofile=8192:"]);
    let sandbox = Arc::new(Sandbox::new());
    run(BERTH, &["certs", text(&sandbox.path("tls"))]);
    run_parts(&[
        ("controller", &|| controller(&sandbox)),
        ("agent", &|| agent(&sandbox)),
        ("attached", &|| attached(&sandbox)),
    ]);
}
