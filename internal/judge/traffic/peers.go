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

func (c clients) isOne() bool { return bits.OnesCount64(uint64(c)) == 1 }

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
	// Pods on the host's network share an address, and differ only in name.
	addrs several[netip.Addr]
	pods  several[service.Name]
}

// add takes in the connections to one endpoint. counts is false where its failures say nothing of the peer.
func (v *evidence) add(e Endpoint, s *server, counts bool) {
	if v.served |= s.served; e.Unanswered == 0 || !counts {
		return
	}
	v.failed, v.unanswered = v.failed|s.failed, v.unanswered+e.Unanswered
	v.services.add(e.Service)
	if v.addrs.add(e.Addr.Addr()); e.Pod != "" {
		v.pods.add(service.Name{Namespace: e.Service.Namespace, Name: e.Pod})
	}
}

// answersNone needs two pods as well as two Services, since one pod may be behind both, and behind a NetworkPolicy.
func (v *evidence) answersNone() bool {
	return v.served == 0 && v.services.isSeveral && (v.addrs.isSeveral || v.pods.isSeveral)
}

// isOneDeniedClient reports whether the likelier cause is a client that policy denies on the far side, which looks
// just like a broken path. That client fails alone here, has never had an answer from the peer, and fails elsewhere too.
// other is the same peer in the other family, which policy seldom treats differently.
func (v *evidence) isOneDeniedClient(other evidence, everServed, failWidely clients) bool {
	switch {
	case !v.failed.isOne() || v.failed&everServed != 0:
		return false
	case other.failed == 0 && other.served != 0:
		return false
	}
	return v.failed&failWidely != 0 || other.failed.isOne()
}

// several notes whether it has been given more than one value.
type several[T comparable] struct {
	first               T
	hasFirst, isSeveral bool
}

func (s *several[T]) add(v T) {
	if !s.hasFirst {
		s.first, s.hasFirst = v, true
	}
	s.isSeveral = s.isSeveral || v != s.first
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
		if e.Node != "" {
			peer := found[id]
			peer.add(e, s, e.Ready && !slices.Contains(t.Ignored, e.Service))
			found[id] = peer
		}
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
		other := found[peerID{id.node, id.family.Other()}]
		if peer.answersNone() && !peer.isOneDeniedClient(other, m.served, failWidely[id.family]) {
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
