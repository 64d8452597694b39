// Package terminal writes a node's status as text, for `check` and for `kubectl proxyhealth explain`.
//
// The plugin has only the JSON of /status, from any release, and is built for every system. So a [Status] is a part of
// that JSON in plain types, and the package imports nothing that reads or judges a node. check fills one in directly.
//
//	node-17: IPv6 is wrong for shop/cart: kube-proxy's writes fail [stale, nftables, 212 of 212 service ports, ...]
//	node-17: IPv4 is correct [healthy, nftables, 214 of 214 service ports, 633 of 633 endpoints]
//
// Names and comments come from the cluster and the kernel, so every line is escaped as it is added to a [Printer].
package terminal

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"proxyhealth_exporter/internal/show/shell"
)

// MaxListed keeps each list within about a screen. JSON has the rest.
const MaxListed = 10

// Status is the part of /status that the text shows. The sentences in it are the exporter's own.
type Status struct {
	Node  string   `json:"node"`
	Notes []string `json:"notes"`
	// KubeProxy is nil for saved files.
	KubeProxy   *KubeProxy        `json:"kube_proxy"`
	Families    map[string]Family `json:"families"`
	Changes     []Change          `json:"changes"`
	Transitions []Transition      `json:"transitions"`
}

// KubeProxy is kube-proxy's own opinion. Healthy is nil when its health port doesn't answer.
type KubeProxy struct {
	Reachable bool  `json:"reachable"`
	Healthy   *bool `json:"healthy"`
}

// Family is the status of one IP family.
type Family struct {
	State    string   `json:"state"`
	Backend  string   `json:"backend"`
	Evidence []string `json:"evidence"`
	Summary  string   `json:"summary"`
	Message  string   `json:"message"`
	Detail   string   `json:"detail"`
	Advice   string   `json:"advice"`
	Remedy   []string `json:"remedy"`
	Counts

	Mismatches []Finding `json:"mismatches"`
	Blocks     []Finding `json:"blocks"`
	Warnings   []Finding `json:"warnings"`
	// These have only descriptions.
	SilentPeers []Finding `json:"silent_peers"`
	Unanswered  []Finding `json:"unanswered"`
	// Unlisted counts the mismatches that were left out of the list.
	Unlisted int `json:"-"`
}

// Counts is how much of a family the API calls for, and the kernel has.
type Counts struct {
	PortsExpected       int `json:"service_ports_expected"`
	PortsProgrammed     int `json:"service_ports_programmed"`
	EndpointsExpected   int `json:"endpoints_expected"`
	EndpointsProgrammed int `json:"endpoints_programmed"`
}

// Finding is a mismatch or a warning, with its reason, or a block, with its cause.
type Finding struct {
	Description string `json:"description"`
	Reason      string `json:"reason"`
	Cause       string `json:"cause"`
	// Remedy holds a warning's own commands, for a root shell on the node.
	Remedy []string `json:"remedy"`
}

// Change is an edit of the rules.
type Change struct {
	Time        time.Time `json:"time"`
	Family      string    `json:"ip_family"`
	Description string    `json:"description"`
}

// Transition is a change of a family's state, or of the causes that block it.
type Transition struct {
	Time       time.Time `json:"time"`
	Family     string    `json:"ip_family"`
	From       string    `json:"from"`
	To         string    `json:"to"`
	WasBlocked []string  `json:"was_blocked"`
	Blocked    []string  `json:"blocked"`
	Message    string    `json:"message"`
}

// Before returns the [Condition] that the family left.
func (t Transition) Before() string { return Condition(t.From, len(t.WasBlocked) > 0) }

// After returns the [Condition] that the family entered.
func (t Transition) After() string { return Condition(t.To, len(t.Blocked) > 0) }

// Condition words a state for people, to whom a blocked family is not healthy.
func Condition(state string, isBlocked bool) string {
	switch {
	case !isBlocked:
		return state
	case Family{State: state}.stateRank() >= healthy:
		return "blocked"
	}
	return state + " and blocked"
}

// Opinion words what kube-proxy says.
func (k *KubeProxy) Opinion() string {
	switch {
	case !k.Reachable:
		return "kube-proxy is not answering."
	case k.Healthy == nil:
		return "kube-proxy is running; its health port is not answering."
	case *k.Healthy:
		return "kube-proxy reports healthy."
	}
	return "kube-proxy reports unhealthy."
}

// The ranks of a family, from the worst.
const (
	stale = iota
	blocked
	unknown
	healthy
	unused
)

// stateRank takes a state that a later release adds as unknown, never as fine.
func (f Family) stateRank() int {
	switch f.State {
	case "stale":
		return stale
	case "healthy":
		return healthy
	case "unused":
		return unused
	}
	return unknown
}

func (f Family) rank() int {
	if len(f.Blocks) > 0 {
		return min(f.stateRank(), blocked)
	}
	return f.stateRank()
}

// WorstFirst returns the names of the families in the order in which a reader should see them.
func (s *Status) WorstFirst() []string {
	return slices.SortedFunc(maps.Keys(s.Families), func(a, b string) int {
		return cmp.Or(cmp.Compare(s.Families[a].rank(), s.Families[b].rank()), cmp.Compare(a, b))
	})
}

// Advice joins the families' advice. It names them only where they differ.
func (s *Status) Advice() []string {
	var plain, named []string
	for _, name := range s.WorstFirst() {
		if advice := s.Families[name].Advice; advice != "" && !slices.Contains(plain, advice) {
			plain = append(plain, advice)
			named = append(named, name+": "+advice)
		}
	}
	if len(plain) > 1 {
		return named
	}
	return plain
}

// Commands joins the families' remedies.
func (s *Status) Commands() []string {
	var remedies [][]string
	for _, name := range s.WorstFirst() {
		remedies = append(remedies, s.Families[name].Remedy)
	}
	return shell.Script(remedies...)
}
