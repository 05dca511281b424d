//! A controller's webhook, with 10,000 claims in a real API server.

use std::{sync::Arc, thread, time::Duration};

use axum::http::Request;
use serde_json::{Value, json};

use super::{launch, timed};
use crate::support::*;

pub const CLAIM_COUNT: usize = 10_000;

pub struct Webhook {
    /// It calls the webhook directly, so that the API server's own time is left out.
    client: kube::Client,
    pub controller: Server,
    _node: Server,
    pub api: ApiServer,
}

impl Webhook {
    pub fn start(program: &'static str) -> Self {
        let (sandbox, [agent, webhook]) = (Arc::new(Sandbox::new()), [(); 2].map(|()| new_address()));
        run(program, &["certs", text(&sandbox.path("tls"))]);
        let api = ApiServer::start(&sandbox.path(""));
        api.add_node("a");
        api.add_webhook(&webhook);
        let pool = "default=dir:pool,overcommit=100";
        let node = ["node", "--node-id", "a", "--pool", pool, "--listen", &agent, "--tls-dir", "tls/node"];
        let _node = launch(program, &sandbox, "a", &node);
        let flags = ["--kubernetes", "default", "--webhook", "berth", "--webhook-listen", &webhook];
        let flags = [&["controller", "--tls-dir", "tls/controller", "--peer", &agent], &flags[..]].concat();
        let controller = launch(program, &sandbox, "controller", &flags);
        race(8, |worker| {
            for name in (worker..CLAIM_COUNT).step_by(8).map(|index| index.to_string()) {
                let spec = Spec::new(&name, "block", MI).with("provisioning", "thin").with("failover", "durability");
                api.bind(&name, &controller.create(&spec).unwrap());
            }
        });
        let mut config = kube::Config::new(format!("https://{webhook}").parse().unwrap());
        config.accept_invalid_certs = true;
        // The API server is still busy with what it was given.
        thread::sleep(Duration::from_secs(5));
        Self { client: RUNTIME.block_on(async { kube::Client::try_from(config).unwrap() }), controller, _node, api }
    }

    /// The median and the 99th percentile in ms, of `rounds` pods that each have that many of the claims.
    pub fn admit(&self, rounds: usize, claims: usize) -> [f64; 2] {
        let review = |round: usize| {
            let names: Vec<_> = (0..claims).map(|claim| ((round * 7 + claim) % CLAIM_COUNT).to_string()).collect();
            let object = pod("p", &names.iter().map(String::as_str).collect::<Vec<_>>());
            let review =
                json!({"request": {"uid": "1", "operation": "CREATE", "namespace": "default", "object": object}});
            let request = Request::post("/pods").header("content-type", "application/json");
            let request = request.body(review.to_string().into()).unwrap();
            let (time, answer) = timed(|| RUNTIME.block_on(self.client.request::<Value>(request)).unwrap());
            assert_eq!(answer["response"]["patch"].is_string(), claims > 0, "{answer}");
            time
        };
        let mut times: Vec<_> = (0..rounds).map(review).collect();
        times.sort_by(f64::total_cmp);
        [times[rounds / 2], times[rounds * 99 / 100]]
    }
}
