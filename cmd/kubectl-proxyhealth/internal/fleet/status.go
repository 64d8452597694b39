package fleet

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
)

const maxHealth = 64 << 10

// Node is one row of the status. Its JSON fields are public.
type Node struct {
	Name    string `json:"node"`
	Healthy bool   `json:"healthy"`
	// Families is as in /healthz, with whatever fields the node's release has.
	Families     map[string]json.RawMessage `json:"families"`
	Error        string                     `json:"error"`
	ProxyVersion string                     `json:"kube_proxy_version"`
	Kernel       string                     `json:"kernel"`
	Zone         string                     `json:"zone"`
	Pod          string                     `json:"pod"`

	exporter *exporter
	err      error
	health   health
}

// Status is the state of the selected nodes, worst first.
type Status struct {
	Nodes    []*Node   `json:"nodes"`
	Common   []Shared  `json:"common"`
	Suspects []Suspect `json:"suspects"`
}

// Status asks the selected nodes for /healthz. If ctx ends meanwhile, it returns the answers so far.
// progress is told of each answer, from one goroutine at a time.
func (c *Client) Status(ctx context.Context, s Selection, progress func(done, total int)) (*Status, error) {
	rows, err := c.nodes(ctx, s)
	if err != nil {
		return nil, err
	}
	if err := askEach(ctx, rows, quickPace(), progress, func(n *Node) error { return c.ask(ctx, n) }); err != nil {
		return nil, err
	}
	return newStatus(rows), nil
}

func (c *Client) ask(ctx context.Context, n *Node) error {
	ctx, cancel := c.within(ctx, nodeTimeout)
	defer cancel()
	get := c.getByProxy
	if n.exporter.secret != "" {
		get = c.getByTunnel
	}
	a, err := get(ctx, n.exporter, "/healthz?verbose", maxHealth)
	if err != nil {
		return err
	}
	return n.read(a)
}

// read takes in an answer from /healthz.
func (n *Node) read(a answer) error {
	var (
		h   health
		raw struct {
			Families     map[string]json.RawMessage `json:"families"`
			ProxyVersion string                     `json:"kube_proxy_version"`
		}
	)
	if a.code != http.StatusOK && a.code != http.StatusServiceUnavailable ||
		json.Unmarshal(a.body, &h) != nil || json.Unmarshal(a.body, &raw) != nil || !h.whole() {
		return a.unexpected()
	}
	n.health, n.Families, n.ProxyVersion = h, raw.Families, raw.ProxyVersion
	return nil
}

func newStatus(rows []*Node) *Status {
	for _, n := range rows {
		if n.Healthy = n.exitCode() == ExitOK; n.err != nil {
			n.Error, n.Families = n.err.Error(), map[string]json.RawMessage{}
		}
	}
	slices.SortFunc(rows, func(a, b *Node) int {
		return cmp.Or(cmp.Compare(b.condition(), a.condition()),
			cmp.Compare(b.health.count(stale), a.health.count(stale)),
			cmp.Compare(b.health.lag(), a.health.lag()), cmp.Compare(b.health.signs(), a.health.signs()),
			cmp.Compare(a.Name, b.Name))
	})
	return &Status{Nodes: rows, Common: common(rows), Suspects: suspects(rows)}
}

func (n *Node) condition() condition {
	switch {
	case errors.Is(n.err, errInterrupted):
		return interrupted
	case n.err != nil:
		return noAnswer
	}
	return n.health.condition()
}

func (n *Node) exitCode() int {
	if n.err != nil {
		return ExitUnknown
	}
	return n.health.exitCode()
}

// ExitCode is that of the check command, for all the nodes together.
func (s *Status) ExitCode() int {
	code := ExitOK
	for _, n := range s.Nodes {
		code = worse(code, n.exitCode())
	}
	return code
}
