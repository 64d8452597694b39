package fleet

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"

	"k8s.io/cli-runtime/pkg/printers"

	"proxyhealth_exporter/internal/show/terminal"
)

// maxServiceStatus is ample for one Service, and for the whole /status that an earlier release sends instead.
const maxServiceStatus = 4 << 20

// ServiceStatus is what the selected nodes say of one Service. Its JSON fields are public.
type ServiceStatus struct {
	Service string `json:"service"`
	// Nodes holds those that have a finding or gave no answer, worst first. Fine counts the others.
	Nodes []ServiceNode `json:"nodes"`
	Fine  int           `json:"fine"`
}

// ServiceNode is one node's part.
type ServiceNode struct {
	Name     string                    `json:"node"`
	Findings []terminal.ServiceFinding `json:"findings"`
	Error    string                    `json:"error"`
}

// Service asks the selected nodes about one Service. Only /status names Services, so it takes a port-forward to each.
func (c *Client) Service(ctx context.Context, s Selection, name Name, progress func(done, total int)) (*ServiceStatus, error) {
	rows, err := c.nodes(ctx, s)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	said := map[*Node]terminal.ServiceStatus{}
	err = askEach(ctx, rows, quickPace(), progress, func(n *Node) error {
		ctx, cancel := c.within(ctx, nodeTimeout)
		defer cancel()
		a, err := c.getByTunnel(ctx, n.exporter, "/status?format=json&service="+url.QueryEscape(name.String()), maxServiceStatus)
		if err != nil {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		said[n], err = readService(a)
		return err
	})
	if err != nil {
		return nil, err
	}
	return newServiceStatus(name, rows, said)
}

func readService(a answer) (status terminal.ServiceStatus, _ error) {
	switch {
	case a.code != http.StatusOK || json.Unmarshal(a.body, &status) != nil:
		return terminal.ServiceStatus{}, a.unexpected()
	case status.Service == "":
		return terminal.ServiceStatus{}, errors.New("the exporter on this node is too old for --service; upgrade it")
	}
	return status, nil
}

func newServiceStatus(name Name, rows []*Node, said map[*Node]terminal.ServiceStatus) (*ServiceStatus, error) {
	s := &ServiceStatus{Service: name.String(), Nodes: []ServiceNode{}}
	exists := slices.ContainsFunc(rows, func(n *Node) bool { return said[n].Known })
	for _, n := range rows {
		row := ServiceNode{Name: n.Name, Findings: append([]terminal.ServiceFinding{}, said[n].Findings...)}
		switch {
		case n.err != nil:
			row.Error = n.err.Error()
		case len(row.Findings) > 0:
		case said[n].Known:
			s.Fine++
			continue
		case !exists:
			continue
		default:
			row.Error = "its view of the API lacks the Service"
		}
		s.Nodes = append(s.Nodes, row)
	}
	if !exists && len(s.Nodes) < len(rows) && !slices.ContainsFunc(s.Nodes, func(n ServiceNode) bool { return n.exitCode() == ExitWrong }) {
		return nil, fmt.Errorf("no node has rules for %v; it may be headless, or misspelt", name)
	}
	slices.SortFunc(s.Nodes, func(a, b ServiceNode) int {
		return cmp.Or(cmp.Compare(a.worst().Rank(), b.worst().Rank()), cmp.Compare(a.Name, b.Name))
	})
	return s, nil
}

// worst returns the kind of the node's first finding. One that a later release adds counts as unknown, never as fine.
func (n ServiceNode) worst() terminal.FindingKind {
	if len(n.Findings) == 0 || n.Findings[0].Kind.Rank() < 0 {
		return terminal.KindUnknown
	}
	return n.Findings[0].Kind
}

func (n ServiceNode) exitCode() int {
	switch n.worst() {
	case terminal.KindWarning:
		return ExitOK
	case terminal.KindUnknown:
		return ExitUnknown
	default:
		return ExitWrong
	}
}

// ExitCode is 1 if the Service is wrong, blocked or unanswered on any node, and otherwise 2 if some can't tell.
func (s *ServiceStatus) ExitCode() int {
	code := ExitOK
	for _, n := range s.Nodes {
		code = worse(code, n.exitCode())
	}
	return code
}

// WriteTable writes a row for each node, family and kind of finding, and then the counts.
func (s *ServiceStatus) WriteTable(w io.Writer, o TableOptions) error {
	var out bytes.Buffer
	table := printers.GetNewTabWriter(&out)
	if !o.NoHeaders && len(s.Nodes) > 0 {
		writeRow(table, []string{"NODE", "FAMILY", "FINDING"}, "DESCRIPTION")
	}
	nodes := map[terminal.FindingKind]int{}
	for _, n := range s.Nodes {
		if nodes[n.worst()]++; n.Error != "" {
			writeRow(table, []string{n.Name, "", string(terminal.KindUnknown)}, n.Error)
		}
		for rest := n.Findings; len(rest) > 0; {
			first, alike := rest[0], 1
			for !o.Wide && alike < len(rest) && rest[alike].Family == first.Family && rest[alike].Kind == first.Kind {
				alike++
			}
			if rest = rest[alike:]; alike > 1 {
				first.Description += "; -o wide lists more"
			}
			writeRow(table, []string{n.Name, first.Family, string(first.Kind)}, first.Description)
		}
	}
	_ = table.Flush() // to memory
	if !o.NoHeaders {
		s.summarise(&out, nodes)
	}
	_, err := out.WriteTo(w)
	return err
}

func (s *ServiceStatus) summarise(out *bytes.Buffer, nodes map[terminal.FindingKind]int) {
	var counts []string
	for _, kind := range terminal.FindingKinds() {
		if n := nodes[kind]; n > 0 {
			counts = append(counts, fmt.Sprint(n, " ", strings.Replace(string(kind), "warning", "with a warning", 1)))
		}
	}
	if s.Fine > 0 {
		counts = append(counts, fmt.Sprint(s.Fine, " fine"))
	}
	if out.Len() > 0 {
		out.WriteString("\n")
	}
	fmt.Fprintf(out, "%s on %s: %s.\n", s.Service, terminal.Count(len(s.Nodes)+s.Fine, "node", "nodes"), strings.Join(counts, ", "))
}
