package explain

import (
	"cmp"
	_ "embed" // for the page
	"encoding/json"
	"html/template"
	"net/http"
	"slices"
	"strings"
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/shell"
	"proxyhealth_exporter/internal/show/terminal"
)

//go:embed page.html
var pageSource string

// maxChanges leaves the older ones to the JSON form.
const maxChanges = 10

// statusPage is a document whose findings are grouped by cause, so that thousands of them stay readable.
type statusPage struct {
	*document
	// Columns has the families side by side, and WorstFirst has them as the banner does.
	Columns, WorstFirst []*familyPage
	Advice, Commands    []string
	// Find is the text that the reader looks for among the Services.
	Find     string
	Runbooks []runbook
}

// familyPage is one family's part of the page.
type familyPage struct {
	*family
	// Condition is the state, or "blocked" in the place of one that passes. It began at ConditionSince.
	Condition      string
	ConditionSince time.Time
	Groups         []group
	// UnlistedGroups counts those beyond the limit.
	UnlistedGroups int
	Warnings       []warningRow
}

// warningRow is a warning with the words of its rule apart.
type warningRow struct {
	warning
	Rule string
}

// RecentChanges is as many as the page has room for.
func (p statusPage) RecentChanges() []change { return p.Changes[:min(len(p.Changes), maxChanges)] }

// HasSilentPeers reports whether some family has one.
func (p statusPage) HasSilentPeers() bool {
	return slices.ContainsFunc(p.InOrder, func(f *family) bool { return len(f.SilentPeers) > 0 })
}

// Passes reports whether nothing is, or may be, wrong with the family.
func (f *familyPage) Passes() bool { return f.State.Passes() && len(f.Blocks) == 0 }

// EvidenceText says what the verdict rests on.
func (f *familyPage) EvidenceText() string {
	words := map[verdict.Evidence]string{
		verdict.FromAPI: "the API", verdict.FromStructure: "the kernel's rules", verdict.FromKubeProxy: "kube-proxy's sync times",
	}
	var all []string
	for _, e := range f.Evidence {
		all = append(all, words[e])
	}
	return cmp.Or(joinAnd(all), "nothing yet")
}

func newPage(r *report.Report, find string) statusPage {
	d := newDocument(r, 0)
	s := d.status()
	p := statusPage{document: d, Advice: s.Advice(), Commands: s.Commands(), Find: strings.TrimSpace(find)}
	var named []string
	for _, name := range inet.Families() {
		f := newFamilyPage(r, &r.Families[name], d.Families[name], p.Find)
		p.Columns = append(p.Columns, f)
		for _, g := range f.Groups {
			named = append(named, g.Reasons...)
		}
		for _, w := range f.Warnings {
			named = append(named, string(w.Reason))
		}
	}
	for _, name := range s.WorstFirst() {
		f, _ := inet.ParseFamily(name)
		p.WorstFirst = append(p.WorstFirst, p.Columns[f])
	}
	p.Runbooks = slices.DeleteFunc(runbooks(), func(b runbook) bool { return !slices.Contains(named, b.Name) })
	return p
}

func newFamilyPage(r *report.Report, f *report.Family, told *family, find string) *familyPage {
	out := &familyPage{family: told, Condition: terminal.Condition(string(f.State()), len(f.Blocks) > 0), ConditionSince: f.Since}
	for _, t := range r.Transitions {
		if t.Family == f.IPFamily && f.State().Passes() {
			out.ConditionSince = t.At
		}
	}
	if len(f.Blocks) > 0 && f.State().Passes() {
		out.ConditionSince = slices.MinFunc(f.Blocks, func(a, b compare.Block) int { return a.Since.Compare(b.Since) }).Since
	}
	out.Groups, out.UnlistedGroups = groupsOf(r, f, told.problems, find)
	for _, w := range told.Warnings {
		rule := map[report.Warning]ruleset.RuleRef{report.CompetingRule: f.CompetingDNAT, report.HealthCheckClosed: f.ClosedBy}[w.Reason]
		w.Description = Warning(withoutRuleText(r), f, w.Reason)
		out.Warnings = append(out.Warnings, warningRow{w, r.RuleText[rule]})
	}
	return out
}

// withCode escapes a sentence, and shows what it has between backquotes as code.
func withCode(sentence string) template.HTML {
	var b strings.Builder
	for i, part := range strings.Split(terminal.Printable(sentence), "`") {
		if part = template.HTMLEscapeString(part); i%2 == 1 {
			part = "<code>" + part + "</code>"
		}
		b.WriteString(part)
	}
	return template.HTML(b.String())
}

// Handler serves /status: a page, or JSON for ?format=json or a client that asks for it. With ?service= it gives the
// JSON of that Service alone, and with ?find= the page lists only the Services that match.
func Handler(latest func() *report.Report) http.Handler {
	functions := template.FuncMap{
		"clock": clock, "sentence": terminal.Sentence, "count": count, "printable": terminal.Printable,
		"script": shell.Script, "text": withCode,
	}
	page := template.Must(template.New("status").Funcs(functions).Parse(pageSource))
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		h := w.Header()
		h.Set("Cache-Control", "no-store")
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'")
		h.Set("Vary", "Accept")
		// Writing fails only when the client has gone.
		switch format := req.URL.Query().Get("format"); {
		case req.URL.Query().Has("service"):
			name, err := service.ParseName(req.URL.Query().Get("service"))
			if err != nil {
				http.Error(w, "service: "+err.Error(), http.StatusBadRequest)
				return
			}
			h.Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(serviceStatus(latest(), name))
		case format == "json" || format == "" && strings.Contains(req.Header.Get("Accept"), "application/json"):
			h.Set("Content-Type", "application/json")
			_ = WriteJSON(w, latest())
		case format == "" || format == "html":
			h.Set("Content-Type", "text/html; charset=utf-8")
			_ = page.Execute(w, newPage(latest(), req.URL.Query().Get("find")))
		default:
			http.Error(w, "format must be html or json", http.StatusBadRequest)
		}
	})
}
