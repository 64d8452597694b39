package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

func apiObjects(clusterIP string, servers ...string) (*service.Service, *service.Slice) {
	svc := &service.Service{Ports: []service.Port{{Name: "https", Port: 443}}}
	addr := netip.MustParseAddr(clusterIP)
	svc.ClusterIPs[inet.FamilyOf(addr)] = addr
	slice := &service.Slice{Ports: []service.Port{{Name: "https", Port: 6443}}}
	for _, s := range servers {
		slice.Endpoints = append(slice.Endpoints, service.Endpoint{Addr: netip.MustParseAddr(s), Ready: true})
	}
	return svc, slice
}

func TestOnlyTheClusterIPIsReplaced(t *testing.T) {
	for _, tc := range []struct {
		host, dialled string
		want          []string
	}{
		{"[fd00::1]", "[fd00::1]:443", []string{"[fd01::7]:6443", "[fd00::1]:443"}},
		{"[fd00::1]:443", "192.0.2.9:3128", []string{"192.0.2.9:3128"}}, // an HTTP proxy
		{"[fd00::1]:8443", "[fd00::1]:8443", []string{"[fd00::1]:8443"}},
		{"[fd00::2]", "[fd00::2]:443", []string{"[fd00::2]:443"}},
		{"api.example", "api.example:443", []string{"api.example:443"}},
	} {
		s := newServers(&url.URL{Host: tc.host})
		s.learn(apiObjects("fd00::1", "fd01::7"))
		s.learn(apiObjects("fd00::1")) // the last server restarts
		same(t, tc.want, s.candidates(tc.dialled))
	}
}

// The one real server stands behind each address here, through a relay of its own.
func testServers(t *testing.T, c *lab.Cluster) {
	const clusterIP, second, impostor, blackhole = "10.96.0.1:443", "192.0.2.2:6443", "192.0.2.3:6443", "192.0.2.4:6443"
	first := netip.AddrPortFrom(lab.NodeIP(inet.IPv4), 6443).String()
	r := newRig(t, c, true)
	relays, routes := map[string]*lab.Relay{}, map[string]string{}
	for _, address := range []string{clusterIP, first, second} {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		r.must(err)
		relays[address] = lab.NewRelay(t, l, dialAPI(c))
		routes[address] = l.Addr().String()
	}
	var greeted atomic.Bool
	other := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		t.Error("a server with another certificate got a request")
	}))
	other.Config.ErrorLog = log.New(io.Discard, "", 0)
	other.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		greeted.Store(true)
		return nil, nil
	}}
	other.StartTLS()
	t.Cleanup(other.Close)
	routes[impostor] = other.Listener.Addr().String()

	cfg := &rest.Config{Host: "https://" + clusterIP, BearerToken: lab.ExporterToken}
	cfg.CAData = c.CA
	cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		if address == blackhole {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		return new(net.Dialer).DialContext(ctx, network, routes[address])
	}
	var err error
	r.Watcher, err = New(cfg, r.opts)
	r.must(err)
	r.client.timing.connect = 6 * time.Second // a slow handshake would count against a good server
	r.pingAfter(3 * time.Second)
	r.start()
	step := 0
	follows := func(via string) {
		t.Helper()
		r.must(r.await(t.Context(), lab.Patience, func() error {
			for _, f := range r.feeds() {
				if s := f.stream; s == nil || !s.lasted || s.exchange.conn.Load().address != via {
					return errors.New("a watch does not go to " + via)
				}
			}
			return nil
		}))
		step++
		name := fmt.Sprint("sv", step)
		c.Apply(t, lab.Service(name))
		r.expect(name, name)
	}
	listed := func(addresses ...string) {
		r.client.servers.mu.Lock()
		defer r.client.servers.mu.Unlock()
		r.client.servers.direct, r.client.servers.failed = slices.Clone(addresses), map[string]time.Time{}
	}
	follows(first)

	listed(first, second)
	relays[first].Silence()
	follows(second)

	listed(blackhole, impostor, second)
	relays[second].Refuse()
	follows(clusterIP)
	if !greeted.Load() {
		t.Error("the server with another certificate was never tried")
	}

	relays[second].Resume()
	relays[clusterIP].Refuse()
	follows(second)
}
