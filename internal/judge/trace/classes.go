package trace

import (
	"cmp"
	"encoding/binary"
	"hash/maphash"
	"iter"
	"math"
	"net/netip"
	"slices"
	"sort"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/netfilter"
)

// Classes sorts addresses and ports into those that the routes, and other programs' rules, treat alike. Most
// frontends differ only in what none of those tells apart, so one evaluation can stand for thousands.
//
// Each test has a random number, and the class of an address is the sum of the numbers of the tests that it passes.
// So the pods of 5,000 other nodes are in one class, though each node has a route of its own.
type Classes struct {
	seed      maphash.Seed
	addresses scale[netip.Addr]
	ports     scale[uint32]
	// unknown is set when some rule tells them apart in a way that isn't a range. Each is then in a class of its own.
	unknown bool

	// Digest is equal for two nodes on which other programs have the same rules and sets.
	Digest uint64
}

// Class is comparable with the others of the same [Classes].
type Class struct{ Address, Port uint64 }

// Classes reads every chain and set that a packet can meet. others is as in [Connection].
func (t *Tracer) Classes(others *netfilter.Plain) *Classes {
	return t.classify(cmp.Or(others, &netfilter.Plain{}), math.MaxInt)
}

// Of returns the class of an address and a port.
func (c *Classes) Of(a netip.AddrPort) Class {
	if c.unknown {
		return Class{maphash.Comparable(c.seed, a.Addr()), uint64(a.Port())}
	}
	return Class{c.addressClass(a.Addr()), c.ports.at(uint32(a.Port()), cmp.Compare)}
}

func (c *Classes) addressClass(a netip.Addr) uint64 { return c.addresses.at(a, netip.Addr.Compare) }

// Addresses yields the addresses at which the class changes.
func (c *Classes) Addresses() iter.Seq[netip.Addr] { return c.addresses.starts() }

// Ports yields the ports at which the class changes. The last may be 65,536.
func (c *Classes) Ports() iter.Seq[uint32] { return c.ports.starts() }

func (c *Classes) addAddresses(r netipx.IPRange, test uint64) {
	c.addresses.add(r.From(), test)
	if end := r.To().Next(); end.IsValid() {
		c.addresses.add(end, -test)
	}
}

func (c *Classes) addPorts(from, to uint16, test uint64) {
	c.ports.add(uint32(from), test)
	c.ports.add(uint32(to)+1, -test)
}

func (c *Classes) addPortKeys(from, to string, test uint64) {
	c.addPorts(binary.BigEndian.Uint16([]byte(from)), binary.BigEndian.Uint16([]byte(to)), test)
}

// settle makes all that has been added count.
func (c *Classes) settle() {
	c.addresses.settle(netip.Addr.Compare)
	c.ports.settle(cmp.Compare)
}

// scale gives each value of some order a sum.
type scale[T comparable] struct {
	// steps holds by how much the sum changes at each value, and sums, in order, what it is from there on.
	steps, sums []mark[T]
}

type mark[T any] struct {
	at  T
	sum uint64
}

func (s *scale[T]) add(at T, step uint64) { s.steps = append(s.steps, mark[T]{at, step}) }

func (s *scale[T]) settle(compare func(T, T) int) {
	slices.SortFunc(s.steps, func(a, b mark[T]) int { return compare(a.at, b.at) })
	s.sums = s.sums[:0]
	var sum uint64
	for i, step := range s.steps {
		sum += step.sum
		if i+1 == len(s.steps) || s.steps[i+1].at != step.at {
			s.sums = append(s.sums, mark[T]{step.at, sum})
		}
	}
}

func (s *scale[T]) at(value T, compare func(T, T) int) uint64 {
	after := sort.Search(len(s.sums), func(i int) bool { return compare(value, s.sums[i].at) < 0 })
	if after == 0 {
		return 0
	}
	return s.sums[after-1].sum
}

func (s *scale[T]) starts() iter.Seq[T] {
	return func(yield func(T) bool) {
		for _, m := range s.sums {
			if !yield(m.at) {
				return
			}
		}
	}
}
