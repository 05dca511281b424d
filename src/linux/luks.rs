//! A LUKS2 header and its key slots, by way of `cryptsetup`. Passphrases reach it through a pipe.

use std::{ffi::OsStr, path::Path, process::Command, time::Duration};

use parking_lot::{Condvar, Mutex};

use super::{
    Doing, SysError,
    command::{self, CommandError},
    durable,
    filesystem::kernel_version,
};
use crate::volume::{Encryption, KernelVersion, Passphrase, PoolName};

const DEADLINE: Duration = Duration::from_secs(120);
const WRONG_PASSPHRASE: i32 = 2;
const HAS_WORKQUEUE_FLAGS: KernelVersion = KernelVersion(5, 9);
/// Fixed, since `cryptsetup` would size them by the machine's memory and not by the container's.
const KEY_DERIVATION: &str = "--pbkdf argon2id --pbkdf-memory 32768 --pbkdf-parallel 1 --pbkdf-force-iterations 4";
/// Each takes that memory. A pool that hangs leaves one to the others.
const MOST_AT_ONCE: usize = 3;
const MOST_IN_ONE_POOL: usize = 2;
const MOST_KEY_SLOTS: usize = 32;

static TURNS: Mutex<Vec<PoolName>> = Mutex::new(Vec::new());
static TURN_ENDED: Condvar = Condvar::new();

/// Held while keys are derived.
pub struct Turn(PoolName);

impl Turn {
    pub fn take(pool: &PoolName) -> Self {
        let mut turns = TURNS.lock();
        TURN_ENDED.wait_while(&mut turns, |turns| {
            turns.len() >= MOST_AT_ONCE || turns.iter().filter(|its| *its == pool).count() >= MOST_IN_ONE_POOL
        });
        turns.push(pool.clone());
        Self(pool.clone())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut turns = TURNS.lock();
        let own = turns.iter().position(|pool| *pool == self.0);
        own.into_iter().for_each(|index| _ = turns.swap_remove(index));
        TURN_ENDED.notify_all();
    }
}

fn cryptsetup(words: &str, operands: &[&OsStr], input: &[u8]) -> Result<(), CommandError> {
    let mut command = Command::new("cryptsetup");
    // There may be no udev to wait for, and no place for lock files. The caller holds the volume's lock.
    command
        .env("DM_DISABLE_UDEV", "1")
        .args(["--batch-mode", "--disable-locks"])
        .args(words.split_whitespace())
        .args(operands);
    command::run_with_input(&mut command, input, DEADLINE).map(drop)
}

/// For a command that derives a key. False if no key slot takes the first passphrase.
fn with_passphrases(words: &str, operands: &[&OsStr], passphrases: &[&Passphrase]) -> Result<bool, CommandError> {
    let input = passphrases.iter().map(|it| it.expose()).collect::<Vec<_>>().concat();
    match cryptsetup(&format!("{words} --key-file -"), operands, &input) {
        Err(CommandError::Failed { code: WRONG_PASSPHRASE, .. }) => Ok(false),
        other => other.map(|()| true),
    }
}

/// Whatever `device` held is lost.
pub fn format(device: &Path, passphrase: &Passphrase) -> Result<(), SysError> {
    // With XTS a sector that a power cut tears is old or new in each of its parts, as a plain one is.
    let layout = format!(
        "--type luks2 --cipher aes-xts-plain64 --key-size 512 --sector-size 4096 --luks2-keyslots-size 4m --offset {}",
        Encryption::Luks2.data_offset().0 / 512
    );
    with_passphrases(&format!("luksFormat {layout} {KEY_DERIVATION}"), &[device.as_ref()], &[passphrase])
        .at("write a LUKS header to", device)?;
    durable::sync(device)
}

/// False for a wrong passphrase. The key is kept out of the keyring, so that growth needs none.
pub(super) fn open(device: &Path, mapper_name: &str, passphrase: &Passphrase) -> Result<bool, SysError> {
    let has_flags = kernel_version() >= HAS_WORKQUEUE_FLAGS;
    let tuning = if has_flags { "--perf-no_read_workqueue --perf-no_write_workqueue" } else { "" };
    // Whether discards reach the disk is up to the device below.
    let words = format!("open --type luks2 --disable-keyring --allow-discards {tuning}");
    with_passphrases(&words, &[device.as_ref(), mapper_name.as_ref()], &[passphrase]).at("decrypt", device)
}

pub(super) fn resize(mapper_name: &str) -> Result<(), SysError> {
    cryptsetup("resize --disable-keyring", &[mapper_name.as_ref()], &[]).doing(|| format!("resize {mapper_name}"))
}

pub fn accepts(device: &Path, passphrase: &Passphrase) -> Result<bool, SysError> {
    with_passphrases("open --type luks2 --test-passphrase", &[device.as_ref()], &[passphrase]).at("decrypt", device)
}

/// Whether it is known that neither of the header's two copies is sound.
pub fn lacks_header(device: &Path) -> bool {
    let outcome = cryptsetup("isLuks --type luks2", &[device.as_ref()], &[]);
    matches!(outcome, Err(CommandError::Failed { code: 1, .. })) && super::image::reach_disk(device).is_ok()
}

/// Durable when it returns. False if `known` is wrong.
pub fn add_passphrase(device: &Path, known: &Passphrase, new: &Passphrase) -> Result<bool, SysError> {
    // Both come through the one pipe.
    let sizes = format!("--keyfile-size {} --new-keyfile-size {}", known.expose().len(), new.expose().len());
    let words = format!("luksAddKey {KEY_DERIVATION} {sizes}");
    let is_added = with_passphrases(&words, &[device.as_ref(), "-".as_ref()], &[known, new]);
    is_added.at("add a key slot to", device).and_then(|is_added| durable::sync(device).map(|()| is_added))
}

/// Wipes every key slot that takes it, even the last. False if there was none.
pub fn remove_passphrase(device: &Path, passphrase: &Passphrase) -> Result<bool, SysError> {
    let remove = || with_passphrases("luksRemoveKey", &[device.as_ref()], &[passphrase]);
    let mut removed = 0;
    while removed < MOST_KEY_SLOTS && remove().at("wipe a key slot of", device)? {
        removed += 1;
    }
    durable::sync(device).map(|()| removed > 0)
}
