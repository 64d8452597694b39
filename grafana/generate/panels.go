package main

import (
	"github.com/grafana/grafana-foundation-sdk/go/cog"
	"github.com/grafana/grafana-foundation-sdk/go/common"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
	"github.com/grafana/grafana-foundation-sdk/go/prometheus"
	"github.com/grafana/grafana-foundation-sdk/go/stat"
	"github.com/grafana/grafana-foundation-sdk/go/table"
	"github.com/grafana/grafana-foundation-sdk/go/timeseries"
	"github.com/grafana/grafana-foundation-sdk/go/units"
)

type (
	panel      = cog.Builder[dashboard.Panel]
	properties = []dashboard.DynamicConfigValue
)

// colour is how one value of a label is drawn, in every panel.
type colour struct{ value, name string }

func familyColours() []colour {
	return []colour{{"IPv4", "blue"}, {"IPv6", "purple"}, {"unknown", "#8e8e8e"}}
}

func stateColours() []colour {
	return []colour{
		{"healthy", "green"}, {"stale", "red"}, {"blocked", "red"}, {"unknown", "orange"}, {"unreachable", "orange"},
	}
}

func datasource() common.DataSourceRef {
	return common.DataSourceRef{Type: new("prometheus"), Uid: new("${datasource}")}
}

func query(index int, expr string) *prometheus.DataqueryBuilder {
	return prometheus.NewDataqueryBuilder().Datasource(datasource()).RefId(string(rune('A' + index))).Expr(expr)
}

// count shows one number of nodes, in the colour given when it is not zero.
func count(title, description, expr, whenZero, otherwise string) panel {
	return stat.NewPanelBuilder().Title(title).Description(description).Datasource(datasource()).
		Span(4).Height(4).Unit(units.Number).NoValue("No data").
		GraphMode(common.BigValueGraphModeNone).Orientation(common.VizOrientationAuto).
		ReduceOptions(common.NewReduceDataOptionsBuilder().Calcs([]string{"lastNotNull"})).
		ColorScheme(dashboard.NewFieldColorBuilder().Mode(dashboard.FieldColorModeIdThresholds)).
		Thresholds(dashboard.NewThresholdsConfigBuilder().Mode(dashboard.ThresholdsModeAbsolute).
			Steps([]dashboard.Threshold{{Color: whenZero}, {Color: otherwise, Value: new(1.0)}})).
		WithTarget(query(0, expr).Instant())
}

// line is one query of a graph. It draws a line for each family.
type line struct {
	name, expr string
	dashed     bool
}

func graph(title, description, unit string, lines ...line) *timeseries.PanelBuilder {
	p := timeseries.NewPanelBuilder().Title(title).Description(description).Datasource(datasource()).
		Span(8).Height(7).Unit(unit).Min(0).LineWidth(2).
		Legend(common.NewVizLegendOptionsBuilder().ShowLegend(true).
			DisplayMode(common.LegendDisplayModeList).Placement(common.LegendPlacementBottom)).
		Tooltip(common.NewVizTooltipOptionsBuilder().Mode(common.TooltipDisplayModeMulti).Sort(common.SortOrderDescending))
	for _, c := range familyColours() {
		p.OverrideByRegexp("/^"+c.value+".*/", properties{
			{Id: "color", Value: dashboard.FieldColor{Mode: dashboard.FieldColorModeIdFixed, FixedColor: &c.name}},
		})
	}
	for i, l := range lines {
		legend := "{{ip_family}}"
		if l.name != "" {
			legend += " " + l.name
		}
		p.WithTarget(query(i, l.expr).Range().LegendFormat(legend))
		if l.dashed {
			p.OverrideByRegexp("/.* "+l.name+"$/", properties{
				{Id: "custom.lineStyle", Value: common.LineStyle{Fill: new(common.LineStyleFillDash), Dash: []float64{10, 10}}},
			})
		}
	}
	return p
}

// column shows a label, or the sample itself if the label is value.
type column struct {
	label, heading string
	properties     properties
}

const value = "Value"

// list is a table with a row for each sample, in the query's order.
func list(title, description, expr string, columns ...column) *table.PanelBuilder {
	p := table.NewPanelBuilder().Title(title).Description(description).Datasource(datasource()).
		Span(8).Height(6).Unit(units.Number).NoValue("None").ShowHeader(true).CellHeight(common.TableCellHeightSm).
		ColorScheme(dashboard.NewFieldColorBuilder().Mode(dashboard.FieldColorModeIdFixed).FixedColor("text")).
		WithTarget(query(0, expr).Instant().Format(prometheus.PromQueryFormatTable))
	hidden, order, headings := map[string]bool{"Time": true, value: true}, map[string]int{}, map[string]string{}
	for i, c := range columns {
		delete(hidden, c.label)
		order[c.label], headings[c.label] = i, c.heading
		if c.properties != nil {
			p.OverrideByName(c.heading, c.properties)
		}
	}
	return p.WithTransformation(dashboard.DataTransformerConfig{
		Id: "organize", Options: map[string]any{"excludeByName": hidden, "indexByName": order, "renameByName": headings},
	})
}

func plain(label, heading string) column { return column{label: label, heading: heading} }

func familyColumn() column { return coloured("ip_family", "Family", familyColours()) }

func stateColumn() column { return coloured("state", "State", stateColours()) }

func coloured(label, heading string, colours []colour) column {
	mapping := dashboard.ValueMap{
		Type: dashboard.MappingTypeValueToText, Options: map[string]dashboard.ValueMappingResult{},
	}
	for i, c := range colours {
		mapping.Options[c.value] = dashboard.ValueMappingResult{Color: &c.name, Index: new(int32(i))}
	}
	return column{label, heading, properties{
		{Id: "mappings", Value: []dashboard.ValueMap{mapping}},
		{Id: "custom.cellOptions", Value: common.NewTableColorTextCellOptions()},
	}}
}

// nodeColumn links each node to the same dashboard with that node selected.
func nodeColumn() column {
	const url = "/d/" + uid + "?var-node=${__value.raw}" +
		"&${datasource:queryparam}&${ip_family:queryparam}&${__url_time_range}"
	return column{"node", "Node", properties{
		{Id: "links", Value: []map[string]string{{"title": "Show this node", "url": url}}},
	}}
}

// measured shows the sample in a unit, and NaN as not known.
func measured(heading, unit string) column {
	return column{value, heading, properties{
		{Id: "unit", Value: unit},
		{Id: "mappings", Value: []dashboard.SpecialValueMap{{
			Type: dashboard.MappingTypeSpecialValue,
			Options: dashboard.DashboardSpecialValueMapOptions{
				Match: dashboard.SpecialValueMatchNullAndNan, Result: dashboard.ValueMappingResult{Text: new("not known")},
			},
		}}},
	}}
}
