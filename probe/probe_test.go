package probe

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/iptsave"
	"proxyhealth_exporter/internal/read/kernel/conntrack"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/explain"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/ruletext"
)

const staleAfter = time.Minute

// scriptedNode has one IPv4 Service. Its readers are always current, unless edit says otherwise.
type scriptedNode struct {
	t     *testing.T
	probe *Probe
	wake  source.Bell

	mu       sync.Mutex
	log      bytes.Buffer
	tables   []*ruleset.Table
	objects  service.Cluster
	edit     func(*snapshot.Snapshot)
	confirm  func(context.Context) error
	confirms int
}

func startNode(t *testing.T) *scriptedNode {
	n := &scriptedNode{t: t, wake: source.NewBell(), edit: func(*snapshot.Snapshot) {}}
	n.confirm = func(context.Context) error { return nil }
	name, ports := service.Name{Namespace: "secret", Name: "cart"}, []service.Port{{Protocol: inet.TCP, Port: 80}}
	var log service.Log
	for _, change := range []service.Change{
		{Node: &service.Node{}},
		{Service: &service.Service{Name: name, Ports: ports, ClusterIPs: inet.PerFamily[netip.Addr]{netip.MustParseAddr("10.96.0.1")}}},
		{Slice: &service.Slice{Name: "a", Service: name, Ports: ports, Endpoints: []service.Endpoint{{Addr: netip.MustParseAddr("10.0.0.1"), Ready: true, HasNode: true}}}},
	} {
		log.Apply(change)
	}
	n.objects = log.Cluster()
	n.write("10.0.0.1", "ACCEPT")
	n.probe = New(Options{
		Node: n, FailOn: report.DefaultFailOn(), Logger: slog.New(slog.NewTextHandler(n, nil)),
		Settings: verdict.Settings{StaleAfter: staleAfter},
	})
	go n.probe.Run(t.Context())
	n.expect(time.Second, verdict.Healthy)
	return n
}

func (n *scriptedNode) locked(fn func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	fn()
}

// write sets the Service's endpoint in the kernel, and the policy of the forward hook.
func (n *scriptedNode) write(endpoint, policy string) {
	dumps, err := iptsave.ParseDumps("*nat\n:PREROUTING ACCEPT\n:OUTPUT ACCEPT\n:KUBE-SERVICES -\n" +
		"-A PREROUTING -j KUBE-SERVICES\n-A OUTPUT -j KUBE-SERVICES\n" +
		"-A KUBE-SERVICES -d 10.96.0.1/32 -p tcp --dport 80 -j DNAT --to-destination " + endpoint + ":80\nCOMMIT\n" +
		"*filter\n:FORWARD " + policy + "\nCOMMIT\n")
	if err != nil {
		n.t.Fatal(err)
	}
	n.locked(func() { n.tables = dumps[0].Tables })
}

func (n *scriptedNode) Write(p []byte) (int, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.log.Write(p)
}

func (n *scriptedNode) Snapshot() *snapshot.Snapshot {
	n.mu.Lock()
	up := source.Status{Tried: true, AsOf: time.Now()}
	s := &snapshot.Snapshot{At: up.AsOf, HostStatus: up}
	s.API = snapshot.API{Given: true, Synced: true, Cluster: n.objects}
	s.KubeProxy.Status = up
	for _, f := range inet.Families() {
		s.Rules[f] = []snapshot.Rules{
			{Source: source.Legacy, Backends: []dataplane.Backend{dataplane.BackendLegacy}, Snapshot: ruleset.Snapshot{Status: up, Tables: n.tables}},
			{Source: source.IPVS, Snapshot: ruleset.Snapshot{Status: up}},
		}
	}
	edit := n.edit
	n.mu.Unlock()
	edit(s)
	return s
}

func (n *scriptedNode) Confirm(ctx context.Context, _ service.Name) error {
	var confirm func(context.Context) error
	n.locked(func() { confirm, n.confirms = n.confirm, n.confirms+1 })
	return confirm(ctx)
}

func (n *scriptedNode) Wake() source.Bell                        { return n.wake }
func (*scriptedNode) Beat() time.Duration                        { return time.Second }
func (*scriptedNode) AskHealthPorts(kubeproxy.HealthPorts, bool) {}
func (*scriptedNode) Conntrack() *conntrack.Reading              { return nil }
func (*scriptedNode) NFAcct(*snapshot.Snapshot) ([]report.Accounted, source.Status) {
	return nil, source.Status{}
}

func (*scriptedNode) Text(context.Context) (ruletext.Source, func()) {
	return &ruletext.Saved{}, func() {}
}

func (n *scriptedNode) healthz(query string) (int, explain.Health, string) {
	w := httptest.NewRecorder()
	n.probe.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/healthz"+query, nil))
	var body struct{ Families map[string]explain.Health }
	_ = json.Unmarshal(w.Body.Bytes(), &body) // an error is plain text
	return w.Code, body.Families["IPv4"], w.Body.String()
}

// expect waits, and then checks IPv4's state. It returns its message.
func (n *scriptedNode) expect(wait time.Duration, want verdict.State) string {
	n.t.Helper()
	time.Sleep(wait)
	synctest.Wait()
	code, got, body := n.healthz("")
	if got.State != want || (code == http.StatusOK) != want.Passes() || strings.Contains(body, "secret") {
		n.t.Fatalf("want %s and no Service's name, got %d %s", want, code, body)
	}
	return got.Message
}

func (n *scriptedNode) loggedOnce(text string) {
	n.t.Helper()
	n.locked(func() {
		if got := strings.Count(n.log.String(), text); got != 1 {
			n.t.Errorf("%d lines have %q:\n%s", got, text, &n.log)
		}
	})
}

func TestAReaderThatFallsSilentIsNoEvidence(t *testing.T) {
	for name, silence := range map[source.Name]func(*snapshot.Snapshot, time.Time){
		source.IPVS: func(s *snapshot.Snapshot, last time.Time) { s.Rules[inet.IPv4][1].Status.AsOf = last },
		source.Host: func(s *snapshot.Snapshot, last time.Time) { s.HostStatus.AsOf = last },
	} {
		synctest.Test(t, func(t *testing.T) {
			n, last := startNode(t), time.Now()
			n.locked(func() { n.edit = func(s *snapshot.Snapshot) { silence(s, last) } })
			n.expect(staleAfter-time.Second, verdict.Healthy)
			if message := n.expect(3*time.Second, verdict.Unknown); !strings.Contains(message, string(name)) {
				t.Errorf("the message is %q", message)
			}
		})
	}
}

func TestAReadErrorIsLoggedButNotPublished(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, failed := startNode(t), source.Status{Tried: true, AsOf: time.Now(), Err: errors.New(`read "service-secret/cart"`)}
		n.locked(func() { n.edit = func(s *snapshot.Snapshot) { s.Rules[inet.IPv4][0].Status = failed } })
		n.expect(staleAfter+2*time.Second, verdict.Unknown)
		n.loggedOnce(`msg="Can't read the kernel" ip_family=IPv4 source=iptables-legacy err="read \"service-secret/cart\""`)
	})
}

func TestALoopThatHangsIsUnknown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := startNode(t)
		n.locked(func() { n.edit = func(*snapshot.Snapshot) { <-t.Context().Done() } })
		n.expect(staleAfter+haltedAfter+2*time.Second, verdict.Unknown)
	})
}

func TestAStuckKernelCostsOneConfirmationAndOneTransition(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := startNode(t)
		n.write("10.0.0.9", "ACCEPT")
		n.expect(staleAfter-time.Second, verdict.Healthy)
		n.expect(time.Hour, verdict.Stale)
		n.loggedOnce("from=healthy state=stale")
		n.loggedOnce(`msg="Rules changed" ip_family=IPv4 effect=broke`)
		n.mu.Lock()
		defer n.mu.Unlock()
		if n.confirms != 2 {
			t.Errorf("%d confirmations, want one for the drift and one for the verdict", n.confirms)
		}
	})
}

func TestAConfirmationThatNeverComesIsNotGreen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := startNode(t)
		n.locked(func() { n.confirm = func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() } })
		n.write("10.0.0.9", "ACCEPT")
		n.expect(staleAfter+3*time.Second, verdict.Unknown)
	})
}

func TestANodeThatNeverHadKubeProxyNamesItsReplacement(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := startNode(t)
		wiped := func(s *snapshot.Snapshot) {
			s.Host, s.KubeProxy.Status = &network.Host{Replacement: network.Cilium}, source.Status{Tried: true}
			s.Rules[inet.IPv4][0].Tables, s.Rules[inet.IPv6][0].Tables = nil, nil
		}
		n.locked(func() { n.edit = wiped })
		n.expect(2*staleAfter, verdict.Stale) // here kube-proxy has been seen

		judge := verdict.NewJudge(verdict.Settings{StaleAfter: staleAfter})
		s := n.Snapshot()
		r := report.New(s, judge.Next(s, nil))
		if f := &r.Families[inet.IPv4]; f.State() != verdict.Unknown || !strings.Contains(explain.Message(r, f), "Cilium") {
			t.Errorf("%s: %s", f.State(), explain.Message(r, f))
		}
	})
}

func TestFailOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := startNode(t)
		n.write("10.0.0.1", "DROP")
		n.expect(staleAfter-time.Second, verdict.Healthy)
		if code, got, _ := n.healthz("?fail_on=blocked"); code != http.StatusOK || got.Blocked == nil || len(got.Blocked) > 0 {
			t.Errorf("a young block gives %d, %+v", code, got)
		}
		time.Sleep(3 * time.Second)
		n.loggedOnce(`msg="Traffic is blocked" ip_family=IPv4 cause=firewall`)
		for query, want := range map[string]int{
			"": 503, "?ip_family=IPv6": 200,
			"?fail_on=blocked": 503, "?fail_on=stale,blocked": 503, "?fail_on=stale&fail_on=blocked": 503, "?fail_on=stale,unknown": 200,
			"?fail_on=blocked&ip_family=IPv6": 200, "?fail_on=": 400, "?fail_on=healthy": 400,
		} {
			if code, _, body := n.healthz(query); code != want {
				t.Errorf("%s gives %d, want %d: %s", query, code, want, body)
			}
		}
	})
}
