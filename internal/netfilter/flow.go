package netfilter

import "slices"

// flow is one fork of a connection: the packet that is on its way, and what the earlier ones have left.
type flow struct {
	situation
	path
	// entries is conntrack's table.
	entries []Entry
}

// situation is the part of a flow that decides what becomes of it. It is comparable.
type situation struct {
	Packet
	// way is the packet's route, once it has one.
	way Way
	// skipsHook is set when IPVS has taken the packet out of its hook.
	skipsHook bool
	// routed is set while a packet that arrives needs no routing decision, as when it has gone round by loopback.
	routed bool
	// addressed is where a packet that came by a bridge was sent.
	addressed End
	// inner is the flow whose packet this one wraps, or nil.
	inner *flow

	// sent is the first packet as the client sent it, and served as the server got it, by serverWay.
	sent, served Tuple
	serverWay    Way
	// virtual is the address of the IPVS server that took the connection, or zero.
	virtual                              End
	translated, masqueraded, missedEntry bool
}

func (f *flow) equal(g *flow) bool {
	return f.Dst == g.Dst && f.Mark == g.Mark && f.situation == g.situation && slices.Equal(f.entries, g.entries)
}

// flows holds the forks that are on their way through hooks, and their memory.
type flows struct {
	stack []*flow
	all   []*flow
	used  int
}

func (s *flows) reset() { s.stack, s.used = s.stack[:0], 0 }

func (s *flows) copy(f *flow) *flow {
	if s.used == len(s.all) {
		s.all = append(s.all, new(flow))
	}
	g := s.all[s.used]
	s.used++
	*g = *f
	return g
}

// push returns the place of the flow on the stack.
func (s *flows) push(f *flow) int {
	s.stack = append(s.stack, f)
	return len(s.stack) - 1
}

// drop takes some forks off the stack, and moves those above them down.
func (s *flows) drop(from, end int) { s.stack = s.stack[:from+copy(s.stack[from:], s.stack[end:])] }

// join joins those of the forks on the stack, from one on, that are alike.
func (s *flows) join(from int, r *record) {
	kept := s.stack[:from]
	for _, f := range s.stack[from:] {
		near := kept[max(from, len(kept)-joinWindow):]
		if at := slices.IndexFunc(near, f.equal); at >= 0 {
			r.join(&near[at].path, f.path)
		} else {
			kept = append(kept, f)
		}
	}
	s.stack = kept
}
