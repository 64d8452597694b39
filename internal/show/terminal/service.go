package terminal

import "slices"

// NoRulesFor starts what check and trace say of a target that the node doesn't have. The plugin looks for it.
const NoRulesFor = "no rules are called for or programmed for "

// ServiceStatus is what one node says of one Service: /status?service=NAMESPACE/NAME.
type ServiceStatus struct {
	Service string `json:"service"`
	// Known is set when the node's view of the API has the Service, and it calls for rules.
	Known bool `json:"known"`
	// Findings has what is certain first.
	Findings []ServiceFinding `json:"findings"`
}

// ServiceFinding is one thing about a Service in one family.
type ServiceFinding struct {
	Family      string      `json:"ip_family"`
	Kind        FindingKind `json:"kind"`
	Description string      `json:"description"`
}

// FindingKind is a sort of [ServiceFinding].
type FindingKind string

// The kinds.
const (
	KindWrong      FindingKind = "wrong"
	KindBlocked    FindingKind = "blocked"
	KindUnanswered FindingKind = "unanswered"
	// KindUnknown means that the node can't tell, so that there may be more.
	KindUnknown FindingKind = "unknown"
	KindWarning FindingKind = "warning"
)

// FindingKinds returns the kinds, the worst first.
func FindingKinds() []FindingKind {
	return []FindingKind{KindWrong, KindBlocked, KindUnanswered, KindUnknown, KindWarning}
}

// Rank is the kind's place in [FindingKinds], or -1 for one that a later release adds.
func (k FindingKind) Rank() int { return slices.Index(FindingKinds(), k) }
