package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// restartCommand is how a remedy restarts kube-proxy. The lab has no pods, so it restarts the process.
const restartCommand = "kubectl -n kube-system delete pod -l k8s-app=kube-proxy --field-selector spec.nodeName=" + lab.NodeName

// logCommand starts the one that shows kube-proxy's log.
const logCommand = "kubectl -n kube-system logs "

// nftablesFaults are those that only nftables mode can have.
func nftablesFaults() []fault {
	podsFail := []symptom{{fromPod, "web", toClusterIP, failed}}
	return []fault{{
		name: "table dormant", damage: inNAT("add table TABLE { flags dormant; }", ""), symptoms: podsFail, reason: "unhooked",
	}, {
		name:     "policy of drop",
		damage:   inNAT("add chain TABLE filter-forward { policy drop; }", ""),
		symptoms: podsFail, reason: "forward",
	}, {
		name: "table deleted", damage: inNAT("delete table TABLE", ""), symptoms: podsFail, reason: "missing_service",
	}, {
		name: "endpoints' chains emptied",
		damage: func(t *testing.T, n *node, f inet.Family) {
			for _, chain := range regexp.MustCompile(`chain (endpoint-\w+-default/web/\S+)`).FindAllStringSubmatch(n.rules(t, f), -1) {
				n.damage(t, f, "flush chain TABLE "+chain[1], "")
			}
		},
		symptoms: podsFail, reason: "missing_service",
	}}
}

// remedyRuns returns the faults to try with each kube-proxy. A long run has every one with every version that can run.
func remedyRuns() map[[3]string][]fault {
	quick := map[lab.Backend][]string{
		lab.NFTables:       {"table flushed", "table dormant", "wrong pod", "chain emptied", "policy of drop"},
		lab.IPTablesNFT:    {"table flushed", "taken by another program", "forwarding off", "bridge netfilter off"},
		lab.IPTablesLegacy: {"masquerading flushed", "Docker's policy", "forwarding off", "default route lost"},
	}
	versions := lab.ProxyVersions()[1:] // the oldest is not supported
	runs := map[[3]string][]fault{}
	for _, b := range lab.Backends() {
		all := faults()
		if b == lab.NFTables {
			all = slices.DeleteFunc(append(all, nftablesFaults()...), func(f fault) bool { return f.iptablesOnly })
		}
		for i, version := range versions {
			newest := i == len(versions)-1
			for _, f := range all {
				wanted := lab.Long() || newest && slices.Contains(quick[b], f.name)
				// This kernel refuses the rules of 1.29's nftables mode, and a warning has no remedy.
				if wanted && (b != lab.NFTables || !strings.HasPrefix(version, "1.29")) && f.reason+f.cause != "" {
					key := [3]string{string(b), version, f.flags}
					runs[key] = append(runs[key], f)
				}
			}
		}
	}
	return runs
}

// TestRemedies follows the advice for each fault. Real connections judge whether it held.
func TestRemedies(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, serviceShapes()...)
	running, runs := make(chan struct{}, 3), map[string]func(*testing.T){}
	for key, faults := range remedyRuns() {
		name := strings.Trim(regexp.MustCompile(`[^a-z0-9]+`).ReplaceAllString(strings.ToLower(strings.Join(key[:], "-")), "-"), "-")
		runs[name] = func(t *testing.T) {
			running <- struct{}{}
			t.Cleanup(func() { <-running })
			proxy := lab.ProxyOptions{Backend: lab.Backend(key[0]), Version: key[1], Flags: strings.Fields(key[2])}
			node := c.AddWiredNode(t, strings.Trim(name[:min(len(name), 60)], "-"))
			n := startTraffic(t, node, proxy, lab.ExporterOptions{StaleAfter: shortStaleAfter})
			calls := inet.PerFamily[*traffic]{newTraffic(t, n, inet.IPv4), newTraffic(t, n, inet.IPv6)}
			for turn, fault := range faults {
				f, fixed := inet.ParseFamily(fault.family)
				if !fixed {
					f = inet.Families()[(turn+len(key[0]))%2]
				}
				if !t.Run(fault.name, func(t *testing.T) { followAdvice(t, calls[f], fault) }) {
					return // the node is in no known state
				}
			}
		}
	}
	together(t, runs)
}

type advice struct {
	RestartHelps *bool `json:"restart_helps"`
	Remedy       []string
	Advice       string
}

func (n *node) advice(t *testing.T, f inet.Family) advice {
	t.Helper()
	var status struct{ Families map[string]advice }
	_, body := n.exporter.Get(t, "/status?format=json")
	must(t, json.Unmarshal([]byte(body), &status))
	return status.Families[f.String()]
}

// restartProxy waits until the new process has synced both families.
func (n *node) restartProxy(t *testing.T) {
	t.Helper()
	n.proxy.Kill()
	before := len(n.proxy.Log())
	n.proxy.Restart(t)
	n.proxy.Eventually(t, func() error {
		if strings.Count(strings.ToLower(n.proxy.Log()[before:]), "syncproxyrules complete") < 2 {
			return errors.New("kube-proxy has yet to sync both families")
		}
		return nil
	})
}

func (n *node) carryOut(t *testing.T, commands []string) {
	t.Helper()
	for _, command := range commands {
		if command == restartCommand {
			n.restartProxy(t)
		} else if !strings.HasPrefix(command, logCommand) {
			n.Run(t, "sh", "-c", command)
		}
	}
}

// paste runs the commands that are for the node. They may fail, as when they are late.
func (n *node) paste(commands []string) {
	for _, command := range commands {
		if !strings.HasPrefix(command, "kubectl ") {
			_, _ = n.Try("", "sh", "-c", command)
		}
	}
}

// needsAPerson reports whether no command for a fault is sure to be harmless.
func (fault fault) needsAPerson(b lab.Backend, f inet.Family) bool {
	switch fault.name {
	case "replies dropped": // the pods' replies would also open them to the outside
		return true
	case "REJECT ahead of the accepts": // an accept there would skip kube-proxy's own drops
		return b != lab.NFTables
	}
	return fault.cause == "no_route" || fault.cause == "forwarding_off" && f == inet.IPv6
}

// recovered passes when nothing is stale or blocked, and no advice is given.
func recovered(t *testing.T, f inet.Family) func(*node) error {
	return func(n *node) error {
		if a := n.advice(t, f); a.RestartHelps != nil || a.Remedy == nil || len(a.Remedy) > 0 {
			return fmt.Errorf("the advice is still %+v", a)
		}
		return clean(t)(n)
	}
}

func followAdvice(t *testing.T, calls *traffic, fault fault) {
	n, f := calls.node, calls.family
	restore := n.checkpoint(t, f)
	t.Cleanup(func() {
		restore()
		group{n}.await(t, allClear(t))
	})
	fault.damage(t, n, f)
	fault.checkSymptoms(t, calls, true)
	var a advice
	group{n}.await(t, func(n *node) error {
		h := n.exporter.Health(t).Family(f)
		if !slices.Contains(h.Reasons, fault.reason) && !slices.Contains(h.Blocked, fault.cause) {
			return fmt.Errorf("the fault is not reported: %+v", h)
		}
		a = n.advice(t, f)
		return nil
	})
	t.Logf("%s %q", a.Advice, a.Remedy)

	switch {
	case a.RestartHelps == nil:
		t.Errorf("it is not said whether a restart helps")
	case *a.RestartHelps && !slices.Equal(a.Remedy, []string{restartCommand}):
		t.Errorf("a restart is said to help, but the remedy is %q", a.Remedy)
	case !*a.RestartHelps:
		n.restartProxy(t)
		fault.checkSymptoms(t, calls, true)
		// A restart can move rules, and the advice with them.
		n.catchUp(t, f)
		group{n}.await(t, func(n *node) error {
			if a = n.advice(t, f); a.RestartHelps == nil || *a.RestartHelps {
				return fmt.Errorf("after a restart the advice is %+v", a)
			}
			return nil
		})
	}
	if fault.needsAPerson(n.backend, f) {
		if len(a.Remedy) > 0 || !strings.Contains(strings.ToLower(a.Advice), "decide") {
			t.Errorf("want no command, and what to decide, got %+v", a)
		}
		return
	}
	n.carryOut(t, a.Remedy)
	group{n}.await(t, recovered(t, f))
	fault.checkSymptoms(t, calls, false)

	// Pasted again, the commands break nothing, not even until the restart that follows them.
	working := calls.survey(t, calls.flows)
	n.paste(a.Remedy)
	if changes := calls.changes(t, working, 1); len(changes) > 0 {
		t.Errorf("after a second run:\n%s", strings.Join(changes, "\n"))
	}
	if len(a.Remedy) > 1 && slices.Contains(a.Remedy, restartCommand) {
		n.restartProxy(t)
	}
	group{n}.await(t, recovered(t, f))
}

// TestRemediesForKubeProxy has the faults that are in kube-proxy or its leftovers, and not in one rule.
func TestRemediesForKubeProxy(t *testing.T) {
	t.Parallel()
	const f = inet.IPv4
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	nodes := startNodes(t, c, everyBackend(lab.ProxyOptions{}), lab.ExporterOptions{})
	nodes.settle(t)
	awaitAdvice := func(n *node, restartHelps string) (a advice) {
		t.Helper()
		group{n}.await(t, func(n *node) error {
			a = n.advice(t, f)
			if got, _ := json.Marshal(a.RestartHelps); string(got) != restartHelps || len(a.Remedy) == 0 {
				return fmt.Errorf("want restart_helps %s, got %s with %+v", restartHelps, got, a)
			}
			return nil
		})
		return a
	}

	// Frozen, on each backend.
	leftover := regexp.MustCompile(`-m nfacct --nfacct-name +\S+`).ReplaceAllString(nodes[1].rules(t, f), "")
	for _, n := range nodes {
		n.proxy.Freeze()
	}
	c.Apply(t, lab.Slice("web", f, 5))
	for _, n := range nodes {
		n.carryOut(t, awaitAdvice(n, "true").Remedy)
	}
	nodes.await(t, recovered(t, f))

	// Old rules in legacy iptables, beside nftables mode and beside iptables-nft.
	for i, n := range nodes[:2] {
		n.load(t, lab.IPTablesLegacy, f, leftover)
		if awaitAdvice(n, []string{"null", "false"}[i]); i == 1 {
			n.restartProxy(t)
		}
		n.carryOut(t, awaitAdvice(n, []string{"null", "false"}[i]).Remedy)
	}
	nodes.await(t, recovered(t, f))

	// Failing writes.
	n := nodes[2]
	n.proxy.FailWrites(t, f)
	c.Apply(t, lab.Slice("web", f, 6))
	awaitAdvice(n, "false")
	n.restartProxy(t)
	n.exporter.Hold(t, lab.StaleAfter, lab.Stale, lab.Healthy)
	if a := awaitAdvice(n, "false"); !strings.Contains(a.Remedy[0], " logs ") {
		t.Errorf("got %+v", a)
	}
}
