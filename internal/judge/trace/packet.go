package trace

import (
	"net/netip"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// packet is a connection's first packet, or the reply to it, on one branch of its way.
type packet struct {
	ruleset.Key
	// share is the part of all new connections that take this branch.
	share float64
	// The bits of mark that kube-proxy's rules have set are in asked, which is how they ask for
	// masquerading. Those that another program may have changed are in unknown.
	mark, asked, unknown uint32
	// step is the last recorded step of this branch, counted from 1.
	step int32

	translated translation
	masquerade masquerader
	reply      bool
	// borrowedMark is set once another program has asked kube-proxy's rules to masquerade the packet.
	borrowedMark bool
	// looped is set once the node's packet to itself has come back in.
	looped bool
	// specific is set within a rule of kube-proxy's for this very frontend.
	specific bool
	// picked holds, in the same way, for the rules that a translated packet is within.
	picked picked

	// selfMark holds the bits that would be set had the client been self. kube-proxy has such a rule for each
	// endpoint, and tracing the frontend again for each would take time that grows with their square.
	self     netip.Addr
	selfMark uint32
	// recalled is the affinity list that chose this branch, and remembered the one that the client was added to.
	recalled, remembered sticky
}

// translation is what has rewritten a packet's destination.
type translation uint8

const (
	untranslated translation = iota
	byDNAT
	byIPVS
)

// masquerader is whose rule has rewritten a packet's source.
type masquerader uint8

const (
	nobody masquerader = iota
	kubeProxy
	otherProgram
)

type sticky struct {
	list    string
	timeout time.Duration
}

// branch is a packet with what has befallen it.
type branch struct {
	packet
	// verdict is Pass until something takes the packet, and Forward for as long as a translated one goes on.
	verdict service.Verdicts
	// takenBy and stoppedBy are as in [service.Outcome].
	takenBy, stoppedBy *ruleset.RuleRef
	balance            *ruleset.Balance
	// block is what the host does to a branch that kube-proxy's rules let through. The trace goes on past it.
	block *block
	// unreachable is zero unless the endpoint has no route, or is stopped as a Service's address by refusedBy.
	unreachable service.Why
	refusedBy   *ruleset.RuleRef
	// late is set when the packet was stopped untranslated, after the point where the node's mode translates.
	late bool
	// masqueradeMoot is set when masquerading can't change the client's address.
	masqueradeMoot bool
	// noHairpin is set when the endpoint's own connection would come back to it without masquerading.
	noHairpin bool
}

// block is something on the host that stops one branch.
type block struct {
	service.Block
	verdict service.Verdicts
	// policy is set for what is not reported: a rule that singles out an address, or one off the judged hooks.
	policy bool
}

// setMark applies a rule's change to the mark.
func (p *packet) setMark(t ruleset.SetMark, own bool) {
	before := p.mark
	p.mark, p.unknown = p.mark&t.Keep^t.Flip, p.unknown&t.Keep
	if own {
		p.asked |= p.mark &^ before
	}
}
