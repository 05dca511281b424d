//! Feeds the parsers mangled copies of good input. None may panic, and what is accepted must be stable.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed},
};

use crate::{
    cluster::Address,
    linux::{MountFlags, MountTable},
    pool::{PoolSpec, decode_record, encode_record, read_config},
    store::StoreSpec,
    volume::{AccessType, BackupId, Bytes, Filesystem, Parameters, Volume, VolumeId, parse_quantity},
};

const ID: &str = "v-5bce98f73f3ed0c8-37a8eec1-3e23e8160039594a-ee792b08b2fa0f9e";
const RECORD: &str = r#"{"id":"v-5bce98f73f3ed0c8-37a8eec1-3e23e8160039594a-ee792b08b2fa0f9e","name":"b","node":"a","pool":"default","kind":"block","mkfsOptions":[],"claim":null,"createdUnixNanos":1,"createdSize":1048576,"createdSettings":{"provisioning":"thick","limits":{}},"size":1048576,"settings":{"provisioning":"thin","limits":{"readIops":5},"keepDeletedSeconds":60},"filesystemSize":1048576,"custody":{"failover":"durability","generation":2,"phase":"owned","origin":"a"}}"#;
const TROUBLE: [&str; 16] = [
    "",
    " ",
    ",",
    "=",
    "-",
    ".",
    "\"",
    "\\",
    "\\777",
    "\n",
    "\0",
    "é",
    "\u{feff}",
    "e99",
    "18446744073709551616",
    "9223372036854775807",
];

/// `make soak` sets both.
fn config() -> Config {
    let seed = std::env::var("BERTH_SEED").map_or(1, |seed| seed.parse().unwrap());
    let cases = if std::env::var_os("BERTH_SOAK").is_some() { 200_000 } else { 2000 };
    Config { cases, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() }
}

fn mangled(good: &'static [&str]) -> impl Strategy<Value = Vec<u8>> {
    let insert = prop_oneof![
        select(&TROUBLE[..]).prop_map(Vec::from),
        vec(any::<u8>(), 0..3),
        "[0-9a-zA-Z]{1,3}".prop_map(Vec::from)
    ];
    (select(good), vec((any::<Index>(), 0..4usize, insert), 0..4)).prop_map(|(good, edits)| {
        edits.into_iter().fold(Vec::from(good), |mut bytes, (at, length, insert)| {
            let start = at.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + length), insert);
            bytes
        })
    })
}

fn text(good: &'static [&str]) -> impl Strategy<Value = String> {
    mangled(good).prop_map(|bytes| String::from_utf8_lossy(&bytes).into())
}

#[test]
fn the_seeds_are_good() {
    assert!(ID.parse::<VolumeId>().is_ok() && serde_json::from_str::<Volume>(RECORD).is_ok());
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn an_id_has_one_spelling(text in text(&[ID])) {
        prop_assert!(text.parse::<VolumeId>().ok().is_none_or(|id| id.to_string() == text));
    }

    #[test]
    fn a_quantity_reads_back_as_it_is_shown(text in text(&["10Gi", "1.5G", "500M", "1e9", " 7 Ki "])) {
        prop_assert!(parse_quantity(&text).ok().is_none_or(|bytes| parse_quantity(&Bytes(bytes).to_string()).ok() == Some(bytes)));
    }

    #[test]
    fn a_pool_is_within_its_bounds_or_has_a_reason(text in text(&["fast=dir:/mnt/a,size=1Gi,overcommit=2.5,maxIops=5k", "a=lvm:vg,stripes=2,assumeClean=true"])) {
        match text.parse::<PoolSpec>() {
            Ok(spec) => prop_assert!(spec.overcommit_percent >= 100 && spec.size != Some(Bytes(0))),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }

    #[test]
    fn a_store_and_a_backups_id_are_taken_or_refused(store in text(&["a=s3://b/c,endpoint=https://d:1,region=e,caFile=/f"]), id in text(&["b-3e23e8160039594aee792b08b2fa0f9e-5bce98f73f3ed0c8-far"])) {
        prop_assert!(store.parse::<StoreSpec>().err().is_none_or(|error| !error.to_string().contains(char::is_control)));
        prop_assert!(id.parse::<BackupId>().ok().is_none_or(|parsed| parsed.to_string() == id));
    }

    #[test]
    fn a_configuration_gives_pools_or_names_its_file(bytes in mangled(&["pools:\r\n- name: a\r\n  lvm: vg\r\n  overcommit: 2\r\n  disks: [{model: 'S*', minSize: 1Ti}]\r\n- {name: b, dir: /b, nodes: [n*]}\r\n"])) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        match read_config(file.path(), &"n1".parse().unwrap()) {
            Ok(config) => prop_assert!(config.pools.iter().all(|pool| pool.overcommit_percent >= 100)),
            Err(error) => prop_assert!(error.to_string().contains(&*file.path().to_string_lossy())),
        }
    }

    #[test]
    fn a_parameter_is_taken_or_named(key in select(vec!["iops", "throughput", "provisioning", "keepDeletedFor", "failover", "mkfsOptions", "pool", "backupStore", "backupEvery", "backupKeep"]), value in text(&["5k", "100Mi", "Thin", "1d 2h", "durability", "-L 'a b' -m 1"])) {
        let parsed = Parameters::parse(AccessType::Mount(Filesystem::Ext4), &[(key.into(), value)].into(), &Default::default());
        prop_assert!(parsed.err().is_none_or(|error| error.to_string().contains(key)));
    }

    #[test]
    fn a_record_with_a_good_checksum_survives_being_written_again(json in text(&[RECORD])) {
        if let Ok(raw) = serde_json::value::RawValue::from_string(json) && let Ok(volume) = decode_record::<Volume>(&encode_record(&raw).unwrap()) {
            prop_assert_eq!(&decode_record::<Volume>(&encode_record(&volume).unwrap()).unwrap(), &volume);
            // What it shows of itself can be given back as parameters.
            let shown = Parameters::parse(volume.kind, &volume.effective_parameters(), &Default::default());
            prop_assert!(shown.ok().is_none_or(|shown| shown.settings() == volume.settings && shown.failover == volume.failover()));
        }
    }

    #[test]
    fn a_bad_line_of_mountinfo_hides_no_other(bytes in mangled(&["1 0 7:3 / /a\\040b rw shared:1 - ext4 /dev/loop3 rw,emergency_ro"])) {
        let table = MountTable::parse(&[&bytes[..], b"\n2 1 0:5 / /last ro - tmpfs none rw\n"].concat());
        prop_assert!(table.top("/last".as_ref()).is_some_and(|mount| mount.read_only && mount.fs_type == "tmpfs"));
    }

    #[test]
    fn mount_flags_and_addresses_are_stable(flag in text(&["noatime,context=\"a,b\",ro"]), address in text(&["[fd00::5]:7443", "node-1:1"])) {
        // Flags mean the same in one string as in several, and the last of two opposites wins.
        if let Ok(apart) = MountFlags::parse(&[flag.clone(), "rw".into()]) {
            prop_assert!(!apart.is_read_only());
            prop_assert_eq!(MountFlags::parse(&[format!("{flag},rw")]).unwrap().fingerprint(), apart.fingerprint());
        }
        prop_assert!(address.parse::<Address>().ok().is_none_or(|parsed| parsed.to_string().parse().ok() == Some(parsed)));
    }
}
