package fleet

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/cli-runtime/pkg/printers"

	"proxyhealth_exporter/internal/show/terminal"
)

// TableOptions are kubectl's choices for a table.
type TableOptions struct {
	// Wide adds the zone and the pod.
	Wide bool
	// NoHeaders leaves only the rows.
	NoHeaders bool
}

// WriteTable writes one row for each node, and then what the failing ones have in common.
func (s *Status) WriteTable(w io.Writer, o TableOptions) error {
	var out bytes.Buffer
	table := printers.GetNewTabWriter(&out)
	row := func(cells, wide []string, note string) {
		if o.Wide {
			cells = append(cells, wide...)
		}
		writeRow(table, cells, note)
	}
	if !o.NoHeaders {
		row([]string{"NODE", "IPV4", "IPV6", "REASONS", "BLOCKED", "LAG", "BACKEND", "KUBE-PROXY", "KERNEL"},
			[]string{"ZONE", "POD"}, "NOTE")
	}
	for _, n := range s.Nodes {
		row([]string{
			n.Name, n.health.Families["IPv4"].State, n.health.Families["IPv6"].State,
			n.byFamily(func(f family) []string { return f.Reasons }),
			n.byFamily(func(f family) []string { return f.Blocked }),
			n.byFamily(lagOf), strings.Join(n.backends(), ","), n.ProxyVersion, n.Kernel,
		}, []string{n.Zone, n.Pod}, n.note())
	}
	_ = table.Flush() // to memory
	if !o.NoHeaders {
		s.summarise(&out)
	}
	_, err := out.WriteTo(w)
	return err
}

// writeRow leaves no cell but the last with a space, or empty, so that awk can count them.
func writeRow(table io.Writer, cells []string, last string) {
	for _, cell := range cells {
		fmt.Fprintf(table, "%.253s\t", cmp.Or(strings.ReplaceAll(terminal.Printable(cell), " ", "_"), "-"))
	}
	fmt.Fprintf(table, "%.300s\n", cmp.Or(terminal.Printable(last), "-"))
}

// byFamily joins the families' values, as in IPv4:unhooked,IPv6:missing_service+affinity.
func (n *Node) byFamily(values func(family) []string) string {
	var parts []string
	for _, name := range familyNames() {
		if v := values(n.health.Families[name]); len(v) > 0 {
			parts = append(parts, name+":"+strings.Join(v, "+"))
		}
	}
	return strings.Join(parts, ",")
}

func lagOf(f family) []string {
	if f.Lag < 1 {
		return nil
	}
	return []string{duration.HumanDuration(time.Duration(f.Lag * float64(time.Second)))}
}

// note says why there is no answer or why a family is unknown, and what is amiss without failing the node.
func (n *Node) note() string {
	var notes []string
	for _, name := range familyNames() {
		if f := n.health.Families[name]; !f.known() {
			notes = append(notes, f.Message)
		}
	}
	if peers := n.byFamily(firstPeers); peers != "" {
		notes = append(notes, "silent peers "+peers)
	}
	if warnings := n.byFamily(func(f family) []string { return f.Warnings }); warnings != "" {
		notes = append(notes, "warnings "+warnings)
	}
	return cmp.Or(n.Error, strings.Join(slices.Compact(notes), "; "))
}

func firstPeers(f family) []string {
	const named = 2
	peers := slices.Clone(f.SilentPeers[:min(len(f.SilentPeers), named)])
	if more := f.SilentPeersTotal - len(peers); more > 0 {
		peers = append(peers, fmt.Sprint(more, " more"))
	}
	return peers
}

func (s *Status) summarise(out io.Writer) {
	if len(s.Nodes) == 1 {
		return
	}
	var counts []string
	for c := stale; c >= interrupted; c-- {
		if n := tallyOf(s.Nodes, c).nodes; n > 0 {
			counts = append(counts, fmt.Sprint(n, " ", c))
		}
	}
	fmt.Fprintf(out, "\n%d nodes: %s.\n", len(s.Nodes), strings.Join(counts, ", "))

	table, group := printers.GetNewTabWriter(out), ""
	words := strings.NewReplacer("kube_proxy_version", "kube-proxy", groupFailing, "failing nodes",
		groupNoAnswer, "nodes without an answer")
	for _, c := range s.Common {
		if c.Group != group {
			group = c.Group
			fmt.Fprintf(table, "\nWhat the %d %s have in common:\n", c.Of, words.Replace(group))
		}
		value := terminal.Printable(c.Value)
		fmt.Fprintf(table, "  %s\t%.100s\t%d of %d", words.Replace(c.Kind), value, c.Nodes, c.Of)
		if c.HealthyOf > 0 {
			fmt.Fprintf(table, ", and %d of %d healthy", c.Healthy, c.HealthyOf)
		}
		fmt.Fprintln(table)
	}
	s.writeSuspects(table)
	_ = table.Flush() // to memory
}
