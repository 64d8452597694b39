// Package nlsock streams answers and events from a netlink socket.
//
// mdlayher/netlink opens the socket. Its Send and Receive would copy each datagram,
// though a start makes a request for every endpoint and iptables mode sends megabytes
// of events at every sync. Receive would also discard the closing message, which can be the only
// one to say that a dump was interrupted. See https://docs.kernel.org/userspace-api/netlink/intro.html#dump-consistency.
package nlsock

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
)

const (
	// The kernel fills a dump's datagrams up to the reader's buffer, at most 32 KiB.
	bufferSize = 32 << 10
	// minPayload is the shortest fixed header of any protocol, and the length of an error code.
	minPayload = 4
	// requestTimeout is far above the slowest dump seen, a million conntrack entries.
	requestTimeout = 2 * time.Minute
	maxAttempts    = 5
)

// ErrInterrupted ends a dump that may have skipped or repeated objects. The socket is still usable.
var ErrInterrupted = errors.New("the kernel's list changed while it was read")

// AnswerError is an error that the kernel gave as its answer. The socket is still usable.
type AnswerError unix.Errno

func (e AnswerError) Error() string { return "netlink: " + unix.Errno(e).Error() }
func (e AnswerError) Unwrap() error { return unix.Errno(e) }

// Retry calls dump again, a few times, for as long as it gives [ErrInterrupted]. Each call must start afresh.
func Retry(dump func() error) (err error) {
	for range maxAttempts {
		if err = dump(); !errors.Is(err, ErrInterrupted) {
			break
		}
	}
	return err
}

// Message is one object or event. Data is valid only during the call that it is given to.
type Message struct {
	Type  uint16
	Flags netlink.HeaderFlags
	// Data holds at least four bytes.
	Data []byte
}

// AttrsAfter returns the attributes that follow a fixed header of the given size.
func (m Message) AttrsAfter(header int) Attrs { return m.Data[min(header, len(m.Data)):] }

// Conn is a netlink socket, for one goroutine. After an error from the callback
// or the socket it may hold unread answers, so close it.
type Conn struct {
	nl     *netlink.Conn
	raw    syscall.RawConn
	buffer []byte
	stop   func() bool

	// These hold a system call's arguments and results, so that making one allocates nothing.
	request           []byte
	wait              bool
	received          int
	failure           error
	tryRead, tryWrite func(fd uintptr) (done bool)
}

// Dial opens a socket that is closed when ctx ends, which interrupts any read.
func Dial(ctx context.Context, protocol int) (*Conn, error) {
	nl, err := netlink.Dial(protocol, nil)
	if err != nil {
		return nil, err
	}
	raw, err := nl.SyscallConn()
	if err != nil {
		_ = nl.Close()
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = nl.Close() })
	c := &Conn{nl: nl, raw: raw, buffer: make([]byte, bufferSize), stop: stop}
	c.tryRead = func(fd uintptr) bool {
		c.received, c.failure = unix.Read(int(fd), c.buffer)
		return !c.wait || !errors.Is(c.failure, unix.EAGAIN)
	}
	c.tryWrite = func(fd uintptr) bool {
		_, c.failure = unix.Write(int(fd), c.request)
		return !errors.Is(c.failure, unix.EAGAIN)
	}
	return c, nil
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

// Dump calls fn for each object in the answer, as it arrives. It may then return [ErrInterrupted].
func (c *Conn) Dump(typ uint16, data []byte, fn func(Message) error) error {
	return c.exchange(typ, netlink.Request|netlink.Dump, data, fn)
}

// Get calls fn for the single object that answers a request.
func (c *Conn) Get(typ uint16, data []byte, fn func(Message) error) error {
	return c.exchange(typ, netlink.Request, data, fn)
}

func (c *Conn) exchange(typ uint16, flags netlink.HeaderFlags, data []byte, fn func(Message) error) error {
	if err := c.nl.SetDeadline(time.Now().Add(requestTimeout)); err != nil {
		return err
	}
	// This is struct nlmsghdr. With one request at a time, its sequence number and port may stay zero.
	b := binary.NativeEndian.AppendUint32(c.request[:0], uint32(unix.NLMSG_HDRLEN+len(data)))
	b = binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint16(b, typ), uint16(flags))
	c.request = append(binary.NativeEndian.AppendUint64(b, 0), data...)
	if err := c.raw.Write(c.tryWrite); err != nil {
		return err
	}
	if c.failure != nil {
		return os.NewSyscallError("write", c.failure)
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

// Filter has the kernel queue only the events that a classic BPF program accepts.
func (c *Conn) Filter(program []unix.SockFilter) (err error) {
	attach := func(fd uintptr) {
		filter := &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}
		err = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, filter)
	}
	if err := c.raw.Control(attach); err != nil {
		return err
	}
	return os.NewSyscallError("setsockopt", err)
}

// Drain discards the events that are waiting, and reports whether any were there or had been lost.
func (c *Conn) Drain() (some bool, _ error) { return c.DrainFor(nil) }

// DrainFor is like Drain, but counts only the events that matter. With nil, all do.
func (c *Conn) DrainFor(matters func(Message) bool) (some bool, _ error) {
	note := func(m Message) error {
		some = some || matters(m)
		return nil
	}
	for {
		switch datagram, err := c.read(false); {
		case errors.Is(err, unix.EAGAIN):
			return some, nil
		case err != nil && !errors.Is(err, unix.ENOBUFS):
			return some, err
		case err != nil || matters == nil || new(answer).deliver(datagram, note) != nil:
			some = true
		}
	}
}

// receive reads one answer, or one datagram of events.
func (c *Conn) receive(fn func(Message) error) error {
	a := answer{more: true}
	for a.more {
		datagram, err := c.read(true)
		if err != nil {
			return err
		}
		if err := a.deliver(datagram, fn); err != nil {
			return err
		}
	}
	if a.interrupted {
		return ErrInterrupted
	}
	return nil
}

func (c *Conn) read(wait bool) ([]byte, error) {
	c.wait = wait
	if err := c.raw.Read(c.tryRead); err != nil {
		return nil, err
	}
	return c.buffer[:max(c.received, 0)], os.NewSyscallError("read", c.failure)
}

// answer is what the datagrams so far have said of themselves.
type answer struct{ more, interrupted bool }

// deliver calls fn for each message of a datagram.
func (a *answer) deliver(datagram []byte, fn func(Message) error) error {
	a.more = false
	for len(datagram) >= unix.NLMSG_HDRLEN {
		size := int(binary.NativeEndian.Uint32(datagram))
		if size < unix.NLMSG_HDRLEN+minPayload || size > len(datagram) { // as when the buffer was too small
			return ErrMalformed
		}
		m := Message{
			Type:  binary.NativeEndian.Uint16(datagram[4:]),
			Flags: netlink.HeaderFlags(binary.NativeEndian.Uint16(datagram[6:])),
			Data:  datagram[unix.NLMSG_HDRLEN:size],
		}
		datagram = datagram[min((size+3)&^3, len(datagram)):]
		a.more, a.interrupted = m.Flags&netlink.Multi != 0, a.interrupted || m.Flags&netlink.DumpInterrupted != 0
		switch {
		case m.Type == unix.NLMSG_DONE || m.Type == unix.NLMSG_ERROR:
			a.more = false
			if code := int32(binary.NativeEndian.Uint32(m.Data)); code < 0 {
				return AnswerError(-code)
			}
			return nil
		case m.Type >= unix.NLMSG_MIN_TYPE:
			if err := fn(m); err != nil {
				return err
			}
		}
	}
	return nil
}
