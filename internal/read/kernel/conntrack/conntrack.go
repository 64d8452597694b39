// Package conntrack counts the connection tracking table as it streams by.
//
// One pass gives the number of entries, and hands each to package traffic with what its age and state show: that it
// was answered lately, that it went unanswered, or nothing. No entry is kept, so a million take no more memory than ten.
//
// An entry's age follows from its timer and the nf_conntrack_*_timeout* settings, which are read at each pass. An open
// connection's timer starts again with each packet, so it is new only if it is not in a Bloom filter of an earlier
// pass.
package conntrack

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
	"proxyhealth_exporter/internal/read/source"
)

// Counts is one family's entries.
type Counts struct{ TCP, UDP, SCTP, ICMP, Other int }

func (c *Counts) add(protocol inet.Protocol) {
	switch protocol {
	case inet.TCP:
		c.TCP++
	case inet.UDP:
		c.UDP++
	case inet.SCTP:
		c.SCTP++
	case unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6:
		c.ICMP++
	default:
		c.Other++
	}
}

// Pass is the result of one pass over the table.
type Pass struct {
	Entries inet.PerFamily[Counts]
	// Traffic is zero without a question.
	Traffic inet.PerFamily[traffic.Summary]
	// Undated says why the recent connections could not be counted although there was one.
	Undated error
}

// Reader makes passes, each of which learns from those before it. The zero value has made none.
type Reader struct {
	earlier sightings
	peers   traffic.Watch
}

// Read makes one pass. q may be nil. It returns [source.ErrAbsent] on a kernel without conntrack's netlink interface.
func (r *Reader) Read(ctx context.Context, q *traffic.Question) (Pass, error) {
	var c counter
	begin := func() {
		if c = (counter{}); q == nil {
			return
		}
		c.tally = traffic.NewTally(*q)
		var t *timeouts
		if t, c.Undated = readTimeouts(); t != nil {
			c.dating = r.earlier.begin(time.Now(), t)
		}
	}
	switch err := dump(ctx, begin, c.add); {
	case err != nil:
		return Pass{}, err
	case c.dating != nil:
		r.earlier = append(r.earlier, c.dating.now)
		c.Traffic = r.peers.Sum(c.tally, c.dating.now.at)
	case c.tally != nil:
		c.Traffic = c.tally.StaleOnly()
	}
	return c.Pass, nil
}

// counter is a pass in progress. tally and dating may be nil.
type counter struct {
	Pass
	tally  *traffic.Tally
	dating *dating
}

func (c *counter) add(e *entry) {
	c.Entries[e.family].add(e.Protocol)
	if c.dating != nil {
		e.Outcome = c.dating.outcome(e)
	}
	if c.tally != nil {
		c.tally.Add(&e.Flow)
	}
}

// dump gives add each entry. It calls begin first, and again whenever it has to start over.
func dump(ctx context.Context, begin func(), add func(*entry)) error {
	conn, err := nfnl.Dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()

	const msgGet = 1 // IPCTNL_MSG_CT_GET
	// One dump for both families: the kernel walks the whole table for each.
	request := nfnl.Request{Subsystem: unix.NFNL_SUBSYS_CTNETLINK, Type: msgGet, Family: unix.AF_UNSPEC}
	var e entry
	err = nlsock.Retry(func() error {
		begin()
		return conn.Dump(request, func(m nfnl.Message) error {
			isIP, err := e.decode(m)
			if isIP {
				add(&e)
			}
			return err
		})
	})
	if errors.Is(err, unix.EINVAL) {
		err = source.ErrAbsent
	}
	if err != nil {
		return fmt.Errorf("read conntrack: %w", err)
	}
	return nil
}
