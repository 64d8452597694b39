package kubeproxy

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"
	"time"
)

func TestHealthPortsTakeTurnsBehindTheUrgent(t *testing.T) {
	serve := func(code int, body string) netip.AddrPort {
		s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(code)
			fmt.Fprint(w, body)
		}))
		t.Cleanup(s.Close)
		return netip.MustParseAddrPort(s.Listener.Addr().String())
	}
	urgent, stranger := serve(http.StatusServiceUnavailable, `{"localEndpoints": 0}`), serve(http.StatusOK, "hello")
	ports := HealthPorts{All: []netip.AddrPort{urgent, stranger}, Urgent: []netip.AddrPort{urgent}}
	for range portsEachRound {
		ports.All = append(ports.All, serve(http.StatusOK, `{"localEndpoints": 1}`))
	}
	loop := NewHealthPorts(func() HealthPorts { return ports }, time.Hour, nil, nil)

	loop.Once(t.Context())
	first := loop.Latest().Value
	loop.Once(t.Context())
	second := loop.Latest().Value
	if len(first) != portsEachRound || len(second) != len(ports.All) || !second[urgent].At.After(first[urgent].At) {
		t.Errorf("%d answers, then %d; the urgent one at %v, then %v", len(first), len(second), first[urgent].At, second[urgent].At)
	}
	if got := [...]int{second[urgent].Code, second[stranger].Code, second[ports.All[2]].Code}; got != [...]int{503, -1, 200} {
		t.Errorf("got the codes %v", got)
	}
}
