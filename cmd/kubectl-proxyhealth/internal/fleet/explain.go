package fleet

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"proxyhealth_exporter/internal/show/shell"
)

const (
	maxStatus = 64 << 20
	// maxListed keeps each list of the text within about a screen.
	maxListed = 10
)

// Explanation is a node's /status.
type Explanation struct {
	// JSON is the whole answer.
	JSON json.RawMessage

	page page
}

// page is the part of /status that the text shows. The sentences are the exporter's own.
type page struct {
	Node     string                `json:"node"`
	Notes    []string              `json:"notes"`
	Families map[string]pageFamily `json:"families"`
	Proxy    *struct {
		Reachable bool   `json:"reachable"`
		Healthy   *bool  `json:"healthy"`
		Version   string `json:"version"`
	} `json:"kube_proxy"`
	Changes     []event `json:"changes"`
	Transitions []event `json:"transitions"`
}

type pageFamily struct {
	family
	Summary    string    `json:"summary"`
	Detail     string    `json:"detail"`
	Advice     string    `json:"advice"`
	Remedy     []string  `json:"remedy"`
	Mismatches []finding `json:"mismatches"`
	Blocks     []finding `json:"blocks"`
	Warnings   []finding `json:"warnings"`
}

// finding is a mismatch, a block or a warning.
type finding struct {
	Description string `json:"description"`
	Reason      string `json:"reason"`
	Cause       string `json:"cause"`
}

// event is a change to the rules, with a description, or of a family's state, with the rest.
type event struct {
	Time        time.Time `json:"time"`
	Family      string    `json:"ip_family"`
	Description string    `json:"description"`
	From        string    `json:"from"`
	To          string    `json:"to"`
	Message     string    `json:"message"`
}

// Explain fetches a node's /status.
func (c *Client) Explain(ctx context.Context, node string) (*Explanation, error) {
	e, err := c.running(ctx, node)
	if err != nil {
		return nil, err
	}
	ctx, cancel := c.within(ctx, 3*nodeTimeout)
	defer cancel()
	a, err := c.getByTunnel(ctx, e, "/status?format=json", maxStatus)
	if err != nil {
		return nil, err
	}
	return readExplanation(a)
}

func readExplanation(a answer) (*Explanation, error) {
	x := &Explanation{JSON: a.body}
	if a.code != http.StatusOK || json.Unmarshal(a.body, &x.page) != nil || len(x.page.Families) == 0 {
		return nil, a.unexpected()
	}
	return x, nil
}

type printer struct{ bytes.Buffer }

func (p *printer) line(format string, args ...any) {
	p.WriteString(Printable(fmt.Sprintf(format, args...)) + "\n")
}

// WriteText writes the explanation for a terminal, the worse family first.
func (x *Explanation) WriteText(w io.Writer) error {
	var p printer
	v4, v6 := x.page.Families["IPv4"], x.page.Families["IPv6"]
	names := familyNames()
	if v6.condition() > v4.condition() {
		slices.Reverse(names[:])
	}
	for _, name := range names {
		p.family(x.page.Node, x.page.Families[name])
	}
	switch k := x.page.Proxy; {
	case k == nil:
	case !k.Reachable:
		p.line("kube-proxy does not answer.")
	case k.Healthy != nil:
		name := strings.Join(strings.Fields("kube-proxy "+k.Version), " ")
		p.line("%s reports %s.", name, map[bool]string{true: "healthy", false: "unhealthy"}[*k.Healthy])
	}
	differ := v4.Advice != "" && v6.Advice != "" && v4.Advice != v6.Advice
	switch advice := cmp.Or(v4.Advice, v6.Advice); {
	case differ:
		for _, name := range names {
			p.line("%s: %s", name, x.page.Families[name].Advice)
		}
	case advice != "":
		p.line("%s", advice)
	}
	for _, line := range shell.Script(x.page.Families[names[0]].Remedy, x.page.Families[names[1]].Remedy) {
		p.line("    %s", line)
	}
	for _, note := range x.page.Notes {
		p.line("Note: %s.", note)
	}
	p.events("Changes to the rules", x.page.Changes, func(e event) string { return e.Description })
	p.events("Changes of state", x.page.Transitions, func(e event) string {
		return fmt.Sprintf("%s to %s: %s", e.From, e.To, e.Message)
	})
	_, err := p.WriteTo(w)
	return err
}

func (p *printer) family(node string, f pageFamily) {
	p.line("%s: %s [%s, %s]", node, f.Summary, f.State, f.Backend)
	if f.State != "healthy" {
		p.line("  %s", f.Message)
	}
	if !f.known() && f.Detail != "" {
		p.line("  %s", f.Detail)
	}
	if f.condition() == stale { // in any other state the exporter does not stand behind them
		p.findings("-", f.Mismatches)
	}
	p.findings("Blocked:", f.Blocks)
	p.findings("Warning:", f.Warnings)
}

func (p *printer) findings(label string, all []finding) {
	for _, f := range all[:min(len(all), maxListed)] {
		p.line("  %s %s [%s%s]", label, f.Description, f.Reason, f.Cause)
	}
	if len(all) > maxListed {
		p.line("  %s and %d more; -o json lists them all", label, len(all)-maxListed)
	}
}

func (p *printer) events(title string, all []event, describe func(event) string) {
	if len(all) == 0 {
		return
	}
	p.line("")
	p.line("%s, newest first:", title)
	for _, e := range all[:min(len(all), maxListed)] {
		p.line("  %s  %s  %s", e.Time.UTC().Format(time.RFC3339), e.Family, describe(e))
	}
}
