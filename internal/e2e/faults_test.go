package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/lab"
)

// faultEach runs a test in IPv4 and IPv6 by turns, or in both in a long run.
func faultEach(t *testing.T, turn int, name string, test func(*testing.T, inet.Family)) {
	for _, f := range inet.Families() {
		if lab.Long() || int(f) == turn%2 {
			t.Run(name+"/"+f.String(), func(t *testing.T) { test(t, f) })
		}
	}
}

// awaitFault waits until f is stale for a reason, and no other but those
// allowed, while the other family is healthy.
func (r rig) awaitFault(t *testing.T, f inet.Family, reason string, allowed ...string) {
	t.Helper()
	r.await(t, func(n *rigNode) error {
		h := n.exporter.Health(t)
		reasons := slices.DeleteFunc(h.Family(f).Reasons, func(r string) bool { return slices.Contains(allowed, r) })
		if h.Family(f).State != lab.Stale || !slices.Equal(reasons, []string{reason}) || h.Family(f.Other()).State != lab.Healthy {
			return fmt.Errorf("want %v alone stale, with %s alone, got %s", f, reason, h.Body)
		}
		m := n.exporter.Metrics(t)
		if m.Sum("proxyhealth_mismatches_overdue", "ip_family", f.String(), "reason", reason) == 0 {
			return fmt.Errorf("no %s is overdue:\n%v", reason, m.Select("proxyhealth_mismatches_overdue"))
		}
		return rigWant(m, 0, "proxyhealth_mismatches", "ip_family", f.Other().String())
	})
}

// failWrites fails a family's writes on every node, until the returned function is called.
func (r rig) failWrites(t *testing.T, f inet.Family) (allow func()) {
	for _, n := range r {
		n.proxy.FailWrites(t, f)
	}
	return func() {
		for _, n := range r {
			n.proxy.AllowWrites(t, f)
		}
	}
}

// save returns a function that puts a family's rules back as they are now.
func (r rig) save(t *testing.T, f inet.Family) (restore func()) {
	var dumps []string
	for _, n := range r {
		dumps = append(dumps, n.rules(t, f))
	}
	return func() {
		for i, n := range r {
			n.load(t, n.backend, f, dumps[i])
		}
	}
}

// faultServices returns "web", "fenced" with source ranges, and "sticky" with affinity.
func faultServices() []lab.Object {
	fenced, sticky := lab.Service("fenced"), lab.Service("sticky")
	fenced.Spec.Type = corev1.ServiceTypeLoadBalancer
	fenced.Spec.LoadBalancerSourceRanges = []string{"203.0.113.0/24", "2001:db8:f::/48"}
	fenced.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "198.19.0.1"}, {IP: "2001:db8:b::1"}}
	sticky.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
	objects := append(lab.App("web", 2), fenced, sticky)
	for _, f := range inet.Families() {
		objects = append(objects, lab.Slice("fenced", f, 10), lab.Slice("sticky", f, 20, 21))
	}
	return objects
}

func faultFlush(t *testing.T, n *rigNode, f inet.Family) { n.damage(t, f, "flush table TABLE", "-F") }

func faultWebChain(t *testing.T, n *rigNode, f inet.Family) string {
	return n.find(t, f, `chain (service-\w+-default/web/tcp/http) `, `"default/web:http cluster IP".* -j (KUBE-SVC-\w+)`)
}

// faultReplace rewrites a family's rules with every match of a pattern replaced.
func faultReplace(t *testing.T, n *rigNode, f inet.Family, pattern, replacement string) {
	t.Helper()
	before := n.rules(t, f)
	after := regexp.MustCompile(pattern).ReplaceAllString(before, replacement)
	if after == before {
		t.Fatalf("%s: no rule matches %s:\n%s", n.Name, pattern, before)
	}
	n.load(t, n.backend, f, after)
}

// faultHijack has another program send the traffic of "web" to its own address.
func faultHijack(t *testing.T, n *rigNode, f inet.Family) {
	from, to := n.Frontend(t, "web", f).Addr(), mutEndpoint(f, 99)
	n.damage(t, f,
		fmt.Sprintf("table FAMILY mesh { chain in { type nat hook prerouting priority -150; FAMILY daddr %v tcp dport 80 dnat to %v; }; }", from, to),
		fmt.Sprintf("-I PREROUTING -d %v -p tcp --dport 80 -j DNAT --to-destination %v", from, to))
}

// TestFaultsInRules damages the rules behind the back of a kube-proxy that has no reason to look.
func TestFaultsInRules(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, faultServices()...)
	nodes := newRig(t, c, rigProxies(lab.ProxyOptions{}), lab.ExporterOptions{})
	nodes.settle(t)

	unhook := func(nft, iptables string) func(*testing.T, *rigNode, inet.Family) {
		return func(t *testing.T, n *rigNode, f inet.Family) {
			n.damage(t, f, "flush chain TABLE "+nft, "-D "+iptables+" 1")
		}
	}
	for turn, fault := range []struct {
		name, reasons string // the first reason is required, the rest allowed
		damage        func(*testing.T, *rigNode, inet.Family)
	}{
		// The hooks go too, and in iptables mode the filter table still drops for "fenced".
		{"table flushed", "missing_service unhooked wrong_verdict", faultFlush},
		{"prerouting unhooked", "unhooked", unhook("nat-prerouting", "PREROUTING")},
		{"output unhooked", "unhooked", unhook("nat-output", "OUTPUT")},
		{"chain emptied", "missing_service", func(t *testing.T, n *rigNode, f inet.Family) {
			chain := faultWebChain(t, n, f)
			n.damage(t, f, "flush chain TABLE "+chain, "-F "+chain)
		}},
		{"wrong pod", "stale_endpoint", func(t *testing.T, n *rigNode, f inet.Family) {
			faultReplace(t, n, f, `(to|--to-destination) `+regexp.QuoteMeta(mutEndpoint(f, 0).String()), "$1 "+mutEndpoint(f, 99).String())
		}},
		{"source ranges open", "source_ranges", func(t *testing.T, n *rigNode, f inet.Family) {
			faultReplace(t, n, f, `(-A KUBE-FW-\w+) -s \S+|ip6? saddr != \S+ drop`, "$1")
		}},
		{"affinity lost", "affinity", func(t *testing.T, n *rigNode, f inet.Family) {
			faultReplace(t, n, f, `.*(--rcheck|saddr @affinity-).*\n`, "")
		}},
		{"taken by another program", "wrong_verdict", faultHijack},
	} {
		faultEach(t, turn, fault.name, func(t *testing.T, f inet.Family) {
			nodes.await(t, rigClean(t))
			restore, drift, otherDrift := nodes.save(t, f), nodes.drift(t, f), nodes.drift(t, f.Other())
			repair := sync.OnceFunc(func() {
				restore()
				nodes[0].damage(t, f, "add table FAMILY mesh; delete table FAMILY mesh", "")
			})
			defer repair()
			for _, n := range nodes {
				fault.damage(t, n, f)
			}
			reasons := strings.Fields(fault.reasons)
			nodes.awaitFault(t, f, reasons[0], reasons[1:]...)
			repair()
			nodes.await(t, rigClean(t))
			for _, n := range nodes {
				m := n.exporter.Metrics(t)
				rigMust(t, rigWant(m, drift[n.Name]+1, "proxyhealth_drift_events_total", "ip_family", f.String()))
				rigMust(t, rigWant(m, otherDrift[n.Name], "proxyhealth_drift_events_total", "ip_family", f.Other().String()))
			}
		})
	}
}

// TestFaultsInKubeProxy keeps kube-proxy from following a change in the API.
func TestFaultsInKubeProxy(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	nodes := newRig(t, c, rigProxies(lab.ProxyOptions{}), lab.ExporterOptions{})
	nodes.settle(t)
	nodes.forbidDrift(t)

	each := func(stop, resume func(*lab.Proxy)) func(*testing.T, inet.Family) func() {
		return func(*testing.T, inet.Family) func() {
			for _, n := range nodes {
				stop(n.proxy)
			}
			return func() {
				for _, n := range nodes {
					resume(n.proxy)
				}
			}
		}
	}
	silence := each(func(p *lab.Proxy) { p.Relay.Silence() }, func(p *lab.Proxy) { p.Relay.Resume() })
	freeze := each((*lab.Proxy).Freeze, (*lab.Proxy).Thaw)
	for turn, fault := range []struct {
		name, reason  string
		stop          func(*testing.T, inet.Family) (resume func())
		before, after []int // the endpoints; nil for no Service
	}{
		{"writes fail", "missing_endpoint", nodes.failWrites, []int{5}, []int{5, 6}},
		{"watch silent", "stale_endpoint", silence, []int{5, 6}, []int{5}},
		{"frozen", "missing_service", freeze, nil, []int{5}},
		{"deleted Service stays", "stale_service", nodes.failWrites, []int{5}, nil},
		{"still rejected", "wrong_verdict", nodes.failWrites, []int{}, []int{5}},
	} {
		faultEach(t, turn+1, fault.name, func(t *testing.T, f inet.Family) {
			set := func(endpoints []int) {
				if objects := []lab.Object{lab.Slice("app", f, endpoints...), lab.Service("app", f)}; endpoints == nil {
					c.Delete(t, objects[1], objects[0])
				} else {
					c.Apply(t, objects...)
				}
			}
			set(fault.before)
			nodes.settle(t)
			resume := sync.OnceFunc(fault.stop(t, f))
			defer resume()
			set(fault.after)
			nodes.awaitFault(t, f, fault.reason)
			resume()
			nodes.settle(t)
			set(nil)
		})
	}
}

// TestFaultsFromStartUp has a kube-proxy that was never right.
func TestFaultsFromStartUp(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	neverGreen := func(f inet.Family) func(lab.Health) error {
		return func(h lab.Health) error {
			if state := h.Family(f).State; state != lab.Unknown && state != lab.Stale {
				return fmt.Errorf("%v passed: %s", f, h.Body)
			}
			return nil
		}
	}
	// start guards each node from its exporter's first answer.
	start := func(t *testing.T, f inet.Family, o lab.ProxyOptions) (nodes rig, unguard func()) {
		var guards []func()
		for _, p := range rigProxies(o) {
			node := newRig(t, c, []lab.ProxyOptions{p}, lab.ExporterOptions{})
			guards = append(guards, node.guard(t, neverGreen(f)))
			nodes = append(nodes, node...)
		}
		return nodes, func() {
			for _, stop := range guards {
				stop()
			}
		}
	}

	faultEach(t, 1, "writes fail", func(t *testing.T, f inet.Family) {
		nodes, unguard := start(t, f, lab.ProxyOptions{Failing: []inet.Family{f}})
		nodes.awaitFault(t, f, "missing_service")
		unguard()
		for _, n := range nodes {
			n.proxy.AllowWrites(t, f)
		}
		nodes.settle(t)
	})
	faultEach(t, 0, "wrong node name", func(t *testing.T, f inet.Family) {
		name := "local-" + strings.ToLower(f.String())
		svc, slice := lab.Service(name, f), lab.Slice(name, f, 5)
		svc.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
		slice.Endpoints[0].NodeName = new(lab.NodeName)
		c.Apply(t, lab.Node("namesake"), svc, slice)
		t.Cleanup(func() { c.Delete(t, svc, slice) })
		nodes, _ := start(t, f, lab.ProxyOptions{NodeName: "namesake"})
		nodes.awaitFault(t, f, "wrong_verdict")
	})
}

// TestFaultsInSecondRuleset leaves on each node the rules of the next one's backend, as a careless switch of mode does.
func TestFaultsInSecondRuleset(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	nodes := newRig(t, c, rigProxies(lab.ProxyOptions{}), lab.ExporterOptions{})
	faultEach(t, 1, "left behind", func(t *testing.T, f inet.Family) {
		nodes.settle(t)
		dumps := map[lab.Backend]string{}
		for _, n := range nodes {
			dumps[n.backend] = regexp.MustCompile(`-m nfacct --nfacct-name +\S+`).ReplaceAllString(n.rules(t, f), "")
		}
		// leave loads what is left of the dumps once the lines that match are removed.
		leave := func(without string) {
			for i, n := range nodes {
				other := nodes[(i+1)%len(nodes)].backend
				n.load(t, other, f, regexp.MustCompile(without).ReplaceAllString(dumps[other], ""))
			}
		}
		leave(`^$`)
		nodes.awaitWarning(t, f, "leftover_rules")

		c.Apply(t, lab.Slice("web", f, 0, 7))
		nodes.awaitFault(t, f, "shadowed")
		nodes.await(t, func(n *rigNode) error {
			if got := n.exporter.Health(t).Family(f).Backend; got != n.backend {
				return fmt.Errorf("the backend is %s", got)
			}
			return nil
		})

		for i, n := range nodes {
			other := *n
			other.backend = nodes[(i+1)%len(nodes)].backend
			faultFlush(t, &other, f)
		}
		nodes.awaitWarning(t, f, "leftover_rules")

		leave(`(?s)^table.*|(?m:^(-A |:KUBE-)[^\n]*\n)`)
		nodes.awaitWarning(t, f, "")
	})
}
