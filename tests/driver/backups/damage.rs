//! A changed or missing object fails a restore with its cause, and a check finds it.

use tonic::Code::*;

use super::*;

fn files(dir: &std::path::Path) -> Vec<std::path::PathBuf> {
    run("find", &[text(dir), "-type", "f", "-size", "+0"]).lines().map(Into::into).collect()
}

#[test]
fn whatever_befalls_any_object_no_volume_gets_wrong_bytes() {
    for store in [SHARE, "far=dir:share,passphraseFile=/proc/sys/kernel/ostype"] {
        let berth = serve(Some("xfs"), "", store);
        let at = volume_with_noise(&berth, "data", 4 * MI, 2 * MI);
        let backups = [2, 3].map(|seed| {
            write_noise(&at.target, MI, MI, seed);
            (berth.back_up(&seed.to_string(), &at.id).unwrap().snapshot_id, fs::read(&at.target).unwrap())
        });
        let (all, volumes) = (files(&berth.path("share/volumes")), berth.ids());
        // For each: a record, a manifest, an index and a chunk. One chunk serves both.
        assert_eq!(all.len(), 9);
        for path in &all {
            let (good, name) = (fs::read(path).unwrap(), text(path).rsplit('/').next().unwrap());
            let mut flipped = good.clone();
            flipped[good.len() - 9] ^= 1;
            let other = all.iter().find(|other| *other != path && other.extension() == path.extension()).unwrap();
            for bad in [None, Some(flipped), Some(fs::read(other).unwrap())] {
                bad.map_or_else(|| fs::remove_file(path), |bytes| fs::write(path, bytes)).unwrap();
                let check = berth.berth(&["store", "check", "far", "-o", "json"]);
                assert_holds(stderr(&check), &["spoiled"]);
                let verdicts: Vec<Value> = serde_json::from_slice(&check.stdout).unwrap();
                for (id, bytes) in &backups {
                    let spoiled = verdicts.iter().find(|it| it["id"] == *id && it["faultCount"] != 0);
                    match spoiled
                        .map(|verdict| (verdict, berth.create_patiently(&Spec::new("copy", "block", 0).from(id))))
                    {
                        None => assert!(restored(&berth, id) == *bytes),
                        Some((_, answer)) if name.ends_with(".record") && !path.exists() => {
                            refused(answer, NotFound, &[])
                        }
                        Some((verdict, answer)) => {
                            assert_holds(&verdict["faults"], &[name]);
                            refused(answer, FailedPrecondition, &[name]);
                        }
                    }
                }
                assert_eq!(berth.ids(), volumes);
            }
            fs::write(path, good).unwrap();
        }
        berth.json(&["store", "check", "far"]);
        assert!(listed(&berth).iter().all(|backup| backup["ready"] == true));
    }
}

#[test]
fn no_backup_builds_on_one_that_is_known_to_be_spoiled() {
    let berth = serve(Some("xfs"), "", SHARE);
    let at = volume_with_noise(&berth, "data", 4 * MI, 2 * MI);
    let lose = |is_wanted: fn(u64) -> bool| {
        let all = files(&berth.path("share/volumes")).into_iter().filter(|path| text(path).contains("/data/"));
        all.filter(|path| is_wanted(path.metadata().unwrap().len())).for_each(|path| fs::remove_file(path).unwrap());
    };
    berth.back_up("first", &at.id).unwrap();
    lose(|size| size > 1 << 19);
    stderr(&berth.berth(&["store", "check", "far"]));
    refused(berth.back_up("first", &at.id), FailedPrecondition, &["is missing"]);
    assert!(restored(&berth, &berth.back_up("second", &at.id).unwrap().snapshot_id) == fs::read(&at.target).unwrap());

    // A lost index shows with no check.
    lose(|size| size < 1 << 19);
    write_noise(&at.target, 0, MI, 2);
    assert!(restored(&berth, &berth.back_up_patiently("third", &at.id)) == fs::read(&at.target).unwrap());
    listed(&berth).iter().for_each(|backup| berth.delete_snapshot(backup["id"].as_str().unwrap()).unwrap());
    assert_eq!(files(&berth.path("share")).len(), 1);
}

#[test]
fn nor_on_one_that_took_over_the_damage_while_the_check_ran() {
    let s3 = S3::start();
    let proxy = S3Proxy::before(&s3);
    let berth = serve(Some("xfs"), "", &s3.flag_at(&proxy.address));
    let at = volume_with_noise(&berth, "data", 4 * MI, MI);
    berth.back_up("first", &at.id).unwrap();
    s3.remove(&s3.objects().into_iter().max_by_key(|(_, size)| *size).unwrap().0);
    proxy.give(Fate::Hold, &["PUT", ".manifest"]);
    berth.begin_backup("second", &at.id).unwrap();
    proxy.await_held();
    assert_holds(stderr(&berth.berth(&["store", "check", "far"])), &["1 of 2"]);
    proxy.heal();
    refused(berth.back_up("second", &at.id), FailedPrecondition, &["builds on a spoiled backup"]);
    assert!(restored(&berth, &berth.back_up("third", &at.id).unwrap().snapshot_id) == fs::read(&at.target).unwrap());
}

#[test]
fn a_check_does_not_spoil_a_backup_that_has_only_begun() {
    let s3 = S3::start();
    let proxy = S3Proxy::before(&s3);
    let berth = serve(Some("xfs"), "", &s3.flag_at(&proxy.address));
    let at = volume_with_noise(&berth, "data", 4 * MI, MI);
    proxy.give(Fate::Hold, &["PUT", ".progress"]);
    berth.begin_backup("first", &at.id).unwrap();
    proxy.await_held();
    berth.berth(&["store", "check", "far"]);
    proxy.heal();
    berth.back_up("first", &at.id).unwrap();
}
