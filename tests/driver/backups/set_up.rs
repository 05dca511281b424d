//! Keys, passphrases and certificates, and what a user is told when they are wrong.

use tonic::Code::*;

use super::*;

const NO_AWS_VARIABLES: [&str; 7] =
    ["env", "-u", "AWS_ACCESS_KEY_ID", "-u", "AWS_SHARED_CREDENTIALS_FILE", "-u", "AWS_CA_BUNDLE"];

fn restart_with_store(berth: &mut Server, store: &str) {
    *berth.args.last_mut().unwrap() = store.into();
    berth.crash_and_restart();
}

#[test]
fn each_mistake_is_named_and_no_secret_is_repeated() {
    let s3 = S3::start();
    let (proxy, mut berth) = (S3Proxy::before(&s3), serve(None, "", &s3.flag()));
    let volume = berth.create(&Spec::new("data", "block", MI)).unwrap().volume_id;
    let restore = Spec::new("copy", "block", 0).from(&berth.back_up("first", &volume).unwrap().snapshot_id);
    let (keys, file) =
        (fs::read_to_string(s3.files.path("keys")).unwrap(), |name| text(&s3.files.path(name)).to_owned());
    fs::write(file("other-id"), keys.replace(KEY_ID, "wrong-key-id")).unwrap();
    fs::write(file("other-key"), keys.replace(SECRET_KEY, "wrong-secret-key")).unwrap();
    proxy.give(Fate::Backdate, &[]);
    for (store, cause) in [
        (s3.flag().replace(&file("keys"), &file("other-id")), "does not know the access key"),
        (s3.flag().replace(&file("keys"), &file("other-key")), "secret key is wrong"),
        (s3.flag().replace("//bucket", "//basket"), "no such bucket"),
        (s3.flag_at(&proxy.address), "clock"),
        (s3.flag().replace(&file("passphrase"), &file("keys")), "passphrase is wrong"),
        (s3.plain_flag(&s3.address), "no passphrase is given"),
    ] {
        restart_with_store(&mut berth, &store);
        refused(berth.back_up("second", &volume), FailedPrecondition, &["the store \"far\"", cause]);
        refused(berth.create(&restore), FailedPrecondition, &[cause]);
        assert_holds(berth.finding("store far"), &["failure", cause]);
        assert_eq!(berth.on_disk_count(), 1);
    }
    assert_holds(berth.finding("store far encryption"), &["warning", "no passphrase"]);
    assert!([KEY_ID, SECRET_KEY, PASSPHRASE, "wrong-"].iter().all(|secret| !berth.log().contains(secret)));

    // Keys are read anew, and a passphrase counts without what an editor puts around it.
    fs::write(file("passphrase"), format!("\u{feff}{PASSPHRASE} \r\n")).unwrap();
    restart_with_store(&mut berth, &s3.flag().replace(&file("keys"), &file("other-key")));
    fs::write(file("other-key"), &keys).unwrap();
    berth.create_patiently(&restore).unwrap();

    // Nothing that is not authenticated is taken.
    restart_with_store(&mut berth, &s3.plain_flag(&s3.address).replace("bucket/berth", "bucket/plain"));
    berth.back_up("plain", &volume).unwrap();
    restart_with_store(&mut berth, &s3.flag().replace("bucket/berth", "bucket/plain"));
    refused(berth.back_up("plain", &volume), FailedPrecondition, &["begun without one"]);
}

#[test]
fn a_private_authority_is_trusted_only_when_it_is_given() {
    let files = Sandbox::new();
    let script = "mkdir certs; new='req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl $new -subj /CN=ca -keyout ca.key -out ca.crt; openssl $new -subj /CN=other -keyout other.key -out other.crt
        openssl $new -subj /CN=s3 -CA ca.crt -CAkey ca.key -keyout certs/private.key -out certs/public.crt \
          -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:$1";
    let address = new_address();
    run("sh", &["-ec", &format!("cd \"$0\"; {script}"), text(&files.path("")), address.split(':').next().unwrap()]);
    let s3 = S3::start_with(files, address);
    let store = |ca: &str| format!("{},caFile={}", s3.flag().replace("http:", "https:"), text(&s3.files.path(ca)));
    let mut berth = serve(None, "", &store("ca.crt"));
    let volume = berth.create(&Spec::new("data", "block", MI)).unwrap().volume_id;
    berth.back_up_patiently("first", &volume);
    restart_with_store(&mut berth, &store("other.crt"));
    refused(berth.back_up("second", &volume), FailedPrecondition, &["certificate is not trusted", "caFile"]);
}

#[test]
fn keys_come_from_the_standard_variables_and_with_none_it_does_not_start() {
    let (s3, sandbox) = (S3::start(), Arc::new(Sandbox::new()));
    let config = format!(
        "pools: [{{name: default, dir: {}}}]\nstores:\n  - name: far\n    url: s3://bucket/berth\n    endpoint: http://{}\n",
        text(&sandbox.path("pool")),
        s3.address
    );
    fs::write(sandbox.path("berth.yaml"), config).unwrap();
    let mut berth = Server::prepare(&sandbox, "node1", &["serve", "--config", "berth.yaml"]);
    berth.launcher = NO_AWS_VARIABLES.into();
    assert_holds(berth.try_start().unwrap_err(), &["no keys", "credentials=instance"]);
    berth.launcher.extend(["AWS_ACCESS_KEY_ID=the-key-id", "AWS_SECRET_ACCESS_KEY=the-secret-key\n"]);
    berth.start();
    berth.back_up("first", &berth.create(&Spec::new("data", "block", MI)).unwrap().volume_id).unwrap();

    berth.kill();
    berth.args.extend(["--store".into(), "near=s3://bucket,secretKey=typed-here".into()]);
    let log = berth.try_start().unwrap_err();
    assert!(log.contains("\"secretKey\" is unknown") && !log.contains("typed-here"), "{log}");
}

/// The role's keys come from a stand-in for a pod's credential agent, on loopback.
#[test]
fn a_pods_role_gives_the_keys_when_asked_for() {
    let (s3, agent, sandbox) = (S3::start(), new_address(), Arc::new(Sandbox::new()));
    let keys = serde_json::json!({"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET_KEY, "Token": "", "Expiration": "2999-01-01T00:00:00Z"});
    let listener = RUNTIME.block_on(tokio::net::TcpListener::bind(&agent)).unwrap();
    let _agent =
        tokio_util::task::AbortOnDropHandle::new(RUNTIME.spawn(async {
            axum::serve(listener, axum::Router::new().fallback(async move || axum::Json(keys))).await
        }));
    fs::write(sandbox.path("token"), "of the pod").unwrap();
    let store = format!("far=s3://bucket/berth,endpoint=http://{},credentials=instance", s3.address);
    let mut berth = Server::prepare(&sandbox, "node1", &["serve", "--pool", "default=dir:pool", "--store", &store]);
    let at_agent = |name| &*format!("{name}=http://{agent}/").leak();
    berth.launcher = NO_AWS_VARIABLES.into();
    berth.launcher.extend(["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_METADATA_ENDPOINT"].map(at_agent));
    berth.launcher.splice(1..1, ["-u", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "-u", "AWS_WEB_IDENTITY_TOKEN_FILE"]);
    berth.launcher.push("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=token");
    berth.start();
    berth.back_up("first", &berth.create(&Spec::new("data", "block", MI)).unwrap().volume_id).unwrap();
}
