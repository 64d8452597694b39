# Everything is compiled in two ways only, as shipped and with the race
# detector, because each further way compiles all dependencies again.
STATIC := CGO_ENABLED=0 GOFLAGS="$$(go env GOFLAGS) -trimpath"
TAGS   := cluster,soak,vm
TOOLS  := scripts/install-tools
HELM   ?= $(shell $(TOOLS) --path helm)

# Most lab tests wait more than they compute, so more run at once than there are cores.
GO_TEST = go test -count=1 -vet=off -parallel=4 $(TESTFLAGS)
PKGS     ?= ./...
FUZZTIME ?= 30s
RUNS     ?= 2000
# These start no goroutine, and their tests take ten times as long with the race detector.
EVALUATOR := ./internal/netfilter ./internal/judge/trace

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: build demo test lint test-simulation test-evaluator test-whatif test-race test-vm test-cluster test-long fuzz soak bench tools modules help \
	build/exporter build/exporter-race

build: ## Build ./proxyhealth_exporter
	$(STATIC) go build -ldflags '$(RELEASE_LDFLAGS)' -o proxyhealth_exporter .

demo: ## Break IPv6 under a real kube-proxy, and see who notices (DEMOFLAGS=--keep-running)
	@$(TOOLS) demo
	@echo 'Building the exporter and the demo'
	@$(STATIC) go build -o build/ . ./internal/lab/demo
	@LAB_EXPORTER=$(CURDIR)/build/proxyhealth_exporter build/demo $(DEMOFLAGS)

test: lint test-simulation test-evaluator test-whatif test-race ## Run the linters, the simulation, the tests that mostly compute, then the other unit and lab tests with the race detector

lint: ## Run gofmt, go vet and golangci-lint
	@$(TOOLS) lint
	@files=$$(gofmt -l .) && [ -z "$$files" ] || { echo "gofmt would change: $$files"; exit 1; }
	$(STATIC) go vet -tags $(TAGS) ./...
	$(STATIC) "$$($(TOOLS) --path golangci-lint)" run ./...

test-simulation: ## Test the verdict on RUNS simulated nodes, which takes 10 s for each 2,000 hours
	$(STATIC) $(GO_TEST) -v -run '^TestSimulation$$' ./internal/judge/verdict -args -runs=$(RUNS)

test-evaluator: modules ## Test the evaluator against the kernel, and its users in the verdict (TESTFLAGS)
	@$(TOOLS) demo test
	$(STATIC) $(GO_TEST) $(EVALUATOR)

# These run commands by the hundred, each on one goroutine. TestDiffOverTime runs the same ones with the race detector.
WHATIF := ^Test(Migrations|RandomMigrations|Diff|RemediesForFirewalls)$$
test-whatif: modules build/exporter ## Hold preflight, diff and the remedies for firewalls to real connections
	@$(TOOLS) demo test
	LAB_EXPORTER=$(CURDIR)/build/exporter $(STATIC) $(GO_TEST) -timeout=30m -run '$(WHATIF)' ./internal/lab/e2e

test-race: PKGS = $$(go list ./... | grep -vxF "$$(go list $(EVALUATOR))")
test-race: modules build/exporter-race ## Run the other unit and lab tests (PKGS, TESTFLAGS)
	@$(TOOLS) demo test
	LAB_EXPORTER=$(CURDIR)/build/exporter-race $(GO_TEST) -race -timeout=20m -skip '$(WHATIF)' $(PKGS)

test-vm: build/exporter ## Test IPVS mode, and the other backends, on Debian's kernel under qemu
	@$(TOOLS) demo vm
	LAB_EXPORTER=$(CURDIR)/build/exporter $(STATIC) $(GO_TEST) -tags vm -parallel=2 -timeout=20m -v -run '^TestVM' ./internal/lab/e2e

test-cluster: modules ## Install, upgrade, break and repair on two nodes with real kubelets (needs root and cgroup v1)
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
	go build -race -o $@ .

include deploy/build.mk
