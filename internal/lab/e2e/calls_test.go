package e2e

import (
	"fmt"
	"io"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// These are for a census alone.
const (
	toSecondAddress frontendKind = "NodePort on a second address"
	toNoService     frontendKind = "other traffic"
)

// secondAddress is the node's on the link to the other node.
func secondAddress(f inet.Family) netip.Addr { return lab.BackendsIP(f).Prev() }

func (f flow) onSecondAddress() flow {
	f.kind, f.To = toSecondAddress, netip.AddrPortFrom(secondAddress(inet.FamilyOf(f.To.Addr())), f.To.Port())
	return f
}

// everyFlow returns the flows to every frontend of serviceShapes in both families, and some that are for no Service.
// The node must have had prepareTraffic.
func everyFlow(t *testing.T, n *node) (flows []flow) {
	t.Helper()
	n.Serve(t, n.Outside, lab.TargetPort)
	for _, f := range inet.Families() {
		for _, fl := range newTraffic(t, n, f).flows {
			switch fl.clients = (netip.Prefix{}); {
			case fl.To.Addr().IsLoopback():
				fl.kind = toLocalhost
			case fl.origin == fromEndpoint:
				fl.origin = fromPod
			case fl.origin == fromNode:
				fl.Source = netip.Addr{} // the route picks it
			}
			if flows = append(flows, fl); fl.kind == toNodePort && fl.origin != fromOutside {
				flows = append(flows, fl.onSecondAddress())
			}
			if fl.Source != outsideRange(f, 0).Addr().Next() {
				continue
			}
			gateway := fl
			gateway.Source = lab.OutsideIP(f)
			if flows = append(flows, gateway); fl.kind == toNodePort || fl.kind == toHealthCheck {
				flows = append(flows, fl.onSecondAddress())
			}
		}
		flows = append(flows, otherFlows(n, f)...)
	}
	return flows
}

func otherFlows(n *node, f inet.Family) (flows []flow) {
	add := func(o origin, from *lab.Namespace, source netip.Addr, to ...netip.Addr) {
		for _, a := range to {
			for _, protocol := range []inet.Protocol{inet.TCP, inet.UDP} {
				conn := lab.Connection{From: from, Source: source, Protocol: protocol, To: netip.AddrPortFrom(a, lab.TargetPort)}
				flows = append(flows, flow{Connection: conn, origin: o, kind: toNoService})
			}
		}
	}
	near, far, node := lab.LocalIP(f, 0), lab.EndpointIP(f, 0), lab.NodeIP(f)
	add(fromPod, n.Pod, lab.PodIP(f), near, far, node, lab.OutsideIP(f))
	add(fromPod, n.Backends, far, near)
	add(fromOutside, n.Outside, lab.OutsideIP(f), near, node)
	add(fromNode, n.Namespace, netip.Addr{}, near, far)
	return flows
}

// fates is the ways in which a flow's connections really end.
type fates uint8

const (
	arrives fates = 1 << iota
	// diverted is an answer from a server that the flow is not for.
	diverted
	fails
)

func (f fates) String() string {
	var words []string
	for i, word := range []string{"arrives", "diverted", "fails"} {
		if f&(1<<i) != 0 {
			words = append(words, word)
		}
	}
	return strings.Join(words, "+")
}

// seen is what really becomes of a flow. servers lists, in order, those that answer.
type seen struct {
	fates
	servers []netip.AddrPort
}

func (s seen) String() string { return fmt.Sprint(s.fates, s.servers) }

// lacks reports whether some connections fail, and a server doesn't answer that does in another census.
func (s seen) lacks(other seen) bool {
	return s.fates&fails != 0 && slices.ContainsFunc(other.servers, func(a netip.AddrPort) bool { return !slices.Contains(s.servers, a) })
}

// A census holds that for some flows.
type census map[flow]seen

// takeCensus calls each flow until it has seen all its endpoints. It misses one in three once in 10^7 times.
func takeCensus(t *testing.T, c *lab.Cluster, flows []flow) census {
	t.Helper()
	const enough = 40
	all := census{}
	for _, fl := range flows {
		var s seen
		// A client of "sticky" stays with one endpoint, and which that is tells nothing.
		for i := 0; i == 0 || i < enough && len(s.servers) < fl.endpoints && fl.service != "sticky"; i++ {
			r := c.Call(t, fl.Connection)
			fate := fl.fateOf(r)
			if s.fates |= fate; fate != fails && fl.service != "sticky" && !slices.Contains(s.servers, r.Server) {
				s.servers = append(s.servers, r.Server)
			}
		}
		slices.SortFunc(s.servers, netip.AddrPort.Compare)
		all[fl] = s
	}
	return all
}

// stranger numbers the endpoint that is no Service's.
const stranger = 99

func (f flow) fateOf(r lab.Result) fates {
	forService := f.service != "" && r.Server.Port() != f.To.Port()
	switch {
	case r.Fate == lab.Opened && f.endpoints == 0 && f.service != "empty" && f.answersHTTP(): // a healthCheckNodePort
		return arrives
	case r.Fate != lab.Answered:
		return fails
	case r.Server.Addr() == lab.EndpointIP(inet.FamilyOf(f.To.Addr()), stranger):
		return diverted
	case forService || f.service == "" && r.Server == f.To:
		return arrives
	case f.service == "":
		return diverted
	}
	return fails // the node itself answers a NodePort that no rule takes
}

// answersHTTP tells an open port from one that lets only the first packet in.
func (f flow) answersHTTP() bool {
	const patience = 3 * time.Second
	dialer := net.Dialer{
		Timeout: patience, LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(f.Source, 0)),
		Control: func(_, _ string, c syscall.RawConn) error {
			return c.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_FREEBIND, 1) })
		},
	}
	return f.service != "" && nil == f.From.Do(func() error {
		conn, err := dialer.Dial("tcp", f.To.String())
		if err != nil {
			return err
		}
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(patience))
		_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
		_, err = conn.Read(make([]byte, 1))
		return err
	})
}

// A claim says that some of an origin's connections to a Service are lost, or gained. Other traffic has no service.
type claim struct {
	family  string
	from    origin
	service string
	// way is toLocalhost or toSecondAddress, whose origin is left out, or else empty.
	way    frontendKind
	gained bool
}

func (c claim) String() string {
	return fmt.Sprintf("%s %s from %q to %q %s", map[bool]string{false: "lost", true: "gained"}[c.gained], c.family, c.from, c.service, c.way)
}

// claims holds, for each, the flows or the findings that it comes from.
type claims map[claim][]string

// changesTo returns what really differs in a later census.
func (before census) changesTo(after census) claims {
	all := claims{}
	for fl, was := range before {
		is := after[fl]
		c := claim{family: inet.FamilyOf(fl.To.Addr()).String(), from: fl.origin, service: fl.service}
		if fl.kind == toLocalhost || fl.kind == toSecondAddress {
			c.from, c.way = "", fl.kind
		}
		lost := was.fates&^is.fates&^fails != 0 || is.fates&^was.fates&fails != 0 || is.lacks(was)
		if c.gained = !lost; lost || was.fates != is.fates || was.lacks(is) {
			all[c] = append(all[c], fmt.Sprintf("%v: was %v, is %v", fl, was, is))
		}
	}
	return all
}

// without returns the claims that fail a test.
func (all claims) without(test func(claim) bool) claims {
	rest := maps.Clone(all)
	maps.DeleteFunc(rest, func(c claim, _ []string) bool { return test(c) })
	return rest
}

func (all claims) has(c claim) bool { return all[c] != nil }

func (all claims) String() string {
	var lines []string
	for c, sources := range all {
		lines = append(lines, fmt.Sprintf("\t%v, as in %s", c, slices.Min(sources)))
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}
