//! Where the catalogue's answers come from: a node's own pools, or what the cluster's nodes report.

use super::{
    Calls, Local, Routed, backups,
    catalogue::Catalogue,
    page::{Listed, Page},
    reply,
    status::Refusal,
};
use crate::{
    cluster::{Directory, VolumeReport},
    proto::berth::{self, admin_client::AdminClient},
    volume::{BackupId, IdType, Location, VolumeId, VolumeName},
};

impl Catalogue for Local {
    fn calls(&self) -> &Calls {
        &self.calls
    }

    async fn page(&self, page: Page, node: Option<Location>) -> Result<Listed, Refusal> {
        if node.is_some_and(|node| node != self.node.location) {
            return Ok(Listed::default());
        }
        let summaries = self.node.inspect("lists", None, move |node| Ok(node.list(&page.0))).await?;
        Ok(page.cut(summaries.into_iter().map(|(id, summary)| (id, summary.map(reply::summary)))))
    }

    async fn resolve(&self, id_type: IdType, name: VolumeName) -> Result<VolumeId, Refusal> {
        Ok(self.node.inspect(&format!("the name {name}"), None, move |node| node.pools.resolve(id_type, &name)).await?)
    }

    async fn detail(&self, id: VolumeId) -> Result<berth::VolumeDetail, Refusal> {
        Ok(reply::detail(self.node.inspect("the state", Some(id), move |node| node.detail(id)).await?))
    }

    async fn backup(&self, id: &BackupId) -> Result<berth::Volume, Refusal> {
        backups::found(self.node.backup(id).await?)
    }
}

fn with_standby(directory: &Directory, report: VolumeReport) -> berth::Volume {
    berth::Volume { standby: directory.newest_standby(&report).map(Into::into), ..report.into() }
}

impl Catalogue for Routed {
    fn calls(&self) -> &Calls {
        &self.calls
    }

    async fn page(&self, page: Page, node: Option<Location>) -> Result<Listed, Refusal> {
        let directory = self.cluster.directory();
        let reports = directory.list(&page.0, node.as_ref());
        Ok(page.cut(reports.into_iter().map(|it| (it.id, Some(with_standby(&directory, it))))))
    }

    async fn resolve(&self, id_type: IdType, name: VolumeName) -> Result<VolumeId, Refusal> {
        Ok(self.cluster.resolve(id_type, &name)?)
    }

    async fn detail(&self, id: VolumeId) -> Result<berth::VolumeDetail, Refusal> {
        self.kubernetes.iter().try_for_each(|kubernetes| kubernetes.ownership.expect_findable(id))?;
        let link = self.cluster.route(id)?;
        let (mut admin, request) = (AdminClient::new(link.channel()), berth::GetVolumeRequest { volume: id.into() });
        let mut detail = match id.id_type() {
            IdType::Snapshot | IdType::Group => link.ask(admin.get_snapshot(request)).await?,
            _ => link.ask(admin.get_volume(request)).await?,
        };
        if let Some(mut report) = detail.volume.take().and_then(|volume| VolumeReport::read(&link.node, volume)) {
            let directory = self.cluster.directory();
            directory.clashes(id).for_each(|clash| report.problems.add(clash));
            let volume = detail.volume.insert(with_standby(&directory, report));
            // A move's last round goes into the standby.
            let is_offered = volume.custody.as_ref().is_some_and(|custody| custody.version.is_some());
            let standbys = directory.standbys(id).iter().filter(|_| is_offered);
            if let Some(arriving) = directory.copies(id).iter().skip(1).chain(standbys).find(|copy| !copy.is_whole()) {
                (volume.destination, volume.copying) =
                    (arriving.holder.to_string(), arriving.progress().map(Into::into));
            }
        }
        Ok(detail)
    }

    async fn backup(&self, id: &BackupId) -> Result<berth::Volume, Refusal> {
        self.describe_backup(id).await
    }
}
