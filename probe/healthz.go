package probe

import (
	"encoding/json"
	"net/http"
	"time"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
)

type health struct {
	Healthy  bool                         `json:"healthy"`
	Families map[inet.Family]familyHealth `json:"families"`
}

type familyHealth struct {
	State      report.State      `json:"state"`
	Backend    ruleset.Backend   `json:"backend"`
	Generation uint64            `json:"generation"`
	Lag        float64           `json:"lag_seconds"`
	Reasons    []service.Reason  `json:"reasons"`
	Evidence   []report.Evidence `json:"evidence"`
	Message    string            `json:"message"`
}

// ServeHTTP answers /healthz, for both families or for the one that ip_family names.
func (p *Probe) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	all := inet.Families()
	families := all[:]
	if names, ok := req.URL.Query()["ip_family"]; ok {
		families = nil
		for _, name := range names {
			f, ok := inet.ParseFamily(name)
			if !ok {
				http.Error(w, "ip_family must be IPv4 or IPv6", http.StatusBadRequest)
				return
			}
			families = append(families, f)
		}
	}

	r := p.Report()
	h := health{Healthy: true, Families: map[inet.Family]familyHealth{}}
	for _, f := range families {
		in := &r.Families[f]
		h.Healthy = h.Healthy && in.State.Passes()
		h.Families[f] = familyHealth{
			State: in.State, Backend: in.Backend, Generation: in.Generation, Lag: in.Lag.Round(time.Millisecond).Seconds(),
			Reasons: append([]service.Reason{}, in.Reasons...), Evidence: append([]report.Evidence{}, in.Evidence...), Message: in.Message,
		}
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	if !h.Healthy {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(h) // fails only when the client has gone
}
