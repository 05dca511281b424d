//! Seeded property tests of the parameter, size and compatibility rules.

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;

const LIMIT_KEYS: [&str; 6] = ["iops", "readIops", "writeIops", "throughput", "readThroughput", "writeThroughput"];

fn kinds() -> impl Strategy<Value = AccessType> {
    prop_oneof![Just(AccessType::Block), prop::sample::select(Filesystem::ALL.to_vec()).prop_map(AccessType::Mount)]
}

fn mutable_maps() -> impl Strategy<Value = Map> {
    let limit = prop_oneof![Just("unlimited".to_owned()), (1..5000u64).prop_map(|n| format!("{n}k"))];
    let limits = prop::collection::btree_map(prop::sample::select(LIMIT_KEYS.map(String::from).to_vec()), limit, 0..5);
    (limits, prop::option::of("thick|thin")).prop_map(|(mut map, provisioning)| {
        map.extend(provisioning.map(|value| ("provisioning".into(), value)));
        map
    })
}

fn request(kind: AccessType, range: SizeRange, parameters: &Map, mutable: &Map) -> CreateRequest {
    CreateRequest {
        secrets: Default::default(),
        name: "data".parse().unwrap(),
        kind,
        any_filesystem: false,
        kind_is_from_parameter: false,
        mount_options: Default::default(),
        range,
        parameters: Parameters::parse(kind, parameters, mutable).unwrap(),
        topology: Requirement::default(),
        source: None,
        claim: None,
        cluster: None,
    }
}

fn create(request: &CreateRequest) -> Volume {
    let birth = Birth { node: Location::of("here"), tag: PoolTag(1), random: 7, unix_nanos: 0 };
    Volume::new(request, request.range.size_for_new(request.kind, Bytes::FINEST_STEP).unwrap(), birth)
}

fn plain(parameters: &Map) -> CreateRequest {
    request(AccessType::Block, SizeRange::default(), parameters, &Map::new())
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(0xbe27), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_replay_is_compatible_after_any_modify_and_expand(
        kind in kinds(), mebi in 300..9000i64, first in mutable_maps(), second in mutable_maps(),
        later in prop::collection::vec(mutable_maps(), 0..4), growth in 0..100u64,
    ) {
        let original = request(kind, SizeRange::new(mebi << 20, mebi << 20).unwrap(), &first, &second);
        let mut volume = create(&original);
        for map in &later {
            volume.settings = Change::parse(map).unwrap().applied_to(&volume.settings);
        }
        volume.size = volume.size.plus(Bytes::mebi(growth));
        prop_assert!(volume.satisfies(&original).is_ok());
    }

    #[test]
    fn another_spelling_is_compatible(map in mutable_maps()) {
        let volume = create(&plain(&map));
        let mut respelled: Map = volume.effective_parameters().into_iter().map(|(key, value)| (key, format!(" {value} "))).collect();
        respelled.insert("csi.storage.k8s.io/pvc/name".into(), "other".into());
        prop_assert!(volume.satisfies(&plain(&respelled)).is_ok());
        prop_assert!(volume.satisfies(&request(AccessType::Block, SizeRange::default(), &Map::new(), &map)).is_ok());
    }

    #[test]
    fn another_value_is_refused_by_name(map in mutable_maps(), kind in prop::sample::select(LimitKind::ALL.to_vec())) {
        let volume = create(&plain(&map));
        let mut other = map;
        other.insert(kind.key().into(), "7".into());
        prop_assert_eq!(volume.satisfies(&plain(&other)).unwrap_err().field, format!("parameter {}", kind.key()));
    }

    #[test]
    fn only_the_same_kind_is_compatible(made in kinds(), asked in kinds()) {
        let of = |kind| request(kind, SizeRange::default(), &Map::new(), &Map::new());
        prop_assert_eq!(create(&of(made)).satisfies(&of(asked)).is_ok(), made == asked);
    }

    #[test]
    fn a_topology_is_compatible_while_it_includes_the_node(nodes in prop::collection::vec("here|there|far", 0..4)) {
        let mut asked = plain(&Map::new());
        let volume = create(&asked);
        asked.topology.requisite = nodes.iter().map(|node| Segment::Node(Location::of(node))).collect();
        prop_assert_eq!(volume.satisfies(&asked).is_ok(), nodes.is_empty() || nodes.iter().any(|node| node == "here"));
    }

    #[test]
    fn a_change_sets_what_it_names_and_nothing_else(before in mutable_maps(), map in mutable_maps()) {
        let before = plain(&before).parameters.settings();
        let change = Change::parse(&map).unwrap();
        let after = change.applied_to(&before);
        prop_assert_eq!(&change.applied_to(&after), &after);
        for kind in LimitKind::ALL {
            let expected = match map.get(kind.key()).or(map.get(kind.general_key())) {
                None => before.limits.get(kind).map(u64::from),
                Some(value) => value.strip_suffix('k').map(|n| n.parse::<u64>().unwrap() * 1000),
            };
            prop_assert_eq!(after.limits.get(kind).map(u64::from), expected);
        }
        let provisioning = map.get("provisioning").cloned().unwrap_or(before.provisioning.to_string());
        prop_assert_eq!(after.provisioning.to_string(), provisioning);
    }

    #[test]
    fn one_bad_entry_refuses_the_whole_change(
        mut map in mutable_maps(), key in "pool|failover|mkfsOptions|iops|provisioning|x[a-z]{1,9}", value in "[#?][ -~]{0,9}",
    ) {
        map.insert(key.clone(), value.clone());
        let message = Change::parse(&map).unwrap_err().to_string();
        let named = format!("{key:?} = {value:?}");
        prop_assert!(message.contains(&named) && message.contains("accepted: "), "{}", message);
    }

    #[test]
    fn a_new_size_is_the_smallest_that_fits(kind in kinds(), required in 1..1i64 << 32, slack in 0..3i64 << 20) {
        let range = SizeRange::new(required, required + slack).unwrap();
        let smallest = Bytes::mebi(required.unsigned_abs().div_ceil(1 << 20)).max(kind.minimum_size());
        prop_assert_eq!(range.size_for_new(kind, Bytes::FINEST_STEP).ok(), range.contains(smallest).then_some(smallest));
    }

    #[test]
    fn sizes_read_back_as_shown(value in 0..1u64 << 20, shift in 0..40u32) {
        prop_assert_eq!(parse_quantity(&Bytes(value << shift).to_string()), Ok(value << shift));
    }

    #[test]
    fn any_node_gets_a_label_and_a_short_id(node in "\\PC{1,256}|[a-z.-]{1,253}", name in "\\PC{1,32}", tag: u32, random: u32) {
        let location = Location::of(&node);
        prop_assert!(topology::is_label_value(location.as_str()));
        prop_assert_ne!(&location, &Location::of(&format!("{node}x")));
        let id = VolumeId::new(IdType::Volume, &location, &PoolName::default(), PoolTag(tag), &name.parse().unwrap(), random);
        prop_assert!(id.to_string().len() <= 128);
        prop_assert_eq!(id.to_string().parse::<VolumeId>().unwrap(), id);
    }
}
