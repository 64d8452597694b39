# Everything is compiled in two ways only, as shipped and with the race detector, because each further way compiles
# all dependencies again. With -trimpath, a new clone finds the old one's work in the cache.
STATIC := CGO_ENABLED=0 GOFLAGS="$$(go env GOFLAGS) -trimpath"
TAGS   := cluster,soak,vm
TOOLS  := scripts/install-tools
HELM   ?= $(shell $(TOOLS) --path helm)

# Most lab tests wait more than they compute, so more run at once than there are cores.
GO_TEST = go test -count=1 -vet=off -parallel=4 $(TESTFLAGS)
PKGS     ?= ./...
FUZZTIME ?= 30s
RUNS     ?= 2000
BASE     ?= $$(git merge-base HEAD main)
# These tests take ten times as long with the race detector, and start no goroutine or only drive other programs.
NO_RACE := ./internal/lab/e2e ./internal/lab/shiptest ./internal/command ./internal/netfilter ./internal/judge/trace \
	./internal/read/capture
EXPORTERS := LAB_EXPORTER=$(CURDIR)/build/exporter LAB_EXPORTER_RACE=$(CURDIR)/build/exporter-race

.DEFAULT_GOAL := build
.PHONY: build demo test test-quick lint test-simulation test-lab test-race test-vm test-cluster test-long fuzz soak bench picture tools modules help \
	build/exporter build/exporter-race

build: ## Build ./proxyhealth_exporter
	$(STATIC) go build -ldflags '$(RELEASE_LDFLAGS)' -o proxyhealth_exporter .

demo: ## Break IPv6 under a real kube-proxy, and see who notices (DEMOFLAGS=--keep-running)
	@$(TOOLS) demo
	@echo 'Building the exporter and the demo'
	@$(STATIC) go build -o build/ . ./internal/lab/demo
	@LAB_EXPORTER=$(CURDIR)/build/proxyhealth_exporter build/demo $(DEMOFLAGS)

# The tests with the race detector mostly wait, so the others run beside them.
test: lint ## Run the linters, the simulation, and every test but those with kubelets or a virtual machine
	@$(TOOLS) demo test
	$(MAKE) --jobs=2 --output-sync=target --no-print-directory test-lab test-race test-simulation

test-quick: modules build/exporter ## Lint the packages that differ from main (BASE), and run each test that needs no control plane
	@$(TOOLS) demo lint test
	@changed=$$({ git diff --name-only --diff-filter=d $(BASE); git ls-files --others --exclude-standard; } | \
		grep '\.go$$' | grep -v '^grafana/' | xargs -r dirname | sort -u | sed 's|^|./|'); \
	[ -z "$$changed" ] || $(STATIC) "$$($(TOOLS) --path golangci-lint)" run $$changed
	LAB_QUICK=1 LAB_EXPORTER=$(CURDIR)/build/exporter $(STATIC) $(GO_TEST) -p=4 $(PKGS)

lint: ## Run gofmt, go vet and golangci-lint
	@$(TOOLS) lint
	@files=$$(gofmt -l .) && [ -z "$$files" ] || { echo "gofmt would change: $$files"; exit 1; }
	$(STATIC) go vet -tags $(TAGS) ./...
	$(STATIC) "$$($(TOOLS) --path golangci-lint)" run ./...

test-simulation: ## Test the verdict on RUNS simulated nodes, which takes 10 s for each 2,000 hours
	$(STATIC) $(GO_TEST) -v -run '^TestSimulation$$' ./internal/judge/verdict -args -runs=$(RUNS)

test-lab: PKGS = $(NO_RACE)
test-lab: modules build/exporter build/exporter-race ## Test the binary, built with the race detector, beside kube-proxy; and what ships (PKGS, TESTFLAGS)
	@$(TOOLS) demo test
	$(EXPORTERS) $(STATIC) $(GO_TEST) -timeout=20m $(PKGS)

test-race: PKGS = $$(go list ./... | grep -vxF "$$(go list $(NO_RACE))")
test-race: modules build/exporter build/exporter-race ## Run the other packages' tests with the race detector (PKGS, TESTFLAGS)
	@$(TOOLS) demo test
	$(EXPORTERS) GORACE=atexit_sleep_ms=0 $(GO_TEST) -race -trimpath -timeout=20m $(PKGS)

test-vm: build/exporter ## Test IPVS mode, and the other backends, on Debian's kernel under qemu
	@$(TOOLS) demo vm
	LAB_EXPORTER=$(CURDIR)/build/exporter $(STATIC) $(GO_TEST) -tags vm -timeout=20m -v -run '^TestVM' ./internal/lab/e2e

test-cluster: modules ## Install, upgrade, break and repair on two nodes with real kubelets (needs root)
	@$(TOOLS) cluster demo test
	$(STATIC) $(GO_TEST) -tags cluster -timeout=15m -v -run '^TestCluster' ./internal/lab/kubelets ./internal/lab/shiptest

test-long: modules build/exporter ## Run the lab tests with the seeded ones at full length (PKGS, TESTFLAGS)
	@$(TOOLS) demo test
	LAB_LONG=1 LAB_EXPORTER=$(CURDIR)/build/exporter $(STATIC) $(GO_TEST) -timeout=4h $(PKGS)

fuzz: modules ## Run each fuzz target for FUZZTIME (PKGS)
	scripts/fuzz $(FUZZTIME) $(PKGS)

soak: build/exporter ## Watch the exporter's resources through long churn, and beside a million flows (TESTFLAGS)
	@$(TOOLS) demo test vm
	LAB_EXPORTER=$(CURDIR)/build/exporter $(STATIC) $(GO_TEST) -tags $(TAGS) -timeout=2h -v -run '^TestSoak' ./internal/lab/e2e

bench: build/exporter ## Measure the exporter beside kube-proxy (BENCHFLAGS)
	@$(TOOLS) demo test
	$(STATIC) go build -o build/ ./internal/lab/bench
	LAB_EXPORTER=$(CURDIR)/build/exporter build/bench $(BENCHFLAGS)

picture: build/exporter ## Take the README's picture of /status again, and print its output of check (needs chromium)
	@$(TOOLS) demo
	$(STATIC) go build -o build/ ./internal/lab/picture
	LAB_EXPORTER=$(CURDIR)/build/exporter build/picture $(CURDIR)/build
	cp build/stale.png docs/status.png

tools: ## Install every tool that the tests need
	$(TOOLS) cluster demo lint test vm

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-13s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# Tests that build Go code do so in the lab, which has no network.
modules:
	go mod download

build/exporter:
	$(STATIC) go build -o $@ .

build/exporter-race:
	go build -race -trimpath -o $@ .

include deploy/build.mk
