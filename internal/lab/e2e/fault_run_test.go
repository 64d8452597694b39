package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// forEachFault takes nodes through the faults. Once real connections show a
// fault and the exporter has reported it, visit is called, and then the node is
// repaired. Several nodes run at once. A quick run has each fault in one
// family, and those that need kube-proxy's flags on one backend.
func forEachFault(t *testing.T, faults []fault, visit func(*testing.T, *node, inet.Family, fault)) {
	type place struct {
		backend lab.Backend
		flags   string
		family  inet.Family
	}
	places := map[place][]fault{}
	for turn, fault := range faults {
		backends, families := lab.Backends(), []inet.Family{inet.IPv4, inet.IPv6}
		if fault.iptablesOnly {
			backends = []lab.Backend{lab.IPTablesNFT, lab.IPTablesLegacy}
		}
		families = slices.DeleteFunc(families, func(f inet.Family) bool { return fault.family == f.Other().String() })
		for i, b := range backends {
			for j, f := range families {
				if lab.Long() || (turn+i)%len(families) == j && (fault.flags == "" || turn%len(backends) == i) {
					p := place{b, fault.flags, f}
					places[p] = append(places[p], fault)
				}
			}
		}
	}

	c := lab.New(t)
	c.Apply(t, serviceShapes()...)
	// Every node costs a kube-proxy and an exporter.
	running := make(chan struct{}, 8)
	runs := map[string]func(*testing.T){}
	for p, faults := range places {
		name := fmt.Sprintf("%s-%v", p.backend, p.family)
		if p.flags != "" {
			name += "-" + regexp.MustCompile(`\W+`).ReplaceAllString(strings.Fields(p.flags)[0], "")
		}
		runs[name] = func(t *testing.T) {
			running <- struct{}{}
			t.Cleanup(func() { <-running })
			proxy := lab.ProxyOptions{Backend: p.backend, Flags: strings.Fields(p.flags)}
			n := startTraffic(t, c.AddWiredNode(t, strings.ToLower(name)), proxy,
				lab.ExporterOptions{StaleAfter: shortStaleAfter})
			calls := newTraffic(t, n, p.family)
			for _, fault := range faults {
				t.Run(fault.name, func(t *testing.T) { fault.run(t, calls, visit) })
			}
		}
	}
	together(t, runs)
}

func (fault fault) run(t *testing.T, calls *traffic, visit func(*testing.T, *node, inet.Family, fault)) {
	n, f := calls.node, calls.family
	fault.checkSymptoms(t, calls, false)
	restore, drift := n.checkpoint(t, f), group{n}.drift(t, f)[n.Name]
	if fault.reason != "" && fault.reason != "health_check" { // Drift is counted for frontends, and that port is none.
		drift++
	}
	t.Cleanup(func() {
		restore()
		n.exporter.Eventually(t, func() error { return allClear(t)(n) })
		awaitSum(t, n.exporter, int(drift), "proxyhealth_drift_events_total", "ip_family", f.String())
		must(t, n.exporter.Metrics(t).Want(0, "proxyhealth_drift_events_total", "ip_family", f.Other().String()))
	})
	fault.damage(t, n, f)
	fault.checkSymptoms(t, calls, true)
	group{n}.await(t, func(n *node) error { return fault.isReported(t, n, f) })
	visit(t, n, f, fault)
}

func (fault fault) checkSymptoms(t *testing.T, calls *traffic, want bool) {
	t.Helper()
	for _, s := range fault.symptoms {
		f := calls.flows[slices.IndexFunc(calls.flows, func(f flow) bool {
			return f.origin == s.origin && f.service == s.service && f.kind == s.kind
		})]
		result := strings.NewReplacer(
			"{stranger}", endpoint(calls.family, 99).String(), "{gateway}", lab.PodGateway(calls.family).String(),
		).Replace(s.result)
		least := 1
		if result == uneven {
			least = shareLook
		}
		shows := func(o outcome) bool { return o.has(result) || result == failed && !o.has(string(lab.Answered)) }
		if got := calls.look(t, f, least, shows); shows(got) != want {
			t.Fatalf("with the fault %v, %v: %v; its symptom is %q", want, f, got, result)
		}
	}
}

// isReported checks /healthz and the metrics: they must show this fault, in this family, and nothing else.
func (fault fault) isReported(t *testing.T, n *node, f inet.Family) error {
	h, m := n.exporter.Health(t), n.exporter.Metrics(t)
	got, other := h.Family(f), h.Family(f.Other())
	reasons := slices.DeleteFunc(got.Reasons,
		func(r string) bool { return slices.Contains(strings.Fields(fault.also), r) })
	if got.State != fault.state() || other.State != lab.Healthy || len(other.Blocked) > 0 || got.Blocked == nil ||
		!slices.Equal(reasons, strings.Fields(fault.reason)) ||
		!slices.Equal(got.Blocked, strings.Fields(fault.cause)) {
		return fmt.Errorf("want %v alone with reason %q and cause %q, got %s", f, fault.reason, fault.cause, h.Body)
	}
	counted := func(name, label, value string) error {
		if value == "" {
			return m.Want(0, name)
		}
		return errors.Join(m.WantSome(name, "ip_family", f.String(), label, value),
			m.Want(0, name, "ip_family", f.Other().String()))
	}
	errs := []error{
		counted("proxyhealth_mismatches_overdue", "reason", fault.reason),
		counted("proxyhealth_blocked_frontends", "cause", fault.cause),
	}
	if fault.warning != "" {
		errs = append(errs, counted("proxyhealth_warnings", "reason", fault.warning))
	}
	return errors.Join(errs...)
}

func (fault fault) state() lab.State {
	if fault.reason != "" {
		return lab.Stale
	}
	return lab.Healthy
}

// checkFindings holds /status, or the output of `check`, to a fault.
func (fault fault) checkFindings(t *testing.T, source string, got familyStatus) {
	t.Helper()
	hasReason, hasWarning, namesIt := fault.reason == "", fault.warning == "", fault.cause == ""
	for _, m := range got.Mismatches {
		hasReason = hasReason || m.Reason == fault.reason
	}
	for _, w := range got.Warnings {
		hasWarning = hasWarning || w.Reason == fault.warning
	}
	for _, b := range got.Blocks {
		namesIt = namesIt || regexp.MustCompile("(?s)"+fault.names).Match(b.Rule)
		if b.Cause != fault.cause || b.Frontends == 0 || b.Description == "" {
			t.Errorf("%s has a wrong block:\n%v", source, got)
		}
	}
	for _, s := range fault.symptoms {
		// From outside, only an external address raises a block.
		if fault.cause != "" && (s.origin != fromOutside || s.kind == toExternal) &&
			!slices.Contains(got.blockedOrigins(), s.origin) {
			t.Errorf("%s has no block from %s:\n%v", source, s.origin, got)
		}
	}
	if !hasReason || !hasWarning || !namesIt || got.State != string(fault.state()) {
		t.Errorf("%s should have the reason %q, the warning %q and a rule like %q:\n%v",
			source, fault.reason, fault.warning, fault.names, got)
	}
}

// TestFaultsInNode requires each fault to break real connections, and every surface of the exporter to name it.
func TestFaultsInNode(t *testing.T) {
	t.Parallel()
	forEachFault(t, faults(), func(t *testing.T, n *node, f inet.Family, fault fault) {
		fault.checkFindings(t, "/status", n.findings(t, f))
		for failOn, fails := range map[string]bool{"stale": fault.reason != "", "blocked": fault.cause != ""} {
			if code, body := n.exporter.Get(t, "/healthz?fail_on="+failOn); (code != http.StatusOK) != fails {
				t.Errorf("fail_on=%s gives %d: %s", failOn, code, body)
			}
		}
		var status struct{ Healthy bool }
		_, body := n.exporter.Get(t, "/status?format=json")
		if err := json.Unmarshal([]byte(body), &status); err != nil || status.Healthy != (fault.reason+fault.cause == "") {
			t.Errorf("/status has the wrong value of healthy: %v\n%s", err, body)
		}
		if h := n.exporter.Health(t); strings.Contains(h.Body, "default/") {
			t.Errorf("/healthz names a Service: %s", h.Body)
		}
		// Each fault meets IPv6 on at least one backend, unless it has flags or exists in IPv4 alone.
		if lab.Long() || f == inet.IPv6 || fault.flags != "" || fault.family != "" {
			fault.checkCommand(t, n, f)
			fault.checkTrace(t, n, f)
		}
	})
}

func (fault fault) checkCommand(t *testing.T, n *node, f inet.Family) {
	t.Helper()
	check := func(fails bool, args ...string) string {
		t.Helper()
		args = append([]string{"check", "--settle=1s", "--node-name=" + lab.NodeName,
			"--kubeconfig=" + n.exporter.Kubeconfig}, args...)
		out, err := n.Try("", lab.ExporterBinary(t), args...)
		exit, _ := errors.AsType[*exec.ExitError](err)
		if (err != nil) != fails || fails && (exit == nil || exit.ExitCode() != 1) {
			t.Errorf("%v: %v\n%s", args, err, out)
		}
		return out
	}
	document := check(fault.reason+fault.cause != "", "--output=json")
	fault.checkFindings(t, "check", parseFindings(t, f, document))
	requireSameFromSnapshot(t, n.Cluster, n.exporter, lab.NodeName, document)
	if fault.cause != "" {
		text := check(false, "--health.fail-on=stale,unknown")
		bare := regexp.MustCompile(`(?m)^` + f.String() + ` is correct[^\n]*$`).FindString(text)
		if !strings.Contains(text, "block") || bare != "" && !strings.Contains(bare, "block") {
			t.Errorf("check does not say that %v is blocked:\n%s", f, text)
		}
	}
}
