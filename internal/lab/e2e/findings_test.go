package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/node/inet"
)

// familyStatus is what /status and `check --output=json` say is wrong with a family.
type familyStatus struct {
	State       string
	Mismatches  []struct{ Reason, Description string }
	Warnings    []warning
	Recent      recent       `json:"recent_connections"`
	SilentPeers []silentPeer `json:"silent_peers"`
	Unanswered  []unansweredEndpoint
	Blocks      []struct {
		Cause, Description string
		From               origin
		Frontends          int
		Rule               json.RawMessage
	}
}

type warning struct {
	Reason, Description string
	Remedy              []string
}

type silentPeer struct {
	Node       string
	Since      time.Time
	Unanswered int
}

type unansweredEndpoint struct {
	Service   string
	Endpoint  netip.AddrPort
	Pod, Node string
	recent
}

func parseFindings(t *testing.T, f inet.Family, document string) familyStatus {
	t.Helper()
	var status struct{ Families map[string]familyStatus }
	if err := json.Unmarshal([]byte(document), &status); err != nil {
		t.Fatalf("%v:\n%s", err, document)
	}
	return status.Families[f.String()]
}

func (n *node) findings(t *testing.T, f inet.Family) familyStatus {
	t.Helper()
	_, body := n.exporter.Get(t, "/status?format=json")
	return parseFindings(t, f, body)
}

func (s familyStatus) blockedOrigins() []origin {
	var origins []origin
	for _, b := range s.Blocks {
		origins = append(origins, b.From)
	}
	slices.Sort(origins)
	return slices.Compact(origins)
}

func (s familyStatus) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "\t%s, with warnings %v", s.State, s.Warnings)
	for _, m := range s.Mismatches[:min(len(s.Mismatches), 4)] {
		fmt.Fprintf(&text, "\n\t%s: %s", m.Reason, m.Description)
	}
	for _, b := range s.Blocks {
		fmt.Fprintf(&text, "\n\t%s from %s, %d frontends: %s", b.Cause, b.From, b.Frontends,
			strings.Join(strings.Fields(string(b.Rule)), " "))
	}
	return text.String()
}
