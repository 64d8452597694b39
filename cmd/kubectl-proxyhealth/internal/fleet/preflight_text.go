package fleet

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/show/terminal"
)

// WriteText writes the counts, and then each group. Of a single node it writes all that the node said.
func (r *Readiness) WriteText(w io.Writer) error {
	var p terminal.Printer
	if len(r.Nodes) == 1 && r.last != nil {
		p.Preflight(r.last)
	} else {
		p.Line("%s.", r.counts())
		r.writeGroups(&p)
		r.writeRemarks(&p)
	}
	_, err := p.WriteTo(w)
	return err
}

func (r *Readiness) counts() string {
	var ready, moved, broken, undecided, failed, reasons int
	for _, n := range r.Nodes {
		switch code := codeOf(n.Ready); {
		case n.Error != "":
			failed++
		case code == ExitUnknown:
			undecided++
		case code == ExitWrong:
			broken++
		case n.FromMode == r.ToMode:
			moved++
		default:
			ready++
		}
	}
	for _, g := range r.Groups {
		if g.code == ExitWrong {
			reasons++
		}
	}
	parts := []string{terminal.Count(ready, "node is", "nodes are") + " ready for " + r.ToMode + " mode"}
	add := func(n int, one, many, rest string) {
		if n > 0 {
			parts = append(parts, terminal.Count(n, one, many)+rest)
		}
	}
	add(moved, "is", "are", " in it already")
	add(broken, "is", "are", " not ready, for "+terminal.Count(reasons, "reason", "reasons"))
	add(undecided, "can't", "can't", " be told")
	add(failed, "gave", "gave", " no answer")
	return strings.Join(parts, "; ")
}

func (r *Readiness) writeGroups(p *terminal.Printer) {
	listed := map[string]int{}
	for _, g := range r.Groups {
		title := "Can't tell"
		switch {
		case g.Error != "":
			title = "No answer"
		case g.code == ExitWrong:
			title = "Not ready"
		}
		if listed[title]++; listed[title] > terminal.MaxListed {
			continue
		}
		p.Line("")
		p.Line("%s: %s", title, g.names())
		if g.Error != "" {
			p.Line("  %.300s", g.Error)
			continue
		}
		for i := range g.Findings {
			p.PreflightFinding("  ", &g.Findings[i])
		}
		p.Undecided("  ", g.Undecided)
		p.Line("  For one node's Services, advice and commands: kubectl proxyhealth preflight %s", g.Nodes[0])
	}
	more := 0
	for _, n := range listed {
		more += max(0, n-terminal.MaxListed)
	}
	if more > 0 {
		p.Line("")
		p.Line("And %s; -o json lists them all.", terminal.Count(more, "more group", "more groups"))
	}
}

func (r *Readiness) writeRemarks(p *terminal.Printer) {
	var nodes []string
	for _, g := range r.Remarks[:min(len(r.Remarks), terminal.MaxListed)] {
		if !slices.Equal(nodes, g.Nodes) {
			nodes = g.Nodes
			p.Line("")
			p.Line("Also on %s", g.names())
		}
		if g.Note != "" {
			p.Line("  Note: %s.", g.Note)
		}
		for i := range g.Findings {
			p.PreflightFinding("  ", &g.Findings[i])
		}
	}
	if more := len(r.Remarks) - terminal.MaxListed; more > 0 {
		p.Line("And %s; -o json lists them all.", terminal.Count(more, "more remark", "more remarks"))
	}
}

// names counts the nodes, and names the first few.
func (g *Group) names() string {
	const named = 3
	names := strings.Join(g.Nodes[:min(len(g.Nodes), named)], ", ")
	if len(g.Nodes) > named {
		names += ", …"
	}
	return fmt.Sprintf("%s (%s)", terminal.Count(len(g.Nodes), "node", "nodes"), names)
}
