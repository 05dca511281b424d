# Both bases must be of one Debian release, since the binary runs on the second one's C library.
ARG RUST_IMAGE=docker.io/library/rust:1.95-slim-trixie
ARG TOOLS_IMAGE=docker.io/library/debian:trixie-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release

FROM ${TOOLS_IMAGE} AS tools
ARG TOOLS="e2fsprogs xfsprogs btrfs-progs lvm2 thin-provisioning-tools cryptsetup-bin kmod rsync ca-certificates"
RUN apt-get update && apt-get install -y --no-install-recommends ${TOOLS}
COPY scripts/make-rootfs.sh /
COPY --from=build /src/target/release/berth /usr/bin/
RUN /make-rootfs.sh /rootfs berth && cp -rL --parents /usr/share/doc/*/copyright /rootfs

# Only the programs and their libraries: the packages would bring Python along.
FROM scratch
COPY --from=tools /rootfs /
ENV PATH=/usr/bin
ENTRYPOINT ["berth"]
CMD ["serve"]
