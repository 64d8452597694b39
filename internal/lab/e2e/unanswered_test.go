package e2e

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// recent is some recent connections, as /status and trace give them.
type recent struct{ Answered, Unanswered int }

// requireSilenceShown looks at all but the metrics while the peer cut is silent.
func (p *peersLab) requireSilenceShown(t *testing.T) {
	t.Helper()
	v4, v6 := p.findings(t, inet.IPv4), p.findings(t, inet.IPv6)
	i := slices.IndexFunc(v6.SilentPeers, func(s silentPeer) bool { return s.Node == "cut" })
	if i < 0 || v6.SilentPeers[i].Unanswered < 2 || time.Since(v6.SilentPeers[i].Since) > time.Minute {
		t.Errorf("IPv6's silent peers are %+v", v6.SilentPeers)
	}
	// The quiet stories would prove nothing if their connections had been answered.
	for _, peer := range []string{"policy", "denied-1", "denied-2", "drained", "shut-down"} {
		if !slices.ContainsFunc(v4.Unanswered, func(u unansweredEndpoint) bool { return u.Node == peer && u.Answered == 0 }) {
			t.Errorf("no connection to %s went unanswered: %+v", peer, v4.Unanswered)
		}
	}
	for _, peer := range []string{"cut", "one-way", "scanned", "idle"} {
		if slices.ContainsFunc(v4.Unanswered, func(u unansweredEndpoint) bool { return u.Node == peer }) {
			t.Errorf("connections to %s count as unanswered: %+v", peer, v4.Unanswered)
		}
	}
	mute := func(u unansweredEndpoint) bool {
		return u.Service == "default/resolver" && u.Endpoint == endpoint(inet.IPv4, muteResolver) && u.Node == "peer-95"
	}
	if !slices.ContainsFunc(v4.Unanswered, mute) {
		t.Errorf("the mute resolver is not among %+v", v4.Unanswered)
	}
	for path, want := range map[string]string{
		"/status":                       `but a peer is silent(?s).*cut answered none of .*default/cart \(pod pod-92 on peer-92\)`,
		"/status?service=default/cut-a": `"findings":\[{"ip_family":"IPv6","kind":"unanswered","description":"[^"]* on cut\)[^"]*"}\]`,
		"/healthz?verbose":              `^{"healthy":true.*"IPv6":.*"silent_peers":\[[^]]*"cut"`,
		"/healthz":                      `"message":"[^"]*"}},"kube_proxy_version"`,
	} {
		code, body := p.exporter.Get(t, path)
		if code != http.StatusOK || !regexp.MustCompile(want).MatchString(body) || hasAddr(body, lab.PodIP(inet.IPv6)) {
			t.Errorf("%s gives %d, and lacks %s or names a client:\n%s", path, code, want, body)
		}
	}
}

func hasAddr(text string, a netip.Addr) bool {
	return regexp.MustCompile(regexp.QuoteMeta(a.String()) + `\b`).MatchString(text)
}

// callMany makes some connections to a Service, and returns what the client saw, once a lost one counts as such.
func callMany(t *testing.T, c *lab.Cluster, conn lab.Connection, calls int) (seen recent) {
	t.Helper()
	c.Run(t, "conntrack", "--flush")
	for range calls {
		if c.Call(t, conn).Fate == lab.Answered {
			seen.Answered++
		} else {
			seen.Unanswered++
		}
	}
	time.Sleep(4 * time.Second)
	return seen
}

// requireOneDeafEndpoint holds a trace's counts to what the client saw.
func requireOneDeafEndpoint(t *testing.T, tr traced, deaf netip.AddrPort, seen recent) {
	t.Helper()
	var sum recent
	for _, o := range tr.Outcomes {
		if o.Recent == nil || (o.Recent.Unanswered > 0) != (o.Endpoint == deaf) || o.Endpoint == deaf && o.Recent.Answered > 0 {
			t.Fatalf("%v has %+v: %+v", o.Endpoint, o.Recent, tr)
		}
		sum.Answered, sum.Unanswered = sum.Answered+o.Recent.Answered, sum.Unanswered+o.Recent.Unanswered
	}
	if sum != seen || !strings.Contains(tr.Description, fmt.Sprintf("%d of %d recent", seen.Unanswered, seen.Answered+seen.Unanswered)) {
		t.Errorf("the client saw %+v, and the trace has %+v: %s", seen, sum, tr.Description)
	}
}

func (p *peersLab) testOneInThree(t *testing.T) {
	const f = inet.IPv6
	// This client is no endpoint, and is not the pod by which the node's interfaces are known.
	conn := lab.Connection{From: p.LocalPod(1), Source: lab.LocalIP(f, 5), Protocol: inet.TCP, To: p.frontends["cart"][f]}
	seen := callMany(t, p.Cluster, conn, 60)
	snapshot := takeSnapshot(t, p.Cluster, p.exporter, lab.NodeName)
	to, from := "--to=default/cart", "--from="+conn.Source.String()
	live := p.traces(t, 0, to, from)[0]
	requireOneDeafEndpoint(t, live, endpoint(f, deafCart), seen)
	if o := live.Outcomes[0]; o.OfClient == nil || *o.OfClient != *o.Recent || o.SeenAs != conn.Source {
		t.Errorf("the client's own connections are %+v", o)
	}

	saved := "--snapshot=" + p.WriteFile(t, "node.tar.gz", string(snapshot))
	requireOneDeafEndpoint(t, p.traces(t, 0, to, from, saved)[0], endpoint(f, deafCart), seen)
	text := p.trace(t, 0, to, saved)
	t.Log(text)
	row := fmt.Sprintf("%v  pod pod-92 on peer-92  %d UNANSWERED, 0 answered\n", endpoint(f, deafCart), seen.Unanswered)
	if !strings.Contains(text, row) || !strings.Contains(text, "right by the rules, but UNANSWERED") {
		t.Errorf("the trace lacks %q, or calls it correct", row)
	}
	want := []unansweredEndpoint{{"default/cart", endpoint(f, deafCart), "pod-92", "peer-92", recent{Unanswered: seen.Unanswered}}}
	if got := parseFindings(t, f, checkSaved(t, snapshot)).Unanswered; !slices.Equal(got, want) {
		t.Errorf("check of the snapshot lists %+v, want %+v", got, want)
	}
	packed, err := gzip.NewReader(bytes.NewReader(snapshot))
	must(t, err)
	all, err := io.ReadAll(packed)
	must(t, err)
	// The lab gives the node a permanent neighbour for each pod, which is no trace of a connection.
	for line := range strings.Lines(regexp.MustCompile(`(?s)host\.json\x00.*?\n}\n`).ReplaceAllString(string(all), "")) {
		if hasAddr(line, conn.Source) {
			t.Errorf("the snapshot has the client's address: %.300s", line)
		}
	}
}

// mendStaleFlows runs the remedy for stale UDP flows, twice, and requires it to delete those and no others.
func (n *node) mendStaleFlows(t *testing.T, f inet.Family, pinnedTo netip.AddrPort, stale int) {
	t.Helper()
	flows := func() []string {
		listed := n.Run(t, "conntrack", "-L", "-p", "udp", "-f", strings.ToLower(f.String()))
		return regexp.MustCompile(`src=.*dport=\d+`).FindAllString(listed, -1)
	}
	before, warnings := flows(), n.findings(t, f).Warnings
	w := warnings[slices.IndexFunc(warnings, func(w warning) bool { return w.Reason == "stale_udp_flows" })]
	if !strings.Contains(w.Description, "default/dns") || !strings.Contains(w.Description, pinnedTo.String()) {
		t.Errorf("%s: the warning says: %s", n.Name, w.Description)
	}
	for _, command := range w.Remedy {
		n.Run(t, "sh", "-c", command)
		_, _ = n.Try("", "sh", "-c", command) // conntrack fails when there is nothing to delete
	}
	after := flows()
	isCurrent := func(flow string) bool { return strings.Contains(flow, fmt.Sprintf("src=%v ", lab.EndpointIP(f, 1))) }
	if len(after) != len(before)-stale || !slices.ContainsFunc(after, isCurrent) {
		t.Errorf("%s: of\n%s\n%q leave\n%s", n.Name, strings.Join(before, "\n"), w.Remedy, strings.Join(after, "\n"))
	}
}
