package lab

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"time"

	"proxyhealth_exporter/internal/node/inet"
)

// StaleAfter is the lab's default for --health.stale-after.
const StaleAfter = 3 * time.Second

// State is a family's state, as /healthz spells it.
type State string

// The states. Any matches them all.
const (
	Healthy State = "healthy"
	Stale   State = "stale"
	Unused  State = "unused"
	Unknown State = "unknown"
	Any     State = "any"
)

// ExporterOptions choose how the exporter runs. All are optional.
type ExporterOptions struct {
	// StaleAfter defaults to [StaleAfter]. A negative value leaves the flag out.
	StaleAfter time.Duration
	// Addr is where it listens. The default is a free port on the node's loopback.
	Addr string
	// NoAPI leaves out the kubeconfig.
	NoAPI bool
	// NoRace leaves out the race detector, for tests that take many nodes through many cases.
	NoRace bool
	// Token replaces [ExporterToken], and NodeName the right name.
	Token, NodeName string
	// Flags and Env are added to the lab's. A flag cannot be given twice.
	Flags, Env []string
	// Under is a command that executes the exporter, such as setpriv with its flags.
	Under []string
}

// Exporter is a running proxyhealth_exporter.
type Exporter struct {
	*Process
	// URL is its address, inside the namespace.
	URL string
	// Relay carries its connections to the API server, and Kubeconfig points at
	// that. Both are zero without an API.
	Relay      *Relay
	Kubeconfig string
}

// StartExporter starts the exporter on the node, and waits until it answers.
// A race report or a panic in its log fails the test.
func (c *Cluster) StartExporter(t TB, o ExporterOptions) *Exporter {
	t.Helper()
	o.NodeName = cmp.Or(o.NodeName, c.Name)
	if o.NoAPI {
		return c.Namespace.StartExporter(t, o)
	}
	relay, kubeconfig := c.Connect(t, cmp.Or(o.Token, ExporterToken))
	o.Flags = append([]string{"--kubeconfig=" + kubeconfig}, o.Flags...)
	e := c.Namespace.StartExporter(t, o)
	e.Relay, e.Kubeconfig = relay, kubeconfig
	return e
}

// StartExporter is [Cluster.StartExporter] with no API.
func (n *Namespace) StartExporter(t TB, o ExporterOptions) *Exporter {
	t.Helper()
	binary := RacingBinary(t)
	if o.NoRace {
		binary = ExporterBinary(t)
	}
	argv := slices.Concat(o.Under, []string{binary})
	if o.Addr == "" {
		l := n.Listen(t, "127.0.0.1:0")
		o.Addr = l.Addr().String()
		must(t, l.Close())
	}
	argv = append(argv, "--web.listen-address="+o.Addr, "--node-name="+cmp.Or(o.NodeName, NodeName))
	if o.StaleAfter >= 0 {
		argv = append(argv, "--health.stale-after="+cmp.Or(o.StaleAfter, StaleAfter).String())
	}
	cmd := n.Command(argv[0], append(argv[1:], o.Flags...)...)
	cmd.Env = append(cmd.Env, o.Env...)
	e := &Exporter{Process: n.StartCommand(t, cmd), URL: "http://" + o.Addr}
	t.Cleanup(func() {
		e.Kill()
		log := e.Log()
		crash := regexp.MustCompile(`WARNING: DATA RACE|(?m:^(panic|fatal error): )|http: panic serving`)
		if at := crash.FindStringIndex(log); at != nil {
			t.Errorf("the exporter crashed or raced:\n%.8000s", log[at[0]:])
		}
	})
	e.Eventually(t, func() error {
		_, _, err := n.Get(e.URL + "/-/healthy")
		return err
	})
	return e
}

// Get fetches a path from the exporter.
func (e *Exporter) Get(t TB, path string) (code int, body string) {
	t.Helper()
	code, b, err := e.ns.Get(e.URL + path)
	must(t, err)
	return code, string(b)
}

// Metrics scrapes the exporter.
func (e *Exporter) Metrics(t TB) Metrics {
	t.Helper()
	return e.ns.Scrape(t, e.URL+"/metrics")
}

// Health is an answer from /healthz.
type Health struct {
	Code     int                     `json:"-"`
	Body     string                  `json:"-"`
	Healthy  bool                    `json:"healthy"`
	Families map[string]FamilyHealth `json:"families"`
}

// FamilyHealth is one family's part of a [Health].
type FamilyHealth struct {
	State      State    `json:"state"`
	Backend    Backend  `json:"backend"`
	Generation uint64   `json:"generation"`
	LagSeconds float64  `json:"lag_seconds"`
	Reasons    []string `json:"reasons"`
	Blocked    []string `json:"blocked"`
	Evidence   []string `json:"evidence"`
	Message    string   `json:"message"`
}

// Family returns one family's part.
func (h Health) Family(f inet.Family) FamilyHealth { return h.Families[f.String()] }

// Is returns an error unless the families have these states.
func (h Health) Is(v4, v6 State) error {
	want := inet.PerFamily[State]{v4, v6}
	for _, f := range inet.Families() {
		if want[f] != Any && h.Family(f).State != want[f] {
			return fmt.Errorf("want IPv4 %s and IPv6 %s, got %s", v4, v6, h.Body)
		}
	}
	return nil
}

// Health fetches /healthz, and fails if its status code contradicts its body.
func (e *Exporter) Health(t TB) Health {
	t.Helper()
	var h Health
	h.Code, h.Body = e.Get(t, "/healthz")
	if err := json.Unmarshal([]byte(h.Body), &h); err != nil {
		t.Fatalf("/healthz: %v: %s", err, h.Body)
	}
	want := http.StatusOK
	for _, f := range inet.Families() {
		if got := h.Family(f); got.State != Healthy && got.State != Unused || len(got.Blocked) > 0 {
			want = http.StatusServiceUnavailable
		}
	}
	if h.Code != want || h.Healthy != (want == http.StatusOK) {
		t.Fatalf("/healthz answered %d with %s", h.Code, h.Body)
	}
	return h
}

// Await waits until the families have these states.
func (e *Exporter) Await(t TB, v4, v6 State) (h Health) {
	t.Helper()
	e.Eventually(t, func() error {
		h = e.Health(t)
		return h.Is(v4, v6)
	})
	return h
}

// AwaitFault waits until f is stale, for this reason among others, with the other family healthy.
func (e *Exporter) AwaitFault(t TB, f inet.Family, reason string) (h Health) {
	t.Helper()
	e.Eventually(t, func() error {
		h = e.Health(t)
		if got := h.Family(f); got.State != Stale || !slices.Contains(got.Reasons, reason) ||
			h.Family(f.Other()).State != Healthy {
			return fmt.Errorf("want %v alone stale with %s, got %s", f, reason, h.Body)
		}
		return nil
	})
	return h
}

// AwaitSynced waits until both families pass with no mismatch of any age. A
// change that the exporter has yet to hear of does not hold it up.
func (e *Exporter) AwaitSynced(t TB) (h Health) {
	t.Helper()
	e.Eventually(t, func() error {
		h = e.Health(t)
		m := e.Metrics(t)
		if !h.Healthy || m.Sum(t, "proxyhealth_mismatches") != 0 {
			return fmt.Errorf("want no mismatch, got %s\n%v", h.Body, m.Select("proxyhealth_mismatches"))
		}
		return nil
	})
	return h
}

// Hold fails unless the families keep these states for d.
func (e *Exporter) Hold(t TB, d time.Duration, v4, v6 State) {
	t.Helper()
	Consistently(t, d, func() error { return e.Health(t).Is(v4, v6) })
}
