package legacy

import (
	"bytes"
	"encoding/binary"
	"errors"
	"iter"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/xtables"
)

const (
	countersSize    = 16 // the last field of an entry's fixed part
	extensionHeader = 32 // struct xt_entry_match, and struct xt_entry_target

	// The standard target holds one of these, or the offset to jump to.
	verdictDrop, verdictAccept, verdictQueue, verdictReturn = -1, -2, -4, -5
)

var errMalformedBlob = errors.New("the kernel's table is not laid out as expected")

// blob is the kernel's own form of a table: one run of entries.
type blob struct {
	abi
	extent
	data []byte
}

// entry is a rule, a policy, or the mark at a chain's start or end.
type entry struct {
	bytes []byte
	// matchesAt and targetAt divide it into its fixed part, its matches and its target.
	matchesAt, targetAt int32
}

func (e entry) fixed() []byte             { return e.bytes[:e.matchesAt] }
func (e entry) target() xtables.Extension { return splitExtension(e.bytes[e.targetAt:]) }
func (e entry) targetName() []byte        { return e.bytes[e.targetAt+2:] }
func (e entry) payload() []byte           { return e.bytes[e.targetAt+extensionHeader:] }

// entryAt returns false unless a whole entry starts at an offset.
func (b *blob) entryAt(offset int) (entry, bool) {
	rest := b.data[offset:]
	if len(rest) < b.entry {
		return entry{}, false
	}
	offsets := rest[b.offsets:]
	target, next := int(binary.NativeEndian.Uint16(offsets)), int(binary.NativeEndian.Uint16(offsets[2:]))
	if target < b.entry || next < target+extensionHeader || next > len(rest) {
		return entry{}, false
	}
	return entry{rest[:next], int32(b.entry), int32(target)}, true
}

func text(b []byte) []byte {
	before, _, _ := bytes.Cut(b, []byte{0})
	return before
}

func splitExtension(b []byte) xtables.Extension {
	const revision = extensionHeader - 1
	return xtables.Extension{Name: text(b[2:revision]), Revision: b[revision], Payload: b[extensionHeader:]}
}

// allMatches relies on the kernel, which has checked their sizes.
func (e entry) allMatches() iter.Seq[xtables.Extension] {
	return func(yield func(xtables.Extension) bool) {
		for rest := e.bytes[e.matchesAt:e.targetAt]; len(rest) >= extensionHeader; {
			size := int(binary.NativeEndian.Uint16(rest))
			if size < extensionHeader || size > len(rest) || !yield(splitExtension(rest[:size])) {
				return
			}
			rest = rest[size:]
		}
	}
}

// textOf returns the string that starts the payload of the first match with a name, or nil.
func (e entry) textOf(match string) []byte {
	for m := range e.allMatches() {
		if string(m.Name) == match {
			return text(m.Payload)
		}
	}
	return nil
}

// verdict returns false for any target but the standard one.
func (e entry) verdict() (int, bool) {
	if e.targetName()[0] != 0 || len(e.payload()) < 4 {
		return 0, false
	}
	return int(int32(binary.NativeEndian.Uint32(e.payload()))), true
}

// isMark reports whether the entry starts a chain that isn't built in, or ends the table.
func (e entry) isMark() bool { return string(e.targetName()[:6]) == "ERROR\x00" }

// digest is what a table says without its rules being decoded.
type digest struct {
	extent
	// sum covers everything but the counters.
	sum uint64
	// matters is unset if every rule and policy lets packets through, none keeps a list of clients that another
	// table may test, and no chain could be kube-proxy's.
	matters bool
}

// digest also returns the counter of the rules that feed [dataplane.InvalidDropObject].
// It zeroes what the kernel changes by itself, so it comes before any other use of the blob.
func (b *blob) digest() (d digest, dropped ruleset.Count, _ error) {
	d.extent = b.extent
	for offset := 0; offset < len(b.data); {
		e, ok := b.entryAt(offset)
		if !ok {
			return digest{}, dropped, errMalformedBlob
		}
		switch verdict, standard := e.verdict(); {
		case standard && verdict == verdictDrop && string(e.textOf("nfacct")) == dataplane.InvalidDropObject:
			counters := e.fixed()[b.entry-countersSize:]
			dropped = dropped.Plus(ruleset.Count{
				Packets: binary.NativeEndian.Uint64(counters), Bytes: binary.NativeEndian.Uint64(counters[8:]),
			})
			d.matters = true
		case d.matters:
		case e.isMark():
			d.matters = bytes.HasPrefix(e.payload(), []byte(dataplane.ChainPrefix))
		default:
			d.matters = !standard || verdict != verdictAccept && verdict != verdictReturn || e.textOf("recent") != nil
		}
		clear(e.fixed()[b.offsets+4:]) // the hooks that lead to the entry, and its counters
		offset += len(e.bytes)
	}
	d.sum = xxhash.Sum64(b.data)
	return d, dropped, nil
}
