package fleet

// condition is how a node or a family is, from the least urgent to the most.
type condition int

const (
	// interrupted comes last in a table, since nothing is known against such a node.
	interrupted condition = iota
	fine
	noAnswer
	unknown
	blocked
	stale
)

func (c condition) String() string {
	return [...]string{"not waited for", "healthy", "without an answer", "unknown", "blocked", "stale"}[c]
}

func familyNames() [2]string { return [2]string{"IPv4", "IPv6"} }

// health is the part of /healthz that the plugin interprets.
type health struct {
	Healthy  bool              `json:"healthy"`
	Families map[string]family `json:"families"`
}

type family struct {
	State   string   `json:"state"`
	Backend string   `json:"backend"`
	Lag     float64  `json:"lag_seconds"`
	Reasons []string `json:"reasons"`
	Blocked []string `json:"blocked"`
	Message string   `json:"message"`
	// These are missing from the answers of earlier releases. SilentPeers may be only the first of them.
	Warnings         []string `json:"warnings"`
	SilentPeers      []string `json:"silent_peers"`
	SilentPeersTotal int      `json:"silent_peers_total"`
}

// known reports whether the exporter could tell. A state that a later release adds counts as unknown, never as fine.
func (f family) known() bool {
	return f.State == "healthy" || f.State == "unused" || f.State == "stale"
}

func (f family) condition() condition {
	switch {
	case f.State == "stale":
		return stale
	case len(f.Blocked) > 0:
		return blocked
	case !f.known():
		return unknown
	}
	return fine
}

// whole tells an exporter's answer from the JSON of another program on the same port.
func (h health) whole() bool { return h.Families["IPv4"].State != "" && h.Families["IPv6"].State != "" }

func (h health) condition() condition {
	return max(h.Families["IPv4"].condition(), h.Families["IPv6"].condition())
}

func (h health) count(c condition) (n int) {
	for _, f := range h.Families {
		if f.condition() == c {
			n++
		}
	}
	return n
}

// lag is the longest of the families that are stale. That of a healthy one is no reason to come first.
func (h health) lag() (longest float64) {
	for _, f := range h.Families {
		if f.condition() == stale {
			longest = max(longest, f.Lag)
		}
	}
	return longest
}

// signs ranks what is amiss without failing a node: silent peers, and then warnings.
func (h health) signs() (rank int) {
	for _, f := range h.Families {
		rank = max(rank, 2*min(len(f.SilentPeers), 1), min(len(f.Warnings), 1))
	}
	return rank
}

// exitCode is what check would give on the node. A block counts unless the exporter passes in spite of it,
// as it does when its --health.fail-on leaves blocks out.
func (h health) exitCode() int {
	switch {
	case h.condition() == stale, h.condition() == blocked && !h.Healthy:
		return ExitWrong
	case !h.Families["IPv4"].known(), !h.Families["IPv6"].known():
		return ExitUnknown
	case !h.Healthy:
		return ExitWrong
	}
	return ExitOK
}
