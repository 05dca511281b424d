//! Data to write into volumes, and to find there again.

use std::{
    fs,
    io::{Seek, SeekFrom, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

pub const KINDS: [&str; 4] = ["ext4", "xfs", "btrfs", "block"];

/// Bytes that no other seed gives, and that hold no run of zeros.
pub fn pattern(seed: u8) -> Vec<u8> {
    let period: Vec<_> = (0..251u8).map(|index| index.wrapping_add(seed) | 1).collect();
    period.repeat((1 << 20) / period.len() + 1)[..1 << 20].into()
}

pub fn data_file(target: &Path) -> std::path::PathBuf {
    if target.is_dir() { target.join("data") } else { target.into() }
}

/// What `write_data` puts where in `length` bytes: all of a few MiB, or else the first MiB and pieces up to the very end.
fn pieces(length: u64, seed: u8) -> Vec<(u64, Vec<u8>)> {
    const PIECE: u64 = 64 << 10;
    let starts: Vec<_> = match length <= 4 << 20 {
        true => (0..length).step_by(64 << 10).collect(),
        false => (0..16).map(|index| index * PIECE).chain((1..=4).map(|index| length / 4 * index - PIECE)).collect(),
    };
    let piece = |start: u64| {
        let header = [length.to_le_bytes(), start.to_le_bytes()].concat();
        (start, [&header, &pattern(seed)[header.len()..64 << 10]].concat())
    };
    starts.into_iter().map(piece).collect()
}

/// Writes durably, to a file in a mounted volume or across a block volume.
pub fn write_data(target: &Path, seed: u8) -> std::io::Result<()> {
    let mut file = fs::File::options().write(true).create(true).truncate(false).open(data_file(target))?;
    if target.is_dir() {
        file.set_len(2 << 20)?;
    }
    let length = file.seek(SeekFrom::End(0))?;
    pieces(length, seed).iter().try_for_each(|(start, bytes)| file.write_all_at(bytes, *start))?;
    file.sync_all()
}

/// Whether all that `write_data` wrote is there. A block volume may have grown since.
#[track_caller]
pub fn has_data(target: &Path, seed: u8) -> bool {
    let (mut file, mut header) = (fs::File::open(data_file(target)).unwrap(), [0; 8]);
    file.read_exact_at(&mut header, 0).unwrap();
    let (length, now) = (u64::from_le_bytes(header), file.seek(SeekFrom::End(0)).unwrap());
    let is_there = |(start, expected): &(u64, Vec<u8>)| {
        let mut found = vec![0; expected.len()];
        file.read_exact_at(&mut found, *start).unwrap();
        found == *expected
    };
    (1 << 20..=now).contains(&length) && pieces(length, seed).iter().all(is_there)
}

#[track_caller]
pub fn assert_data(target: &Path, seed: u8) {
    assert!(has_data(target, seed), "the data at {target:?} has changed");
}

#[track_caller]
pub fn is_all_zeros(device: &Path) -> bool {
    let (mut file, mut chunk, zeros) = (fs::File::open(device).unwrap(), vec![0; 1 << 20], vec![0; 1 << 20]);
    let length = file.seek(SeekFrom::End(0)).unwrap();
    assert!(length > 0, "{device:?} is empty");
    (0..length).step_by(chunk.len()).all(|offset| {
        let count = usize::try_from(length - offset).unwrap().min(chunk.len());
        file.read_exact_at(&mut chunk[..count], offset).unwrap();
        chunk[..count] == zeros[..count]
    })
}

/// Writes to a new file until the filesystem is full, and returns how much fitted.
pub fn fill(path: &Path) -> i64 {
    let (mut file, chunk) = (fs::File::create(path).unwrap(), pattern(0));
    let error = loop {
        if let Err(error) = file.write_all(&chunk) {
            break error;
        }
    };
    assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    file.sync_all().unwrap();
    file.metadata().unwrap().len().cast_signed()
}

/// Leaves not one block free. Large writes leave some, which they had only reserved.
pub fn fill_to_the_brim(path: &Path) {
    fill(path);
    let top_up =
        "for size in 64K 4K 1K 1K; do dd if=/dev/zero of=$0 bs=$size oflag=append conv=notrunc,fsync || true; done";
    super::run("sh", &["-c", top_up, super::text(path)]);
}

pub fn allocated(path: &Path) -> i64 {
    fs::metadata(path).unwrap().blocks().cast_signed() * 512
}

/// filefrag's own total takes extents with a hole between them for one.
pub fn extent_count(path: &Path) -> usize {
    super::run("filefrag", &["-v", super::text(path)]).lines().filter(|line| line.contains("..")).count()
}

/// The bytes that it shares with other files.
pub fn shared_size(path: &Path) -> i64 {
    let length = |line: &str| line.split(':').nth(3).unwrap().trim().parse::<i64>().unwrap();
    let map = super::run("filefrag", &["-v", "-b4096", super::text(path)]);
    map.lines().filter(|line| line.contains("..") && line.contains("shared")).map(length).sum::<i64>() * 4096
}

/// Changes a record of format 1, and gives it a checksum that fits.
pub fn edit_record(path: &Path, edit: impl FnOnce(&mut serde_json::Value)) {
    let mut record = serde_json::from_slice::<serde_json::Value>(&fs::read(path).unwrap()).unwrap()["record"].take();
    edit(&mut record);
    let sum = <sha2::Sha256 as sha2::Digest>::digest(record.to_string());
    fs::write(path, format!(r#"{{"format":1,"sha256":"{sum:x}","record":{record}}}"#)).unwrap();
}
