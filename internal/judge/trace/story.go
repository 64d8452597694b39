package trace

import (
	"net/netip"
	"time"

	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// story is who did what to a connection's first packet, on the way to one fate.
type story struct {
	// dnat and snat translated it. Either may be nil.
	dnat, snat *netfilter.Step
	// asked holds the bits of the mark that kube-proxy's rules set, which is how they ask for masquerading.
	// borrowed is set when it was another program that had them do so.
	asked    uint32
	borrowed bool
	// prevented is another program's rule that keeps the packet from kube-proxy's NAT rules, or wipes their mark.
	prevented *netfilter.Step
	// limited is a rule of kube-proxy's that treats later clients differently from the first, as none should.
	limited *netfilter.Step

	// recalled is the affinity list that chose the endpoint, and remembered the one that the client was added to.
	recalled, remembered sticky
	// hairpin is set on the fork of an endpoint's own connection. self is the address that a rule took that to be.
	hairpin bool
	self    netip.Addr
	// reordered is set on a fork in which another program's chain ran ahead of kube-proxy's at the same priority.
	reordered bool
}

type sticky struct {
	list    string
	timeout time.Duration
}

// storyOf reads the steps of a fate, from the last to the first.
func (v *view) storyOf(r *netfilter.Result, f *netfilter.Fate) (t story) {
	var wiped uint32
	var wiper *netfilter.Step
	guesses := f.Guesses
	for at := f.Last; at != 0; at = r.Steps[at].Before {
		s := &r.Steps[at]
		if _, isLimit := s.Test.(ruleset.Ordinary); isLimit && stepOwner(s).isProxy() {
			t.limited = s
		}
		if s.Position == 0 || s.Skipped || s.Role != netfilter.Request || s.Outer {
			continue
		}
		switch s.Action.(type) {
		case ruleset.DNAT, ruleset.DNATRange, *ruleset.Balance:
			t.dnat = s
		case ruleset.SNAT:
			t.snat = s
		}
		if !stepOwner(s).isProxy() {
			if cleared := s.MarkBefore &^ s.Mark; cleared != 0 {
				wiped, wiper = wiped|cleared, s
			}
			if v.bypassesProxy(r, at) {
				t.prevented = s
			}
			continue
		}
		if set := s.Mark &^ s.MarkBefore; set != 0 {
			caller := &r.Steps[s.Caller]
			t.asked |= set
			t.borrowed = t.borrowed || s.Caller != 0 && !stepOwner(caller).isProxy() && v.borrowsMark(s.Table, caller.Action)
		}
		if s.Basis == netfilter.Guess {
			guesses--
			v.noteGuess(&t, s)
		}
		if s.NAT && stepOwner(s) == oneService {
			t.noteAffinity(s.Rule())
		}
	}
	if wiped&t.asked != 0 && t.prevented == nil {
		t.prevented = wiper
	}
	t.reordered = guesses > 0
	return t
}

func (v *view) noteGuess(t *story, s *netfilter.Step) {
	switch test := s.Test.(type) {
	case ruleset.Recall:
		t.recalled = sticky{test.List, test.Within}
		if test.Within != 0 {
			return
		}
		v.depend(setDep(s.Table.ID, test.List))
		if set := s.Table.Sets.Get(test.List); set != nil {
			t.recalled.timeout = set.Timeout
		}
	case ruleset.AddrIn:
		t.hairpin, t.self = true, test.Prefix().Addr()
	default:
		t.hairpin = true
	}
}

func (t *story) noteAffinity(rule *ruleset.Rule) {
	for _, term := range rule.Terms {
		if remember, ok := term.(ruleset.Remember); ok && t.remembered.list == "" {
			t.remembered = sticky{remember.List, remember.For}
		}
	}
}

// bypassesProxy reports whether another program's step ends a NAT chain ahead of the jump to kube-proxy's.
func (v *view) bypassesProxy(r *netfilter.Result, at netfilter.StepIndex) bool {
	s := &r.Steps[at]
	ends := s.Action == ruleset.Accept || s.Action == ruleset.Return && s.Caller == 0
	if !s.NAT || !ends || !v.ownership.Uses(s.Table.ID) {
		return false
	}
	for before := s.Before; before != 0; before = r.Steps[before].Before {
		if e := &r.Steps[before]; e.Table == s.Table && e.Hook == s.Hook && stepOwner(e).isProxy() {
			return false
		}
	}
	// Without that jump a restart would help, since kube-proxy puts a missing one first.
	base := baseOf(r, at)
	v.depend(orderDep(s.Table.ID, base.Name))
	return v.jumpsTo(s.Table, base, "")
}

// masqueradedByProxy reports whether it was kube-proxy's own wish that had the source rewritten.
func (t *story) masqueradedByProxy() bool {
	return t.snat != nil && stepOwner(t.snat).isProxy() && !t.borrowed
}

// keepsSource reports whether masquerading would leave the source of a connection as it is.
func (v *view) keepsSource(f *netfilter.Fate, fromNode bool) bool {
	if f.Exit.Kind == routing.Local {
		return true
	}
	if !fromNode || f.Exit.Route == nil {
		return false
	}
	if to := v.to.Addr; !v.ownSource.IsValid() && v.nodeSource(to) == to {
		v.ownSource = to
	} else if !v.ownSource.IsValid() {
		v.ownSource = v.sourceBy(netfilter.WayFromNode(v.stack.Routes(), to), to)
	}
	return v.ownSource.IsValid() && v.ownSource == v.sourceBy(f.Exit, f.Server.Addr())
}

// sourceBy returns the address that the node sends from by a way. One answer serves all of a route's addresses.
func (t *Tracer) sourceBy(way netfilter.Way, to netip.Addr) netip.Addr {
	source, known := t.sources[way.Route]
	if !known {
		source = way.SourceFor(t.stack.Routes(), to)
	}
	if !known && way.Route != nil && way.Kind == routing.Unicast {
		t.sources[way.Route] = source
	}
	return source
}
