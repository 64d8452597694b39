package remedy

import (
	"slices"

	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/show/report"
)

// stateOf returns a family as the report has it. It has only the chains that the running exporter keeps,
// so that /status and check come to the same remedy.
func stateOf(r *report.Report, f *report.Family) *whatif.State {
	s := &whatif.State{Backend: f.Judged, Host: r.Host, Tables: f.AllTables()}
	if s.Site.Family = f.IPFamily; f.Served != nil {
		s.Served = *f.Served
	}
	return s
}

// compare returns what would be different in a copy of the node.
func (p *planner) compare(copied *whatif.State) whatif.Result {
	return whatif.Between(p.state, copied, whatif.Options{OtherTraffic: true})
}

// adopt returns the commands of some edits, if every change in their result is one that they are meant to make.
// Later edits are then tried on top of them.
func (p *planner) adopt(edits []Edit, result whatif.Result, meant func(*whatif.Change) bool) []string {
	isOther := func(c whatif.Change) bool { return !meant(&c) }
	if len(result.Undecided) > 0 || slices.ContainsFunc(result.Changes, isOther) {
		return nil
	}
	commands := p.writer.Commands(edits)
	if commands != nil {
		p.state = Apply(p.state, edits)
	}
	return commands
}

// adoptForServices is adopt for edits to kube-proxy's own rules. Those may change any Service's
// connections, as long as none comes to fail that is meant to work.
func (p *planner) adoptForServices(edits []Edit) []string {
	result := p.compare(Apply(p.state, edits))
	result.Undecided = slices.DeleteFunc(result.Undecided, func(u whatif.Undecided) bool {
		return u.Targets[0].Use == whatif.ToService
	})
	return p.adopt(edits, result, func(c *whatif.Change) bool {
		t := &c.Targets[0]
		served := !t.OnNode || slices.Contains(p.state.Site.NodePortAddrs, t.Addr)
		// Right rules refuse what has no endpoints, or comes from outside the source ranges.
		wrong, _ := t.Mismatch()
		return t.Use == whatif.ToService && (!c.Worsens() || !served || c.After.Own && wrong == nil)
	})
}
