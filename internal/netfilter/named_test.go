package netfilter_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/firewall"
	"proxyhealth_exporter/internal/netfilter"
)

// services stands in for kube-proxy: "service" leads to a local pod and "service2" through the tunnel.
// So does port 443 of the node, to the local pod.
const services = `
$iptables -t nat -N SERVICES
$iptables -t nat -A PREROUTING -j SERVICES
$iptables -t nat -A OUTPUT -j SERVICES
$iptables -t nat -A SERVICES -d $service -j DNAT --to-destination $pod
$iptables -t nat -A SERVICES -d $service2 -j DNAT --to-destination $tunnelled
$iptables -t nat -A SERVICES -p tcp --dport 443 -m addrtype --dst-type LOCAL -j DNAT --to-destination $pod
$iptables -t nat -A POSTROUTING -m conntrack --ctstate DNAT -s $pod -j MASQUERADE
$iptables -t nat -A POSTROUTING -m conntrack --ctstate DNAT -s $localhost -j MASQUERADE
`

// written is a case of a file in testdata. It starts with "== name", and then come "on" with the layouts
// that it is for, its commands, and lines such as "? client service 80/TCP: dropped".
type written struct {
	name, commands string
	layouts        []string
	want           map[string]string
}

func readCases(t *testing.T, pattern string) (cases []*written) {
	files, err := filepath.Glob(pattern)
	if err != nil || len(files) == 0 {
		t.Fatalf("no file is %s: %v", pattern, err)
	}
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		var c *written
		for line := range strings.Lines(string(text)) {
			switch first, rest, _ := strings.Cut(strings.TrimSpace(line), " "); first {
			case "", "#":
			case "==":
				c = &written{name: rest, want: map[string]string{}}
				cases = append(cases, c)
			case "on":
				c.layouts = strings.Fields(rest)
			case "?":
				call, end, _ := strings.Cut(rest, ": ")
				c.want[call] = end
			default:
				c.commands += line
			}
		}
	}
	return cases
}

func (c *written) suits(l firewall.Layout) bool {
	return c.layouts == nil || slices.ContainsFunc(c.layouts, func(part string) bool {
		return strings.Contains(l.String(), part)
	})
}

// ending words the one way in which a trial ends.
func (tr *trial) ending() string {
	if len(tr.undecided) > 0 {
		return "undecided"
	}
	f := &tr.result.Fates[0]
	words := map[netfilter.Cause]string{
		netfilter.Completed: "completed", netfilter.Dropped: "dropped", netfilter.Rejected: "rejected",
		netfilter.NoRoute: "no route", netfilter.ForwardingOff: "forwarding off", netfilter.ReversePath: "reverse path",
		netfilter.LocalNet: "local net", netfilter.OwnSource: "own source", netfilter.HairpinOff: "hairpin off",
		netfilter.BridgeNetfilterOff: "bridge netfilter off", netfilter.Unexpected: "unexpected",
	}[f.Cause]
	if f.Cause == netfilter.Completed && tr.ends[0] == (outcome{}) {
		words = "unanswered"
	} else if f.Cause != netfilter.Completed {
		words += map[netfilter.Role]string{
			netfilter.Reply: " reply", netfilter.Ack: " ack", netfilter.Discovery: " discovery",
		}[f.Role]
	}
	if f.Tunnel != nil {
		words += " in tunnel"
	}
	if f.Untracked {
		words += " untracked"
	}
	return words
}

func (c *written) load(t *testing.T, n *firewall.Node, variant string) {
	if err := n.Load(n.Fill(c.commands+services, variant)); err != nil {
		t.Fatal(err)
	}
}

// check tries the calls that a case names and, unless oneIn is zero, one in that number of the others.
func (c *written) check(t *testing.T, n *firewall.Node, oneIn int) {
	var calls []firewall.Call
	named, unknowable := 0, false
	for i, call := range n.Calls() {
		want := c.want[call.String()]
		if want != "" {
			named++
		}
		if want != "" || oneIn > 0 && i%oneIn == 0 {
			calls = append(calls, call)
		}
		unknowable = unknowable || want == "undecided"
	}
	if named != len(c.want) || named == 0 {
		t.Fatalf("%d of the case's %d calls can be made", named, len(c.want))
	}
	try(t, n, calls, false, func(tr *trial) {
		switch want := c.want[tr.Call.String()]; {
		case tr.contradicted(), len(tr.undecided) > 0 && !unknowable:
			t.Errorf("%v", tr)
		case want != "" && tr.ending() != want:
			t.Errorf("got %s, want %s: %v", tr.ending(), want, tr)
		}
	})
}

func TestWrittenFirewalls(t *testing.T) {
	cases := readCases(t, "testdata/*.txt")
	for l, layout := range firewall.Layouts() {
		t.Run(layout.String(), func(t *testing.T) {
			t.Parallel()
			n := firewall.NewNode(t, layout)
			for i, c := range cases {
				variants, oneIn := []string{"nft", "legacy"}, 1
				if !lab.Long() {
					variants, oneIn = variants[(i+l)%2:][:1], 71
				}
				for _, variant := range variants {
					if c.suits(layout) {
						t.Run(fmt.Sprint(c.name, "/", variant), func(t *testing.T) {
							c.load(t, n, variant)
							c.check(t, n, oneIn)
						})
					}
				}
			}
		})
	}
}

func TestNeighbourDiscovery(t *testing.T) {
	n := firewall.NewNode(t, firewall.Layouts()[1])
	hosts := []*lab.Namespace{n.Namespace, n.Pod, n.LocalPod(0), n.Outside}
	for _, c := range readCases(t, "testdata/discovery/*.txt") {
		t.Run(c.name, func(t *testing.T) {
			c.load(t, n, "nft")
			// Each call finds its neighbours afresh.
			for call, want := range c.want {
				for _, host := range hosts {
					host.Run(t, "ip", "-6", "neighbour", "flush", "nud", "all")
				}
				one := written{want: map[string]string{call: want}}
				one.check(t, n, 0)
			}
		})
	}
}
