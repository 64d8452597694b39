package explain

import (
	"fmt"
	"slices"
	"strings"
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

func newEdit(e *compare.Edit) *edit {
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
				edit: *newEdit(&c.Edit), Family: f.IPFamily, Backend: c.Backend, Effect: c.Effect, Frontends: c.Frontends,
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
		return "by " + clock(e.Time)
	}
	return fmt.Sprintf("by `%s` (pid %d) at %s", e.Process, e.PID, clock(e.Time))
}

// Change says in one sentence what an edit did.
func Change(c compare.Change) string {
	frontends := count(c.Frontends, "frontend", "frontends")
	if c.Effect == compare.Repaired {
		text := fmt.Sprintf("%s repaired %s", frontends, editText(c.Edit))
		if c.InSync {
			text += ", in a sync of kube-proxy's"
		}
		if c.Lasted > 0 {
			text += fmt.Sprintf(", %s later", span(c.Lasted))
		}
		return text
	}
	what, verb := "the rules", "changed"
	if len(c.Chains) > 0 {
		what = strings.Join(c.Chains, ", ")
	}
	if c.More {
		what += " and others"
	}
	switch c.How {
	case ruleset.Emptied:
		verb = "emptied"
	case ruleset.Deleted:
		verb = "deleted"
	case ruleset.Changed:
	}
	return fmt.Sprintf("%s %s %s, which broke %s", what, verb, editText(c.Edit), frontends)
}
