//! Opens an encrypted volume. On the way it formats one that is new, and changes the passphrase of one that is not.

use std::path::Path;

use crate::{
    linux::{Device, SysError, crypt, durable, luks, mapper},
    node::{NodeError, lifecycle::make_filesystem, pools::LockedVolume},
    volume::{Passphrase, PassphraseError, Secrets, Volume},
};

impl LockedVolume<'_> {
    /// Does nothing to a plain volume. After an error the volume may be attached and unused.
    pub fn unlock(&mut self, secrets: &Secrets) -> Result<(), NodeError> {
        if !self.is_encrypted() {
            return Ok(());
        }
        let passphrase = secrets.passphrase()?;
        self.pool.expect_crypt_for(self)?;
        self.pool.intact_allocation(self)?;
        let device = self.topmost_device(false)?;
        self.pool.devices().adjust(device.stored(), self)?;
        if self.needs.awaits_format {
            return self.format(&device, passphrase);
        }
        let (header, _turn) = (device.stored().path(), luks::Turn::take(&self.pool.spec.name));
        let opens = || match device.ciphertext {
            Some(_) => luks::accepts(&header, passphrase),
            None => crypt::open(self.id, &device, passphrase).map(|opened| opened.is_some()),
        };
        // The old key slot goes only once the new one is durable and has been tried, so no crash leaves neither.
        let opens_anew = |previous| Ok(luks::add_passphrase(&header, previous, passphrase)? && opens()?);
        let is_open = opens().and_then(|is_open| Ok(is_open || secrets.previous().map_or(Ok(false), opens_anew)?));
        if !is_open.map_err(|error| blame_header(&header, error))? {
            return Err(PassphraseError::Wrong.into());
        } else if let Some(previous) = secrets.previous()
            && durable::sync(&header).and_then(|()| luks::remove_passphrase(&header, previous))?
        {
            tracing::info!("changed the passphrase");
        }
        Ok(())
    }

    /// Nobody is given the device before the record says that this is done, so it can be repeated.
    fn format(&mut self, device: &Device, passphrase: &Passphrase) -> Result<(), NodeError> {
        device.ciphertext.as_ref().map_or(Ok(()), |_| mapper::remove(device))?;
        let turn = luks::Turn::take(&self.pool.spec.name);
        luks::format(&device.stored().path(), passphrase)?;
        let opened = crypt::open(self.id, device.stored(), passphrase)?.ok_or(PassphraseError::Wrong)?;
        drop(turn);
        let mut formatted = Volume { filesystem_size: self.size, ..Volume::clone(self) };
        make_filesystem(&self.node().pools.host, &mut formatted, &opened.path())?;
        durable::sync(&opened.path())?;
        formatted.needs.awaits_format = false;
        tracing::info!("formatted");
        self.change(|volume| *volume = formatted)
    }

    pub(super) fn decrypted_device(&mut self, read_only: bool) -> Result<Device, NodeError> {
        let mut devices = self.pool.attached(self.id)?;
        devices.retain(|device| device.ciphertext.is_some() && !self.needs.awaits_format);
        let find = |read_only| devices.iter().find(|device| device.read_only == read_only);
        match (find(read_only), find(false)) {
            (Some(device), _) => self.withdraw_offer().map(|()| device.clone()),
            (None, Some(writable)) => Ok(crypt::add_read_only(self.id, writable)?),
            (None, None) => Err(PassphraseError::Missing.into()),
        }
    }
}

fn blame_header(header: &Path, error: SysError) -> NodeError {
    match luks::lacks_header(header) {
        true => {
            NodeError::Damaged("both copies of its LUKS header are unusable; restore a snapshot or a backup".into())
        }
        false => error.into(),
    }
}
