//! The calls of Berth's own Admin service.

use tonic::{Status, transport::Channel};

use super::{
    Client, call,
    own::{self, admin_client::AdminClient},
};

impl Client {
    fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.0.clone())
    }

    /// The first page each of volumes, snapshots and trash.
    pub fn inventory(&self) -> Result<[Vec<own::Volume>; 3], Status> {
        let (mut admin, all) = (self.admin(), own::ListVolumesRequest::default);
        let pages =
            [call(admin.list_volumes(all()))?, call(admin.list_snapshots(all()))?, call(admin.list_deleted(all()))?];
        Ok(pages.map(|page| page.volumes))
    }

    /// `key` is its id in the trash.
    pub fn undelete(&self, key: &str) -> Result<(), Status> {
        call(self.admin().undelete(own::UndeleteRequest { id: key.into(), new_name: String::new() })).map(drop)
    }

    /// Returns the objects that the volume's record has afterwards.
    pub fn note_claim(&self, id: &str, claim: &str, objects: &str) -> Result<String, Status> {
        let note = own::NoteClaimRequest { volume: id.into(), claim: claim.into(), objects: objects.into() };
        call(self.admin().note_claim(note))?;
        Ok(call(self.admin().get_volume(own::GetVolumeRequest { volume: id.into() }))?.objects)
    }

    pub fn purge(&self, key: &str) -> Result<(), Status> {
        call(self.admin().purge(own::GetVolumeRequest { volume: key.into() })).map(drop)
    }
}
