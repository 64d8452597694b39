package nft

import (
	"encoding/binary"
	"iter"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// Constants newer than x/sys/unix.
const (
	tableFlagOwner = 2  // NFT_TABLE_F_OWNER
	elemKeyEnd     = 10 // NFTA_SET_ELEM_KEY_END
)

// tableID returns false for a table that IP packets don't pass through.
func tableID(family uint8, name string) (ruleset.TableID, bool) {
	id := ruleset.TableID{Engine: ruleset.NFTables, Name: name}
	switch family {
	case unix.NFPROTO_IPV4:
	case unix.NFPROTO_IPV6:
		id.Family = inet.IPv6
	case unix.NFPROTO_INET:
		id.Dual = true
	case unix.NFPROTO_NETDEV:
		id.Dual, id.Layer = true, ruleset.LayerNetDev
	case unix.NFPROTO_BRIDGE:
		id.Dual, id.Layer = true, ruleset.LayerBridge
	default:
		return id, false
	}
	return id, true
}

func protoOfTable(id ruleset.TableID) uint8 {
	switch {
	case id.Layer == ruleset.LayerNetDev:
		return unix.NFPROTO_NETDEV
	case id.Layer == ruleset.LayerBridge:
		return unix.NFPROTO_BRIDGE
	case id.Dual:
		return unix.NFPROTO_INET
	}
	return protoOf(id.Family)
}

// decodeChain returns the chain without its rules.
func decodeChain(table ruleset.TableID, attrs nfnl.Attrs) ruleset.Chain {
	c := ruleset.Chain{
		Name:    string(attrs.Find(unix.NFTA_CHAIN_NAME).Text()),
		Handles: ruleset.NewHandles(attrs.Find(unix.NFTA_CHAIN_HANDLE).Uint(), nil),
	}
	hook := attrs.Find(unix.NFTA_CHAIN_HOOK)
	number := hook.Find(unix.NFTA_HOOK_HOOKNUM).Uint()
	if table.Layer == ruleset.LayerNetDev {
		number += uint64(ruleset.Ingress) // that family numbers its two hooks from zero
	}
	if hook != nil && number <= uint64(ruleset.Egress) {
		policy := attrs.Find(unix.NFTA_CHAIN_POLICY)
		chainType := string(attrs.Find(unix.NFTA_CHAIN_TYPE).Text())
		c.Base = &ruleset.Base{
			Hook:     ruleset.Hook(number),
			Priority: int32(hook.Find(unix.NFTA_HOOK_PRIORITY).Uint()),
			NAT:      chainType == "nat",
			Drops:    policy != nil && policy.Uint() == 0, // NF_DROP
			Reroutes: chainType == "route",
			Devices:  decodeDevices(hook),
		}
	}
	return c
}

func decodeDevices(hook nfnl.Attrs) string {
	const attrDevices, attrPrefix = 4, 2 // NFTA_HOOK_DEVS, NFTA_DEVICE_PREFIX
	var names []string
	for typ, a := range hook.Find(attrDevices).All() {
		name := string(a.Text())
		if typ == attrPrefix {
			name += "*"
		}
		names = append(names, name)
	}
	if names == nil {
		return string(hook.Find(unix.NFTA_HOOK_DEV).Text())
	}
	return joinDevices(names)
}

func joinDevices(names []string) string {
	slices.Sort(names)
	return strings.Join(slices.Compact(names), " ")
}

// decodeSet returns the set without its elements.
func decodeSet(attrs nfnl.Attrs) (name string, set ruleset.Set, anonymous bool) {
	const attrExpression, attrExpressions = 17, 18 // NFTA_SET_EXPR, NFTA_SET_EXPRESSIONS
	flags := attrs.Find(unix.NFTA_SET_FLAGS).Uint()
	return string(attrs.Find(unix.NFTA_SET_NAME).Text()), ruleset.Set{
		KeyLen:   int(min(attrs.Find(unix.NFTA_SET_KEY_LEN).Uint(), 64)),
		Dynamic:  flags&(unix.NFT_SET_EVAL|unix.NFT_SET_TIMEOUT) != 0,
		Recent:   flags&unix.NFT_SET_EVAL != 0,
		Limit:    elementLimit(attrs.Find(attrExpression), attrs.Find(attrExpressions)),
		Interval: flags&unix.NFT_SET_INTERVAL != 0,
		Timeout:  time.Duration(attrs.Find(unix.NFTA_SET_TIMEOUT).Uint()) * time.Millisecond,
	}, flags&unix.NFT_SET_ANONYMOUS != 0
}

// decodeElements yields the elements in a NEWSETELEM or DELSETELEM message.
func decodeElements(attrs nfnl.Attrs) iter.Seq[ruleset.Element] {
	return func(yield func(ruleset.Element) bool) {
		for _, raw := range attrs.Find(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			var e ruleset.Element
			for typ, a := range raw.All() {
				switch typ {
				case unix.NFTA_SET_ELEM_KEY:
					e.Key = string(a.Find(unix.NFTA_DATA_VALUE))
				case elemKeyEnd:
					e.Through = string(a.Find(unix.NFTA_DATA_VALUE))
				case unix.NFTA_SET_ELEM_FLAGS:
					e.Ends = a.Uint()&unix.NFT_SET_ELEM_INTERVAL_END != 0
				case unix.NFTA_SET_ELEM_USERDATA:
					e.Comment = string(comment(a))
				case unix.NFTA_SET_ELEM_DATA:
					e.Action = elementAction(a)
				}
			}
			if !yield(e) {
				return
			}
		}
	}
}

// elementAction reads a map's value as the DNAT that it would spell. It is
// only ever used by a rule that does feed it to a DNAT, or as an [ruleset.Element.Word].
func elementAction(data nfnl.Attrs) ruleset.Action {
	if v := data.Find(unix.NFTA_DATA_VERDICT); v != nil {
		return verdict(v)
	}
	raw := data.Find(unix.NFTA_DATA_VALUE)
	var port uint16
	if n := len(raw) - 4; n == 4 || n == 16 {
		raw, port = raw[:n], binary.BigEndian.Uint16(raw[n:])
	}
	if addr, ok := netip.AddrFromSlice(raw); ok {
		return ruleset.DNAT(netip.AddrPortFrom(addr, port))
	}
	return ruleset.Opaque{What: "a map value"}
}

// sealAnonymous puts an anonymous set in its lasting form.
func sealAnonymous(s *ruleset.Set) *ruleset.Set {
	s.List = slices.Clone(s.List)
	slices.SortFunc(s.List, func(a, b ruleset.Element) int { return strings.Compare(a.ID(), b.ID()) })
	if len(s.List) > 0 {
		s.KeyLen = len(s.List[len(s.List)-1].Key)
	}
	return s
}
