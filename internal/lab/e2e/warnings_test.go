package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	discoveryv1 "k8s.io/api/discovery/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

func TestWarnings(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	nodes := startNodes(t, c, everyBackend(lab.ProxyOptions{}), lab.ExporterOptions{StaleAfter: roomyStaleAfter})
	nodes.settle(t)
	nodes.awaitWarning(t, inet.IPv4, "")
	nodes.guard(t, only(lab.Healthy))

	inFamilies(t, 0, "topology_ignored", func(t *testing.T, f inet.Family) {
		allow := nodes.failWrites(t, f)
		slice := lab.Slice("web", f, 0, 1)
		for i, zone := range []string{lab.Zone, "zone-b"} {
			slice.Endpoints[i].Hints = &discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: zone}}}
		}
		c.Apply(t, slice)
		nodes.awaitWarning(t, f, "topology_ignored")
		nodes.hold(t, roomyStaleAfter, clean(t))
		allow()
		c.Apply(t, lab.Slice("web", f, 0, 1))
		nodes.settle(t)
		nodes.awaitWarning(t, f, "")
	})
	inFamilies(t, 1, "no_route", func(t *testing.T, f inet.Family) {
		for _, step := range [][2]string{{"delete", "no_route"}, {"add", ""}} {
			for _, n := range nodes {
				n.Run(t, "ip", "route", step[0], "default", "via", lab.OutsideIP(f).String())
			}
			nodes.awaitWarning(t, f, step[1])
		}
	})
	inFamilies(t, 1, "forwarding_off", func(t *testing.T, f inet.Family) {
		for _, step := range [][2]string{{"0", "forwarding_off"}, {"1", ""}} {
			for _, n := range nodes {
				n.Sysctl(t, pick(f, "net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding"), step[0])
			}
			nodes.awaitWarning(t, f, step[1])
		}
	})
}

// TestDriftRepairedBetweenScrapes looks only at /healthz while the rules are gone.
func TestDriftRepairedBetweenScrapes(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	nodes := startNodes(t, c, everyBackend(lab.ProxyOptions{}), lab.ExporterOptions{StaleAfter: lab.Patience})
	nodes.settle(t)
	awaitLag := func(f inet.Family, lagging bool) {
		nodes.await(t, func(n *node) error {
			if h := n.exporter.Health(t); h.Family(f).LagSeconds > 0 != lagging {
				return fmt.Errorf("want lag to be %v, got %s", lagging, h.Body)
			}
			return nil
		})
	}
	var want inet.PerFamily[float64]
	for _, f := range []inet.Family{inet.IPv6, inet.IPv4, inet.IPv6} {
		restore := nodes.save(t, f)
		for _, n := range nodes {
			flushRules(t, n, f)
		}
		awaitLag(f, true)
		restore()
		awaitLag(f, false)
		want[f]++
		nodes.await(t, func(n *node) error {
			for _, f := range inet.Families() {
				if err := n.exporter.Metrics(t).Want(want[f], "proxyhealth_drift_events_total", "ip_family",
					f.String()); err != nil {
					return err
				}
			}
			return clean(t)(n)
		})
	}
}

// TestMismatchesByName has several exporters watch one fault in seven Services.
func TestMismatchesByName(t *testing.T) {
	t.Parallel()
	const f = inet.IPv6
	// The oldest are neither first nor last by name.
	older, newer := []string{"b", "c", "d", "e", "f"}, []string{"a", "g"}
	c := lab.New(t)
	var ignoreOlder []string
	for _, name := range slices.Concat(older, newer) {
		c.Apply(t, lab.App(name, 1)...)
	}
	for _, name := range older {
		ignoreOlder = append(ignoreOlder, "--health.ignore-service=default/"+name)
	}
	plain := group{startNode(t, c, lab.ProxyOptions{Backend: lab.NFTables},
		lab.ExporterOptions{StaleAfter: roomyStaleAfter, Flags: []string{"--log.format=json"}})}
	another := func(flags ...string) group {
		n := *plain[0]
		n.exporter = c.StartExporter(t, lab.ExporterOptions{Flags: flags})
		return group{&n}
	}
	// The same name in another namespace is another Service.
	ignoring := another(append(ignoreOlder, "--health.ignore-service=kube-system/a")...)
	nameless := another("--no-collector.mismatch-info")
	all := slices.Concat(plain, ignoring, nameless)
	all.settle(t)
	logged := len(plain[0].exporter.Log())

	awaitNames := func(r group, overdue int, names []string) {
		t.Helper()
		r.await(t, func(n *node) error {
			m := n.exporter.Metrics(t)
			for _, name := range names {
				err := m.Want(1, "proxyhealth_mismatch_info", "ip_family", f.String(), "reason", "missing_endpoint",
					"service_namespace", "default", "service_name", name)
				if err != nil {
					return err
				}
			}
			if info := m.Select("proxyhealth_mismatch_info"); len(info) != len(names) {
				return fmt.Errorf("want only %v named, got:\n%v", names, info)
			}
			return m.Want(float64(overdue), "proxyhealth_mismatches_overdue")
		})
	}
	scale := func(names []string) {
		for _, name := range names {
			c.Apply(t, lab.Slice(name, f, 0, 1))
		}
	}
	allow := plain.failWrites(t, f)
	scale(older)
	awaitNames(plain, 5, older)
	ignoring.hold(t, lab.StaleAfter/3, clean(t))

	scale(newer)
	awaitNames(plain, 7, older)
	awaitNames(ignoring, 2, newer)
	awaitNames(nameless, 7, nil)
	all.awaitFault(t, f, "missing_endpoint")

	allow()
	all.settle(t)
	awaitNames(all, 0, nil)

	var changes []string
	for line := range strings.Lines(plain[0].exporter.Log()[logged:]) {
		var entry map[string]any
		must(t, json.Unmarshal([]byte(line), &entry))
		if entry["state"] != nil {
			changes = append(changes,
				fmt.Sprint(entry["ip_family"], " ", entry["state"], " ", strings.Contains(line, "missing_endpoint")))
		}
	}
	if want := []string{"IPv6 stale true", "IPv6 healthy false"}; !slices.Equal(changes, want) {
		t.Errorf("want one log line for each change of state, and the reason with the fault: %q, got %q", want, changes)
	}
}
