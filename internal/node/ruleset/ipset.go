package ruleset

import "strconv"

// InIPSet tests membership of an ipset. kube-proxy's are among the sets of the
// family's IPVS table, each under both its name and its [IPSetNumber].
type InIPSet struct {
	Set string
	// Sources has bit n set when the set's dimension n is matched against the packet's source.
	Sources uint8
	Not     bool
}

func (InIPSet) term() {}

// IPSetNumber names an ipset by the kernel's index for it, which is all that a rule holds in the kernel.
func IPSetNumber(index uint16) string { return "#" + strconv.Itoa(int(index)) }
