package ruleset

import (
	"encoding/binary"
	"math/bits"
	"slices"
)

// Handles is what nf_tables calls a chain and each of its rules. The zero value knows none.
//
// Every endpoint has a chain, so they are packed: the chain's handle and the lowest rule's
// as varints, then a width in bytes, then each rule's distance from the lowest at that width.
type Handles struct{ packed string }

// NewHandles packs a chain's handle and those of its rules.
func NewHandles(chain uint64, rules []uint64) Handles {
	var lowest, highest uint64
	if len(rules) > 0 {
		lowest, highest = slices.Min(rules), slices.Max(rules)
	}
	width := max((bits.Len64(highest-lowest)+7)/8, 1)
	b := binary.AppendUvarint(binary.AppendUvarint(make([]byte, 0, 64), chain), lowest)
	b = slices.Grow(append(b, byte(width)), width*len(rules)+8)
	for _, handle := range rules {
		b = binary.LittleEndian.AppendUint64(b, handle-lowest)[:len(b)+width]
	}
	return Handles{string(b)}
}

func (h Handles) unpack() (chain, lowest uint64, width int, rules string) {
	if h.packed == "" {
		return 0, 0, 1, ""
	}
	head := []byte(h.packed[:min(len(h.packed), 2*binary.MaxVarintLen64)])
	chain, n := binary.Uvarint(head)
	lowest, m := binary.Uvarint(head[n:])
	return chain, lowest, int(h.packed[n+m]), h.packed[n+m+1:]
}

func distance(packed string) uint64 {
	var b [8]byte
	copy(b[:], packed)
	return binary.LittleEndian.Uint64(b[:])
}

// Chain returns the chain's handle, or zero.
func (h Handles) Chain() uint64 {
	chain, _, _, _ := h.unpack()
	return chain
}

// Rule returns the handle of the rule at an index, or zero.
func (h Handles) Rule(i int) uint64 {
	_, lowest, width, rules := h.unpack()
	if i < 0 || i >= len(rules)/width {
		return 0
	}
	return lowest + distance(rules[i*width:][:width])
}

// Rules returns the rules' handles, in a new slice.
func (h Handles) Rules() []uint64 {
	_, lowest, width, rules := h.unpack()
	all := make([]uint64, len(rules)/width)
	for i := range all {
		all[i] = lowest + distance(rules[i*width:][:width])
	}
	return all
}
