// Package nfnl reads from netfilter's netlink subsystems. It offers requests
// and dumps only: nothing here can start a batch, which nf_tables needs for a write.
package nfnl

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/source"
)

const (
	// The kernel fills a dump's datagrams up to the reader's buffer, at most 32 KiB.
	bufferSize = 32 << 10
	headerSize = 4 // struct nfgenmsg
	// requestTimeout is far above the slowest dump seen, a million conntrack entries.
	requestTimeout = 2 * time.Minute
)

// Message is one netfilter message. Attrs is valid for as long as it is held.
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
}

// Conn is a netfilter netlink socket, for one goroutine. After an error from
// the callback or the socket it may hold unread answers, so close it.
type Conn struct {
	nl   *netlink.Conn
	stop func() bool
}

// Dial opens a socket that is closed when ctx ends, which interrupts any read.
// It returns [source.ErrAbsent] on a kernel without netfilter netlink.
func Dial(ctx context.Context) (*Conn, error) {
	nl, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{MessageBufferSize: bufferSize})
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, fmt.Errorf("netfilter netlink: %w", source.ErrAbsent)
	}
	if err != nil {
		return nil, fmt.Errorf("open netfilter netlink: %w", err)
	}
	return &Conn{nl: nl, stop: context.AfterFunc(ctx, func() { _ = nl.Close() })}, nil
}

// Close releases the socket.
func (c *Conn) Close() {
	if c.stop() {
		_ = c.nl.Close()
	}
}

// Dump calls fn for each object in the answer, as it arrives. The kernel
// answers EINVAL for a subsystem that it lacks.
func (c *Conn) Dump(r Request, fn func(Message) error) error {
	return c.exchange(r, netlink.Request|netlink.Dump, fn)
}

// Get calls fn for the single object that answers r.
func (c *Conn) Get(r Request, fn func(Message) error) error {
	return c.exchange(r, netlink.Request, fn)
}

func (c *Conn) exchange(r Request, flags netlink.HeaderFlags, fn func(Message) error) error {
	if err := c.nl.SetDeadline(time.Now().Add(requestTimeout)); err != nil {
		return err
	}
	_, err := c.nl.Send(netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(r.Subsystem)<<8 | netlink.HeaderType(r.Type), Flags: flags},
		Data:   append([]byte{r.Family, unix.NFNETLINK_V0, 0, 0}, r.Attrs...),
	})
	if err != nil {
		return err
	}
	return c.receive(fn)
}

// Subscribe joins a multicast group and asks for a queue of the given size.
// Kernel memory is used only while events wait.
func (c *Conn) Subscribe(group uint32, queueBytes int) error {
	// SetReadBuffer tries SO_RCVBUFFORCE first, and settles for rmem_max.
	if err := c.nl.SetReadBuffer(queueBytes); err != nil {
		return fmt.Errorf("size the event queue: %w", err)
	}
	return c.nl.JoinGroup(group)
}

// SetEventDeadline bounds the calls to Events that follow.
func (c *Conn) SetEventDeadline(t time.Time) error { return c.nl.SetReadDeadline(t) }

// Events calls fn for each event in the next datagram. It returns
// [os.ErrDeadlineExceeded] at the deadline, and ENOBUFS when events were lost.
func (c *Conn) Events(fn func(Message) error) error { return c.receive(fn) }

func (c *Conn) receive(fn func(Message) error) error {
	for m, err := range c.nl.ReceiveIter() {
		if err != nil {
			return err
		}
		if m.Header.Type < unix.NLMSG_MIN_TYPE {
			continue
		}
		if len(m.Data) < headerSize {
			return ErrMalformed
		}
		msg := Message{Type: uint8(m.Header.Type), Flags: m.Header.Flags, Family: m.Data[0], Attrs: m.Data[headerSize:]}
		if err := fn(msg); err != nil {
			return err
		}
	}
	return nil
}
