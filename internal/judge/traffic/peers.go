package traffic

import (
	"cmp"
	"maps"
	"math/bits"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
)

// forgetAfter is how long a peer is remembered once no connection goes to it.
const forgetAfter = 10 * time.Minute

// clients is a set in which each address is one of 64 bits. That tells a node's pods apart well enough, takes the same
// room for any number, and keeps no address.
type clients uint64

func clientAt(a netip.Addr) clients { return 1 << (a.As16()[15] % 64) }

// peerID is a node in one family.
type peerID struct {
	node   string
	family inet.Family
}

// evidence is what one pass shows of a peer.
type evidence struct {
	// served holds the clients that any endpoint on the peer answered. The rest is about the unanswered connections to
	// its ready endpoints.
	served, failed clients
	unanswered     int
	services       several[service.Name]
	pods           several[pod]
}

// pod tells pods apart by their names, since those on the host's network share an address, or else by that.
type pod struct {
	name service.Name
	addr netip.Addr
}

func podOf(e Endpoint) pod {
	if e.Pod == "" {
		return pod{addr: e.Addr.Addr()}
	}
	return pod{name: service.Name{Namespace: e.Service.Namespace, Name: e.Pod}}
}

// several notes whether it has been given more than one value.
type several[T comparable] struct {
	first      T
	any, isTwo bool
}

func (s *several[T]) add(v T) {
	if !s.any {
		s.first, s.any = v, true
	}
	s.isTwo = s.isTwo || v != s.first
}

// Watch finds the silent peers in a series of passes. The zero value has seen none.
type Watch struct{ peers map[peerID]memory }

// memory is what is kept of a peer between passes.
type memory struct {
	served            clients
	seen, silentSince time.Time
}

// Sum returns the result of a pass.
func (w *Watch) Sum(t *Tally, now time.Time) inet.PerFamily[Summary] {
	all, found := t.StaleOnly(), map[peerID]evidence{}
	t.each(func(e Endpoint, s *server) {
		id := peerID{e.Node, inet.FamilyOf(e.Addr.Addr())}
		sum := &all[id.family]
		sum.Counts = sum.Plus(e.Counts)
		if e.Unanswered > 0 || t.Once && e.Answered > 0 {
			sum.Endpoints = append(sum.Endpoints, e)
		}
		if e.Node == "" {
			return
		}
		peer := found[id]
		peer.served |= s.served
		if e.Unanswered > 0 && e.Ready && !slices.Contains(t.Ignored, e.Service) {
			peer.failed, peer.unanswered = peer.failed|s.failed, peer.unanswered+e.Unanswered
			peer.services.add(e.Service)
			peer.pods.add(podOf(e))
		}
		found[id] = peer
	})

	for id, since := range w.silent(found, now) {
		peer := Peer{Node: id.node, Unanswered: found[id].unanswered}
		if !t.Once {
			peer.Since = since
		}
		all[id.family].Silent = append(all[id.family].Silent, peer)
	}
	for f := range all {
		all[f].Counted = true
		slices.SortFunc(all[f].Endpoints, func(a, b Endpoint) int {
			return cmp.Or(cmp.Compare(b.Unanswered, a.Unanswered), a.Service.Compare(b.Service), a.Addr.Compare(b.Addr),
				cmp.Compare(a.Protocol, b.Protocol))
		})
		slices.SortFunc(all[f].Silent, func(a, b Peer) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.Node, b.Node)) })
	}
	return all
}

// silent takes in a pass, and returns since when each peer has been silent.
func (w *Watch) silent(found map[peerID]evidence, now time.Time) map[peerID]time.Time {
	// These hold the clients that fail on some peer, and on more than one.
	var failSomewhere, failWidely inet.PerFamily[clients]
	for id, peer := range found {
		failWidely[id.family] |= failSomewhere[id.family] & peer.failed
		failSomewhere[id.family] |= peer.failed
	}
	if w.peers == nil {
		w.peers = map[peerID]memory{}
	}
	silent := map[peerID]time.Time{}
	for id, peer := range found {
		m := w.peers[id]
		m.served, m.seen = m.served|peer.served, now
		w.peers[id] = m

		// A client that policy denies on the far side looks just like a broken path. It is the likelier cause if no
		// other client fails here, it fails on other peers too, and this one has never answered it. But policy seldom
		// tells the families apart.
		other := found[peerID{id.node, id.family.Other()}]
		isDenied := bits.OnesCount64(uint64(peer.failed)) == 1 && peer.failed&failWidely[id.family]&^m.served != 0 &&
			(other.served == 0 || other.failed != 0)
		// One pod may be behind several Services, and behind a NetworkPolicy.
		if peer.served == 0 && peer.services.isTwo && peer.pods.isTwo && !isDenied {
			silent[id] = cmp.Or(m.silentSince, now)
		}
	}
	maps.DeleteFunc(w.peers, func(_ peerID, m memory) bool { return now.Sub(m.seen) > forgetAfter })
	for id, m := range w.peers {
		m.silentSince = silent[id]
		w.peers[id] = m
	}
	return silent
}
