package legacy

import (
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/xtables"
)

// layout is a blob divided into chains. It lasts as long as the blob, and its slices can then serve the next.
type layout struct {
	*blob
	// starts holds the offset of every entry, and chains is in the same order.
	starts  []int32
	chains  []chain
	sorted  []*chain
	builder xtables.Builder
}

// chain is a [dataplane.RawChain] in the kernel's form.
type chain struct {
	layout       *layout
	name, policy string
	// start is the offset that jumps lead to. The rules are the entries numbered from first up to end.
	start, first, end int32
}

// divide finds the chains. Those that previous has share their names with it.
//
// A built-in chain starts where the extent says, and ends with its policy. Any other
// starts after a mark that holds its name, and ends with a return. A mark ends the table.
func (l *layout) divide(b *blob, previous *ruleset.Table) error {
	entries := min(int(b.Entries), len(b.data)/b.entry)
	*l = layout{blob: b, starts: slices.Grow(l.starts[:0], entries), chains: l.chains[:0], sorted: l.sorted}
	if previous != nil {
		l.chains = slices.Grow(l.chains, previous.Chains.Len()+previous.Chains.Len()/32)
	}
	builtIn := map[int]string{}
	for hook := range ruleset.HookCount {
		if b.Hooks&(1<<hook) != 0 {
			builtIn[int(b.First[hook])] = strings.ToUpper(hook.String())
		}
	}
	var last entry
	for offset, number := 0, int32(0); offset < len(b.data); number++ {
		e, ok := b.entryAt(offset)
		next := chain{layout: l, start: int32(offset), first: number}
		if e.isMark() {
			next.start, next.first = next.start+int32(len(e.bytes)), number+1
			next.name = shareName(text(e.payload()), previous)
		} else if len(builtIn) > 0 && builtIn[offset] != "" {
			next.name, next.policy = builtIn[offset], "ACCEPT"
			delete(builtIn, offset)
		}
		if !ok || next.name != "" && len(l.chains) > 0 && !l.chains[len(l.chains)-1].close(last, number-1) {
			return errMalformedBlob
		}
		if next.name != "" {
			l.chains = append(l.chains, next)
		}
		l.starts, last, offset = append(l.starts, int32(offset)), e, offset+len(e.bytes)
	}
	if len(l.chains) == 0 || !last.isMark() || len(builtIn) > 0 {
		return errMalformedBlob
	}
	l.chains = l.chains[:len(l.chains)-1]
	return nil
}

// forgetBlob lets the layout outlive a blob whose memory is about to be unmapped.
func (l *layout) forgetBlob() { l.blob, l.builder = nil, xtables.Builder{} }

func shareName(name []byte, previous *ruleset.Table) string {
	if previous != nil {
		if c := previous.Chains.GetBytes(name); c != nil {
			return c.Name
		}
	}
	return string(name)
}

// close ends a chain at its last entry, and reports whether that is one.
func (c *chain) close(last entry, number int32) bool {
	verdict, standard := last.verdict()
	if c.end = number; c.policy != "" && verdict == verdictDrop {
		c.policy = "DROP"
	}
	return standard && c.end >= c.first
}

// byName yields the chains in the blob's order, which spares the processor's cache.
func (l *layout) byName() dataplane.RawChains[*chain] {
	l.sorted = slices.Grow(l.sorted[:0], len(l.chains))
	for i := range l.chains {
		l.sorted = append(l.sorted, &l.chains[i])
	}
	slices.SortFunc(l.sorted, func(a, b *chain) int { return strings.Compare(a.name, b.name) })
	return dataplane.RawChains[*chain]{
		All: func(yield func(string, *chain) bool) {
			for i := range l.chains {
				if !yield(l.chains[i].name, &l.chains[i]) {
					return
				}
			}
		},
		Find: func(name string) (*chain, bool) {
			i, ok := slices.BinarySearchFunc(l.sorted, name, func(c *chain, name string) int { return strings.Compare(c.name, name) })
			if !ok {
				return nil, false
			}
			return l.sorted[i], true
		},
	}
}

// chainAt returns the name of the chain that a jump leads to, or "".
func (l *layout) chainAt(offset int) string {
	byStart := func(c chain, offset int) int { return int(c.start) - offset }
	if i, ok := slices.BinarySearchFunc(l.chains, offset, byStart); ok {
		return l.chains[i].name
	}
	return ""
}

func (c *chain) Name() string   { return c.name }
func (c *chain) Policy() string { return c.policy }
func (c *chain) Len() int       { return int(c.end - c.first) }

func (c *chain) rule(i int) (e entry, offset int) {
	offset = int(c.layout.starts[int(c.first)+i])
	e, _ = c.layout.entryAt(offset) // divide has checked it
	return e, offset
}

// Sum takes a jump's chain by name, since any change to the table moves the offsets.
func (c *chain) Sum(i int) uint64 {
	e, _ := c.rule(i)
	if to, ok := e.verdict(); ok && to >= 0 {
		return xxhash.Sum64(e.bytes[:len(e.bytes)-len(e.payload())]) ^ xxhash.Sum64String(c.layout.chainAt(to))
	}
	return xxhash.Sum64(e.bytes)
}
