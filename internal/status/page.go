package status

import (
	_ "embed" // for the page
	"html/template"
	"net/http"
	"strings"

	"proxyhealth_exporter/internal/report"
)

//go:embed page.html
var pageSource string

const pageLimit = 100

// Handler serves /status: a page, or JSON for ?format=json or a client that asks for it.
func Handler(latest func() *report.Report) http.Handler {
	page := template.Must(template.New("status").Funcs(template.FuncMap{"clock": clock, "sentence": sentence}).Parse(pageSource))
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		h := w.Header()
		h.Set("Cache-Control", "no-store")
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'")
		h.Set("Vary", "Accept")
		// Writing fails only when the client has gone.
		switch format := req.URL.Query().Get("format"); {
		case format == "json" || format == "" && strings.Contains(req.Header.Get("Accept"), "application/json"):
			h.Set("Content-Type", "application/json")
			_ = WriteJSON(w, latest())
		case format == "" || format == "html":
			h.Set("Content-Type", "text/html; charset=utf-8")
			_ = page.Execute(w, newDocument(latest(), pageLimit))
		default:
			http.Error(w, "format must be html or json", http.StatusBadRequest)
		}
	})
}
