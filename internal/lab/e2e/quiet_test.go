package e2e

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// TestQuietChurn changes Services far faster than kube-proxy syncs, so the kernel is hardly ever right.
func TestQuietChurn(t *testing.T) {
	t.Parallel()
	const staleAfter = roomyStaleAfter
	c := lab.New(t)
	c.Apply(t, append(lab.App("busy", 1), lab.App("flapping", 1)...)...)
	nodes := startNodes(t, c, everyBackend(lab.ProxyOptions{Flags: []string{"--iptables-min-sync-period=1s"}}),
		lab.ExporterOptions{StaleAfter: staleAfter})
	nodes.settle(t)
	nodes.forbidDrift(t)
	nodes.guard(t, only(lab.Healthy))

	duration := 2 * staleAfter
	if lab.Long() {
		duration *= 5
	}
	behind := map[string]bool{}
	for i, end := 1, time.Now().Add(duration); time.Now().Before(end) && !t.Failed(); i++ {
		for _, f := range inet.Families() {
			// One never returns to an earlier state, and the other does nothing else.
			c.Apply(t, lab.Slice("busy", f, i, i+1),
				lab.Slice("flapping", f, [][]int{{0}, {}, {0, 1}, {1}}[i%(2+2*int(f))]...))
		}
		if n := nodes[i%len(nodes)]; !behind[n.Name] {
			behind[n.Name] = n.exporter.Metrics(t).Sum(t, "proxyhealth_mismatches") > 0
		}
		time.Sleep(100 * time.Millisecond)
	}
	nodes.settle(t)
	for _, n := range nodes {
		if !behind[n.Name] {
			t.Errorf("%s was never seen to be behind", n.Name)
		}
	}
}

// TestQuietMaintenance takes nodes through what an operator does to kube-proxy.
func TestQuietMaintenance(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, faultServices()...)
	// A switch of mode leaves a gap as long as kube-proxy's start-up.
	nodes := startNodes(t, c, everyBackend(lab.ProxyOptions{Version: "1.33"}),
		lab.ExporterOptions{StaleAfter: 20 * time.Second})
	nodes.settle(t)
	nodes.guard(t, only(lab.Healthy))
	replace := func(n *node, b lab.Backend) {
		n.backend, n.proxy = b, n.StartProxy(t, lab.ProxyOptions{Backend: b, NodeName: lab.NodeName})
	}
	// With the API at rest, not even a passing mismatch is excused.
	noLag := func(h lab.Health) error {
		if h.Family(inet.IPv4).LagSeconds+h.Family(inet.IPv6).LagSeconds > 0 {
			return fmt.Errorf("a mismatch: %s", h.Body)
		}
		return only(lab.Healthy)(h)
	}
	for _, step := range []struct {
		name  string
		start func(*node)
	}{
		{"restart", func(n *node) { n.proxy.Restart(t) }},
		{"upgrade", func(n *node) { replace(n, n.backend) }},
	} {
		t.Run(step.name, func(t *testing.T) {
			nodes.forbidDrift(t)
			unguard := nodes.guard(t, noLag)
			for _, n := range nodes {
				n.proxy.Stop(t)
				step.start(n)
			}
			nodes.await(t, func(n *node) error {
				_, page, err := n.Get(lab.ProxyMetricsURL + "/metrics")
				if err == nil && len(regexp.MustCompile(`(?m)^kubeproxy_sync_proxy_rules_last_timestamp_seconds\S+ [1-9]`).FindAll(page, -1)) < 2 {
					return fmt.Errorf("%s has yet to sync both families", n.Name)
				}
				return err
			})
			nodes.hold(t, time.Second, clean(t))
			unguard()
			nodes.settle(t)
		})
	}
	t.Run("switch of mode", func(t *testing.T) {
		// kube-proxy removes the other mode's rules itself, from the iptables variant on its PATH.
		switching := nodes[:2]
		for _, n := range switching {
			n.proxy.Stop(t)
			replace(n,
				map[lab.Backend]lab.Backend{lab.NFTables: lab.IPTablesLegacy, lab.IPTablesNFT: lab.NFTables}[n.backend])
		}
		nodes.settle(t)
		switching.await(t, func(n *node) error {
			return n.exporter.Metrics(t).Want(2, "proxyhealth_backend_info", "backend", string(n.backend))
		})
	})
}

// quietNeighbours has the shape of the rules of Calico, Docker, the hostPort
// plugin and NodeLocal DNSCache, with jumps both before and after kube-proxy's.
const quietNeighbours = `*raw
-A PREROUTING -d {dns} -p tcp --dport 80 -j NOTRACK
-A OUTPUT -d {dns} -p tcp --dport 80 -j NOTRACK
COMMIT
*mangle
:cali-PREROUTING - [0:0]
-I PREROUTING -m comment --comment "cali:6gwbT8clXdHdC1b1" -j cali-PREROUTING
-A cali-PREROUTING -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A cali-PREROUTING -m mark --mark 0x10000/0x10000 -j ACCEPT
COMMIT
*nat
:cali-PREROUTING - [0:0]
:cali-OUTPUT - [0:0]
:cali-POSTROUTING - [0:0]
:cali-fip-dnat - [0:0]
:DOCKER - [0:0]
:CNI-HOSTPORT-DNAT - [0:0]
:CNI-HOSTPORT-SETMARK - [0:0]
:CNI-DN-4f1a - [0:0]
-I PREROUTING -j cali-PREROUTING
-I OUTPUT -j cali-OUTPUT
-I POSTROUTING -j cali-POSTROUTING
-A cali-PREROUTING -j cali-fip-dnat
-A cali-OUTPUT -j cali-fip-dnat
-A cali-fip-dnat -d {floating} -j DNAT --to-destination {pod}
-A cali-POSTROUTING -s {pods} ! -d {pods} -j MASQUERADE --random-fully
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A OUTPUT ! -d {loopback} -m addrtype --dst-type LOCAL -j DOCKER
-A DOCKER -i docker0 -j RETURN
-A DOCKER ! -i docker0 -p tcp --dport 80 -j DNAT --to-destination {podport}
-I PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
-I OUTPUT -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
-A CNI-HOSTPORT-DNAT -p tcp -m comment --comment "dnat name: \"k8s-pod-network\" id: \"4f1a\"" -m multiport --dports 80,443 -j CNI-DN-4f1a
-A CNI-DN-4f1a -s {pods} -p tcp --dport 80 -j CNI-HOSTPORT-SETMARK
-A CNI-DN-4f1a -p tcp --dport 80 -j DNAT --to-destination {podport}
-A CNI-HOSTPORT-SETMARK -j MARK --set-xmark 0x2000/0x2000
COMMIT
*filter
:FORWARD DROP [0:0]
:cali-FORWARD - [0:0]
:cali-from-wl-dispatch - [0:0]
:DOCKER-USER - [0:0]
-I FORWARD -j DOCKER-USER
-I FORWARD -j cali-FORWARD
-A FORWARD -m mark --mark 0x10000/0x10000 -j ACCEPT
-A DOCKER-USER -j RETURN
-A cali-FORWARD -j MARK --set-xmark 0x0/0xe0000
-A cali-FORWARD -i cali+ -j cali-from-wl-dispatch
-A cali-FORWARD -j MARK --set-xmark 0x10000/0x10000
-A cali-from-wl-dispatch -m comment --comment "Unknown interface" -j DROP
-I INPUT -d {dns} -p tcp --dport 80 -j ACCEPT
-I OUTPUT -s {dns} -p tcp --sport 80 -j ACCEPT
COMMIT
`

// quietNative has rules that iptables-nft cannot print, in its own tables.
const quietNative = `table FAMILY nat {
	set blocked { type inet_service; elements = { 23, 2323 }; }
	chain native { tcp dport vmap { 7 : accept, 9 : return }; meta hour "01:00"-"02:00" counter; }
	chain PREROUTING { type nat hook prerouting priority -100; }
}
insert rule FAMILY nat PREROUTING jump native
insert rule FAMILY nat PREROUTING tcp dport @blocked redirect to :2222
insert rule FAMILY nat PREROUTING quota over 1 mbytes counter
`

// TestQuietSurroundings changes what is around kube-proxy.
func TestQuietSurroundings(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.Service("early", inet.IPv4), lab.Slice("early", inet.IPv4, 0), lab.Slice("early", inet.IPv6, 0))
	proxies := everyBackend(lab.ProxyOptions{Failing: []inet.Family{inet.IPv6}})
	nodes := startNodes(t, c, proxies, lab.ExporterOptions{StaleAfter: 5 * time.Second})

	t.Run("unused family fails", func(t *testing.T) {
		unused := func(n *node) error { return n.exporter.Health(t).Is(lab.Healthy, lab.Unused) }
		nodes.await(t, func(n *node) error {
			m := n.exporter.Metrics(t)
			return errors.Join(m.WantSome("proxyhealth_kube_proxy_sync_failures_total", "ip_family", "IPv6"), unused(n))
		})
		nodes.hold(t, 6*time.Second, unused)
	})
	for _, n := range nodes {
		n.proxy.AllowWrites(t, inet.IPv6)
	}
	c.Apply(t, faultServices()...)
	nodes.settle(t)
	nodes.forbidDrift(t)

	t.Run("other programs", func(t *testing.T) {
		nodes.guard(t, only(lab.Healthy))
		for _, f := range inet.Families() {
			script := strings.NewReplacer(
				"{dns}", c.Frontend(t, "web", f).Addr().String(),
				"{floating}", pick(f, "198.51.100.7", "2001:db8:7::7"),
				"{loopback}", pick(f, "127.0.0.0/8", "::1"),
				"{pods}", strings.Split(lab.PodCIDRs, ",")[f],
				"{pod}", lab.EndpointIP(f, 99).String(),
				"{podport}", endpoint(f, 99).String(),
			).Replace(quietNeighbours)
			for _, n := range nodes {
				// A node-local DNS cache holds the address that it keeps from conntrack.
				n.Run(t, "ip", "address", "add", c.Frontend(t, "web", f).Addr().String(), "dev", "lo")
				if n.backend == lab.IPTablesLegacy {
					must(t, n.write(f, script))
					continue
				}
				must(t, n.writeTo(lab.IPTablesNFT, f, script))
				must(t, n.writeTo(lab.NFTables, f, strings.ReplaceAll(quietNative, "FAMILY", lab.NFTFamily(f))))
			}
		}
		// The marker is written after those rules, so they have been read by the time that it has.
		nodes.settle(t)
		nodes.awaitWarning(t, inet.IPv4, "")
		nodes.hold(t, roomyStaleAfter, allClear(t))
	})
}

// TestQuietAPI cuts the exporter off from the API, which says nothing about the rules.
func TestQuietAPI(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	nodes := startNodes(t, c, everyBackend(lab.ProxyOptions{}), lab.ExporterOptions{})
	nodes.settle(t)
	nodes.forbidDrift(t)
	healthyOrUnknown := only(lab.Healthy, lab.Unknown)
	unknown := func(n *node) error { return n.exporter.Health(t).Is(lab.Unknown, lab.Unknown) }

	t.Run("exporter behind", func(t *testing.T) {
		nodes.guard(t, healthyOrUnknown)
		for _, n := range nodes {
			n.exporter.Relay.Silence()
		}
		c.Apply(t, lab.Slice("web", inet.IPv4, 7), lab.Slice("web", inet.IPv6), lab.Service("late"))
		nodes.await(t, unknown)
		nodes.hold(t, lab.StaleAfter, unknown)
		for _, n := range nodes {
			n.exporter.Relay.Resume()
		}
		nodes.await(t, clean(t))
	})
	t.Run("both behind", func(t *testing.T) {
		for _, n := range nodes {
			n.exporter.Relay.Silence()
			n.proxy.Relay.Silence()
		}
		c.Apply(t, lab.App("web", 3)...)
		unguard := nodes.guard(t, healthyOrUnknown)
		nodes.await(t, unknown)
		nodes.hold(t, lab.StaleAfter, unknown)
		unguard()
		for _, n := range nodes {
			n.proxy.Relay.Resume()
			n.exporter.Relay.Resume()
		}
		nodes.settle(t)
	})
	t.Run("API server restart", func(t *testing.T) {
		unguard := nodes.guard(t, healthyOrUnknown)
		c.RestartAPI(t)
		nodes.await(t, clean(t))
		// kube-proxy may back off for longer than the exporter, and is then rightly blamed for the marker.
		unguard()
		nodes.settle(t)
	})
}
