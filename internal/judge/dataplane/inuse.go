package dataplane

import (
	"slices"

	"proxyhealth_exporter/internal/judge/service"
)

// Mode returns the mode of kube-proxy that writes to a backend.
func (b Backend) Mode() service.Mode {
	switch b {
	case BackendNFTables:
		return service.ModeNFTables
	case BackendIPVS:
		return service.ModeIPVS
	default:
		return service.ModeIPTables
	}
}

// Candidate is a backend that kube-proxy may be writing to.
type Candidate struct {
	Installation
	// Right counts the frontends that its rules serve as the API calls for.
	Right int
}

// Likeliest guesses the backend in use before any rules have been traced. mode is kube-proxy's word, or empty.
func Likeliest(candidates []Candidate, mode service.Mode) Backend {
	return best(candidates, func(c Candidate) []int { return []int{one(c.Backend.Mode() == mode), one(c.Present())} })
}

// InUse picks the backend that kube-proxy keeps up; the rest are leftovers. kube-proxy names its mode but not
// its iptables backend, so within a mode the one with the most right frontends wins. A tie keeps the current one.
func InUse(candidates []Candidate, mode service.Mode, current Backend) Backend {
	return best(candidates, func(c Candidate) []int {
		named := c.Backend.Mode() == mode
		return []int{one(named && c.Present()), c.Right, one(named), one(c.Present()), one(c.Backend == current)}
	})
}

// best returns the first candidate with the highest scores, of which the earlier count for more.
func best(candidates []Candidate, scores func(Candidate) []int) Backend {
	return slices.MaxFunc(candidates, func(a, b Candidate) int { return slices.Compare(scores(a), scores(b)) }).Backend
}

func one(b bool) int {
	if b {
		return 1
	}
	return 0
}
