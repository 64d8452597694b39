package legacy

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/source"
)

// Sizes and offsets from linux/netfilter_ipv4/ip_tables.h and its IPv6 counterpart, on 64-bit machines.
const (
	optInfo    = 64 // IPT_SO_GET_INFO
	optEntries = 65 // IPT_SO_GET_ENTRIES

	nameSize      = 32
	infoSize      = 84 // struct ipt_getinfo
	entriesHeader = 40 // struct ipt_get_entries
)

const (
	// mapFrom is the size from which a table's copy is mapped, so that it goes back to the kernel at once.
	mapFrom     = 32 << 10
	maxAttempts = 10
)

// procNet is of the calling thread's network namespace, as the sockets that it opens are.
const procNet = "/proc/thread-self/net/"

// abi is what differs between the families.
type abi struct {
	family        inet.Family
	domain, level int
	// entry is the size of an entry's fixed part, and offsets is where that
	// gives the offsets of its target and of the next entry.
	entry, offsets int
	names, program string
	// flag stands in for a chain name, which go-iptables insists on.
	flag string
}

func abiOf(f inet.Family) abi {
	if f == inet.IPv4 {
		return abi{f, unix.AF_INET, unix.SOL_IP, 112, 88, procNet + "ip_tables_names", "iptables-legacy", "-4"}
	}
	return abi{f, unix.AF_INET6, unix.SOL_IPV6, 168, 140, procNet + "ip6_tables_names", "ip6tables-legacy", "-6"}
}

// tables lists the tables that exist. Naming any other would create it.
func (a abi) tables() ([]string, error) {
	text, err := os.ReadFile(a.names)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s: %w", a.program, source.ErrAbsent)
	}
	return strings.Fields(string(text)), err
}

// conn asks for one family's tables. It opens its socket at the first request.
type conn struct {
	abi
	socket int
	open   bool
}

func (c *conn) close() {
	if c.open {
		_ = unix.Close(c.socket)
	}
	c.open = false
}

func (c *conn) getsockopt(option int, buf []byte) error {
	if !c.open {
		fd, err := unix.Socket(c.domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
		if errors.Is(err, unix.EPERM) {
			return source.SetupError("missing CAP_NET_RAW, which reading legacy iptables needs beside CAP_NET_ADMIN; " +
				"add NET_RAW and NET_ADMIN to the container's securityContext.capabilities")
		}
		if err != nil {
			return os.NewSyscallError("socket", err)
		}
		c.socket, c.open = fd, true
	}
	size := uint32(len(buf))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(c.socket), uintptr(c.level), uintptr(option),
		uintptr(unsafe.Pointer(&buf[0])), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return os.NewSyscallError("getsockopt", errno)
	}
	return nil
}

// extent is struct ipt_getinfo without the name. It costs microseconds to learn.
type extent struct {
	// Hooks has a bit for each built-in chain. First and Policy give the offsets of its first entry and its last.
	Hooks          uint32
	First, Policy  [ruleset.HookCount]uint32
	Entries, Bytes uint32
}

func (c *conn) extent(table string) (e extent, err error) {
	buf := make([]byte, infoSize)
	copy(buf[:nameSize-1], table)
	if err = c.getsockopt(optInfo, buf); err == nil {
		_, err = binary.Decode(buf[nameSize:], binary.NativeEndian, &e)
	}
	return e, err
}

// withBlob calls use with a copy of a table, which lasts until use returns.
func (c *conn) withBlob(table string, use func(blob) error) (err error) {
	// EAGAIN means that the table was replaced between two calls.
	for range maxAttempts {
		if err = c.tryBlob(table, use); !errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	return err
}

func (c *conn) tryBlob(table string, use func(blob) error) error {
	e, err := c.extent(table)
	if err != nil {
		return err
	}
	var buf []byte
	if size := entriesHeader + int(e.Bytes); size < mapFrom {
		buf = make([]byte, size)
	} else {
		const flags = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_POPULATE
		if buf, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, flags); err != nil {
			return os.NewSyscallError("mmap", err)
		}
		defer func() { _ = unix.Munmap(buf) }()
	}
	copy(buf[:nameSize-1], table)
	binary.NativeEndian.PutUint32(buf[nameSize:], e.Bytes)
	if err := c.getsockopt(optEntries, buf); err != nil {
		return err
	}
	// The kernel checks only the size, and a table of the same size may start its chains elsewhere.
	switch after, err := c.extent(table); {
	case err != nil:
		return err
	case after.First != e.First:
		return unix.EAGAIN
	}
	return use(blob{c.abi, e, buf[entriesHeader:]})
}
