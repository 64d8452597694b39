package cluster

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/judge/service"
)

// avoidFor is how long an address that failed is tried after the others.
const avoidFor = 5 * time.Minute

// apiService names the Service, and the EndpointSlice, that the API servers keep for themselves.
func apiService() service.Name {
	return service.Name{Namespace: metav1.NamespaceDefault, Name: "kubernetes"}
}

// servers keeps the exporter from depending on the rules that it judges. In a pod the API's default address is a
// ClusterIP, so a fault in the rules would hide itself. Once the first lists have shown the endpoints behind that
// address, connections go straight to them, as kube-proxy's translation would have sent them. The URL stays the same,
// and so does the name that the certificate must have. The ClusterIP remains as the last resort.
type servers struct {
	// configured is the address in the client's configuration, and is zero if that has a host name.
	configured netip.AddrPort

	mu     sync.Mutex
	direct []string // in an order of this exporter's own, which spreads a fleet over the servers
	failed map[string]time.Time
}

func newServers(base *url.URL) *servers {
	addr, _ := netip.ParseAddr(base.Hostname())
	port, _ := strconv.ParseUint(cmp.Or(base.Port(), "443"), 10, 16)
	return &servers{configured: netip.AddrPortFrom(addr, uint16(port)), failed: map[string]time.Time{}}
}

// learn takes the servers from the API's own Service and slice, if the configured address is that Service's. It
// reports whether these are the first that it knows of.
func (s *servers) learn(svc *service.Service, slice *service.Slice) (first bool) {
	if addr := s.configured.Addr(); svc == nil || slice == nil || !addr.IsValid() ||
		!slices.Contains(svc.ClusterIPs[:], addr) {
		return false
	}
	var direct []string
	for _, front := range svc.Ports {
		for _, back := range slice.Ports {
			for _, e := range slice.Endpoints {
				if front.Port == s.configured.Port() && back.Name == front.Name && e.Ready {
					direct = append(direct, netip.AddrPortFrom(e.Addr, back.Port).String())
				}
			}
		}
	}
	if len(direct) == 0 {
		return false // a server that shuts down withdraws its address, and will come back on it
	}
	rand.Shuffle(len(direct), func(i, j int) { direct[i], direct[j] = direct[j], direct[i] })
	s.mu.Lock()
	defer s.mu.Unlock()
	first, s.direct = s.direct == nil, direct
	return first
}

// candidates returns the addresses to try in place of the given one, best first.
func (s *servers) candidates(address string) []string {
	if parsed, err := netip.ParseAddrPort(address); err != nil || parsed != s.configured {
		return []string{address} // a host name, or an HTTP proxy
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for a, at := range s.failed {
		if time.Since(at) > avoidFor {
			delete(s.failed, a)
		}
	}
	all := append(slices.Clone(s.direct), address)
	slices.SortStableFunc(all, func(a, b string) int { return s.failed[a].Compare(s.failed[b]) })
	return all
}

// avoid moves an address to the end of the candidates, and reports whether there are others.
func (s *servers) avoid(address string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.direct == nil {
		return false
	}
	s.failed[address] = time.Now()
	return true
}
