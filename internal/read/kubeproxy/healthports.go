package kubeproxy

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"proxyhealth_exporter/internal/read/poll"
)

const (
	// portsEachRound bounds a round's cost. With more ports than this, they take turns.
	portsEachRound = 128
	portsAtOnce    = 32
)

// HealthAnswer is what a healthCheckNodePort said to a load balancer's kind of probe.
type HealthAnswer struct {
	At time.Time `json:"time"`
	// Code is 0 if nothing answered, and -1 if what answered was not kube-proxy.
	Code int `json:"code"`
}

// HealthAnswers holds each port's latest answer.
type HealthAnswers map[netip.AddrPort]HealthAnswer

// HealthPorts is the addresses to probe, which must be this node's own.
type HealthPorts struct {
	All []netip.AddrPort
	// Urgent lists those with no answer yet, or a wrong one. They don't wait for their turn,
	// or a wrong answer that was brief could stand until it looked overdue.
	Urgent []netip.AddrPort
}

// NewHealthPorts returns a loop that probes the addresses that ports gives.
// kube-proxy answers there itself, so no Service gets a packet.
func NewHealthPorts(
	ports func() HealthPorts, interval time.Duration, wake <-chan struct{}, notify func(),
) *poll.Loop[HealthAnswers] {
	client := &http.Client{
		Timeout:       RequestTimeout,
		Transport:     &http.Transport{DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 8 << 10},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return poll.New(poll.Options[HealthAnswers]{
		Read: func(ctx context.Context, last HealthAnswers) (HealthAnswers, error) {
			return askHealthPorts(ctx, client, ports(), last), nil
		},
		Deadline: 2 * RequestTimeout * portsEachRound / portsAtOnce,
		Rest:     func(poll.Round) time.Duration { return interval },
		Wake:     wake, Notify: notify,
		Changed: func(before, after HealthAnswers) bool {
			for port, a := range after {
				if b, ok := before[port]; !ok || a.Code != b.Code {
					return true
				}
			}
			return false
		},
	})
}

// askHealthPorts asks the urgent ones and then those that have waited longest, and keeps the last answers of the rest.
func askHealthPorts(ctx context.Context, client *http.Client, ports HealthPorts, last HealthAnswers) HealthAnswers {
	answers := make(HealthAnswers, len(ports.All))
	for _, port := range ports.All {
		if a, ok := last[port]; ok {
			answers[port] = a
		}
	}
	inTurn := func(some []netip.AddrPort) []netip.AddrPort {
		return slices.SortedFunc(slices.Values(some), func(a, b netip.AddrPort) int { return last[a].At.Compare(last[b].At) })
	}
	asked := map[netip.AddrPort]bool{}
	var (
		mu sync.Mutex
		g  errgroup.Group
	)
	g.SetLimit(portsAtOnce)
	for _, port := range slices.Concat(inTurn(ports.Urgent), inTurn(ports.All)) {
		if asked[port] || len(asked) == portsEachRound {
			continue
		}
		asked[port] = true
		g.Go(func() error {
			a := HealthAnswer{At: time.Now(), Code: askHealthPort(ctx, client, port)}
			mu.Lock()
			defer mu.Unlock()
			answers[port] = a
			return nil
		})
	}
	_ = g.Wait() // a failure is an answer
	return answers
}

func askHealthPort(ctx context.Context, client *http.Client, port netip.AddrPort) (code int) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+port.String()+"/healthz", nil)
	if err != nil {
		return 0
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0
	}
	defer func() { _ = resp.Body.Close() }()
	var body struct{ LocalEndpoints *int }
	if json.NewDecoder(io.LimitReader(resp.Body, 4<<10)).Decode(&body) != nil || body.LocalEndpoints == nil {
		return -1
	}
	return resp.StatusCode
}
