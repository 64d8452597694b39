package host

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// answer is what the kernel said of one address.
type answer struct {
	kind   network.RouteKind
	link   ifindex
	source netip.Addr
}

// answers holds each piece's answers by [network.Origin], for as long as nothing that bears on them changes.
type answers map[answerKey]kept

type kept struct {
	got [3]answer
	// twice is set once two reads agree. In one, a route may have changed between the list and the lookup.
	twice bool
}

type answerKey struct {
	first netip.Addr
	sum   uint64
}

// ask looks up the route of a packet that arrives, or that the node sends if from is zero. No packet is sent.
func (v *view) ask(to netip.Addr, from arrival) (a answer, _ error) {
	request := nlsock.Attrs(requestFor(v.family, unix.SizeofRtMsg)).Append(unix.RTA_DST, to.AsSlice())
	request[headDstLen] = byte(to.BitLen())
	if from.link != 0 {
		request = request.Append(unix.RTA_SRC, from.client.AsSlice()).AppendNative32(unix.RTA_IIF, uint32(from.link))
		request[headSrcLen] = byte(to.BitLen())
	}
	err := v.conn.Get(unix.RTM_GETROUTE, request, func(m nlsock.Message) error {
		if len(m.Data) < unix.SizeofRtMsg {
			return nlsock.ErrMalformed
		}
		attrs := m.AttrsAfter(unix.SizeofRtMsg)
		if from.link == 0 {
			a.source = attrs.Find(unix.RTA_PREFSRC).Addr()
		}
		switch typ := m.Data[headType]; {
		case typ == unix.RTN_LOCAL:
			a.kind = network.Local
		case typ == unix.RTN_BROADCAST:
			a.kind = network.Broadcast
		case typ == unix.RTN_UNICAST && from.link == 0 && v.family == inet.IPv6 && !a.source.IsValid():
			a.kind = network.Unreachable // the node has no address to send from
		case typ == unix.RTN_UNICAST:
			a.kind, a.link = network.Unicast, ifindex(attrs.Find(unix.RTA_OIF).Native32())
		default:
			a = answer{}
		}
		return nil
	})
	refusal, ok := errors.AsType[nlsock.AnswerError](err)
	if !ok {
		return a, err
	}
	switch unix.Errno(refusal) {
	case unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EACCES:
		return answer{kind: network.Unreachable}, nil
	case unix.EINVAL:
		return answer{kind: network.Blackhole}, nil
	}
	return answer{}, nil // as when the client's interface has just gone
}

// fillRoutes sets the routes of s, and returns the answers to keep for the next read.
func (v *view) fillRoutes(s *network.Stack, known answers) (answers, error) {
	if v.routes == nil {
		return nil, nil
	}
	var arrivals [3]arrival
	for _, origin := range []network.Origin{network.Pod, network.Outside} {
		if e := s.Entrance(origin); e != nil && e.Client.IsValid() {
			arrivals[origin] = arrival{v.links.named(e.Interface), e.Client}
		}
	}
	pieces := v.cut()
	common := v.commonSum(s, arrivals, pieces)
	next := make(answers, len(pieces))
	for _, p := range pieces {
		key := answerKey{p.first, p.sum + common}
		k, seen := known[key]
		if !k.twice && p.special == 0 {
			got, err := v.askAll(p.first, arrivals)
			if err != nil {
				return nil, fmt.Errorf("look up the route to %v: %w", p.first, err)
			}
			k = kept{got, seen && got == k.got}
		}
		next[key] = k
		for origin, routes := range []*network.Routes{&s.FromNode, &s.FromPods, &s.FromOutside} {
			r := v.certain(k.got[origin], p.cover, network.Origin(origin))
			if r != routes.To(p.first) {
				*routes = append(*routes, network.Span{First: p.first, Route: r})
			}
		}
	}
	return next, nil
}

// commonSum covers what bears on every answer: the addresses that the node can send
// from, the arrivals, and the routes back to their clients.
func (v *view) commonSum(s *network.Stack, arrivals [3]arrival, pieces []piece) uint64 {
	sum := xxhash.New()
	for i, a := range v.addresses {
		if !s.IsBound(a.Addr()) && (i == 0 || a.Addr() != v.addresses[i-1].Addr()) {
			_, _ = fmt.Fprint(sum, a.Prefix, a.link, a.state)
		}
	}
	for _, d := range arrivals {
		if d.link != 0 {
			_, _ = fmt.Fprint(sum, d.link, d.client, v.forwardingOff[d.link], pieceOf(pieces, d.client).sum)
		}
	}
	return sum.Sum64()
}

func (v *view) askAll(to netip.Addr, arrivals [3]arrival) (got [3]answer, err error) {
	for origin, d := range arrivals {
		switch {
		case network.Origin(origin) != network.Node && d.link == 0:
		case v.forwardingOff[d.link]:
			// IPv4 would call everything unreachable, and hide what else is wrong.
			got[origin] = answer{kind: got[network.Node].kind, link: got[network.Node].link}
		default:
			if got[origin], err = v.ask(to, d); err != nil {
				return got, err
			}
		}
	}
	return got, nil
}

// certain returns the part of an answer that holds for every packet of an origin.
func (v *view) certain(a answer, c cover, origin network.Origin) network.Route {
	r := network.Route{Kind: a.kind, Source: a.source}
	elsewhere := c.byFlow > 0 || c.byClient > 0 && origin != network.Node
	switch {
	case a.kind == network.Blackhole && c.blackholes == 0: // EINVAL is also the answer for a refused client
		return network.Route{}
	case r.Unusable() && elsewhere:
		return network.Route{}
	case a.kind == network.Unicast && !elsewhere && (c.shared == 0 || !v.sharedLinks[a.link]):
		r.Interface, r.PerPod = v.links[a.link].name, v.podLinks[a.link]
	}
	return r
}
