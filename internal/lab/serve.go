package lab

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
)

// A server is a listening socket. It answers only during a [Cluster.Call].
type server struct {
	fd       int
	protocol inet.Protocol
	port     uint16
}

// Serve answers the node's calls to a port, over TCP and UDP, at every address of a namespace.
func (c *Cluster) Serve(t TB, n *Namespace, port uint16) {
	t.Helper()
	c.caller.mu.Lock()
	defer c.caller.mu.Unlock()
	for _, protocol := range []inet.Protocol{inet.TCP, inet.UDP} {
		fd, err := n.socket(unix.AF_INET6, socketType(protocol)|unix.SOCK_NONBLOCK)
		must(t, err)
		t.Cleanup(func() { unix.Close(fd) })
		must(t, errors.Join(
			// Most addresses of Backends are local by a route alone. IPV6_TRANSPARENT would allow them too,
			// but such a socket takes packets that an ordinary server's doesn't.
			unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_FREEBIND, 1),
			unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_RECVPKTINFO, 1),
			unix.Bind(fd, sockaddr(netip.AddrPortFrom(netip.IPv6Unspecified(), port)))))
		if protocol == inet.TCP {
			must(t, unix.Listen(fd, unix.SOMAXCONN))
		}
		c.caller.servers = append(c.caller.servers, server{fd, protocol, port})
	}
}

// serve has each server answer a client, if one is waiting.
func (c *caller) serve() error {
	ready := make([]unix.PollFd, len(c.servers))
	for i, s := range c.servers {
		ready[i] = unix.PollFd{Fd: int32(s.fd), Events: unix.POLLIN}
	}
	if _, err := unix.Poll(ready, 0); err != nil && !errors.Is(err, unix.EINTR) {
		return err
	}
	for i, s := range c.servers {
		if ready[i].Revents&unix.POLLIN == 0 {
			continue
		}
		answer := c.answerDatagram
		if s.protocol == inet.TCP {
			answer = c.answerStream
		}
		if err := answer(s); err != nil {
			return fmt.Errorf("serve %d/%v: %w", s.port, s.protocol, err)
		}
	}
	return nil
}

func (c *caller) answerStream(s server) error {
	fd, client, err := unix.Accept4(s.fd, unix.SOCK_CLOEXEC)
	if err != nil {
		return err
	}
	c.accepted = append(c.accepted, fd)
	local, err := unix.Getsockname(fd)
	if err == nil {
		c.greeting = s.answer(addrOf(local), addrOf(client))
		_, _ = unix.Write(fd, c.greeting) // The client judges whether it arrives.
	}
	return err
}

func (*caller) answerDatagram(s server) error {
	control := make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	_, _, _, client, err := unix.Recvmsg(s.fd, make([]byte, 1), control, 0)
	if err != nil {
		return err
	}
	local := [16]byte(control[unix.CmsgLen(0):])
	answer := s.answer(netip.AddrFrom16(local).Unmap(), addrOf(client))
	from := unix.Inet6Pktinfo{Addr: local}
	if netip.AddrFrom16(local).IsLinkLocalUnicast() { // it is an address only on its own link
		from.Ifindex = binary.NativeEndian.Uint32(control[unix.CmsgLen(len(local)):])
	}
	_ = unix.Sendmsg(s.fd, answer, unix.PktInfo6(&from), client, 0) // It may have no route.
	return nil
}

func (s server) answer(local, client netip.Addr) []byte {
	return fmt.Appendf(nil, "%v %v", netip.AddrPortFrom(local, s.port), client)
}

// socket opens a socket in the namespace. Closing it resets its connection, which leaves nothing behind.
func (n *Namespace) socket(domain, kind int) (fd int, err error) {
	err = n.Do(func() error {
		if fd, err = unix.Socket(domain, kind|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		return unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	})
	return fd, err
}

func socketType(p inet.Protocol) int {
	if p == inet.UDP {
		return unix.SOCK_DGRAM
	}
	return unix.SOCK_STREAM
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}

// addrOf returns the address of one end of a server's socket, which is always an IPv6 one.
func addrOf(sa unix.Sockaddr) netip.Addr {
	return netip.AddrFrom16(sa.(*unix.SockaddrInet6).Addr).Unmap()
}
