# Images, release archives, generated copies, and checks of other platforms. The Makefile includes this.

VERSION  ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
REVISION ?= $(shell git rev-parse HEAD 2>/dev/null || echo unknown)
# The commit's time, so that one commit always gives the same archives.
SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || date +%s)

IMAGE       ?= localhost/proxyhealth-exporter:dev
# docker, podman or buildah.
BUILDER     ?= $(shell for b in podman buildah docker; do command -v $$b && break; done)
IMAGE_FLAGS ?=
DIST_DIR    ?= dist
DIST_ARCHS  ?= amd64 arm64
HELM        ?= helm
# The kubectl plugin's systems, and where its krew manifest says that the archives are.
DIST_OSES   ?= linux darwin windows
DIST_URL    ?= https://releases.example/proxyhealth/$(VERSION)

stamp := github.com/prometheus/common/version
RELEASE_LDFLAGS = -s -w -X $(stamp).Version=$(VERSION) -X $(stamp).Revision=$(REVISION) \
	-X $(stamp).BuildDate=$(shell date -u -d @$(SOURCE_DATE_EPOCH) +%Y%m%d-%T)
chart := deploy/helm/proxyhealth-exporter

.PHONY: image dist generate lint-workflow test-arm64

image: ## Build the container image (IMAGE, BUILDER, IMAGE_FLAGS)
	$(or $(BUILDER),$(error make image needs podman, buildah or docker)) build -f deploy/Dockerfile \
		--build-arg VERSION=$(VERSION) --build-arg LDFLAGS='$(RELEASE_LDFLAGS)' \
		$(if $(IMAGE),-t $(IMAGE)) $(IMAGE_FLAGS) .

exporter_dists = $(DIST_ARCHS:%=proxyhealth_exporter-$(VERSION).linux-%)
plugin_platforms = $(filter-out windows-arm64,$(foreach os,$(DIST_OSES),$(DIST_ARCHS:%=$(os)-%)))
plugin_dists = $(plugin_platforms:%=kubectl-proxyhealth-$(VERSION).%)

# In this recipe, build NAME PACKAGE compiles into a new $dir for the platform that ends NAME,
# and pack NAME turns $dir into an archive.
dist: ## Write release archives, a krew manifest and checksums (DIST_DIR, DIST_ARCHS, DIST_OSES, DIST_URL)
	set -e; \
	build() { \
		dir="$(DIST_DIR)/$$1" platform=$${1##*.}; rm -rf "$$dir"; mkdir -p "$$dir"; \
		CGO_ENABLED=0 GOOS=$${platform%-*} GOARCH=$${platform#*-} \
			go build -trimpath -ldflags '$(RELEASE_LDFLAGS)' -o "$$dir/" $$2; \
	}; \
	pack() { \
		tar -C "$(DIST_DIR)" --sort=name --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX \
			--mtime=@$(SOURCE_DATE_EPOCH) -czf "$$dir.tar.gz" "$$1"; \
		rm -r "$$dir"; \
	}; \
	for name in $(exporter_dists); do \
		build $$name .; \
		cp -R $(wildcard README.md LICENSE* CHANGELOG.md) docs alerts grafana deploy "$$dir"; \
		(cd "$$dir" && rm -r docs/docs.go grafana/generate deploy/build.mk deploy/Dockerfile deploy/legacy-root.sh deploy/krew); \
		pack $$name; \
	done; \
	for name in $(plugin_dists); do \
		build $$name ./cmd/kubectl-proxyhealth; \
		cp $(wildcard LICENSE*) docs/kubectl.md "$$dir"; \
		pack $$name; \
	done
	deploy/krew/manifest.sh $(VERSION) '$(DIST_URL)' $(plugin_dists:%="$(DIST_DIR)/%.tar.gz") >"$(DIST_DIR)/proxyhealth.yaml"
	cd "$(DIST_DIR)" && sha256sum $(addsuffix .tar.gz,$(exporter_dists) $(plugin_dists)) proxyhealth.yaml >sha256sums.txt

# Helm reads nothing outside a chart, so the chart holds copies.
generate: ## Refresh the dashboard, the chart's copies of it and the rules, and deploy/daemonset
	set -e; json=$$(CGO_ENABLED=0 go run -C grafana/generate -trimpath .); printf '%s\n' "$$json" >grafana/proxyhealth.json
	cp alerts/proxyhealth.yaml grafana/proxyhealth.json $(chart)/files/
	set -e; for file in rbac.yaml daemonset.yaml; do \
		text=$$($(HELM) template proxyhealth-exporter $(chart) --namespace kube-system --show-only templates/$$file); \
		printf '%s\n' "# Written by \`make generate\` from $(chart). Do not edit." "$$text" | \
			grep -v -e '^# Source:' -e '^$$' >deploy/daemonset/$$file; \
	done

lint: lint-workflow
lint-workflow:
	@$(TOOLS) lint
	"$$($(TOOLS) --path actionlint)" .github/workflows/*.yaml

# This compiles every dependency once more, so `make test` leaves it out. qemu-user has
# neither netfilter's netlink nor the lab's namespaces, so packages that use the lab only build.
test-arm64: modules ## Build for arm64, and run the unit tests under qemu-user (TESTFLAGS)
	@$(TOOLS) arm64
	GOARCH=arm64 $(STATIC) go build ./...
	GOARCH=arm64 $(STATIC) $(GO_TEST) -exec qemu-aarch64 -timeout=20m $$( \
		go list -f '{{.ImportPath}} {{.TestImports}} {{.XTestImports}}' ./... | awk '!/\/internal\/lab[] ]/ { print $$1 }')
