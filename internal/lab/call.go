package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
)

// A Connection is a client's call to an address.
type Connection struct {
	From *Namespace
	// Source is optional. Replies to it must lead back to From.
	Source netip.Addr
	// Protocol is TCP or UDP.
	Protocol inet.Protocol
	To       netip.AddrPort
	// Handshake has a TCP connection count as answered once a server has accepted it, whatever becomes of the answer.
	Handshake bool
}

// Fate is how a connection ended, as its client saw it.
type Fate string

// The fates.
const (
	// Answered means that a server's answer came back.
	Answered Fate = "answered"
	// Opened means that TCP's handshake was completed, and no answer came.
	Opened Fate = "opened"
	// Refused means a reset, or that the port is unreachable.
	Refused Fate = "refused"
	// Unreachable means no route, or any other refusal by ICMP.
	Unreachable Fate = "unreachable"
	// Lost means that nothing came back, so that a client would time out.
	Lost Fate = "lost"
)

// Result is what became of a [Connection].
type Result struct {
	Fate Fate
	// Server and Client are the two ends as the server saw them, if it answered.
	Server netip.AddrPort
	Client netip.Addr
}

func (r Result) String() string {
	if r.Fate == Answered {
		return fmt.Sprintf("answered by %v to %v", r.Server, r.Client)
	}
	return string(r.Fate)
}

// Err returns an error unless a server answered.
func (r Result) Err() error {
	if r.Fate != Answered {
		return fmt.Errorf("the connection was %s", r.Fate)
	}
	return nil
}

// Call makes one real connection through a node from [API.AddWiredNode]. It has
// no timeout: a lost connection is known within a millisecond, however busy the machine is.
func (c *Cluster) Call(t TB, conn Connection) Result {
	t.Helper()
	if c.caller == nil {
		t.Fatalf("%s is not a wired node", c.Name)
	}
	result, err := c.caller.call(conn)
	if err != nil {
		t.Fatalf("call %v/%v: %v", conn.To, conn.Protocol, err)
	}
	return result
}

// maxHops is well over the number of links that a handshake and an answer cross, one after another.
const maxHops = 24

// A caller plays both the client and the servers, on one thread.
//
// That is how it knows that a packet is lost without waiting. Each veth or
// loopback device hands a packet to a queue of the processor that sent it
// (https://docs.kernel.org/networking/scaling.html, "backlog"). So on a thread
// that stays on one processor, a datagram sent over loopback arrives only after
// all earlier packets have moved on by one link.
type caller struct {
	mu      sync.Mutex
	servers []server
	// echo is a loopback socket that is connected to itself, in a namespace with no rules.
	echo  int
	calls int
	// Clients take the ports from firstPort to lastPort in turn.
	firstPort, lastPort int
	// accepted holds the servers' ends of the present call, and greeting what was last written to one.
	accepted []int
	greeting []byte
}

func newCaller(t TB) *caller {
	t.Helper()
	echo, err := NewNamespace(t).socket(unix.AF_INET, unix.SOCK_DGRAM)
	must(t, err)
	t.Cleanup(func() { unix.Close(echo) })
	self := sockaddr(netip.MustParseAddrPort("127.0.0.1:7"))
	must(t, errors.Join(unix.Bind(echo, self), unix.Connect(echo, self)))
	return &caller{echo: echo, firstPort: 1024, lastPort: 65023}
}

func (c *caller) call(conn Connection) (Result, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	fd, err := c.open(conn)
	if err != nil {
		return Result{}, err
	}
	release, err := stayOnProcessor()
	if err != nil {
		return Result{}, errors.Join(err, unix.Close(fd))
	}
	defer release()
	defer c.hangUp(fd)

	err = unix.Connect(fd, sockaddr(conn.To))
	if err == nil && conn.Protocol == inet.UDP {
		_, err = unix.Write(fd, []byte("?"))
	}
	// These mean that the sender's own rules stopped a datagram. A refusal may follow.
	stopped := errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOBUFS)
	if err != nil && !errors.Is(err, unix.EINPROGRESS) && !stopped {
		return failure(err)
	}
	var answer [128]byte
	for range maxHops {
		if err := c.serve(); err != nil {
			return Result{}, err
		}
		if conn.Handshake && len(c.accepted) > 0 {
			return parseAnswer(string(c.greeting))
		}
		if n, err := unix.Read(fd, answer[:]); err == nil {
			return parseAnswer(string(answer[:n]))
		} else if !errors.Is(err, unix.EAGAIN) {
			return failure(err)
		}
		if err := c.awaitHop(); err != nil {
			return Result{}, err
		}
	}
	// TCP keeps a refusal aside if it arrives while connect is still running.
	if errno, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR); errno != 0 {
		return failure(unix.Errno(errno))
	}
	if _, err := unix.Getpeername(fd); err == nil && conn.Protocol == inet.TCP {
		return Result{Fate: Opened}, nil
	}
	return Result{Fate: Lost}, nil
}

func (c *caller) open(conn Connection) (int, error) {
	domain, source, level, reportErrors := unix.AF_INET6, netip.IPv6Unspecified(), unix.SOL_IPV6, unix.IPV6_RECVERR
	if conn.To.Addr().Is4() {
		domain, source, level, reportErrors = unix.AF_INET, netip.IPv4Unspecified(), unix.SOL_IP, unix.IP_RECVERR
	}
	if conn.Source.IsValid() {
		source = conn.Source
	}
	fd, err := conn.From.socket(domain, socketType(conn.Protocol)|unix.SOCK_NONBLOCK)
	if err != nil {
		return 0, err
	}
	err = errors.Join(
		unix.SetsockoptInt(fd, level, reportErrors, 1),
		unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_FREEBIND, 1),
		c.bind(fd, source))
	if err != nil {
		return 0, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

// UseEphemeralPorts has clients take only the ports that a kernel would give them, which a firewall may tell from
// others. They then come round again after 28,000 calls.
func (c *Cluster) UseEphemeralPorts() { c.caller.firstPort, c.caller.lastPort = 32768, 60999 }

// bind gives a client the next free port, so that conntrack has no memory of an earlier call from it.
func (c *caller) bind(fd int, source netip.Addr) error {
	ports := c.lastPort - c.firstPort + 1
	for range ports {
		c.calls++
		err := unix.Bind(fd, sockaddr(netip.AddrPortFrom(source, uint16(c.firstPort+c.calls%ports))))
		if !errors.Is(err, unix.EADDRINUSE) {
			return err
		}
	}
	return unix.EADDRINUSE
}

// hangUp closes the client first. It could otherwise answer a reset with an ACK, which a SYN cookie lets in again.
func (c *caller) hangUp(client int) {
	for _, fd := range append([]int{client}, c.accepted...) {
		// A program that another test is starting holds the socket too, so closing it may not end its connection.
		none := unix.RawSockaddr{Family: unix.AF_UNSPEC}
		_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&none)), unsafe.Sizeof(none))
		unix.Close(fd)
	}
	c.accepted = nil
}

// awaitHop returns once every packet that this processor has queued has crossed its link.
func (c *caller) awaitHop() error {
	var b [1]byte
	if _, err := unix.Write(c.echo, b[:]); err != nil {
		return err
	}
	_, err := unix.Read(c.echo, b[:])
	return err
}

// stayOnProcessor keeps the goroutine on its present processor, until release is called.
func stayOnProcessor() (release func(), err error) {
	runtime.LockOSThread()
	var all, one unix.CPUSet
	var cpu uint32
	if err = unix.SchedGetaffinity(0, &all); err == nil {
		// Any would do; this one is quickest.
		_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&cpu)), 0, 0)
		one.Set(int(cpu))
		err = unix.SchedSetaffinity(0, &one)
	}
	if err != nil {
		runtime.UnlockOSThread()
		return nil, fmt.Errorf("stay on one processor: %w", err)
	}
	return func() {
		_ = unix.SchedSetaffinity(0, &all) // It had this set a moment ago.
		runtime.UnlockOSThread()
	}, nil
}

func parseAnswer(answer string) (Result, error) {
	first, second, _ := strings.Cut(answer, " ")
	server, err1 := netip.ParseAddrPort(first)
	client, err2 := netip.ParseAddr(second)
	return Result{Answered, server, client}, errors.Join(err1, err2)
}

// failure returns the fate that a client's error stands for.
func failure(err error) (Result, error) {
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.ECONNREFUSED, unix.ECONNRESET:
		return Result{Fate: Refused}, nil
	case unix.EHOSTUNREACH, unix.ENETUNREACH, unix.ENOPROTOOPT, unix.EACCES, unix.EINVAL: // EINVAL is a blackhole's.
		return Result{Fate: Unreachable}, nil
	default:
		return Result{}, err
	}
}
