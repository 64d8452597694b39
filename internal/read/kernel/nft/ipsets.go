package nft

import (
	"encoding/binary"
	"maps"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// IPSets returns the [ruleset.IPSetNumber] of every ipset that a saved rule names. s may be nil.
func (s *Saved) IPSets() (names []string) {
	if s == nil {
		return nil
	}
	for _, index := range slices.Sorted(maps.Keys(s.ipsets)) {
		names = append(names, ruleset.IPSetNumber(index))
	}
	return names
}

// noteIPSets finds the sets of iptables' "set" match and SET target. Each is a struct xt_set_info
// that starts with the index: see linux/netfilter/xt_set.h.
func (s *Saved) noteIPSets(rule nfnl.Attrs) {
	for _, expression := range rule.Find(unix.NFTA_RULE_EXPRESSIONS).All() {
		kind, data := splitExpr(expression)
		if string(kind) != "match" && string(kind) != "target" {
			continue
		}
		var offsets []int
		e := splitExtension(data)
		switch name := string(e.Name); {
		case name == "set":
			offsets = []int{0}
		case name == "SET" && e.Revision >= 3:
			offsets = []int{0, 4, 8} // to add to, to delete from, and to map by
		case name == "SET" && e.Revision >= 1:
			offsets = []int{0, 4}
		}
		for _, at := range offsets {
			if len(e.Payload) < at+2 {
				break
			}
			if s.ipsets == nil {
				s.ipsets = map[uint16]bool{}
			}
			if index := binary.NativeEndian.Uint16(e.Payload[at:]); index != math.MaxUint16 {
				s.ipsets[index] = true
			}
		}
	}
}
