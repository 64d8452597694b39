package fleet

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"proxyhealth_exporter/internal/show/terminal"
)

// Connection is what trace follows, in the words of the exporter's own flags. Only To is required.
type Connection struct{ To, From, Protocol string }

func (conn Connection) flags() []string {
	flags := []string{"--to=" + conn.To}
	if conn.From != "" {
		flags = append(flags, "--from="+conn.From)
	}
	if conn.Protocol != "" {
		flags = append(flags, "--protocol="+conn.Protocol)
	}
	return flags
}

// trace runs trace on a node. It fails unless that printed a result.
func (c *Client) trace(ctx context.Context, node string, conn Connection, format string) (outcome, error) {
	o, err := c.run(ctx, node, append([]string{"trace", "--output=" + format}, conn.flags()...)...)
	if err == nil && (o.code > ExitUnknown || len(bytes.TrimSpace(o.stdout)) == 0) {
		err = o.failure("trace")
	}
	return o, err
}

// Trace runs trace on a node, writes what it printed, and returns its exit code.
func (c *Client) Trace(ctx context.Context, node string, conn Connection, format string, w, log io.Writer) (int, error) {
	o, err := c.trace(ctx, node, conn, format)
	if err != nil {
		return ExitUnknown, err
	}
	fmt.Fprint(log, printableLines(string(o.stderr)))
	if format == "json" {
		err = WriteJSON(w, json.RawMessage(o.stdout))
	} else {
		_, err = io.WriteString(w, printableLines(string(o.stdout)))
	}
	if err != nil {
		return ExitUnknown, err
	}
	return o.code, nil
}

var errNoTrace = errors.New("the node's answer is no trace")

// traced is the part of trace's JSON that the plugin interprets.
type traced struct {
	// Node is missing from the answers of releases that don't say where endpoints are.
	Node   string          `json:"node"`
	Traces []frontendTrace `json:"traces"`
	Notes  []string        `json:"notes"`
}

type frontendTrace struct {
	Family      string   `json:"ip_family"`
	From        string   `json:"from"`
	To          string   `json:"to"`
	Kind        string   `json:"kind"`
	Correct     *bool    `json:"correct"`
	Description string   `json:"description"`
	Steps       []step   `json:"steps"`
	Branches    []branch `json:"outcomes"`
}

type step struct {
	Backend string `json:"backend"`
	Table   string `json:"table"`
	Chain   string `json:"chain"`
	Rule    string `json:"rule"`
	Wrong   bool   `json:"wrong"`
}

type branch struct {
	Verdict    string  `json:"verdict"`
	BlockedBy  string  `json:"blocked_by"`
	Wanted     *bool   `json:"wanted"`
	Steps      []int   `json:"steps"`
	Endpoint   string  `json:"endpoint"`
	Pod        string  `json:"pod"`
	Node       string  `json:"node"`
	SeenAs     string  `json:"seen_as"`
	Masquerade bool    `json:"masquerade"`
	Recent     *Counts `json:"recent_connections"`
	OfClient   *Counts `json:"recent_connections_of_client"`
}

// Counts is some recent connections.
type Counts struct {
	Answered   int `json:"answered"`
	Unanswered int `json:"unanswered"`
}

func (c *Client) traceAsData(ctx context.Context, node string, conn Connection) (*traced, error) {
	o, err := c.trace(ctx, node, conn, "json")
	if err != nil {
		return nil, err
	}
	t := &traced{}
	if json.Unmarshal(o.stdout, t) != nil || len(t.Traces) == 0 {
		return nil, errNoTrace
	}
	return t, nil
}

// leaves reports whether the connection gets as far as this node can take it, towards an endpoint that it should have.
func (b branch) leaves() bool {
	return b.Verdict == "forward" && b.BlockedBy == "" && (b.Wanted == nil || *b.Wanted)
}

// faultyRule returns the rule at which the connection goes wrong or, where it is rightly refused, that refuses it.
func (t *frontendTrace) faultyRule() *terminal.Rule {
	i := slices.IndexFunc(t.Steps, func(s step) bool { return s.Wrong })
	if isRight := t.Correct != nil && *t.Correct; isRight && len(t.Branches) > 0 && len(t.Branches[0].Steps) > 0 {
		i = t.Branches[0].Steps[len(t.Branches[0].Steps)-1]
	}
	if i < 0 || i >= len(t.Steps) {
		return nil
	}
	s := t.Steps[i]
	return &terminal.Rule{Backend: s.Backend, Table: s.Table, Chain: s.Chain, Text: s.Rule}
}
