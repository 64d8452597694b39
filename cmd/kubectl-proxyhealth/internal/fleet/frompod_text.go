package fleet

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/show/terminal"
)

// conclude gives the result of a path that no node is known to stop. doubt says which can't tell, if one can't.
func (p *Path) conclude(client, doubt string) {
	passes, suspect := "both nodes would pass it", "the network between them, or at the pod"
	switch p.Node {
	case "":
		passes, suspect = client+" would pass it to an endpoint that is on no node", "the way there, or at that server"
	case client:
		passes, suspect = client+", which has both ends, would pass it", "the pod"
	}
	whose := "from other clients on " + client
	switch {
	case p.OfPod:
		whose = "from this pod"
	case p.start.From == fromNode: // which conntrack doesn't tell from the node's other programs
		whose = "from " + client
	}
	recent := cmp.Or(p.Recent, &Counts{})
	total := terminal.Count(recent.Answered+recent.Unanswered, "recent connection", "recent connections") + " " + whose
	switch {
	case recent.Unanswered > 0 && doubt != "":
		p.Result, p.Description = Unanswered, fmt.Sprintf("it goes unanswered (%d of %s). %s", recent.Unanswered, total, doubt)
	case recent.Unanswered > 0:
		p.Result = Unanswered
		p.Description = fmt.Sprintf("%s, yet it goes unanswered (%d of %s): look at %s", passes, recent.Unanswered, total, suspect)
	case doubt != "":
		p.Result, p.Description = CantTell, doubt
	case recent.Answered > 0:
		p.Result, p.Description = Passes, fmt.Sprintf("%s, and it is answered (%s)", passes, total)
	case p.Recent == nil:
		p.Result, p.Description = Passes, passes+". Such connections are not counted, so it is not known whether they are answered"
	default:
		p.Result = Passes
		p.Description = passes + ". No recent connection shows whether it is answered, and one that is refused leaves no record"
	}
}

// conclusion is the worst path's description, with how far that holds.
func (t *PodTrace) conclusion() string {
	worst := t.Paths[0]
	if worst.Result == Passes && len(t.Paths) > 1 {
		text := "nothing on the nodes stops it"
		if t.Skipped > 0 {
			text += fmt.Sprintf(" on the way to the %d endpoints that were followed", len(t.Paths))
		}
		if slices.ContainsFunc(t.Paths, func(p *Path) bool { return p.Recent != nil && p.Recent.Answered > 0 }) {
			return text + ", and recent connections were answered"
		}
		return text + ". No recent connection shows whether it is answered"
	}
	text := worst.Description
	if len(t.Paths) > 1 {
		text = fmt.Sprintf("over %s to %s, %s", worst.Family, cmp.Or(worst.Endpoint, worst.To), text)
	}
	return text
}

// WriteText writes each path, the worst first, and ends with the conclusion.
func (t *PodTrace) WriteText(w io.Writer) error {
	var p terminal.Printer
	p.Line("From %s on %s to %s", t.Pod, t.Node, t.To)
	for _, path := range t.Paths {
		p.Line("")
		p.Line("%s", path.title())
		label := map[Result]string{Unanswered: "UNANSWERED", CantTell: "CAN'T TELL", Passes: "passes"}[path.Result]
		p.Line("  %s: %s.", cmp.Or(label, "FAILS"), path.Description)
		writeRule(&p, path.Rule)
		if path.Command != "" {
			p.Line("  Each step: %s", path.Command)
		}
	}
	p.Line("")
	if t.Skipped > 0 {
		p.Line("%s not followed; give one's address and port to --to.", terminal.Count(t.Skipped, "more endpoint was", "more endpoints were"))
	}
	p.Notes(t.Notes)
	p.Line("Conclusion: %s.", t.Conclusion)
	writeRule(&p, t.Paths[0].Rule)
	_, err := p.WriteTo(w)
	return err
}

func (p *Path) title() string {
	words := []string{p.Family, p.To}
	if p.Endpoint != "" {
		words = append(words, "->", p.Endpoint)
	}
	if p.Pod != "" {
		words = append(words, "pod", p.Pod)
	}
	if p.Node != "" {
		words = append(words, "on", p.Node)
	}
	if p.Masquerade && p.SeenAs != "" {
		words = append(words, "(masqueraded as "+p.SeenAs+")")
	}
	return strings.Join(words, " ")
}

func writeRule(p *terminal.Printer, rule *terminal.Rule) {
	switch {
	case rule == nil:
	case rule.Chain == "":
		p.Line("    %s", rule.Text)
	default:
		p.Line("    %s, table %s, chain %s: %s", rule.Backend, rule.Table, rule.Chain, rule.Text)
	}
}
