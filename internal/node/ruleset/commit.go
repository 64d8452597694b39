package ruleset

import "time"

// Commit is one transaction of nf_tables, as its events describe it.
type Commit struct {
	// Number rises by one with each commit that the reader sees.
	Number uint64
	// Time is when the reader saw it.
	Time time.Time
	// Process is the writer's own name for itself, cut to 15 bytes, and PID its id in the host's namespace.
	// Both are zero for a stand-in for commits whose events were lost.
	Process string
	PID     uint32
	// Writes lists what was written, or of a large commit some of it.
	Writes []Write
}

// Write is what a commit did to one chain or set. Name is empty for the table itself.
type Write struct {
	Table TableID
	Name  string
	Kind  WriteKind
}

// WriteKind is the result of a write.
type WriteKind uint8

// The kinds.
const (
	Changed WriteKind = iota
	Added
	Emptied
	Deleted
)
