// Package nfnl reads from netfilter's netlink subsystems. It offers requests
// and dumps only: nothing here can start a batch, which nf_tables needs for a write.
package nfnl

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"syscall"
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
}

// Conn is a netfilter netlink socket, for one goroutine. After an error from
// the callback or the socket it may hold unread answers, so close it.
type Conn struct {
	nl     *netlink.Conn
	raw    syscall.RawConn
	buffer []byte
	stop   func() bool
}

// Dial opens a socket that is closed when ctx ends, which interrupts any read.
// It returns [source.ErrAbsent] on a kernel without netfilter netlink.
func Dial(ctx context.Context) (*Conn, error) {
	nl, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, fmt.Errorf("netfilter netlink: %w", source.ErrAbsent)
	}
	if err != nil {
		return nil, fmt.Errorf("open netfilter netlink: %w", err)
	}
	raw, err := nl.SyscallConn()
	if err != nil {
		_ = nl.Close()
		return nil, err
	}
	return &Conn{nl: nl, raw: raw, buffer: make([]byte, bufferSize), stop: context.AfterFunc(ctx, func() { _ = nl.Close() })}, nil
}

// ExpectShortAnswers halves the cost of each small dump: the kernel allocates
// every datagram at the size of the reader's buffer. Call it before the first request.
func (c *Conn) ExpectShortAnswers() { c.buffer = c.buffer[:min(os.Getpagesize(), len(c.buffer))] }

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

// receive reads one answer, or one datagram of events. The library would copy
// each datagram, and iptables mode sends megabytes of events at every sync.
func (c *Conn) receive(fn func(Message) error) error {
	for more := true; more; {
		datagram, err := c.read()
		if err != nil {
			return err
		}
		if more, err = deliver(datagram, fn); err != nil {
			return err
		}
	}
	return nil
}

func (c *Conn) read() ([]byte, error) {
	var n int
	var errno error
	err := c.raw.Read(func(fd uintptr) bool {
		n, errno = unix.Read(int(fd), c.buffer)
		return !errors.Is(errno, unix.EAGAIN)
	})
	if err != nil {
		return nil, err
	}
	return c.buffer[:max(n, 0)], os.NewSyscallError("read", errno)
}

// deliver calls fn for each message of a datagram, and reports whether the answer goes on in another.
func deliver(datagram []byte, fn func(Message) error) (more bool, _ error) {
	for len(datagram) >= unix.NLMSG_HDRLEN {
		size := int(binary.NativeEndian.Uint32(datagram))
		typ, flags := binary.NativeEndian.Uint16(datagram[4:]), netlink.HeaderFlags(binary.NativeEndian.Uint16(datagram[6:]))
		if size < unix.NLMSG_HDRLEN+headerSize || size > len(datagram) { // as when the buffer was too small
			return false, ErrMalformed
		}
		data := datagram[unix.NLMSG_HDRLEN:size]
		datagram, more = datagram[min((size+3)&^3, len(datagram)):], flags&netlink.Multi != 0
		switch {
		case typ == unix.NLMSG_DONE || typ == unix.NLMSG_ERROR:
			if code := int32(binary.NativeEndian.Uint32(data)); code < 0 {
				return false, os.NewSyscallError("netlink", unix.Errno(-code))
			}
			return false, nil
		case typ >= unix.NLMSG_MIN_TYPE:
			if err := fn(Message{Type: uint8(typ), Flags: flags, Family: data[0], Attrs: data[headerSize:]}); err != nil {
				return false, err
			}
		}
	}
	return more, nil
}
