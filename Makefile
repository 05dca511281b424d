# Loop devices and mounts take root. Builds run as you, and only what needs root goes through sudo.
AS_ROOT := $(CURDIR)/scripts/as-root.sh
CARGO_AS_ROOT := --config 'target."cfg(unix)".runner = ["$(AS_ROOT)"]'
TARGET := $(or $(CARGO_TARGET_DIR),target)
DIST := $(abspath $(TARGET))/dist
PREFIX ?= /usr/local
INSTALL_PACKAGES := $(AS_ROOT) scripts/install-packages.sh
PYTHON_PACKAGES := $(foreach name,cryptography zstandard,/usr/lib/python3/dist-packages/$(name):python3-$(name))
# Builds a test or benchmark, and prints its path.
BUILT = cargo $(1) --locked --no-run --message-format json-render-diagnostics | jq -er 'select(.target.name == "$(2)").executable'

export PATH := $(PATH):$(abspath $(TARGET))/helm/bin:$(abspath $(TARGET))/api-server/bin:$(abspath $(TARGET))/s3-server/bin

.PHONY: run install test soak test-guest released test-released sanity e2e e2e-chores e2e-distributions e2e-failover e2e-backups e2e-standbys e2e-upgrade e2e-lvm conformance e2e-nomad bench dist dist-plugin test-dist lint lint-source lint-go lint-macos manifests tools test-tools lvm-tools guest-tools api-server s3-server

run: install
	$(AS_ROOT) $(PREFIX)/bin/berth serve

install: tools
	cargo build --locked --release
	$(AS_ROOT) install -D $(TARGET)/release/berth $(PREFIX)/bin/berth

test: test-tools api-server s3-server sanity
	scripts/install-helm.sh $(abspath $(TARGET))/helm
	tests/chart/run.sh
	cargo $(CARGO_AS_ROOT) test --locked

# SEED=N repeats a run.
soak: export BERTH_SOAK := 1
soak: export BERTH_SEED := $(or $(SEED),$(shell date +%s))
soak: test-tools api-server
	cargo $(CARGO_AS_ROOT) test --locked --bin berth --test driver --test cluster -- --nocapture fuzz:: faults:: groups:: changes:: random_changes standbys:: ownership:: asks_by_pages
	$(MAKE) test-guest

test-guest: guest-tools
	cargo build --locked --tests
	tests/guest/run.sh $(TARGET)/debug/berth "$$(go -C sanity tool -n csi-sanity)" \
	  "$$($(call BUILT,test --test driver,driver))" "$$($(call BUILT,test --test guest,guest))"

# The first release is built from the history, which must be there, and without the flags in .cargo.
released:
	mkdir -p $(TARGET)/released
	git archive b4005df | tar -x -C $(TARGET)/released
	RUSTFLAGS= cargo build --locked $(RELEASED_FLAGS) --manifest-path $(TARGET)/released/Cargo.toml --target-dir $(TARGET)/released/target

bench: RELEASED_FLAGS := --release
bench: export BERTH_RELEASED := $(abspath $(TARGET))/released/target/release/berth
test-released: export BERTH_RELEASED := $(abspath $(TARGET))/released/target/debug/berth
test-released: test-tools api-server released
	cargo $(CARGO_AS_ROOT) test --locked --test released

sanity: test-tools
	cargo build --locked --tests
	$(AS_ROOT) sanity/run.sh $(TARGET)/debug/berth "$$(go -C sanity tool -n csi-sanity)"

e2e: lvm-tools
	cargo build --locked --tests
	$(AS_ROOT) tests/e2e/kubernetes.sh $(TARGET)/debug/berth
ifndef KUBECONFIG
	$(MAKE) e2e-chores
endif

e2e-chores: lvm-tools
	cargo build --locked --tests
	$(AS_ROOT) tests/e2e/chores.sh $(TARGET)/debug/berth

# With the oldest Kubernetes that the chart takes.
e2e-distributions: lvm-tools
	cargo build --locked --tests
	test -d $(TARGET)/oldest-kubernetes || micromamba create -q -y -p $(abspath $(TARGET))/oldest-kubernetes -c conda-forge kubernetes-server=1.31
	PATH="$(abspath $(TARGET))/oldest-kubernetes/bin:$$PATH" $(AS_ROOT) tests/e2e/distributions.sh $(TARGET)/debug/berth

e2e-failover: lvm-tools
	cargo build --locked --tests
	$(AS_ROOT) tests/e2e/failover.sh $(TARGET)/debug/berth

e2e-backups: lvm-tools s3-server
	cargo build --locked --tests
	$(AS_ROOT) tests/e2e/backups.sh $(TARGET)/debug/berth

# With the release build, since it prints times.
e2e-standbys: lvm-tools
	cargo build --locked --release
	$(AS_ROOT) tests/e2e/standbys.sh $(TARGET)/release/berth

e2e-upgrade: lvm-tools released
	cargo build --locked --tests
	$(AS_ROOT) tests/e2e/upgrade.sh $(TARGET)/debug/berth $(TARGET)/released

e2e-lvm: guest-tools
	cargo build --locked --tests
	$(AS_ROOT) tests/e2e/lvm.sh $(TARGET)/debug/berth

# FOCUS=REGEX runs only those specs, and PARTS="parallel immediate serial moves lvm" only those parts.
conformance: guest-tools
	cargo build --locked --tests
	CGO_ENABLED=0 go -C tests/conformance test -c -vet=off -o $(abspath $(TARGET))/conformance/storage.test
	CGO_ENABLED=0 go -C tests/conformance build -o $(abspath $(TARGET))/conformance/ ./agnhost tool
	$(AS_ROOT) tests/conformance/run.sh $(TARGET)/debug/berth $(TARGET)/conformance

e2e-nomad: test-tools s3-server
	cargo build --locked --tests
	$(AS_ROOT) tests/e2e/nomad.sh $(TARGET)/debug/berth

# With DISK=/dev/NAME, a blank disk that it may overwrite, the lvm figures are real and not emulated.
bench: guest-tools api-server s3-server released
	$(INSTALL_PACKAGES) socat:socat
	cargo $(CARGO_AS_ROOT) bench --locked --bench compare --bench scale --bench copies --bench changes --bench backups --bench database --bench standby --bench admission --bench first_release
ifdef DISK
	DISK=$(DISK) cargo $(CARGO_AS_ROOT) bench --locked --bench lvm --bench mapping --bench encryption --bench topolvm
	BERTH_TEST_POOL=lvm cargo $(CARGO_AS_ROOT) bench --locked --bench first_release
else
	DISKS="4G 24G" TIMEOUT=7200 tests/guest/boot.sh "set -e; busybox ip link set lo up; export PATH='$$PATH'; \
	  DISK=/dev/disk0 TMPDIR=/run $$($(call BUILT,bench --bench lvm,lvm)); \
	  mkfs.ext4 -q /dev/disk1; mount --mkdir /dev/disk1 /run/scratch; export TMPDIR=/run/scratch; \
	  $$($(call BUILT,bench --bench mapping,mapping)); $$($(call BUILT,bench --bench encryption,encryption)); \
	  $$($(call BUILT,bench --bench topolvm,topolvm)); \
	  BERTH_RELEASED=$(BERTH_RELEASED) BERTH_TEST_POOL=lvm $$($(call BUILT,bench --bench first_release,first_release))"
endif

dist: dist-plugin
	cargo package --locked --no-verify
	cp $(TARGET)/package/berth-csi-*.crate $(DIST)
	scripts/install-helm.sh $(abspath $(TARGET))/helm
	helm package deploy/chart --destination $(DIST)
	$(AS_ROOT) scripts/dist-image.sh $(DIST) $(TARGET)/release/berth

# Also on macOS. DIST_URL is where the archives will be published.
dist-plugin:
	cargo build --locked --release
	scripts/dist-plugin.sh $(DIST) $(TARGET)/release/berth "$(or $(DIST_URL),file://$(DIST))"

test-dist: test-tools dist lint-macos
	tests/dist/run.sh $(DIST)

# Checks the client on Linux. Linking it takes Apple's SDK.
lint-macos:
	rustup target add aarch64-apple-darwin
	scripts/install-from-conda.sh $(abspath $(TARGET))/zig zig:zig
	PATH="$$PATH:$(abspath $(TARGET))/zig/bin" CRATE_CC_NO_DEFAULTS=1 CC_aarch64_apple_darwin="zig cc -target aarch64-macos" \
	  cargo clippy --locked --target aarch64-apple-darwin -- -D warnings

lint: lint-source lint-go

lint-go:
	go -C sanity/spec vet .
	CGO_ENABLED=0 go -C tests/conformance vet ./...
	test -z "$$(gofmt -l sanity tests/conformance)"

lint-source:
	$(INSTALL_PACKAGES) cc:build-essential shellcheck:shellcheck /usr/bin/mypy:mypy /usr/bin/pyflakes3:pyflakes3 $(PYTHON_PACKAGES)
	cargo fmt --check
	cargo clippy --locked --bins --tests -- -D warnings
	cargo clippy --locked --test '*' --bench '*' -- -D warnings
	tests/client-crates.sh
	shellcheck -x .ci/run tests/e2e/lab/node-bin/* $$(git ls-files '*.sh')
	/usr/bin/pyflakes3 scripts/*.py
	/usr/bin/mypy --strict --cache-dir $(TARGET)/mypy scripts/*.py
	cc -fsyntax-only -Wall -Wextra -Werror tests/faults/*.c
	scripts/install-helm.sh $(abspath $(TARGET))/helm
	for source in generate certManager existing; do \
	  helm lint --strict --quiet --kube-version 1.34.0 --set tls.source=$$source \
	    --set snapshots.enabled=true,snapshots.groups=true,snapshots.metadata.enabled=true --set failover.requireAcknowledgement=true,encryption.enabled=true \
	    --set-json 'stores=[{"name": "a", "url": "s3://b/c", "secret": "d"}, {"name": "e", "dir": "/f", "encrypted": false}]' \
	    --set metrics.monitor=true,metrics.alerts=true,metrics.dashboard=true deploy/chart || exit; done
	render() { helm template --kube-version 1.34.0 --set snapshots.enabled=true,snapshots.metadata.enabled=true deploy/chart; }; \
	  first=$$(render) && test "$$first" = "$$(render)"
	scripts/render-manifests.sh | diff deploy/kubernetes/berth.yaml -

manifests:
	scripts/render-manifests.sh >deploy/kubernetes/berth.yaml

tools:
	$(INSTALL_PACKAGES) cc:build-essential mkfs.ext4:e2fsprogs mkfs.xfs:xfsprogs mkfs.btrfs:btrfs-progs

test-tools: tools
	$(INSTALL_PACKAGES) losetup:mount findmnt:util-linux fio:fio jq:jq script:bsdutils openssl:openssl prometheus:prometheus \
	  rclone:rclone rsync:rsync pg_ctlcluster:postgresql $(PYTHON_PACKAGES)

api-server:
	scripts/install-from-conda.sh $(abspath $(TARGET))/api-server kube-controller-manager:kubernetes-server=1.34 kube-apiserver:kubernetes-server=1.34 etcd:etcd

s3-server:
	scripts/install-from-conda.sh $(abspath $(TARGET))/s3-server minio:minio-server restic:restic

lvm-tools: test-tools
	$(INSTALL_PACKAGES) lvm:lvm2 thin_check:thin-provisioning-tools modprobe:kmod cryptsetup:cryptsetup-bin zstd:zstd

guest-tools: lvm-tools
	$(INSTALL_PACKAGES) qemu-system-x86_64:qemu-system-x86 /usr/share/doc/busybox-static:busybox-static \
	  xz:xz-utils sfdisk:fdisk udevadm:udev pgrep:procps
