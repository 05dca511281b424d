//! Passphrases that are missing, wrong or changed, and where they must not turn up.

use tonic::Code::*;

use super::*;

pub fn giving(at: &Mounted, pairs: &[(&str, &str)]) -> Mounted {
    Mounted { secrets: map(pairs), ..at.clone() }
}

/// By `cryptsetup` alone.
pub fn opens(image: &Path, passphrase: &str) -> bool {
    let script = "printf %s \"$1\" | cryptsetup open --test-passphrase --key-file - \"$0\"";
    Command::new("sh").args(["-c", script, text(image), passphrase]).output().unwrap().status.success()
}

#[test]
fn a_missing_or_wrong_one_and_a_damaged_header_change_nothing() {
    let berth = serve("xfs", &[]);
    let spec = Spec::new("data", "ext4", 16 * MI).encrypted(KEY);
    refused(berth.create(&spec.clone().encrypted("\n")), InvalidArgument, &["no passphrase"]);
    refused(berth.create(&spec.clone().with("mkfsOptions", "-b 1024")), InvalidArgument, &["mkfsOptions"]);
    berth.assert_nothing_is_left(POOL);

    let at = berth.paths(&berth.create(&spec).unwrap().volume_id, &spec);
    refused(berth.create(&spec.clone().with("encryption", "none")), AlreadyExists, &["encryption"]);
    refused(berth.modify(&at.id, &[("encryption", "none")]), InvalidArgument, &["immutable"]);
    let stored = || ["data.img", "record.json"].map(|name| fs::read(berth.file(&at.id, name)).unwrap());
    let before = stored();
    assert_holds(String::from_utf8_lossy(&before[1]), &[r#""requires":["encryption"]"#]);
    refused(berth.stage(&giving(&at, &[])), InvalidArgument, &["no passphrase"]);
    let wrong = giving(&at, &[("passphrase", "guess"), ("previousPassphrase", "another")]);
    refused(berth.stage(&wrong), InvalidArgument, &["passphrase is wrong"]);
    assert!(stored() == before && berth.sandbox.devices().is_empty());

    let image = fs::File::options().write(true).open(berth.file(&at.id, "data.img")).unwrap();
    image.write_all_at(&[0; 1 << 16], 0).and_then(|()| image.sync_all()).unwrap();
    let damaged = stored();
    refused(berth.stage(&at), Unavailable, &["damaged", "LUKS header"]);
    berth.create(&spec).unwrap();
    assert!(stored() == damaged && berth.sandbox.devices().is_empty());
}

/// Whether any memory that the process can write holds `text`.
fn remembers(berth: &Server, text: &str) -> bool {
    let memory = fs::File::open(format!("/proc/{}/mem", berth.pid())).unwrap();
    let maps = fs::read_to_string(format!("/proc/{}/maps", berth.pid())).unwrap();
    maps.lines().filter(|line| line.contains(" rw")).any(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).unwrap());
        let mut bytes = vec![0; end - start];
        // A thread may have ended since.
        memory.read_exact_at(&mut bytes, start as u64).is_ok()
            && memchr::memmem::find(&bytes, text.as_bytes()).is_some()
    })
}

#[test]
fn the_client_changes_one_and_it_stays_nowhere_but_in_the_key_slot() {
    const NEW: &str = "a newer passphrase, which is longer than what an allocator overwrites";
    let berth = serve("xfs", &[]);
    berth.sandbox.intercept("cryptsetup", "{ echo \"$@\"; env; } >>told; exec $REAL \"$@\"");
    fs::write(berth.path("new"), format!("\u{feff}{NEW}\r\n")).unwrap();
    let created = berth.json(&["volume", "create", "db", "--size", "16Mi", "--passphrase-file", "key"]);
    assert_eq!(created["parameters"]["encryption"], "luks2");
    berth.json(&["volume", "mount", "db", "mnt", "--passphrase-file", "new", "--previous-passphrase-file", "key"]);
    write_marker(&berth.path("mnt"));
    assert!(remembers(&berth, "node1"));
    eventually("it is wiped", || !remembers(&berth, &NEW[20..]));
    let told = fs::read_to_string(berth.path("told")).unwrap() + &berth.log();
    assert!(told.contains("luksAddKey") && !told.contains(KEY) && !told.contains(NEW));
    berth.json(&["volume", "unmount", "db"]);

    let (image, name) = (berth.file(created["id"].as_str().unwrap(), "data.img"), berth.sandbox.group());
    assert!(!opens(&image, KEY));
    let by_hand = "export DM_DISABLE_UDEV=1; echo \"$1\" | cryptsetup open --readonly \"$0\" $2; trap \"cryptsetup close $2\" EXIT; debugfs -R ls /dev/mapper/$2";
    assert_holds(run("sh", &["-ec", by_hand, text(&image), NEW, name]), &[MARKER]);
}

#[test]
fn one_pool_derives_only_two_keys_at_once_and_holds_up_no_other() {
    let berth = serve("xfs", &["--pool", "other=dir:other"]);
    let specs: Vec<_> = (0..4).map(|index| Spec::new(&index.to_string(), "block", MI).encrypted(KEY)).collect();
    let stall = "echo >>begun; [ -e free ] || until [ -e go ]; do sleep 0.2; done; exec $REAL \"$@\"";
    berth.sandbox.intercept("cryptsetup", stall);
    let begun = || fs::read(berth.path("begun")).unwrap_or_default().len();
    std::thread::scope(|scope| {
        let creating = scope.spawn(|| race(specs.len(), |index| berth.create(&specs[index]).unwrap()));
        eventually("all are attached", || berth.sandbox.devices().len() == specs.len() && begun() >= 2);
        fs::write(berth.path("free"), "").unwrap();
        let other = berth.create(&Spec::new("other", "block", MI).with("pool", "other").encrypted(KEY));
        let runs = begun();
        fs::write(berth.path("go"), "").unwrap();
        // The two that hang, and the other pool's format and open.
        assert_eq!((runs, other.is_ok(), creating.join().unwrap().len()), (4, true, specs.len()));
    });
}
