package remedy

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
)

// match is the packets that a new rule is for. A part that is zero leaves them all in.
type match struct {
	from, to netip.Prefix
	// icmpv6Type is that of neighbour discovery's messages, and bridge an interface that they both come and leave by.
	icmpv6Type uint8
	bridge     string
	// tcpPort is the destination's.
	tcpPort uint16
	// mark holds bits that must be set.
	mark uint32
	// original is where the connection was addressed to before its DNAT.
	original                service.Frontend
	translated, established bool
}

// words returns the tests in iptables' words, and in nft's.
func (m match) words() (iptables, nft []string) {
	add := func(inIPTables, inNFT string) {
		iptables, nft = append(iptables, strings.Fields(inIPTables)...), append(nft, inNFT)
	}
	ip := func(a netip.Addr) string { return inet.PerFamily[string]{"ip", "ip6"}[inet.FamilyOf(a)] }
	if m.from.IsValid() {
		add("-s "+m.from.String(), ip(m.from.Addr())+" saddr "+m.from.String())
	}
	if m.to.IsValid() {
		add("-d "+m.to.String(), ip(m.to.Addr())+" daddr "+m.to.String())
	}
	if m.bridge != "" {
		add("-i "+m.bridge+" -o "+m.bridge, fmt.Sprintf("iifname %[1]q oifname %[1]q", m.bridge))
	}
	if n := strconv.Itoa(int(m.icmpv6Type)); m.icmpv6Type != 0 {
		add("-p ipv6-icmp -m icmp6 --icmpv6-type "+n, "icmpv6 type "+n)
	}
	if n := strconv.Itoa(int(m.tcpPort)); m.tcpPort != 0 {
		add("-p tcp -m tcp --dport "+n, "tcp dport "+n)
	}
	if m.mark != 0 {
		add(fmt.Sprintf("-m mark --mark %#[1]x/%#[1]x", m.mark), fmt.Sprintf("meta mark & %#[1]x == %#[1]x", m.mark))
	}
	if o := m.original; o.Addr.IsValid() {
		protocol := strings.ToLower(o.Protocol.String())
		add(fmt.Sprintf("-p %s -m conntrack --ctorigdst %v --ctorigdstport %d", protocol, o.Addr, o.Port),
			fmt.Sprintf("meta l4proto %s ct original %s daddr %v ct original proto-dst %d", protocol, ip(o.Addr), o.Addr, o.Port))
	}
	if m.translated {
		add("-m conntrack --ctstate DNAT", "ct status dnat")
	}
	if m.established {
		add("-m conntrack --ctstate RELATED,ESTABLISHED", "ct state established,related")
	}
	return iptables, nft
}

func (m match) iptables() []string {
	words, _ := m.words()
	return words
}

// nft names the family in a table that serves both. nft refuses that in any other.
func (m match) nft(table ruleset.TableID, f inet.Family) string {
	_, words := m.words()
	if table.Dual {
		words = slices.Insert(words, 0, "meta nfproto "+strings.ToLower(f.String()))
	}
	return strings.Join(words, " ")
}

// rule reads the rule back from iptables' words, so that what is tried out is what is printed.
func (m match) rule(f inet.Family) ruleset.Rule {
	listing, err := iptsave.ParseListing([]string{"-P INPUT ACCEPT", "-A INPUT " + strings.Join(m.iptables(), " ") + " -j ACCEPT"})
	if err == nil {
		id := ruleset.TableID{Engine: ruleset.XTables, Family: f, Name: dataplane.FilterTable}
		if table, err := listing.Table(id, nil); err == nil {
			return table.Chains.Get("INPUT").Rules[0]
		}
	}
	return ruleset.Rule{Action: ruleset.Opaque{What: "a rule that can't be read"}} // with which nothing can be proved
}

// label is the new rule's comment. It differs for each rule, and needs no quoting.
func (m match) label(f inet.Family, stop ruleset.RuleRef) string {
	return fmt.Sprintf("proxyhealth-%08x", uint32(xxhash.Sum64String(m.nft(stop.Table, f))+stop.Sum))
}
