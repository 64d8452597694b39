package remedy

import (
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/netfilter"
)

// Move is a change that is about to be made to a node.
type Move struct {
	Before, After *whatif.State
	Options       whatif.Options
	// Result is the difference between the two.
	whatif.Result
	// Mark holds the bit with which kube-proxy will ask for masquerading.
	Mark uint32
}

// IsClosedByFirewall reports whether a change is one that [Move.KeepOpen] is for. A rule for single pods
// is a NetworkPolicy's, and no command steps ahead of that.
func IsClosedByFirewall(c *whatif.Change) bool {
	return c.Worsens() && isByFilter(&c.After) && !c.After.SinglesOutPods && !c.After.Discovery
}

// KeepOpen returns the accepts with which a firewall lets through, after the move, just what it does before. They
// change nothing while the move is yet to be made. It returns none if it finds no such accepts.
func (m *Move) KeepOpen() []Edit {
	// From the accepts that kube-proxy itself had, to ever narrower ones.
	ways := []func(*whatif.Change) []match{
		func(*whatif.Change) []match { return []match{{mark: m.Mark}} },
		func(c *whatif.Change) []match { return []match{translated(m.After, c)} },
		func(c *whatif.Change) []match {
			if c.From != service.FromOutside {
				return []match{translated(m.After, c)}
			}
			return eachFrontend(c.Targets)
		},
	}
	for _, way := range ways {
		needs := func(r whatif.Result) (accepts []accept) {
			for _, c := range r.Changes {
				if IsClosedByFirewall(&c) {
					accepts = append(accepts, acceptsAt(c.After.Rule, matchesToKeep(&c, way)...)...)
				}
			}
			return accepts
		}
		edits, result, ok := admit(nil, m.try, needs)
		if ok && len(edits) > 0 && m.isProved(edits, result) {
			return edits
		}
	}
	return nil
}

func (m *Move) try(edits []Edit) whatif.Result {
	if len(edits) == 0 {
		return m.Result
	}
	return whatif.Between(m.Before, Apply(m.After, edits), m.Options)
}

func matchesToKeep(c *whatif.Change, forRequests func(*whatif.Change) []match) (matches []match) {
	switch {
	case c.After.Packet != netfilter.Request:
		return []match{{established: true}}
	case c.Targets[0].Use != whatif.ToHealthCheck:
		return forRequests(c)
	}
	for _, t := range c.Targets {
		matches = append(matches, match{tcpPort: t.Port})
	}
	return matches
}

// isProved reports whether edits, with which the move has some result, mend what firewalls close and do nothing else.
func (m *Move) isProved(edits []Edit, result whatif.Result) bool {
	type call struct {
		to   service.Frontend
		from service.Origin
	}
	type outcome struct {
		call
		before, after trace.Status
	}
	changed, undecided := map[outcome]bool{}, map[call]bool{}
	for _, c := range m.Changes {
		for _, t := range c.Targets {
			changed[outcome{call{t.Frontend, c.From}, c.Before.Status, c.After.Status}] = true
		}
	}
	for _, u := range m.Undecided {
		for _, t := range u.Targets {
			undecided[call{t.Frontend, u.From}] = true
		}
	}
	isNew := func(c whatif.Change) bool {
		return IsClosedByFirewall(&c) || slices.ContainsFunc(c.Targets, func(t whatif.Target) bool {
			return !changed[outcome{call{t.Frontend, c.From}, c.Before.Status, c.After.Status}]
		})
	}
	isNewlyOpen := func(u whatif.Undecided) bool {
		return slices.ContainsFunc(u.Targets, func(t whatif.Target) bool { return !undecided[call{t.Frontend, u.From}] })
	}
	if slices.ContainsFunc(result.Changes, isNew) || slices.ContainsFunc(result.Undecided, isNewlyOpen) {
		return false
	}
	meanwhile := whatif.Between(m.Before, Apply(m.Before, edits), m.Options)
	return len(meanwhile.Changes)+len(meanwhile.Undecided) == 0
}
