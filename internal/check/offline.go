package check

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/bundle"
	"proxyhealth_exporter/internal/cluster"
	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/status"
)

// offline compares files. Nothing in them can change, so every mismatch counts.
func offline(ctx context.Context, c *config.Config) (*report.Report, error) {
	rules, err := loadRules(ctx, c.Check.Rules)
	if err != nil {
		return nil, err
	}
	r := &report.Report{At: time.Now(), Offline: true, Notes: rules.notes}
	in := compare.Input{Now: r.At, Tables: rules.tables, View: compare.NoAPI}
	var changes []service.Change
	if c.Check.Objects == "" {
		r.Notes = append(r.Notes, "with no --objects only the structure of the rules was checked, not whether they are current")
	} else {
		in.View = compare.Listed
		if changes, in.Facts.Node, err = loadObjects(c); err != nil {
			return nil, err
		}
		r.Node = in.Facts.Node.Name
	}

	for _, family := range inet.Families() {
		comparison := compare.New(family, c.IgnoreServices, nil)
		for _, change := range changes {
			comparison.Apply(change)
		}
		f := &r.Families[family]
		f.Summary, f.AsOf = comparison.Compare(in), r.At.Add(time.Nanosecond)
		if !rules.given[family] {
			r.Notes = judgeAbsent(f, family, in.View, r.Notes)
			continue
		}
		judgeFiles(f, rules, in.View)
		if name := c.Check.Service; !name.IsZero() || in.View == compare.NoAPI {
			f.Routes = comparison.Routes(func(n service.Name) bool { return name.IsZero() || n == name })
		}
	}
	return r, nil
}

// judgeAbsent handles a family that no file is a dump of.
func judgeAbsent(f *report.Family, family inet.Family, view compare.View, notes []string) []string {
	f.Mismatches, f.Fault = nil, nil
	switch {
	case view == compare.NoAPI:
		f.Omitted = true
		return append(notes, fmt.Sprintf("no %v rules were given", family))
	case f.Used:
		f.Verdict = report.Verdict{State: report.Unknown, Message: "Services have this family, but none of the files holds its rules"}
	default:
		f.Verdict = report.Verdict{State: report.Unused, Message: "no Service has this family"}
	}
	return notes
}

func judgeFiles(f *report.Family, rules *dumps, view compare.View) {
	f.Evidence = []report.Evidence{report.FromStructure}
	if view == compare.Listed {
		f.Evidence = []report.Evidence{report.FromAPI, report.FromStructure}
	}
	// Rejects and drops are in the filter table, so without it a packet that nat leaves alone can't be followed.
	all := len(f.Mismatches)
	if f.Backend.IPTables() && !rules.has(f.Tables[1].ID) {
		f.Mismatches = slices.DeleteFunc(slices.Clone(f.Mismatches), func(m *compare.Mismatch) bool {
			return m.Got.Verdicts == service.Pass && (m.Want.Verdict != service.Forward || m.Reason == service.SourceRanges)
		})
	}
	switch {
	case len(f.Mismatches) > 0 || f.Fault != nil:
		f.Verdict = status.StaleVerdict(f.Mismatches, f.Fault)
	case all > 0:
		f.Verdict = report.Verdict{State: report.Unknown, Message: "the dump has no filter table, which some frontends depend on: it is truncated or partial"}
	case f.Obstacle != "":
		f.Verdict = status.UntraceableVerdict(f.Obstacle)
	case f.Used:
		f.Verdict = report.Verdict{State: report.Healthy, Message: "no mismatch"}
	case view == compare.NoAPI && f.Backend == ruleset.BackendNone:
		f.Verdict = report.Verdict{State: report.Unknown, Message: "the dump has no rules of kube-proxy's; give --objects to learn whether it should"}
	default:
		f.Verdict = report.Verdict{State: report.Unused, Message: "no Service has this family"}
	}
}

func loadObjects(c *config.Config) ([]service.Change, *service.Node, error) {
	objects, err := bundle.ReadObjects(c.Check.Objects)
	if err != nil {
		return nil, nil, err
	}
	fail := func(format string, args ...any) ([]service.Change, *service.Node, error) {
		return nil, nil, fmt.Errorf("%s: %s", bundle.Name(c.Check.Objects), fmt.Sprintf(format, args...))
	}
	const hint = `give the output of "kubectl get nodes,services,endpointslices -A -o json"`
	i := slices.IndexFunc(objects.Nodes, func(n corev1.Node) bool { return n.Name == c.NodeName })
	switch {
	case len(objects.Services) == 0:
		return fail("it has no Services; %s", hint)
	case len(objects.Slices) == 0:
		return fail("it has no EndpointSlices; %s", hint)
	case len(objects.Nodes) == 0:
		return fail("it has no Nodes; %s", hint)
	case c.NodeNameSet && i < 0:
		return fail("it has no Node named %q", c.NodeName)
	case len(objects.Nodes) == 1:
		i = 0
	case !c.NodeNameSet:
		return fail("it has %d Nodes; say with --node-name whose rules these are", len(objects.Nodes))
	}

	node := cluster.Node(&objects.Nodes[i])
	var changes []service.Change
	for i := range objects.Services {
		changes = append(changes, service.Change{Service: cluster.Service(&objects.Services[i])})
	}
	for i := range objects.Slices {
		changes = append(changes, service.Change{Slice: cluster.Slice(&objects.Slices[i], node.Name)})
	}
	return changes, node, nil
}
