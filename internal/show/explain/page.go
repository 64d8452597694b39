package explain

import (
	_ "embed" // for the page
	"encoding/json"
	"html/template"
	"net/http"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/shell"
	"proxyhealth_exporter/internal/show/terminal"
)

//go:embed page.html
var pageSource string

// The page has up to maxGroups rows of mismatches for each family, and maxChanges changes in all.
const maxGroups, maxChanges = 50, 10

// statusPage is a document whose mismatches are grouped, so that thousands of them stay readable.
type statusPage struct {
	*document
	WorstFirst       []*family
	Advice, Commands []string
	Groups           map[*family]groups
}

// groups is a family's mismatches by Service and reason, oldest first.
type groups struct {
	Rows []*group
	// Totals counts the mismatches of each reason, and Unlisted the groups beyond the limit.
	Totals   map[service.Reason]int
	Unlisted int
}

// group is the oldest mismatch of a Service for some reason, and how many others it has.
type group struct {
	mismatch
	Others int
}

// RecentChanges leaves the older ones to the JSON form, so that the mismatches stay within reach.
func (p statusPage) RecentChanges() []change { return p.Changes[:min(len(p.Changes), maxChanges)] }

// HasSilentPeers reports whether some family has one.
func (p statusPage) HasSilentPeers() bool {
	return slices.ContainsFunc(p.InOrder, func(f *family) bool { return len(f.SilentPeers) > 0 })
}

func newPage(r *report.Report) statusPage {
	d := newDocument(r, 0)
	s := d.status()
	p := statusPage{document: d, Advice: s.Advice(), Commands: s.Commands(), Groups: map[*family]groups{}}
	for _, name := range s.WorstFirst() {
		f, _ := inet.ParseFamily(name)
		p.WorstFirst = append(p.WorstFirst, d.Families[f])
	}
	for name, f := range p.Families {
		p.Groups[f] = groupsOf(r, &r.Families[name])
	}
	return p
}

func groupsOf(r *report.Report, f *report.Family) groups {
	type key struct {
		service.Name
		service.Reason
	}
	g, seen := groups{Totals: map[service.Reason]int{}}, map[key]*group{}
	for _, m := range f.Mismatches {
		g.Totals[m.Reason]++
		switch k := (key{m.Service, m.Reason}); {
		case seen[k] != nil:
			seen[k].Others++
		case len(g.Rows) < maxGroups:
			seen[k] = &group{mismatch: newMismatch(r, f, m)}
			g.Rows = append(g.Rows, seen[k])
		default:
			seen[k] = &group{}
			g.Unlisted++
		}
	}
	return g
}

// Handler serves /status: a page, or JSON for ?format=json or a client that asks for it. With ?service= it gives the
// JSON of that Service alone.
func Handler(latest func() *report.Report) http.Handler {
	functions := template.FuncMap{
		"clock": clock, "sentence": terminal.Sentence, "count": count, "printable": terminal.Printable,
		"script": shell.Script,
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
			_ = page.Execute(w, newPage(latest()))
		default:
			http.Error(w, "format must be html or json", http.StatusBadRequest)
		}
	})
}
