//! The dm-crypt device over an encrypted volume's own, and the read-only device over that.

use std::io;

use super::{Device, DeviceTable, Doing, SysError, command, device, linear, luks, mapper};
use crate::volume::{Passphrase, Volume, VolumeId};

fn name(id: VolumeId) -> String {
    format!("{}{id}", mapper::CRYPT_PREFIX)
}

/// Sets it apart from the read-only device of a plain logical volume.
fn read_only_label(id: VolumeId) -> String {
    format!("{id}#crypt")
}

/// What this machine would need to open one.
pub fn lack() -> Option<&'static str> {
    match linear::is_available() {
        false => Some("device-mapper and dmsetup"),
        true => (!command::is_on_path("cryptsetup")).then_some("cryptsetup"),
    }
}

/// `devices`, with the dm-crypt device in place of the one under it, and after its read-only device.
pub fn over(mut devices: Vec<Device>, id: VolumeId, table: &DeviceTable) -> Result<Vec<Device>, SysError> {
    let label = id.to_string();
    let find = |wanted: String| {
        let mut candidates = table.candidates(&label).filter(|it| it.starts_with("dm-"));
        candidates.find_map(|it| mapper::describe(it, |its| its == wanted).transpose()).transpose()
    };
    let Some(crypt) = find(name(id))? else { return Ok(devices) };
    let below = device::names_in(&device::attribute(&crypt.name, "slaves")).unwrap_or_default();
    // It may be that of the volume's namesake in another pool.
    let Some(base) = devices.iter_mut().find(|device| below.contains(&device.name)) else { return Ok(devices) };
    let (direct_io, displaced) = (base.direct_io, base.displaced);
    *base = Device { direct_io, displaced, ciphertext: Some(base.clone().into()), ..crypt };
    let read_only = find(mapper::read_only_name(&read_only_label(id)))?;
    let read_only = read_only.map(|it| Device { ciphertext: base.ciphertext.clone(), ..it });
    Ok(read_only.into_iter().chain(devices).collect())
}

fn find(id: VolumeId, base: &Device, read_only: bool) -> Result<Device, SysError> {
    let all = over(vec![base.clone()], id, &*DeviceTable::read()?)?;
    let found = all.into_iter().find(|device| device.ciphertext.is_some() && device.read_only == read_only);
    found.ok_or(io::ErrorKind::NotFound).doing(|| format!("find the device {}", name(id)))
}

/// `None` for a wrong passphrase.
pub fn open(id: VolumeId, base: &Device, passphrase: &Passphrase) -> Result<Option<Device>, SysError> {
    let open = || luks::open(&base.path(), &name(id), passphrase);
    // A `cryptsetup` that was killed leaves the name, with no table.
    let retry = |error| mapper::dmsetup("remove", &name(id), &[]).or(Err(error)).and_then(|_| open());
    open().or_else(retry)?.then(|| find(id, base, false)).transpose()
}

pub fn add_read_only(id: VolumeId, crypt: &Device) -> Result<Device, SysError> {
    mapper::add_read_only(&read_only_label(id), crypt)?;
    find(id, crypt.stored(), true)
}

/// Makes either device follow the one with the ciphertext, which has the volume's size already.
pub fn adjust(device: &Device, volume: &Volume) -> Result<(), SysError> {
    if device.size()? >= volume.capacity() {
        return Ok(());
    }
    let crypt = find(volume.id, device.stored(), false)?;
    if crypt.size()? < volume.capacity() {
        // `cryptsetup` looks for the device below in /dev/mapper, where Berth's own are not put as a rule.
        if let Some(linear) = device.stored().mapper_name.as_ref().filter(|_| device.stored().below.is_some()) {
            mapper::dmsetup("mknodes", linear, &[])?;
        }
        luks::resize(&name(volume.id))?;
    }
    if device.read_only { mapper::resize_read_only(&read_only_label(volume.id), &crypt) } else { Ok(()) }
}
