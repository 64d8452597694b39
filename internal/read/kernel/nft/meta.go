package nft

import (
	"fmt"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/xtables"
)

// The keys of meta and ct as nft names them, in the kernel's order.
const (
	metaKeys = "length protocol priority mark iif oif iifname oifname iiftype oiftype skuid skgid nftrace rtclassid " +
		"secmark nfproto l4proto ibrname obrname pkttype cpu iifgroup oifgroup cgroup random ipsec iifkind oifkind " +
		"ibrpvid ibrvproto time day hour sdif sdifname"
	conntrackKeys = "state direction status mark secmark expiration helper l3proto saddr daddr protocol proto-src " +
		"proto-dst label packets bytes avgpkt zone event saddr daddr saddr daddr id"
)

// largestKey is the size of a name or a label.
const largestKey = 16

func keyName(expression, keys string, key uint64) string {
	if names := strings.Fields(keys); key < uint64(len(names)) {
		return expression + " " + names[key]
	}
	return fmt.Sprint(expression, " key ", key)
}

// metaField returns FieldUnknown for a key that is no field.
func metaField(key expr.MetaKey) ruleset.Field {
	for _, k := range [...]struct {
		key   expr.MetaKey
		field ruleset.Field
	}{
		{expr.MetaKeyL4PROTO, ruleset.FieldProtocol}, {expr.MetaKeyMARK, ruleset.FieldMark},
		{expr.MetaKeyNFPROTO, ruleset.FieldFamily}, {expr.MetaKeyPROTOCOL, ruleset.FieldEtherType},
		{expr.MetaKeyIIF, ruleset.FieldInIndex}, {expr.MetaKeyOIF, ruleset.FieldOutIndex},
		{expr.MetaKeyIIFNAME, ruleset.FieldInName}, {expr.MetaKeyOIFNAME, ruleset.FieldOutName},
		{expr.MetaKeySKUID, ruleset.FieldUser}, {expr.MetaKeySKGID, ruleset.FieldGroup},
		{expr.MetaKeyPKTTYPE, ruleset.FieldPacketType},
	} {
		if k.key == key {
			return k.field
		}
	}
	return ruleset.FieldUnknown
}

func (d *decoder) meta(e *expr.Meta) {
	if e.SourceRegister {
		d.setMeta(e)
		return
	}
	v := d.fieldOf(metaField(e.Key))
	switch inIP := d.layer == ruleset.LayerIP; {
	case e.Key == expr.MetaKeyLEN && inIP:
		v = value{kind: kindField, field: ruleset.FieldLength, host: true, size: 4}
	case v.field == ruleset.FieldUnknown, v.field == ruleset.FieldFamily && !inIP: // there it is the table's family
		v = d.unknownOf(keyName("meta", metaKeys, uint64(e.Key)), largestKey)
	}
	d.regs.store(e.Register, v)
}

// conntrack is read here because the library fails on a direction attribute.
// See nft_ct_get_eval in https://github.com/torvalds/linux/blob/v6.1/net/netfilter/nft_ct.c.
func (d *decoder) conntrack(data nfnl.Attrs) {
	key := data.Find(unix.NFTA_CT_KEY).Uint()
	if data.Find(unix.NFTA_CT_DREG) == nil {
		d.setConntrack(key, data)
		return
	}
	v := d.fieldOf(d.conntrackField(key, data.Find(unix.NFTA_CT_DIRECTION).Uint() != 0))
	switch {
	case key == unix.NFT_CT_HELPER: // only a connection that another one expected has a helper to load
		d.Always(false)
		v = constantOf(make([]byte, largestKey))
	case v.field == ruleset.FieldUnknown:
		v = d.unknownOf(keyName("ct", conntrackKeys, key), largestKey)
	}
	d.regs.store(register(data, unix.NFTA_CT_DREG), v)
}

// conntrackField returns a key's field, and adds any test that loading it implies.
func (d *decoder) conntrackField(key uint64, reply bool) ruleset.Field {
	const srcIP, dstIP, srcIP6, dstIP6 = 19, 20, 21, 22 // NFT_CT_SRC_IP and so on
	ofTuple := func(original, ofReply ruleset.Field) ruleset.Field {
		if reply {
			return ofReply
		}
		return original
	}
	switch key {
	case srcIP, dstIP:
		d.requireFamily(inet.IPv4)
	case srcIP6, dstIP6:
		d.requireFamily(inet.IPv6)
	case unix.NFT_CT_SRC, unix.NFT_CT_DST:
		if !d.familyKnown {
			return ruleset.FieldUnknown
		}
	case unix.NFT_CT_PROTOCOL, unix.NFT_CT_L3PROTOCOL: // these are the packet's own, if it has an entry
		d.Add(xtables.Tracked(false))
	}
	switch key {
	case unix.NFT_CT_STATE:
		return ruleset.FieldState
	case unix.NFT_CT_STATUS:
		return ruleset.FieldStatus
	case unix.NFT_CT_DIRECTION:
		return ruleset.FieldDirection
	case unix.NFT_CT_MARK:
		return ruleset.FieldConnMark
	case unix.NFT_CT_ZONE:
		return ruleset.FieldZone
	case unix.NFT_CT_PROTOCOL:
		return ruleset.FieldProtocol
	case unix.NFT_CT_L3PROTOCOL:
		return ruleset.FieldFamily
	case unix.NFT_CT_SRC, srcIP, srcIP6:
		return ofTuple(ruleset.FieldOriginalSrc, ruleset.FieldReplySrc)
	case unix.NFT_CT_DST, dstIP, dstIP6:
		return ofTuple(ruleset.FieldOriginalDst, ruleset.FieldReplyDst)
	case unix.NFT_CT_PROTO_SRC:
		return ofTuple(ruleset.FieldOriginalSrcPort, ruleset.FieldReplySrcPort)
	case unix.NFT_CT_PROTO_DST:
		return ofTuple(ruleset.FieldOriginalPort, ruleset.FieldReplyPort)
	}
	return ruleset.FieldUnknown
}

// requireFamily adds a test of the family, unless the rule is known to be for it.
func (d *decoder) requireFamily(f inet.Family) {
	if !d.familyKnown || d.Family != f {
		d.Add(ruleset.FamilyIs{Family: f})
	}
	d.Family, d.familyKnown = f, true
}

// fib reads a look at the routes.
// See https://github.com/torvalds/linux/blob/v6.1/net/ipv4/netfilter/nft_fib_ipv4.c.
func (d *decoder) fib(e *expr.Fib) {
	side := ruleset.Dst
	if e.FlagSADDR {
		side = ruleset.Src
	}
	var v value
	switch {
	case e.ResultADDRTYPE && !e.FlagPRESENT && !e.FlagMARK:
		v = d.fieldOf(xtables.TypeField(side, e.FlagIIF, e.FlagOIF))
	case e.ResultOIF && e.FlagSADDR && !e.FlagOIF:
		d.unknown = "fib saddr oif"
		path := ruleset.ReversePath{Loose: !e.FlagIIF, Mark: e.FlagMARK, FIB: true}
		v = value{kind: kindFound, size: 4, source: path}
		if e.FlagPRESENT {
			v.kind = kindPresence
		}
	default:
		v = d.unknownOf("fib", largestKey)
	}
	d.regs.store(e.Register, v)
}

func (d *decoder) numgen(e *expr.Numgen) {
	d.unknown = "numgen"
	pick := &ruleset.Pick{Modulus: e.Modulus, Offset: e.Offset}
	d.regs.store(e.Register, value{kind: kindRandom, host: true, size: 4, source: pick})
}
