package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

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

func flushRules(t *testing.T, n *node, f inet.Family) { n.damage(t, f, "flush table TABLE", "-F") }

func webChain(t *testing.T, n *node, f inet.Family) string {
	return n.find(t, f, `chain (service-\w+-default/web/tcp/http) `,
		`"default/web:http cluster IP".* -j (KUBE-SVC-\w+)`)
}

// replaceInRules rewrites a family's rules with every match of a pattern replaced.
func replaceInRules(t *testing.T, n *node, f inet.Family, pattern, replacement string) {
	t.Helper()
	before := n.rules(t, f)
	after := regexp.MustCompile(pattern).ReplaceAllString(before, replacement)
	if after == before {
		t.Fatalf("%s: no rule matches %s:\n%s", n.Name, pattern, before)
	}
	n.load(t, n.backend, f, after)
}

// hijackWeb has another program send the traffic of "web" to its own address.
func hijackWeb(t *testing.T, n *node, f inet.Family) {
	from, to := n.Frontend(t, "web", f).Addr(), endpoint(f, 99)
	n.damage(t, f,
		fmt.Sprintf("table FAMILY mesh { chain in { type nat hook prerouting priority -150; FAMILY daddr %v tcp dport 80 dnat to %v; }; }", from, to),
		fmt.Sprintf("-I PREROUTING -d %v -p tcp --dport 80 -j DNAT --to-destination %v", from, to))
}

// TestFaultsInKubeProxy keeps kube-proxy from following a change in the API.
func TestFaultsInKubeProxy(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	nodes := startNodes(t, c, everyBackend(lab.ProxyOptions{}), lab.ExporterOptions{})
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
		inFamilies(t, turn+1, fault.name, func(t *testing.T, f inet.Family) {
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
	start := func(t *testing.T, f inet.Family, o lab.ProxyOptions) (nodes group, unguard func()) {
		var guards []func()
		for _, p := range everyBackend(o) {
			one := startNodes(t, c, []lab.ProxyOptions{p}, lab.ExporterOptions{})
			guards = append(guards, one.guard(t, neverGreen(f)))
			nodes = append(nodes, one...)
		}
		return nodes, func() {
			for _, stop := range guards {
				stop()
			}
		}
	}

	inFamilies(t, 1, "writes fail", func(t *testing.T, f inet.Family) {
		nodes, unguard := start(t, f, lab.ProxyOptions{Failing: []inet.Family{f}})
		nodes.awaitFault(t, f, "missing_service")
		unguard()
		for _, n := range nodes {
			n.proxy.AllowWrites(t, f)
		}
		nodes.settle(t)
	})
	inFamilies(t, 0, "wrong node name", func(t *testing.T, f inet.Family) {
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
	nodes := startNodes(t, c, everyBackend(lab.ProxyOptions{}), lab.ExporterOptions{})
	inFamilies(t, 1, "left behind", func(t *testing.T, f inet.Family) {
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
		nodes.await(t, func(n *node) error {
			if got := n.exporter.Health(t).Family(f).Backend; got != n.backend {
				return fmt.Errorf("the backend is %s", got)
			}
			return nil
		})

		for i, n := range nodes {
			other := *n
			other.backend = nodes[(i+1)%len(nodes)].backend
			flushRules(t, &other, f)
		}
		nodes.awaitWarning(t, f, "leftover_rules")

		leave(`(?s)^table.*|(?m:^(-A |:KUBE-)[^\n]*\n)`)
		nodes.awaitWarning(t, f, "")
	})
}
