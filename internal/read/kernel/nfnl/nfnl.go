// Package nfnl reads from netfilter's netlink subsystems. It offers requests
// and dumps only: nothing here can start a batch, which nf_tables needs for a write.
package nfnl

import (
	"context"
	"errors"
	"fmt"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nlsock"
	"proxyhealth_exporter/internal/read/source"
)

const headerSize = 4 // struct nfgenmsg

// Attrs is a run of attributes. Netfilter's numbers are big-endian.
type Attrs = nlsock.Attrs

// ErrMalformed reports a message that is cut short or lacks a needed attribute.
var ErrMalformed = nlsock.ErrMalformed

// Message is one netfilter message. Attrs is valid only during the call that it is given to.
type Message struct {
	Type   uint8 // within the subsystem
	Flags  netlink.HeaderFlags
	Family uint8 // NFPROTO_*
	Attrs  Attrs
}

// Request names what to read.
type Request struct {
	Subsystem uint8 // NFNL_SUBSYS_*
	Type      uint8
	Family    uint8
	Attrs     Attrs
	// FollowsEvents is set by a caller that learns from events what changed during
	// a dump, and reads that again. It isn't given [nlsock.ErrInterrupted].
	FollowsEvents bool
}

func (r Request) encode() (typ uint16, data []byte) {
	return uint16(r.Subsystem)<<8 | uint16(r.Type), append([]byte{r.Family, unix.NFNETLINK_V0, 0, 0}, r.Attrs...)
}

// Conn is a [nlsock.Conn] that speaks in netfilter's messages.
type Conn struct{ *nlsock.Conn }

// Dial opens a socket that is closed when ctx ends, which interrupts any read.
// It returns [source.ErrAbsent] on a kernel without netfilter netlink.
func Dial(ctx context.Context) (*Conn, error) {
	c, err := nlsock.Dial(ctx, unix.NETLINK_NETFILTER)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, fmt.Errorf("netfilter netlink: %w", source.ErrAbsent)
	}
	if err != nil {
		return nil, fmt.Errorf("open netfilter netlink: %w", err)
	}
	return &Conn{c}, nil
}

// Dump calls fn for each object in the answer, as it arrives, and may then return
// [nlsock.ErrInterrupted]. The kernel answers EINVAL for a subsystem that it lacks.
func (c *Conn) Dump(r Request, fn func(Message) error) error {
	typ, data := r.encode()
	err := c.Conn.Dump(typ, data, func(m nlsock.Message) error { return fn(decode(m)) })
	if r.FollowsEvents && errors.Is(err, nlsock.ErrInterrupted) {
		return nil
	}
	return err
}

// Get calls fn for the single object that answers r.
func (c *Conn) Get(r Request, fn func(Message) error) error {
	typ, data := r.encode()
	return c.Conn.Get(typ, data, func(m nlsock.Message) error { return fn(decode(m)) })
}

// Events calls fn for each event in the next datagram. It returns
// [os.ErrDeadlineExceeded] at the deadline, and ENOBUFS when events were lost.
func (c *Conn) Events(fn func(Message) error) error {
	return c.Conn.Events(func(m nlsock.Message) error { return fn(decode(m)) })
}

func decode(m nlsock.Message) Message {
	return Message{Type: uint8(m.Type), Flags: m.Flags, Family: m.Data[0], Attrs: m.AttrsAfter(headerSize)}
}
