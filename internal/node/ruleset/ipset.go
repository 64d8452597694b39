package ruleset

import (
	"net/netip"
	"strconv"

	"proxyhealth_exporter/internal/node/inet"
)

// InIPSet tests membership of an ipset. kube-proxy's are among the sets of the
// family's IPVS table, each under both its name and its [IPSetNumber].
type InIPSet struct {
	Set string
	// Dimensions counts the words, "src" or "dst", that follow the set's name. A set with more never matches.
	Dimensions uint8
	// Sources has bit n set when the set's dimension n is matched against the packet's source.
	Sources uint8
	Not     bool
}

func (InIPSet) term() {}

// IPSetNumber names an ipset by the kernel's index for it, which is all that a rule holds in the kernel.
func IPSetNumber(index uint16) string { return "#" + strconv.Itoa(int(index)) }

// IPSet is a set that iptables rules can test. Snapshots hold it as JSON.
type IPSet struct {
	Name string `json:"name"`
	// Index is how a rule in the kernel names the set. An old kernel doesn't tell.
	Index *uint16 `json:"index,omitempty"`
	// Type is as the ipset tool names it, such as "hash:net,port". What follows the colon lists the dimensions.
	Type    string        `json:"type"`
	Members []IPSetMember `json:"members,omitempty"`
}

// IPSetMember is an entry of an [IPSet]. The parts that its type lacks are zero.
type IPSetMember struct {
	// Addr is the first address or network. Bits is the length of a network's prefix, and nil for a single address.
	Addr netip.Addr `json:"address,omitzero"`
	Bits *uint8     `json:"bits,omitempty"`
	// Protocol is zero in a bitmap:port, which holds for TCP and UDP. For ICMP, Port is the type and then the code.
	Protocol inet.Protocol `json:"protocol,omitempty"`
	Port     uint16        `json:"port,omitempty"`
	// Second is the second address or network.
	Second    netip.Prefix `json:"second,omitzero"`
	Interface string       `json:"interface,omitempty"`
	// Set names a member of a list:set.
	Set string `json:"set,omitempty"`
	// Except is ipset's "nomatch": what this member holds is not in the set, unless a narrower member holds it too.
	Except bool `json:"except,omitempty"`
}
