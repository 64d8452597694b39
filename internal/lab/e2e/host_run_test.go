package e2e

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// A hostCase is a change to a node's firewall, routes or settings that leaves kube-proxy's rules as they are.
// Unless it has a cause, the exporter must stay quiet.
type hostCase struct {
	name   string
	damage damage
	probes []probe
	// cause and names are as in a fault. The first probe must be one of the connections that are blocked.
	cause, names string
	// warning is given in both families.
	warning string
	// then has any further checks.
	then func(*testing.T, *node)

	// routed gives each pod an interface, in place of the bridge.
	routed bool
	// saved has even a quick run trace the probes in a snapshot too.
	saved        bool
	iptablesOnly bool
	family       string
}

// A probe is a connection that works on the undamaged node. It is made for real, and traced.
type probe struct {
	origin  origin
	service string
	kind    frontendKind
	want    finding
}

// A finding is what becomes of a probe, and what trace makes of it.
type finding struct {
	works bool
	code  int
	// says is a pattern for the description, a line break, and the rules that are wrong or undecided.
	says string
}

func works() finding                   { return finding{works: true} }
func stopped(says string) finding      { return finding{code: 1, says: says} }
func mayWork(says string) finding      { return finding{works: true, code: 2, says: says} }
func mayBeStopped(says string) finding { return finding{code: 2, says: says} }

// These are for probes alone.
const (
	fromOtherPod origin       = "other pod"
	toLocalhost  frontendKind = "NodePort on localhost"
	// toEndpoint is the Service's first local endpoint itself.
	toEndpoint frontendKind = "endpoint"
)

// TestHostCases holds the exporter, check and trace to real connections. A quick run has
// each case on one backend and in one family.
func TestHostCases(t *testing.T) {
	t.Parallel()
	type place struct {
		backend lab.Backend
		family  inet.Family
		routed  bool
	}
	places := map[place][]hostCase{}
	for _, hc := range hostCases() {
		var suitable []place
		for _, b := range lab.Backends() {
			for _, f := range inet.Families() {
				if hc.family != f.Other().String() && (!hc.iptablesOnly || b != lab.NFTables) {
					suitable = append(suitable, place{b, f, hc.routed})
				}
			}
		}
		switch {
		case lab.Long():
		case hc.routed: // there are few, so they share a node
			suitable = []place{{lab.IPTablesNFT, inet.IPv4, true}}
		default:
			suitable = []place{slices.MinFunc(suitable, func(a, b place) int { return len(places[a]) - len(places[b]) })}
		}
		for _, p := range suitable {
			places[p] = append(places[p], hc)
		}
	}

	c := lab.New(t)
	c.Apply(t, serviceShapes()...)
	runs := map[string]func(*testing.T){}
	for p, cases := range places {
		name, add := fmt.Sprintf("%s-%v", p.backend, p.family), c.AddWiredNode
		if p.routed {
			name, add = name+"-routed", c.AddRoutedNode
		}
		runs[name] = func(t *testing.T) {
			n := startTraffic(t, add(t, strings.ToLower(name)), lab.ProxyOptions{Backend: p.backend},
				lab.ExporterOptions{StaleAfter: shortStaleAfter})
			n.Serve(t, n.Namespace, cachePort)
			calls := newTraffic(t, n, p.family)
			for _, hc := range cases {
				t.Run(hc.name, func(t *testing.T) { hc.run(t, calls) })
			}
		}
	}
	together(t, runs)
}

func (hc hostCase) run(t *testing.T, calls *traffic) {
	n, f := calls.node, calls.family
	for _, p := range hc.probes {
		p.requireFate(t, calls, true)
	}
	restore := n.checkpoint(t, f)
	t.Cleanup(func() {
		restore()
		n.exporter.Eventually(t, func() error { return allClear(t)(n) })
	})
	hc.damage(t, n, f)
	damaged := time.Now()
	for _, p := range hc.probes {
		p.requireFate(t, calls, p.want.works)
		p.checkTrace(t, calls)
	}
	if hc.saved || lab.Long() {
		file := n.WriteFile(t, "node.tar.gz", string(takeSnapshot(t, n.Cluster, n.exporter, lab.NodeName)))
		for _, p := range hc.probes {
			p.checkTrace(t, calls, "--snapshot="+file)
		}
	}

	want := fault{cause: hc.cause, names: hc.names, warning: hc.warning}
	want.symptoms = []symptom{{origin: hc.probes[0].origin, kind: hc.probes[0].kind}}
	document, err := n.Try("", lab.ExporterBinary(t), "check", "--output=json", "--settle=1s",
		"--no-collector.conntrack", "--node-name="+lab.NodeName, "--kubeconfig="+n.exporter.Kubeconfig)
	if (err != nil) != (hc.cause != "") {
		t.Errorf("check: %v\n%s", err, document)
	}
	found := parseFindings(t, f, document)
	want.checkFindings(t, "check", found)
	if hc.cause+hc.warning == "" && len(found.Warnings) > 0 {
		t.Errorf("check warns:\n%v", found)
	}
	if t.Failed() {
		return // the exporter would be awaited in vain
	}

	switch {
	case hc.warning != "":
		group{n}.await(t, func(n *node) error {
			return n.exporter.Metrics(t).WantSome("proxyhealth_warnings", "ip_family", f.String(), "reason", hc.warning)
		})
	case hc.cause != "":
		group{n}.await(t, func(n *node) error { return want.isReported(t, n, f) })
	default:
		group{n}.hold(t, blockDelay-time.Since(damaged), nothingFound(t))
		group{n}.await(t, allClear(t))
	}
	want.checkFindings(t, "/status", n.findings(t, f))
	if hc.then != nil {
		hc.then(t, n)
	}
}

// flow returns the probe's connections.
func (p probe) flow(calls *traffic) flow {
	n, f := calls.node, calls.family
	origin, kind := p.origin, p.kind
	if origin == fromOtherPod {
		origin = fromPod
	}
	switch kind {
	case toLocalhost:
		kind = toNodePort
	case toEndpoint:
		kind = toClusterIP
	default:
	}
	found := calls.flows[slices.IndexFunc(calls.flows, func(fl flow) bool {
		return fl.origin == origin && fl.service == p.service && fl.kind == kind &&
			fl.To.Addr().IsLoopback() == (p.kind == toLocalhost)
	})]
	if p.origin == fromOtherPod {
		found.From, found.Source = n.LocalPod(otherPod), lab.LocalIP(f, otherPod)
	}
	if p.kind == toEndpoint {
		s := shapes()[slices.IndexFunc(shapes(), func(s shape) bool { return s.name == p.service })]
		found.To = netip.AddrPortFrom(lab.LocalIP(f, s.local[0]), lab.TargetPort)
	}
	return found
}

// requireFate requires that every connection is answered, or else that some is not.
func (p probe) requireFate(t *testing.T, calls *traffic, works bool) {
	t.Helper()
	unanswered := func(result string) bool { return !strings.HasPrefix(result, string(lab.Answered)) }
	fails := func(o outcome) bool { return slices.ContainsFunc(o, unanswered) }
	fl := p.flow(calls)
	got := calls.look(t, fl, quickLook, func(o outcome) bool { return works || fails(o) })
	if fails(got) == works {
		t.Fatalf("%v: %v", fl, got)
	}
}

func (p probe) checkTrace(t *testing.T, calls *traffic, args ...string) {
	t.Helper()
	fl := p.flow(calls)
	args = append(args, "--to="+fl.To.String(), "--from="+fl.Source.String())
	tr := calls.node.traces(t, p.want.code, args...)[0]
	lines := []string{tr.Description}
	wrong := slices.DeleteFunc(tr.Steps, func(s tracedStep) bool { return !s.Wrong })
	for _, s := range slices.Concat(wrong, tr.Undecided) {
		lines = append(lines, s.Rule)
	}
	said := strings.Join(lines, "\n")
	certain := tr.Correct != nil
	if certain == (p.want.code == 2) || certain && *tr.Correct != p.want.works ||
		!regexp.MustCompile("(?s)"+p.want.says).MatchString(said) {
		t.Errorf("trace %v should say %q, and says %q:\n%s", args, p.want.says, said,
			calls.node.trace(t, p.want.code, args...))
	}
}
