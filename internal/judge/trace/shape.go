package trace

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// shape is which parts of the destination a rule fixes.
type shape struct {
	bits int16
	port bool // and protocol
	// coarse leaves out the port's lower byte, for a rule with a range of ports.
	coarse bool
}

// key is a digest of a destination, cut down to a shape.
func (s shape) key(dst netip.Addr, protocol inet.Protocol, port uint16) dep {
	prefix, _ := dst.Prefix(int(s.bits))
	var b [21]byte
	if s.bits > 0 {
		*(*[16]byte)(b[:]) = prefix.Addr().As16()
	}
	if b[16] = byte(s.bits); s.port {
		b[17] = byte(protocol)
		binary.BigEndian.PutUint16(b[18:], port)
	}
	if s.coarse {
		b[19], b[20] = 0, 1
	}
	return dep(xxhash.Sum64(b[:]))
}

// shapeKeys remembers the keys of the last destination, which one chain after another asks for.
type shapeKeys struct {
	to       netip.AddrPort
	protocol inet.Protocol
	keys     [2]dep
}

func shapeOf(d ruleset.Destination) shape {
	return shape{bits: int16(max(d.Prefix.Bits(), 0)), port: d.Port != 0 && d.Protocol != 0}
}

// rangePrefix returns a prefix of whole bytes that holds a rule's range of destinations, or zero.
func rangePrefix(r *ruleset.Rule) netip.Prefix {
	for _, term := range r.Terms {
		t, ok := term.(ruleset.AddrBetween)
		for bits := t.From.BitLen(); ok && t.Side == ruleset.Dst && !t.Not && bits > 0; bits -= 8 {
			if p, _ := t.From.Prefix(bits); p.Contains(t.To) {
				return p
			}
		}
	}
	return netip.Prefix{}
}

// portsOf returns the ports of a rule that lists a few, as a hostPort's does, or with coarse
// one for each block of 256 that it touches. It returns nil for a rule that takes more.
func portsOf(r *ruleset.Rule) (ports []uint16, coarse bool) {
	const most, block = 16, 256
	var ranges []ruleset.PortIn
	for _, term := range r.Terms {
		if t, ok := term.(ruleset.PortIn); ok && !t.Not {
			ranges = []ruleset.PortIn{t}
		} else if t, ok := term.(ruleset.PortAmong); ok && !t.Not {
			ranges = t.Ranges
		}
	}
	for _, step := range [...]int{1, block} {
		ports = ports[:0]
		for _, t := range ranges {
			for port := int(t.From) / step * step; port <= int(t.To) && len(ports) <= most; port += step {
				ports = append(ports, uint16(port))
			}
		}
		if len(ports) <= most {
			slices.Sort(ports)
			return slices.Compact(ports), step == block
		}
	}
	return nil, false
}
