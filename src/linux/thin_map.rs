//! Which chunks of a thin device have been written, or differ from another's, according to its pool's metadata.

use std::{
    io::{self, BufRead},
    ops::Range,
    process::Command,
    time::Duration,
};

use quick_xml::{Reader, events::Event};

use super::{BlockMap, Device, Doing, SysError, command, device, mapper};

const DEADLINE: Duration = Duration::from_secs(300);
const SECTOR: u64 = 512;

/// The first `N` arguments of a device's one target, from its `table` or `status`.
fn target<const N: usize>(verb: &str, name: &str, kind: &str) -> Result<[String; N], SysError> {
    let line = mapper::dmsetup(verb, &device::read_attribute::<String>(name, "dm/name")?, &[])?;
    let mut words = line.split_whitespace().skip(2);
    let arguments = (words.next() == Some(kind)).then(|| words.take(N).map(String::from).collect::<Vec<_>>());
    let found = arguments.and_then(|arguments| arguments.try_into().ok());
    found.ok_or(io::ErrorKind::InvalidData).doing(|| format!("understand the {verb} of {name}"))
}

/// Each element of a tool's output, with the bytes that it is about.
type Visit<'a> = &'a mut dyn FnMut(&str, Range<u64>);

/// A pool has one metadata snapshot at a time, so callers take turns. Nothing may write to the device.
pub fn read(thin: &Device) -> Result<BlockMap, SysError> {
    let (mut map, mut found) = (BlockMap::default(), 0u64);
    // Subtrees that snapshots share stand apart from the device, and count.
    read_metadata("thin_dump", &[("--dev-id", thin)], &mut |_, range| {
        found = found.saturating_add(range.end - range.start);
        map.add(range);
    })?;
    expect_all_of(thin, found).map(|()| map)
}

/// The chunks that two devices of one pool do not share, on the terms of `read`.
pub fn differences(base: &Device, target: &Device) -> Result<BlockMap, SysError> {
    let (mut map, mut found) = (BlockMap::default(), [0u64; 2]);
    read_metadata("thin_delta", &[("--snap1", base), ("--snap2", target)], &mut |element, range| {
        for (sum, _) in found.iter_mut().zip(["right_only", "left_only"]).filter(|(_, other)| element != *other) {
            *sum = sum.saturating_add(range.end - range.start);
        }
        if element != "same" {
            map.add(range);
        }
    })?;
    expect_all_of(base, found[0]).and(expect_all_of(target, found[1])).map(|()| map)
}

fn number(text: &str) -> Result<u64, SysError> {
    text.parse().map_err(io::Error::other).doing(|| "understand a thin device".into())
}

fn expect_all_of(thin: &Device, found: u64) -> Result<(), SysError> {
    let [sectors] = target("status", &thin.name, "thin")?;
    let complete = (found / SECTOR >= number(&sectors)?).then_some(());
    complete.ok_or_else(|| io::Error::other("the kernel counts more chunks")).doing(|| format!("map {}", thin.name))
}

fn read_metadata(program: &str, devices: &[(&str, &Device)], visit: Visit) -> Result<(), SysError> {
    let (mut tool, mut pool) = (Command::new(program), String::new());
    for (flag, thin) in devices {
        let [its_pool, id] = target("table", &thin.name, "thin")?;
        pool = device::name_of(&its_pool)?;
        tool.args([flag, id.as_str()]);
    }
    let [metadata, _, chunk] = target("table", &pool, "thin-pool")?;
    let chunk = number(&chunk)?.saturating_mul(SECTOR);
    tool.arg(device::node(&device::name_of(&metadata)?)?).arg("--metadata-snap");

    let pool = device::read_attribute::<String>(&pool, "dm/name")?;
    let tell = |message| mapper::dmsetup("message", &pool, &["0", message]);
    let (reserve, release) = (|| tell("reserve_metadata_snap"), || tell("release_metadata_snap"));
    // A crash leaves the last one held.
    reserve().or_else(|_| release().and_then(|_| reserve()))?;
    let outcome = command::run_reading(tool, DEADLINE, |xml| parse(xml, chunk, visit));
    release()?;
    outcome.map(drop).doing(|| format!("read the metadata of {pool}"))
}

fn parse(xml: impl BufRead, chunk: u64, visit: Visit) -> io::Result<()> {
    let (mut reader, mut buffer) = (Reader::from_reader(xml), Vec::new());
    loop {
        buffer.clear();
        let element = match reader.read_event_into(&mut buffer).map_err(io::Error::other)? {
            Event::Empty(element) => element,
            Event::End(element) if element.name().as_ref() == "superblock" => return Ok(()),
            Event::Eof => return Err(io::ErrorKind::UnexpectedEof.into()),
            _ => continue,
        };
        let bytes = |name| {
            let chunks: Option<u64> =
                element.try_get_attribute(name).ok().flatten().and_then(|it| it.value.parse().ok());
            chunks.and_then(|chunks| chunks.checked_mul(chunk)).ok_or(io::ErrorKind::InvalidData)
        };
        let (start, length) = match element.name().as_ref() {
            "range_mapping" => (bytes("origin_begin")?, bytes("length")?),
            "single_mapping" => (bytes("origin_block")?, chunk),
            "same" | "different" | "left_only" | "right_only" => (bytes("begin")?, bytes("length")?),
            _ => continue,
        };
        visit(element.name().as_ref(), start..start.saturating_add(length));
    }
}

#[cfg(test)]
mod tests {
    const DUMP: &str = r#"<superblock><def name="7"><range_mapping origin_begin="2" data_begin="0" length="3"/></def>
        <device dev_id="1"><ref name="7"/><single_mapping origin_block="9" data_block="5"/></device></superblock>"#;

    #[test]
    fn shared_subtrees_count_and_a_dump_that_breaks_off_does_not() {
        let mut ranges = Vec::new();
        super::parse(DUMP.as_bytes(), 10, &mut |_, range| ranges.push(range)).unwrap();
        assert_eq!(ranges, [20..50, 90..100]);
        assert!((0..DUMP.len()).all(|length| super::parse(&DUMP.as_bytes()[..length], 10, &mut |_, _| {}).is_err()));
    }
}
