package explain

import (
	"cmp"
	"io"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/terminal"
)

// Diff is the result of the diff command. Its JSON fields are public.
type Diff struct {
	Node        string                 `json:"node"`
	Before      time.Time              `json:"before_time"`
	After       time.Time              `json:"after_time"`
	Differences []difference           `json:"differences"`
	Undecided   []terminal.Connections `json:"undecided"`
	Notes       []string               `json:"notes"`

	before, after Rules
}

type difference struct {
	terminal.Connections
	Before string `json:"before"`
	After  string `json:"after"`
}

// NewDiff returns a result with no differences yet.
func NewDiff(before, after Rules) *Diff {
	d := &Diff{
		Node: cmp.Or(before.Node, after.Node), Before: before.At.UTC(), After: after.At.UTC(), before: before, after: after,
		Differences: []difference{}, Undecided: []terminal.Connections{}, Notes: []string{},
	}
	if after.At.Before(before.At) {
		d.Notes = append(d.Notes, "the first snapshot is the later one")
	}
	for _, note := range before.Notes {
		d.Notes = append(d.Notes, "in the first snapshot, "+note)
	}
	for _, note := range after.Notes {
		d.Notes = append(d.Notes, "in the second snapshot, "+note)
	}
	return d
}

// AddUnknown adds a family of which one snapshot says too little.
func (d *Diff) AddUnknown(f inet.Family, inSecond bool) {
	if inSecond {
		d.Undecided = append(d.Undecided, notCompared(d.after.Report, f, " in the second snapshot"))
	} else {
		d.Undecided = append(d.Undecided, notCompared(d.before.Report, f, " in the first snapshot"))
	}
}

// Add adds what differs in a family.
func (d *Diff) Add(f inet.Family, r whatif.Result) {
	// To a Service's client it is all one whether another program takes its connection or stops it.
	failsInBoth := func(c whatif.Change) bool { return c.Before.Status != trace.Arrives && c.After.Status != trace.Arrives }
	for _, c := range whatif.Group(slices.DeleteFunc(r.Changes, failsInBoth)) {
		d.Differences = append(d.Differences, d.differenceOf(f, &c))
	}
	for _, u := range whatif.GroupUndecided(r.Undecided) {
		rules := d.after
		if !u.After {
			rules = d.before
		}
		d.Undecided = append(d.Undecided, rules.undecided(f, &u))
	}
	rank := func(x difference) int {
		return slices.Index([]string{"worksfails", "failsworks", "worksworks"}, x.Before+x.After)
	}
	slices.SortStableFunc(d.Differences, func(a, b difference) int { return rank(a) - rank(b) })
}

func (d *Diff) differenceOf(f inet.Family, c *whatif.Change) difference {
	word := func(e *trace.Ending) string {
		return map[bool]string{true: "works", false: "fails"}[e.Status == trace.Arrives]
	}
	out := difference{Connections: connectionsOf(f, &c.Calls), Before: word(&c.Before), After: word(&c.After)}
	blamed, rules := c.Blamed(), d.before
	if blamed == &c.After {
		rules = d.after
	}
	if blamed.Rule.Table.Engine == ruleset.IPVS { // which has no rules
		blamed.Rule = ruleset.RuleRef{}
	}
	out.Rule = rules.rule(blamed.Rule)
	out.Rule.Setting = blamed.Setting

	calls := callsText(f, &c.Calls)
	switch {
	case out.Before == out.After:
		out.Description = calls + " still work, but are now " + sourceText(c)
	case c.Worsens():
		out.Description = calls + " worked, and are now " + rules.endingText(blamed, true)
	default:
		out.Description = calls + " work now, and were " + rules.endingText(blamed, true)
	}
	return out
}

// WriteText writes the result for a terminal.
func (d *Diff) WriteText(w io.Writer) error {
	var p terminal.Printer
	prefix := ""
	if d.Node != "" {
		prefix = d.Node + ": "
	}
	span := "between " + d.Before.Format(time.DateTime) + " and " + d.After.Format(time.DateTime) + " UTC"
	switch {
	case len(d.Differences) > 0:
		p.Line("%s%s %s.", prefix, count(len(d.Differences), "difference", "differences"), span)
	case len(d.Undecided) > 0:
		p.Line("%sit can't be told whether any connection's fate differs %s.", prefix, span)
	default:
		p.Line("%sno connection's fate differs %s.", prefix, span)
	}
	const listed = 2 * terminal.MaxListed
	for _, x := range d.Differences[:min(len(d.Differences), listed)] {
		p.Line("  - %s", terminal.Sentence(x.Description))
	}
	if more := len(d.Differences) - listed; more > 0 {
		p.Line("  - and %d more; --output=json lists them all", more)
	}
	p.Undecided("", d.Undecided)
	p.Notes(d.Notes)
	_, err := p.WriteTo(w)
	return err
}
