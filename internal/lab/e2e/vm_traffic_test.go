//go:build vm

package e2e

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/vm"
	"proxyhealth_exporter/internal/node/inet"
)

// IPVS changes a connection's entry without the status bit for DNAT.
func (n *ipvsNode) testRecentConnections(t *testing.T) {
	const f, deaf = inet.IPv6, 2
	dropNew(t, n.Backends, toEndpoints(f, deaf)...)
	defer dropNew(t, n.Backends)
	conn := lab.Connection{From: n.Namespace, Protocol: inet.TCP, To: n.Frontend(t, "web", f)}
	n.exporter.Eventually(t, func() error {
		for range 3 {
			n.Call(t, conn)
		}
		got := (&node{Cluster: n.Cluster, exporter: n.exporter}).findings(t, f)
		if len(got.Unanswered) != 1 || got.Unanswered[0].Endpoint != endpoint(f, deaf) || got.Recent.Answered == 0 {
			time.Sleep(time.Second)
			return fmt.Errorf("of %+v, these went unanswered: %+v", got.Recent, got.Unanswered)
		}
		return nil
	})
}

// vmOffloadedFlows opens a connection in each family, and has a flowtable take IPv4's.
func vmOffloadedFlows(t *testing.T, n *node) {
	vm.Modprobe(t, n.Namespace, "nft_flow_offload", "nf_flow_table_inet")
	n.Pipe(t, `table inet fast {
		flowtable flows { hook ingress priority 0; devices = { pod0, eth1 }; }
		chain forward { type filter hook forward priority 0; ip protocol tcp flow add @flows; }
	}`, "nft", "-f", "-")
	l := n.Backends.Listen(t, fmt.Sprintf(":%d", lab.TargetPort))
	for _, f := range inet.Families() {
		client, err := n.Pod.DialContext(t.Context(), "tcp", n.Frontend(t, "web", f).String())
		must(t, err)
		defer client.Close()
		server, err := l.Accept()
		must(t, err)
		defer server.Close()
		_, err = client.Write([]byte("?"))
		must(t, err)
		_, err = io.ReadFull(server, make([]byte, 1))
		must(t, err)
	}
	if flows := n.Run(t, "conntrack", "-L", "-p", "tcp"); strings.Count(flows, "[OFFLOAD]") != 1 {
		t.Fatalf("want one offloaded flow:\n%s", flows)
	}
	for _, tr := range n.traces(t, 0, "--to=default/web", "--from=pod") {
		var sum recent
		for _, o := range tr.Outcomes {
			sum.Answered, sum.Unanswered = sum.Answered+o.Recent.Answered, sum.Unanswered+o.Recent.Unanswered
		}
		if want := map[string]recent{"IPv6": {Answered: 1}}[tr.Family]; sum != want {
			t.Errorf("%s has %+v, want %+v", tr.Family, sum, want)
		}
	}
}
