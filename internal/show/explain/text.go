package explain

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"unicode"

	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/show/report"
)

// textLimit keeps the answer within about a screen. JSON has every mismatch.
const textLimit = 10

// sentence capitalises a message and ends it.
func sentence(s string) string {
	if s != "" && !strings.HasPrefix(s, "kube-proxy") {
		s = string(unicode.ToUpper(rune(s[0]))) + s[1:]
	}
	return s + "."
}

type printer struct{ bytes.Buffer }

func (p *printer) line(format string, args ...any) {
	p.WriteString(printable(fmt.Sprintf(format, args...)) + "\n")
}

// WriteText writes the explanation for a terminal, the worst family first.
func WriteText(w io.Writer, r *report.Report) error {
	d := newDocument(r, textLimit)
	var p printer
	for _, f := range d.WorstFirst {
		p.family(d, f)
	}
	if d.KubeProxy != nil {
		p.line("%s", d.KubeProxy.Line)
	}
	advice, commands := d.Remedy()
	for _, a := range advice {
		p.line("%s", a)
	}
	for _, command := range commands {
		p.line("  %s", command)
	}
	for _, note := range d.Notes {
		p.line("Note: %s.", note)
	}
	for _, f := range d.InOrder {
		p.routes(f)
	}
	_, err := p.WriteTo(w)
	return err
}

func (p *printer) family(d *document, f *family) {
	prefix := ""
	if d.Node != "" {
		prefix = d.Node + ": "
	}
	counts := fmt.Sprintf("%s, %s", count(f.PortsProgrammed, "service port", "service ports"), count(f.EndpointsProgrammed, "endpoint", "endpoints"))
	if f.HasAPI {
		counts = fmt.Sprintf("%d of %d service ports, %d of %d endpoints", f.PortsProgrammed, f.PortsExpected, f.EndpointsProgrammed, f.EndpointsExpected)
	}
	p.line("%s%s [%s, %s, %s]", prefix, f.Summary, f.State, f.Backend, counts)
	if f.State != verdict.Healthy {
		p.line("  %s", sentence(f.Message))
	}
	if f.State == verdict.Unknown && f.Detail != "" {
		p.line("  %s", f.Detail)
	}
	// In any other state the exporter does not stand behind them.
	if f.State == verdict.Stale {
		for _, m := range f.Mismatches {
			p.line("  - %s [%s]", m.Description, m.Reason)
		}
		if f.Unlisted > 0 {
			p.line("  - and %d more; --output=json lists them all", f.Unlisted)
		}
	}
	for _, b := range f.Blocks[:min(len(f.Blocks), textLimit)] {
		p.line("  - %s [%s]", b.Description, b.Cause)
	}
	if more := len(f.Blocks) - textLimit; more > 0 {
		p.line("  - and %s; --output=json lists them all", count(more, "more block", "more blocks"))
	}
	for _, w := range f.Warnings {
		p.line("  Warning: %s [%s]", w.Description, w.Reason)
	}
}

func (p *printer) routes(f *family) {
	if len(f.Routes) == 0 {
		return
	}
	p.line("")
	p.line("Where %s traffic goes:", f.Name)
	for _, r := range f.Routes {
		head := fmt.Sprintf("  %s %s %s", r.Label, r.Kind, r.Frontend)
		if r.Reason != "" {
			head += fmt.Sprintf(" [%s]", r.Reason)
		}
		if len(r.Paths) == 1 {
			p.line("%s: %s", head, r.Paths[0].Text)
			continue
		}
		p.line("%s:", head)
		for _, path := range r.Paths {
			p.line("    from %s: %s", path.From, path.Text)
		}
	}
}
