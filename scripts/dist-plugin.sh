#!/bin/bash
# Adds this system's archive of the kubectl plugin to DIR, and writes krew's manifest for all the archives there.
# URL is where they will be published. Usage: dist-plugin.sh DIR BERTH URL
set -euo pipefail
dist=$1 berth=$2 url=${3%/}
version=$("$berth" --version | cut -d' ' -f2)
platform=$(uname -sm | tr 'A-Z ' a-z- | sed 's/x86_64/amd64/; s/aarch64/arm64/')
content=$(mktemp -d)
trap 'rm -r "$content"' EXIT
cp "$berth" "$content/kubectl-berth"
mkdir -p "$dist"
tar -C "$content" -czf "$dist/kubectl-berth-$version-$platform.tar.gz" kubectl-berth

cd "$dist"
cat >berth.yaml <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: berth
spec:
  version: v$version
  shortDescription: Manage the volumes of the Berth CSI driver
  description: Lists, undeletes and imports claims, shows what fills a node, and empties nodes and disks.
  platforms:
END
for archive in "kubectl-berth-$version"-*.tar.gz; do
  IFS=-. read -r os arch _ <<<"${archive#"kubectl-berth-$version-"}"
  cat >>berth.yaml <<END
  - selector:
      matchLabels: {os: $os, arch: $arch}
    uri: $url/$archive
    sha256: "$(openssl dgst -sha256 -r "$archive" | cut -d' ' -f1)"
    bin: kubectl-berth
END
done
