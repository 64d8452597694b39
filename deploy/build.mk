# Images, release archives and generated copies. The Makefile includes this.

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

stamp := github.com/prometheus/common/version
RELEASE_LDFLAGS = -s -w -X $(stamp).Version=$(VERSION) -X $(stamp).Revision=$(REVISION) \
	-X $(stamp).BuildDate=$(shell date -u -d @$(SOURCE_DATE_EPOCH) +%Y%m%d-%T)
chart := deploy/helm/proxyhealth-exporter

.PHONY: image dist generate

image: ## Build the container image (IMAGE, BUILDER, IMAGE_FLAGS)
	$(or $(BUILDER),$(error make image needs podman, buildah or docker)) build -f deploy/Dockerfile \
		--build-arg VERSION=$(VERSION) --build-arg LDFLAGS='$(RELEASE_LDFLAGS)' \
		$(if $(IMAGE),-t $(IMAGE)) $(IMAGE_FLAGS) .

dist: ## Write release archives and their checksums (DIST_DIR, DIST_ARCHS)
	set -e; archives=; for arch in $(DIST_ARCHS); do \
		name=proxyhealth_exporter-$(VERSION).linux-$$arch; dir="$(DIST_DIR)/$$name"; \
		rm -rf "$$dir"; mkdir -p "$$dir"; \
		CGO_ENABLED=0 GOOS=linux GOARCH=$$arch go build -trimpath -ldflags '$(RELEASE_LDFLAGS)' -o "$$dir/proxyhealth_exporter" .; \
		cp -R $(wildcard README.md LICENSE* CHANGELOG.md) docs alerts grafana deploy "$$dir"; \
		(cd "$$dir" && rm -r grafana/check deploy/build.mk deploy/Dockerfile deploy/legacy-root.sh); \
		tar -C "$(DIST_DIR)" --sort=name --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX \
			--mtime=@$(SOURCE_DATE_EPOCH) -czf "$$dir.tar.gz" "$$name"; \
		rm -r "$$dir"; archives="$$archives $$name.tar.gz"; \
	done; cd "$(DIST_DIR)"; sha256sum $$archives >sha256sums.txt

# Helm reads nothing outside a chart, so the chart holds copies.
generate: ## Refresh the chart's rules and dashboard, and deploy/daemonset from the chart
	cp alerts/proxyhealth.yaml grafana/proxyhealth.json $(chart)/files/
	set -e; for file in rbac.yaml daemonset.yaml; do \
		text=$$($(HELM) template proxyhealth-exporter $(chart) --namespace kube-system --show-only templates/$$file); \
		printf '%s\n' "# Written by \`make generate\` from $(chart). Do not edit." "$$text" | \
			grep -v -e '^# Source:' -e '^$$' >deploy/daemonset/$$file; \
	done
