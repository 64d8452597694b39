package probe

import (
	"encoding/json"
	"net/http"
	"strings"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/explain"
	"proxyhealth_exporter/internal/show/report"
)

type health struct {
	Healthy          bool                         `json:"healthy"`
	Families         map[inet.Family]familyHealth `json:"families"`
	KubeProxyVersion string                       `json:"kube_proxy_version,omitempty"`
}

type familyHealth struct {
	explain.Health
	*explain.Signs
}

// ServeHTTP answers /healthz, for both families or for the one that ip_family names. With verbose it adds what is amiss
// without failing them.
func (p *Probe) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	query, all, failOn := req.URL.Query(), inet.Families(), p.o.FailOn
	families := all[:]
	if names, ok := query["ip_family"]; ok {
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
	if lists, ok := query["fail_on"]; ok {
		var err error
		if failOn, err = report.ParseFailOn(strings.Join(lists, ",")); err != nil {
			http.Error(w, "fail_on: "+err.Error(), http.StatusBadRequest)
			return
		}
	}

	r := p.Report()
	h := health{Healthy: true, Families: map[inet.Family]familyHealth{}, KubeProxyVersion: explain.KubeProxyVersion(r)}
	for _, f := range families {
		h.Healthy = h.Healthy && !r.Families[f].Fails(failOn)
		family := familyHealth{Health: explain.HealthOf(r, &r.Families[f])}
		if query.Has("verbose") {
			family.Signs = explain.SignsOf(&r.Families[f])
		}
		h.Families[f] = family
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	if !h.Healthy {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(h) // fails only when the client has gone
}
