// Package conntrack counts the connection tracking table as it streams by.
package conntrack

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
	"proxyhealth_exporter/internal/read/source"
)

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	msgGet = 1

	attrOriginal, attrReply, attrStatus = 1, 2, 3 // in an entry
	attrIP, attrProto                   = 1, 2    // in a tuple

	attrSrc4, attrDst4, attrSrc6, attrDst6 = 1, 2, 3, 4 // in attrIP
	attrNumber, attrSrcPort, attrDstPort   = 1, 2, 3    // in attrProto
)

// Judge reports whether a UDP flow is stale, given where its packets were sent
// and where replies come from. The two are equal when there was no DNAT.
type Judge func(dst, replySrc netip.AddrPort) (stale bool)

// Counts is one family's entries. StaleUDP is a part of UDP.
type Counts struct{ TCP, UDP, SCTP, ICMP, Other, StaleUDP int }

// Read makes one pass over the table. judge may be nil. It returns
// [source.ErrAbsent] on a kernel without conntrack's netlink interface.
func Read(ctx context.Context, judge Judge) (inet.PerFamily[Counts], error) {
	var t tally
	if err := dump(ctx, func() { t = tally{judge: judge} }, t.add); err != nil {
		return inet.PerFamily[Counts]{}, err
	}
	return t.counts, nil
}

// dump gives add each entry. It calls begin first, and again whenever it has to start over.
func dump(ctx context.Context, begin func(), add func(nfnl.Message) error) error {
	conn, err := nfnl.Dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()

	// One dump for both families: the kernel walks the whole table for each.
	request := nfnl.Request{Subsystem: unix.NFNL_SUBSYS_CTNETLINK, Type: msgGet, Family: unix.AF_UNSPEC}
	err = nlsock.Retry(func() error {
		begin()
		return conn.Dump(request, add)
	})
	if errors.Is(err, unix.EINVAL) {
		err = source.ErrAbsent
	}
	if err != nil {
		return fmt.Errorf("read conntrack: %w", err)
	}
	return nil
}

type tally struct {
	judge  Judge
	counts inet.PerFamily[Counts]
}

// add counts one entry without allocating.
func (t *tally) add(m nfnl.Message) error {
	family, src, dst := inet.IPv4, uint16(attrSrc4), uint16(attrDst4)
	switch m.Family {
	case unix.NFPROTO_IPV4:
	case unix.NFPROTO_IPV6:
		family, src, dst = inet.IPv6, attrSrc6, attrDst6
	default:
		return nil
	}
	original := m.Attrs.Find(attrOriginal)
	protocol := original.Find(attrProto).Find(attrNumber)
	if len(protocol) != 1 {
		return nfnl.ErrMalformed
	}
	c := &t.counts[family]
	switch protocol[0] {
	case unix.IPPROTO_TCP:
		c.TCP++
	case unix.IPPROTO_SCTP:
		c.SCTP++
	case unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6:
		c.ICMP++
	case unix.IPPROTO_UDP:
		c.UDP++
		if t.judge == nil {
			break
		}
		to, from := end(original, dst, attrDstPort), end(m.Attrs.Find(attrReply), src, attrSrcPort)
		if !family.Has(to.Addr()) || !family.Has(from.Addr()) {
			return nfnl.ErrMalformed
		}
		if t.judge(to, from) {
			c.StaleUDP++
		}
	default:
		c.Other++
	}
	return nil
}

// end returns one end of a tuple, or the zero value if it is incomplete.
func end(tuple nfnl.Attrs, addrType, portType uint16) netip.AddrPort {
	addr, ok := netip.AddrFromSlice(tuple.Find(attrIP).Find(addrType))
	port := tuple.Find(attrProto).Find(portType)
	if !ok || len(port) != 2 {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(addr, uint16(port.Uint()))
}
