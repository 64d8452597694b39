// Command generate prints the dashboard; `make generate` saves it as
// grafana/proxyhealth.json. It is a module of its own so that Grafana's SDK stays
// out of the exporter's dependencies.
//
// fleet.go, peers.go and node.go say what each panel asks, and panels.go how it looks. The
// queries use no recording rule, so the dashboard works without the alerts.
package main

import (
	"encoding/json"
	"io"
	"log"
	"os"
	"slices"

	"github.com/grafana/grafana-foundation-sdk/go/cog"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
)

func main() {
	if err := write(os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func write(w io.Writer) error {
	d, err := build()
	if err != nil {
		return err
	}
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(d)
}

// uid is in users' links and bookmarks, so it never changes.
const uid = "proxyhealth"

// build uses the classic schema, which every Grafana that loads ConfigMaps reads.
func build() (dashboard.Dashboard, error) {
	b := dashboard.NewDashboardBuilder("kube-proxy / Service rules by IP family").
		Uid(uid).
		Description("Whether each node's Service rules match the API, from proxyhealth_exporter.").
		Tags([]string{"kubernetes", "kube-proxy"}).
		Tooltip(dashboard.DashboardCursorSyncCrosshair).
		Refresh("1m").
		Time("now-1h", "now").
		Variables(variables())
	for _, row := range []struct {
		title  string
		panels []panel
	}{
		{"What is wrong", faultPanels()},
		{"Between nodes", peerPanels()},
		{"Fleet", fleetPanels()},
		{"Node $node", slices.Concat(nodeTables(), nodeGraphs())},
	} {
		b.WithRow(dashboard.NewRowBuilder(row.title))
		for _, p := range row.panels {
			b.WithPanel(p)
		}
	}
	d, err := b.Build()
	for i, p := range d.Panels {
		if id := uint32(i + 1); p.Panel != nil {
			p.Panel.Id = &id
		} else {
			p.RowPanel.Id = id
		}
	}
	return d, err
}

func variables() []cog.Builder[dashboard.VariableModel] {
	option := func(text, value string) dashboard.VariableOption {
		return dashboard.VariableOption{
			Text:  dashboard.StringOrArrayOfString{String: &text},
			Value: dashboard.StringOrArrayOfString{String: &value},
		}
	}
	all := option("All", "$__all")
	return []cog.Builder[dashboard.VariableModel]{
		dashboard.NewDatasourceVariableBuilder("datasource").Label("Data source").Type("prometheus"),
		// One node at a time: its panels read histograms, which are too many to read for all.
		dashboard.NewQueryVariableBuilder("node").Label("Node").Datasource(datasource()).
			Query(dashboard.StringOrMap{String: new("label_values(proxyhealth_exporter_build_info, node)")}).
			Refresh(dashboard.VariableRefreshOnDashboardLoad).Sort(dashboard.VariableSortAlphabeticalAsc),
		dashboard.NewCustomVariableBuilder("ip_family").Label("Family").
			Values(dashboard.StringOrMap{String: new("IPv4,IPv6")}).
			Options([]dashboard.VariableOption{all, option("IPv4", "IPv4"), option("IPv6", "IPv6")}).
			Multi(true).IncludeAll(true).Current(all),
	}
}
