package follow

import (
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Wanted reports whether one branch ends as the API calls for. A wrong connection can have right branches, as when it
// has one endpoint too many or too few.
func (t *Trace) Wanted(e trace.End) bool {
	return e.Block == nil && e.Verdict != 0 && t.KnowsWants() && t.rulesAreRight(e)
}

// KnowsWants reports whether it is known what the API calls for.
func (t *Trace) KnowsWants() bool { return t.WhyUnknown == Decidable || t.WhyUnknown == Undecided }

// rulesAreRight is Wanted for kube-proxy's rules alone.
func (t *Trace) rulesAreRight(e trace.End) bool {
	if e.Block != nil && e.Endpoint.IsValid() {
		e.Verdict = service.Forward
	}
	switch t.Diff.Reason {
	case service.Masquerade:
		return e.Masquerade == t.Diff.WantMasquerade || t.Diff.Hairpin && e.Endpoint.Addr() != t.Source
	case "", service.Shadowed, service.Affinity, service.Weights:
		return true
	case service.SourceRanges:
		return false
	default:
		allowed := t.Diff.Want.Endpoints
		if t.Diff.Want.AtMost != nil {
			allowed = t.Diff.Want.AtMost
		}
		_, found := slices.BinarySearchFunc(allowed, e.Endpoint, netip.AddrPort.Compare)
		return e.Verdict == t.Diff.Want.Verdict && (found || e.Verdict != service.Forward)
	}
}

// NoStep stands for a fault that no rule on the way is to blame for.
const NoStep = -1

// FaultyStep returns the index of the step at which a branch goes wrong, or [NoStep].
func (t *Trace) FaultyStep(e trace.End) int {
	last := func(test func(trace.Step) bool) int {
		for _, i := range slices.Backward(e.Steps) {
			if s := t.Steps[i]; !s.Skipped && test(s) {
				return i
			}
		}
		return NoStep
	}
	first := func(test func(trace.Step) bool) int {
		if i := slices.IndexFunc(e.Steps, func(i int) bool { return test(t.Steps[i]) }); i >= 0 {
			return e.Steps[i]
		}
		return NoStep
	}
	foreign := last(func(s trace.Step) bool { return !s.Rule.IsZero() && s.Rule == t.Diff.ForeignRule })
	switch reason := t.Diff.Reason; {
	case e.Block != nil && t.rulesAreRight(e) && e.Guessed:
		return NoStep
	case e.Block != nil && t.rulesAreRight(e) && e.Block.Rule.IsZero():
		return last(func(s trace.Step) bool { return s.Route != nil && s.Route.Refuses() })
	case e.Block != nil && t.rulesAreRight(e):
		return last(func(s trace.Step) bool { return s.Rule == e.Block.Rule })
	case t.Result != Wrong || reason == service.Shadowed:
		return NoStep
	case t.rulesAreRight(e) && t.hasWrongBranch:
		return NoStep // another branch shows it
	case foreign != NoStep:
		return foreign
	case t.rulesAreRight(e): // the fault is in the choice among the endpoints
		return first(func(s trace.Step) bool { return s.Share < 1 || Translates(s) || isChoice(s) })
	case reason == service.Masquerade && e.Masquerade:
		return last(func(s trace.Step) bool { return ruleset.IsSNAT(s.Action) })
	case reason == service.Masquerade:
		return last(func(s trace.Step) bool { return IsGap(s) && s.Hook == ruleset.Postrouting })
	case e.Verdict == service.Forward:
		return last(Translates)
	case e.Verdict == service.Pass || !t.Outcome.Handled && t.Outcome.TakenBy == nil && !e.Endpoint.IsValid():
		// The fault lies where the translation should have been, not in the catch-all that the packet meets later.
		if i := first(func(s trace.Step) bool { return s.NAT && s.Rule.Position == 0 }); i != NoStep {
			return i
		}
		return last(func(s trace.Step) bool {
			return s.NAT && (s.Hook == ruleset.Prerouting || s.Hook == ruleset.Output)
		})
	}
	return last(func(s trace.Step) bool { return s.Action == ruleset.Drop || s.Action == ruleset.Reject })
}

// IsGap reports whether a step stands for a rule that is missing from a whole hook, rather than from one chain.
func IsGap(s trace.Step) bool { return s.Rule.Chain == "" && s.NAT }

// addGaps gives a step to a fault that no rule on the way shows: nothing masquerades, or no NAT rule is met at all.
func (t *Trace) addGaps() {
	gap := trace.Step{Rule: ruleset.RuleRef{Table: t.natTable()}, NAT: true, Share: 1, Hook: ruleset.Prerouting}
	if t.Origin == service.FromNode {
		gap.Hook = ruleset.Output
	}
	for i := range t.Ends {
		e := &t.Ends[i]
		if t.rulesAreRight(*e) || t.FaultyStep(*e) != NoStep {
			continue
		}
		if t.Diff.Reason == service.Masquerade {
			gap.Hook, gap.Share = ruleset.Postrouting, e.Share
			reply := slices.IndexFunc(e.Steps, func(i int) bool { return t.Steps[i].Packet != netfilter.Request })
			if reply < 0 {
				reply = len(e.Steps)
			}
			e.Steps, t.Steps = slices.Insert(e.Steps, reply, len(t.Steps)), append(t.Steps, gap)
		} else if len(t.Ends) == 1 {
			t.Steps, e.Steps = slices.Insert(t.Steps, 0, gap), slices.Insert(e.Steps, 0, -1)
			for _, steps := range [][]int{e.Steps, t.Undecided} {
				for j := range steps {
					steps[j]++
				}
			}
		}
	}
}

// natTable returns the table that should translate and masquerade the connection.
func (t *Trace) natTable() ruleset.TableID {
	if tables := t.Backend.Tables(t.Family()); len(tables) > 0 {
		return tables[0]
	}
	return ruleset.TableID{Family: t.Family()}
}

// DecidingSteps returns the steps of a branch, by index, without the jumps to chains in which nothing happens.
func (t *Trace) DecidingSteps(e trace.End) map[int]bool {
	deciding, faulty := map[int]bool{}, t.FaultyStep(e)
	var next trace.Step
	for _, i := range slices.Backward(e.Steps) {
		s := t.Steps[i]
		target, jumps := ruleset.Target(s.Action)
		leadsOn := next.Rule.Chain == target && next.Rule.Table == s.Rule.Table && next.Hook == s.Hook &&
			next.Packet == s.Packet
		isGuess := s.Skipped || slices.Contains(t.Undecided, i)
		if !jumps || leadsOn || triesPolicy(s, e) || isGuess || s.Element != nil || i == faulty {
			deciding[i], next = true, s
		}
	}
	return deciding
}

// triesPolicy reports whether a jump is from the chain that goes on to stop a branch, unless that is a base chain.
// In a pod's chain, such jumps name the NetworkPolicies that did not admit the connection.
func triesPolicy(s trace.Step, e trace.End) bool {
	return e.Block != nil && s.Rule.Table == e.Block.Rule.Table && s.Rule.Chain == e.Block.Rule.Chain &&
		!strings.EqualFold(s.Rule.Chain, s.Hook.String())
}

// Translates reports whether a step changes the destination.
func Translates(s trace.Step) bool {
	switch s.Action.(type) {
	case ruleset.DNAT, ruleset.DNATRange, *ruleset.Balance:
		return !s.Skipped
	}
	return false
}

// isChoice reports whether a step is a random pick, even among one.
func isChoice(s trace.Step) bool {
	return s.Element != nil && (len(s.Fields) == 0 || slices.Contains(s.Fields, ruleset.FieldNumber))
}
