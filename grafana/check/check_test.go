// Package check holds the dashboard to Grafana's own schema. It is a module of
// its own so that Grafana's SDK stays out of the exporter's dependencies.
package check

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/grafana/grafana-foundation-sdk/go/cog"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
	"github.com/grafana/grafana-foundation-sdk/go/prometheus"
	"github.com/grafana/grafana-foundation-sdk/go/stat"
	"github.com/grafana/grafana-foundation-sdk/go/table"
	"github.com/grafana/grafana-foundation-sdk/go/timeseries"
	"github.com/grafana/grafana-foundation-sdk/go/units"
)

func read(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile("../proxyhealth.json")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestDashboard(t *testing.T) {
	if err := check(read(t)); err != nil {
		t.Error(err)
	}
}

func TestMistakesAreCaught(t *testing.T) {
	for _, edit := range [][2]string{
		{`"graphTooltip"`, `"graphToolTips"`},
		{`"type": "stat"`, `"type": "stats"`},
		{`"legendFormat"`, `"legendFormats"`},
		{`"showLegend"`, `"showLegends"`},
		{`"lineWidth": 2`, `"lineWidth": "2"`},
		{`"unit": "pps"`, `"unit": "packets"`},
		{`"w": 14`, `"w": 15`},
		{`"w": 10`, `"w": 11`},
		{`"id": 3,`, `"id": 2,`},
		{`"fixedColor": "purple"`, `"fixedColor": "red"`},
	} {
		if check(strings.Replace(read(t), edit[0], edit[1], 1)) == nil {
			t.Errorf("changing %s to %s went unnoticed", edit[0], edit[1])
		}
	}
}

type strict interface{ UnmarshalJSONStrict([]byte) error }

func decode(raw []byte, into strict) error {
	if raw == nil {
		return nil
	}
	// On valid input the SDK may return an empty list that is not nil.
	var list cog.BuildErrors
	if err := into.UnmarshalJSONStrict(raw); !errors.As(err, &list) || len(list) > 0 {
		return err
	}
	return nil
}

// panel keeps raw the parts whose schema depends on the panel's type, which the
// SDK does not check when it reads a whole dashboard.
type panel struct {
	ID                       int
	Type, Title, Description string
	GridPos                  struct{ X, Y, W, H int }
	Options                  json.RawMessage
	Targets                  []json.RawMessage
	FieldConfig              struct {
		Defaults struct {
			Unit   string
			Custom json.RawMessage
		}
		Overrides []struct {
			Matcher    struct{ Options string }
			Properties []struct{ Value json.RawMessage }
		}
	}
}

func check(text string) error {
	var whole dashboard.Dashboard
	var parts struct{ Panels []panel }
	if err := errors.Join(decode([]byte(text), &whole), json.Unmarshal([]byte(text), &parts)); err != nil {
		return err
	}
	errs := []error{whole.Validate()}
	ids, cells := map[int]bool{}, map[[2]int]bool{}
	for _, p := range parts.Panels {
		err := p.check()
		if ids[p.ID] {
			err = errors.Join(err, errors.New("its id is taken"))
		}
		ids[p.ID] = true
		if !p.occupy(cells) {
			err = errors.Join(err, errors.New("it overlaps another panel or leaves the grid"))
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("panel %q: %w", p.Title, err))
		}
	}
	return errors.Join(errs...)
}

func (p panel) occupy(cells map[[2]int]bool) bool {
	g := p.GridPos
	for i := range g.W * g.H {
		cell := [2]int{g.X + i%g.W, g.Y + i/g.W}
		if cells[cell] || cell[0] >= 24 {
			return false
		}
		cells[cell] = true
	}
	return true
}

func (p panel) check() error {
	var errs []error
	defaults := p.FieldConfig.Defaults
	switch p.Type {
	case "row":
		return nil
	case "stat":
		errs = append(errs, decode(p.Options, &stat.Options{}))
	case "table":
		errs = append(errs, decode(p.Options, &table.Options{}), decode(defaults.Custom, &table.FieldConfig{}))
	case "timeseries":
		errs = append(errs, decode(p.Options, &timeseries.Options{}), decode(defaults.Custom, &timeseries.FieldConfig{}),
			p.checkColour("IPv4", "blue"), p.checkColour("IPv6", "purple"))
	default:
		return fmt.Errorf("unknown type %q", p.Type)
	}
	for _, target := range p.Targets {
		errs = append(errs, decode(target, &prometheus.Dataquery{}))
	}
	if p.Description == "" || len(p.Targets) == 0 {
		errs = append(errs, errors.New("it needs a description and a query"))
	}
	if !slices.Contains([]string{units.Number, units.Short, units.Seconds, units.OpsPerSecond, units.PacketsPerSecond}, defaults.Unit) {
		errs = append(errs, fmt.Errorf("unknown unit %q", defaults.Unit))
	}
	return errors.Join(errs...)
}

func (p panel) checkColour(family, want string) error {
	for _, o := range p.FieldConfig.Overrides {
		if o.Matcher.Options == "/^"+family+".*/" && len(o.Properties) > 0 && strings.Contains(string(o.Properties[0].Value), `"`+want+`"`) {
			return nil
		}
	}
	return fmt.Errorf("%s is not %s", family, want)
}
