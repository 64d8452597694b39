package nftext

import (
	"bytes"
	"math/big"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// Set is a set or a map as the kernel sends it.
type Set struct {
	// Attrs is the body of an NFT_MSG_NEWSET message.
	Attrs nfnl.Attrs
	// Elements holds the bodies of its NFT_MSG_NEWSETELEM messages. Only an anonymous set needs them.
	Elements []nfnl.Attrs
}

func (s *Set) has(flag uint64) bool { return s.Attrs.Find(unix.NFTA_SET_FLAGS).Uint()&flag != 0 }

// element is a key, or the range from it through another.
type element struct {
	key, through []byte
	// ends marks the first key after a range, which is how the kernel keeps ranges of a single field.
	ends  bool
	attrs nfnl.Attrs
}

// sorted returns the elements in nft's order, with the two ends of each range joined.
func (s *Set) sorted(key []operand) []element {
	const keyEnd = 10 // NFTA_SET_ELEM_KEY_END
	var all []element
	for _, message := range s.Elements {
		for _, a := range message.Find(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			all = append(all, element{
				key:     a.Find(unix.NFTA_SET_ELEM_KEY).Find(unix.NFTA_DATA_VALUE),
				through: a.Find(keyEnd).Find(unix.NFTA_DATA_VALUE),
				ends:    a.Find(unix.NFTA_SET_ELEM_FLAGS).Uint()&unix.NFT_SET_ELEM_INTERVAL_END != 0, attrs: a,
			})
		}
	}
	rank := func(e element) *big.Int {
		if len(key) == 1 && key[0].kind != interfaceName || s.has(unix.NFT_SET_INTERVAL) {
			return key[0].kind.integer(e.key)
		}
		backwards := bytes.Clone(e.key) // nft sorts these by their last byte first
		slices.Reverse(backwards)
		return raw.integer(backwards)
	}
	slices.SortFunc(all, func(a, b element) int {
		order := rank(a).Cmp(rank(b))
		if order == 0 && a.ends {
			return -1
		} else if order == 0 && b.ends {
			return 1
		}
		return order
	})
	if !s.has(unix.NFT_SET_INTERVAL) || len(key) > 1 {
		return all
	}
	var ranges []element
	for i, e := range all {
		if e.ends {
			continue
		}
		e.through = bytes.Repeat([]byte{0xff}, len(e.key))
		if i+1 < len(all) && len(all[i+1].key) == len(e.key) && !isZero(all[i+1].key) {
			next := new(big.Int).SetBytes(all[i+1].key)
			next.Sub(next, big.NewInt(1)).FillBytes(e.through)
		}
		ranges = append(ranges, e)
	}
	return ranges
}

// key returns the operands that make up a set's key, from a register on.
func (l *line) key(register uint32, s *Set) []operand {
	key := []operand{l.operand(register)}
	if s == nil {
		return key
	}
	size := int(min(s.Attrs.Find(unix.NFTA_SET_KEY_LEN).Uint(), 64))
	for at := padded(key[0].size); at < size; at += padded(key[len(key)-1].size) {
		key = append(key, l.operandAt(word(register)+uint32(at/4)))
	}
	return key
}

func (l *line) set(name string) *Set {
	if l.Set == nil {
		return nil
	}
	return l.Set(name)
}

// members prints a set's name, or the elements of an anonymous one. values says what a map's data means.
func (l *line) members(name string, s *Set, key, values []operand) string {
	switch {
	case s == nil:
		return l.unknown("set %s", name)
	case !s.has(unix.NFT_SET_ANONYMOUS):
		return "@" + name
	}
	var members []string
	for _, e := range s.sorted(key) {
		member := l.fields(key, e.key, e.through)
		if text := comment(e.attrs.Find(unix.NFTA_SET_ELEM_USERDATA)); text != "" {
			member += ` comment "` + text + `"`
		}
		data := e.attrs.Find(unix.NFTA_SET_ELEM_DATA)
		if v := data.Find(unix.NFTA_DATA_VERDICT); v != nil {
			member += " : " + l.verdict(v)
		} else if data != nil {
			member += " : " + l.fields(values, data.Find(unix.NFTA_DATA_VALUE), nil)
		}
		members = append(members, member)
	}
	return "{ " + strings.Join(members, ", ") + " }"
}

// fields prints a concatenation of values, or of ranges if through is given.
func (l *line) fields(operands []operand, from, through []byte) string {
	if len(from) == 0 {
		return "*"
	}
	if len(through) != len(from) {
		through = from
	}
	var fields []string
	at := 0
	for _, o := range operands {
		if at+o.size <= len(from) {
			fields = append(fields, l.span(o.kind, from[at:at+o.size], through[at:at+o.size]))
			at += padded(o.size)
		}
	}
	if at < len(from) {
		fields = append(fields, l.unknown("%#x", from[at:]))
	}
	return strings.Join(fields, " . ")
}

// span prints an inclusive range: as one value or a prefix, where it is one.
func (l *line) span(k kind, from, through []byte) string {
	if bytes.Equal(from, through) {
		return l.value(k, from)
	}
	if k == interfaceName {
		return l.value(k, bytes.TrimRight(from, "\x00"))
	}
	first, _ := netip.AddrFromSlice(from)
	last, _ := netip.AddrFromSlice(through)
	if p, ok := netipx.IPRangeFrom(first, last).Prefix(); ok && k == address {
		return p.String()
	}
	return l.value(k, from) + "-" + l.value(k, through)
}

func (l *line) verdict(v nfnl.Attrs) string {
	keyword, chain := verdict(v)
	if keyword == "" {
		return l.unknown("a verdict")
	}
	return join(keyword, chain)
}
