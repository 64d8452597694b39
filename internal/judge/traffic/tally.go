package traffic

import (
	"cmp"
	"hash/maphash"
	"maps"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
)

// A pass tells apart up to maxPinnedGroups groups of stale flows, and a summary keeps the largest maxPinned.
const maxPinnedGroups, maxPinned = 1000, 20

// The kernel's work on a large table empties the processor's cache, so each lookup for an entry waits for memory, and
// adds about a tenth to a pass. So there is only one, and it is made for a batch of entries, whose waits then overlap.
const (
	batchSize = 256
	// maxShortcuts bounds a map that would otherwise grow with frontends times endpoints.
	maxShortcuts = 1 << 16
)

// Tally adds up one pass.
type Tally struct {
	Question
	owners owners
	// servers holds the connections through each Service.
	servers map[*service.Objects]map[socket]*server
	// shortcuts leads from the hash of a flow's two ends to its server, or to nil if it is no Service's.
	shortcuts map[uint64]*server
	seed      maphash.Seed
	batch     []batched

	staleUDP inet.PerFamily[int]
	pinned   map[Pinned]int
}

// batched is a flow that has yet to be counted.
type batched struct {
	hash     uint64
	server   *server
	client   clients
	ends     [2]socket
	outcome  Outcome
	ofClient bool
}

// socket is an address, a port and a protocol, in a form that is quick to look up: a pass does that for every entry.
type socket struct {
	addr     [16]byte
	port     uint16
	protocol inet.Protocol
	family   inet.Family
}

func socketOf(a netip.AddrPort, protocol inet.Protocol) socket {
	return socket{a.Addr().As16(), a.Port(), protocol, inet.FamilyOf(a.Addr())}
}

func (s socket) addrPort() netip.AddrPort {
	addr := netip.AddrFrom16(s.addr)
	if s.family == inet.IPv4 {
		addr = addr.Unmap()
	}
	return netip.AddrPortFrom(addr, s.port)
}

// server is the connections through one Service to one address.
type server struct {
	all, ofClient Counts
	// served holds the clients that had an answer, and failed those that went without one.
	served, failed clients
}

// NewTally returns an empty Tally.
func NewTally(q Question) *Tally {
	return &Tally{
		Question: q, servers: map[*service.Objects]map[socket]*server{}, shortcuts: map[uint64]*server{},
		seed: maphash.MakeSeed(), batch: make([]batched, 0, batchSize), pinned: map[Pinned]int{},
	}
}

// Add takes in one entry. It allocates only for the first that goes to some server.
func (t *Tally) Add(f *Flow) {
	if f.Protocol == inet.UDP {
		t.addIfStale(f)
	}
	if f.Outcome == NoEvidence {
		return
	}
	ends := [...]socket{socketOf(f.To, f.Protocol), socketOf(f.Server, f.Protocol)}
	t.batch = append(t.batch, batched{
		hash: maphash.Comparable(t.seed, ends), client: clientAt(f.Client), ends: ends, outcome: f.Outcome,
		ofClient: f.Client == t.Client,
	})
	if len(t.batch) == batchSize {
		t.countBatch()
	}
}

func (t *Tally) countBatch() {
	for i := range t.batch {
		b := &t.batch[i]
		var known bool
		if b.server, known = t.shortcuts[b.hash]; known {
			continue
		}
		if b.server = t.serverOf(b.ends[0], b.ends[1]); len(t.shortcuts) < maxShortcuts {
			t.shortcuts[b.hash] = b.server
		}
	}
	for i := range t.batch {
		if b := &t.batch[i]; b.server != nil {
			b.server.add(b)
		}
	}
	t.batch = t.batch[:0]
}

func (s *server) add(b *batched) {
	s.all.add(b.outcome)
	if b.ofClient {
		s.ofClient.add(b.outcome)
	}
	if b.outcome == Unanswered {
		s.failed |= b.client
	} else {
		s.served |= b.client
	}
}

// serverOf returns nil for another program's DNAT, such as a hostPort's.
func (t *Tally) serverOf(to, from socket) *server {
	if t.owners == nil { // an idle node is spared this
		t.owners = ownersOf(t.Objects)
	}
	owner := t.owners.find(to)
	if owner == nil {
		return nil
	}
	if t.servers[owner] == nil {
		t.servers[owner] = map[socket]*server{}
	}
	if t.servers[owner][from] == nil {
		t.servers[owner][from] = &server{}
	}
	return t.servers[owner][from]
}

func (t *Tally) addIfStale(f *Flow) {
	name, stale := t.Stale(f.To, f.Server)
	if !stale {
		return
	}
	t.staleUDP[inet.FamilyOf(f.To.Addr())]++
	group := Pinned{Service: name, To: f.To, Server: f.Server}
	if len(t.pinned) < maxPinnedGroups || t.pinned[group] > 0 {
		t.pinned[group]++
	}
}

// StaleOnly returns summaries of the stale UDP flows alone, for a pass that could not date its connections.
func (t *Tally) StaleOnly() (all inet.PerFamily[Summary]) {
	groups := slices.SortedFunc(maps.Keys(t.pinned), func(a, b Pinned) int {
		return cmp.Or(cmp.Compare(t.pinned[b], t.pinned[a]), a.To.Compare(b.To), a.Server.Compare(b.Server))
	})
	for _, group := range groups {
		if s := &all[inet.FamilyOf(group.To.Addr())]; len(s.Pinned) < maxPinned {
			group.Flows = t.pinned[group]
			s.Pinned = append(s.Pinned, group)
		}
	}
	for f := range all {
		all[f].StaleUDP = t.staleUDP[f]
	}
	return all
}

// each calls visit for every server, with the names that its Service's slices give it.
func (t *Tally) each(visit func(Endpoint, *server)) {
	t.countBatch()
	for owner, servers := range t.servers {
		for _, f := range inet.Families() {
			var places map[netip.Addr]service.Place
			for key, s := range servers {
				if key.family != f {
					continue
				}
				if places == nil {
					places = owner.Places(f)
				}
				addr := key.addrPort()
				place := places[addr.Addr()]
				visit(Endpoint{
					Service: owner.Name, Addr: addr, Protocol: key.protocol, Pod: place.Pod, Node: place.Node,
					Ready: place.Ready, Counts: s.all, OfClient: s.ofClient,
				}, s)
			}
		}
	}
}

// owners finds the Service that a client called. A NodePort is on any of the node's addresses, so its key has none.
type owners map[socket]*service.Objects

func ownersOf(cluster service.Cluster) owners {
	all := owners{}
	for _, o := range cluster.AllObjects() {
		if o.Service == nil {
			continue
		}
		for _, port := range o.Service.Ports {
			at := func(a netip.Addr) socket { return socketOf(netip.AddrPortFrom(a, port.Port), port.Protocol) }
			for _, a := range o.Service.ExternalIPs {
				all.share(at(a), o)
			}
			for _, in := range o.Service.Ingress {
				all.share(at(in.Addr), o)
			}
			for _, a := range o.Service.ClusterIPs {
				if a.IsValid() {
					all[at(a)] = o
				}
			}
			if port.NodePort != 0 {
				all[socket{port: port.NodePort, protocol: port.Protocol}] = o
			}
		}
	}
	return all
}

// share claims an address that several Services may give. A ClusterIP stays its own Service's, and otherwise the first
// name wins, so that every pass agrees.
func (all owners) share(at socket, o *service.Objects) {
	other := all[at]
	if other == nil || other.Service.ClusterIPs[at.family] != at.addrPort().Addr() && o.Name.Compare(other.Name) < 0 {
		all[at] = o
	}
}

func (all owners) find(to socket) *service.Objects {
	if o := all[to]; o != nil {
		return o
	}
	return all[socket{port: to.port, protocol: to.protocol}]
}
