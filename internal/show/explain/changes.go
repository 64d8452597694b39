package explain

import (
	"fmt"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/report"
)

type edit struct {
	Time    time.Time `json:"time"`
	Process string    `json:"process,omitempty"`
	PID     uint32    `json:"pid,omitempty"`
}

type change struct {
	edit
	Family      inet.Family       `json:"ip_family"`
	Backend     dataplane.Backend `json:"backend"`
	Effect      compare.Effect    `json:"effect"`
	Frontends   int               `json:"frontends"`
	Chains      []string          `json:"chains"`
	Description string            `json:"description"`
}

func newEdit(e *compare.Change) *edit {
	if e == nil {
		return nil
	}
	return &edit{Time: e.Time.UTC(), Process: e.Process, PID: e.PID}
}

// changesOf returns both families' changes, newest first.
func changesOf(r *report.Report) []change {
	changes := []change{}
	for i := range r.Families {
		f := &r.Families[i]
		for _, c := range slices.Backward(f.Changes) {
			changes = append(changes, change{
				edit: *newEdit(&c), Family: f.IPFamily, Backend: c.Backend, Effect: c.Effect, Frontends: c.Frontends,
				Chains: append([]string{}, c.Chains...), Description: Change(c),
			})
		}
	}
	slices.SortStableFunc(changes, func(a, b change) int { return b.Time.Compare(a.Time) })
	return changes
}

// editText says who wrote and when. Without a process it gives only when the exporter saw the change.
func editText(e compare.Edit) string {
	if e.PID == 0 {
		return "shortly before " + clock(e.Time)
	}
	return fmt.Sprintf("by `%s` at %s", e.Process, clock(e.Time))
}

// editedText says what an edit did to which chains, as in "`service-ips` was emptied by `nft` at 03:11:19 UTC".
func editedText(c *compare.Change) string {
	var names []string
	for _, name := range c.Chains {
		names = append(names, "`"+name+"`")
	}
	if c.More {
		names = append(names, "others")
	}
	subject := joinAnd(names) + " were"
	switch len(names) {
	case 0:
		subject = "the rules were"
	case 1:
		subject = names[0] + " was"
	}
	verb := map[ruleset.WriteKind]string{
		ruleset.Changed: "changed", ruleset.Added: "added", ruleset.Emptied: "emptied", ruleset.Deleted: "deleted",
	}[c.How]
	return fmt.Sprintf("%s %s %s", subject, verb, editText(c.Edit))
}

// Change says in one sentence what an edit did.
func Change(c compare.Change) string {
	frontends, pid := count(c.Frontends, "frontend", "frontends"), ""
	if c.PID != 0 {
		pid = fmt.Sprintf(" (pid %d)", c.PID)
	}
	if c.Effect == compare.Broke {
		return fmt.Sprintf("%s%s, which broke %s", editedText(&c), pid, frontends)
	}
	text := fmt.Sprintf("%s repaired %s%s", frontends, editText(c.Edit), pid)
	if c.InSync {
		text += ", in a sync of kube-proxy's"
	}
	if c.Lasted > 0 {
		text += fmt.Sprintf(", %s later", span(c.Lasted))
	}
	return text
}
