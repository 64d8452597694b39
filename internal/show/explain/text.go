package explain

import (
	"fmt"
	"io"

	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/terminal"
)

const textLimit = terminal.MaxListed

// WriteText writes the explanation for a terminal.
func WriteText(w io.Writer, r *report.Report) error {
	d := newDocument(r, textLimit)
	var p terminal.Printer
	p.Status(d.status())
	for _, f := range d.InOrder {
		printRoutes(&p, f)
	}
	_, err := p.WriteTo(w)
	return err
}

// status returns what the kubectl plugin would read from the document's JSON, but for the history.
func (d *document) status() *terminal.Status {
	s := &terminal.Status{Node: d.Node, Notes: d.Notes, Families: map[string]terminal.Family{}}
	if d.KubeProxy != nil {
		s.KubeProxy = &d.KubeProxy.KubeProxy
	}
	for _, f := range d.InOrder {
		out := terminal.Family{
			State: string(f.State), Backend: string(f.Backend), Summary: f.Summary, Message: f.Message,
			Detail: f.Detail, Advice: f.Advice, Remedy: f.Remedy, Counts: f.Counts, Unlisted: f.Unlisted,
		}
		for _, e := range f.Evidence {
			out.Evidence = append(out.Evidence, string(e))
		}
		for _, m := range f.Mismatches {
			finding := terminal.Finding{Description: m.Description, Reason: string(m.Reason)}
			out.Mismatches = append(out.Mismatches, finding)
		}
		for _, b := range f.Blocks {
			out.Blocks = append(out.Blocks, terminal.Finding{Description: b.Description, Cause: string(b.Cause)})
		}
		for _, w := range f.Warnings {
			out.Warnings = append(out.Warnings, terminal.Finding{Description: w.Description, Reason: string(w.Reason), Remedy: w.Remedy})
		}
		for _, p := range f.SilentPeers {
			out.SilentPeers = append(out.SilentPeers, terminal.Finding{Description: p.Description})
		}
		for _, u := range f.Unanswered {
			out.Unanswered = append(out.Unanswered, terminal.Finding{Description: u.Description})
		}
		s.Families[f.Name] = out
	}
	return s
}

func printRoutes(p *terminal.Printer, f *family) {
	if len(f.Routes) == 0 {
		return
	}
	p.Line("")
	p.Line("Where %s traffic goes:", f.Name)
	for _, r := range f.Routes {
		head := fmt.Sprintf("  %s %s %s", r.Label, r.Kind, r.Frontend)
		if r.Reason != "" {
			head += fmt.Sprintf(" [%s]", r.Reason)
		}
		if len(r.Paths) == 1 {
			p.Line("%s: %s", head, r.Paths[0].Text)
			continue
		}
		p.Line("%s:", head)
		for _, path := range r.Paths {
			p.Line("    from %s: %s", path.From, path.Text)
		}
	}
}
