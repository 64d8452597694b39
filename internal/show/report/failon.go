package report

import (
	"fmt"
	"strings"

	"proxyhealth_exporter/internal/judge/verdict"
)

// FailOn is the findings that count as a failure.
type FailOn struct{ Stale, Unknown, Blocked bool }

// DefaultFailOn fails for whatever stops, or may stop, a Service's connections.
func DefaultFailOn() FailOn { return FailOn{Stale: true, Unknown: true, Blocked: true} }

// ParseFailOn reads a list with commas. An empty one is refused, since it would never fail.
func ParseFailOn(list string) (on FailOn, _ error) {
	for word := range strings.SplitSeq(list, ",") {
		switch strings.TrimSpace(word) {
		case "stale":
			on.Stale = true
		case "unknown":
			on.Unknown = true
		case "blocked":
			on.Blocked = true
		default:
			return FailOn{}, fmt.Errorf("%.40q is none of stale, unknown and blocked", word)
		}
	}
	return on, nil
}

// Fails reports whether the family has one of the findings.
func (f *Family) Fails(on FailOn) bool {
	return on.Stale && f.State() == verdict.Stale || on.Unknown && f.State() == verdict.Unknown ||
		on.Blocked && len(f.Blocks) > 0
}
