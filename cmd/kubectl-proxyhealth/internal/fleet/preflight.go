package fleet

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"proxyhealth_exporter/internal/show/terminal"
)

const (
	// ToMode is the mode that Preflight asks about.
	ToMode       = "nftables"
	maxPreflight = 16 << 20
)

// Readiness is what preflight said on the selected nodes. Its JSON fields are public.
type Readiness struct {
	ToMode string `json:"to_mode"`
	// Nodes is sorted by name.
	Nodes []Answer `json:"nodes"`
	// Groups holds each node that is not known to be ready, once.
	Groups []*Group `json:"groups"`
	// Remarks has a group for each note, and for each finding in spite of which a node can be ready.
	Remarks []*Group `json:"remarks"`

	mu      sync.Mutex
	groups  map[string]*Group
	remarks map[string]*Group
	// last is the whole of the latest answer.
	last *terminal.Preflight
}

// Answer is one node's part of a Readiness.
type Answer struct {
	Node     string `json:"node"`
	FromMode string `json:"from_mode"`
	// Ready is nil if it can't be told.
	Ready *bool `json:"ready"`
	// Remedy is right for this node alone.
	Remedy []string `json:"remedy"`
	Error  string   `json:"error"`
}

// Group is nodes that said the same. A finding can name thousands of Services, so only the words of the first node are
// kept. They hold no commands, which are not safe on another node.
type Group struct {
	Nodes     []string                    `json:"nodes"`
	Findings  []terminal.PreflightFinding `json:"findings,omitempty"`
	Undecided []terminal.Connections      `json:"undecided,omitempty"`
	Note      string                      `json:"note,omitempty"`
	Error     string                      `json:"error,omitempty"`

	code int
}

// Preflight runs preflight on the selected nodes, limit at a time. If ctx ends, the rest count as not answering.
func (c *Client) Preflight(ctx context.Context, s Selection, limit int, progress func(done, total int)) (*Readiness, error) {
	nodes, err := c.nodes(ctx, s)
	if err != nil {
		return nil, err
	}
	r := newReadiness()
	err = askEach(ctx, nodes, pace{places: limit}, progress, func(n *Node) error {
		o, err := c.runIn(ctx, n.exporter, maxPreflight, "preflight", "--to-mode="+ToMode, "--output=json")
		if err != nil {
			return err
		}
		return r.read(n.Name, o)
	})
	if err != nil {
		return nil, err
	}
	r.finish(nodes)
	return r, nil
}

func newReadiness() *Readiness {
	return &Readiness{ToMode: ToMode, groups: map[string]*Group{}, remarks: map[string]*Group{}}
}

func codeOf(ready *bool) int {
	switch {
	case ready == nil:
		return ExitUnknown
	case *ready:
		return ExitOK
	}
	return ExitWrong
}

// read takes in what the command gave on a node. An exec whose connection is cut can end as if it had succeeded, so the
// exit code counts only where the output says the same.
func (r *Readiness) read(node string, o outcome) error {
	var said terminal.Preflight
	if json.Unmarshal(o.stdout, &said) != nil || said.ToMode != ToMode || codeOf(said.Ready) != o.code {
		if o.code == ExitOK {
			return errors.New("the answer did not arrive whole")
		}
		return o.failure("preflight")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.last = &said
	r.Nodes = append(r.Nodes, Answer{Node: node, FromMode: said.FromMode, Ready: said.Ready, Remedy: said.Commands()})
	reasons := Group{Undecided: said.Undecided, code: o.code}
	for _, f := range said.Findings {
		if f.Remedy = []string{}; f.IsMinor() {
			join(r.remarks, node, Group{Findings: []terminal.PreflightFinding{f}})
		} else {
			reasons.Findings = append(reasons.Findings, f)
		}
	}
	for _, note := range said.Notes {
		join(r.remarks, node, Group{Note: note})
	}
	if o.code != ExitOK {
		join(r.groups, node, reasons)
	}
	return nil
}

// key is equal for nodes with the same causes, rules and needed settings. Descriptions name a node's own addresses.
func (g *Group) key() string {
	var parts []string
	for _, f := range g.Findings {
		parts = append(parts, fmt.Sprintln(f.Severity, f.Cause, f.Family, f.From, f.Rule, string(f.Config)))
	}
	if g.code != ExitWrong {
		for _, u := range g.Undecided {
			parts = append(parts, fmt.Sprintln(u.Family, u.From, u.Rule))
		}
	}
	slices.Sort(parts)
	return fmt.Sprintln(g.code, g.Note, g.Error, slices.Compact(parts))
}

// rank puts the nodes that are not ready first, and those without an answer last.
func (g *Group) rank() int {
	if g.Error != "" {
		return ExitUnknown + 1
	}
	return g.code
}

// join adds a node to the group of those that said the same.
func join(groups map[string]*Group, node string, said Group) {
	key := said.key()
	switch g := groups[key]; {
	case g == nil:
		said.Nodes = []string{node}
		groups[key] = &said
	case node < g.Nodes[0]:
		said.Nodes = append([]string{node}, g.Nodes...)
		*g = said
	default:
		g.Nodes = append(g.Nodes, node)
	}
}

// finish adds the nodes that gave no answer, and puts the worst and the largest groups first.
func (r *Readiness) finish(nodes []*Node) {
	for _, n := range nodes {
		if n.err != nil {
			r.Nodes = append(r.Nodes, Answer{Node: n.Name, Remedy: []string{}, Error: n.err.Error()})
			join(r.groups, n.Name, Group{Error: n.err.Error(), code: ExitUnknown})
		}
	}
	slices.SortFunc(r.Nodes, func(a, b Answer) int { return strings.Compare(a.Node, b.Node) })
	sorted := func(byKey map[string]*Group) []*Group {
		groups := []*Group{}
		for _, key := range slices.Sorted(maps.Keys(byKey)) {
			g := byKey[key]
			slices.Sort(g.Nodes)
			g.Nodes, groups = slices.Compact(g.Nodes), append(groups, g)
		}
		slices.SortStableFunc(groups, func(a, b *Group) int {
			return cmp.Or(cmp.Compare(a.rank(), b.rank()), cmp.Compare(len(b.Nodes), len(a.Nodes)))
		})
		return groups
	}
	r.Groups, r.Remarks = sorted(r.groups), sorted(r.remarks)
}

// ExitCode is that of the preflight command, for all the nodes together: what would break outweighs what is unknown.
func (r *Readiness) ExitCode() int {
	if len(r.Groups) == 0 {
		return ExitOK
	}
	return r.Groups[0].code
}
