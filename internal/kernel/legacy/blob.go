package legacy

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"unsafe"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/source"
)

// Sizes and offsets from linux/netfilter_ipv4/ip_tables.h and its IPv6 twin, on 64-bit machines.
const (
	optInfo    = 64 // IPT_SO_GET_INFO
	optEntries = 65 // IPT_SO_GET_ENTRIES

	nameSize      = 32
	infoSize      = 84 // struct ipt_getinfo, which ends with the entry count and the size
	entriesHeader = 40 // struct ipt_get_entries
	countersSize  = 16 // the last field of an entry's fixed part
	matchHeader   = 32 // struct xt_entry_match
)

var errMalformedBlob = errors.New("the kernel's table has an entry of impossible length")

// abi is what differs between the families.
type abi struct {
	domain, level int
	// entry is the size of an entry's fixed part, and offsets is where it gives those of its target and of the next entry.
	entry, offsets int
	names, program string
	// flag stands in for a chain name, which go-iptables insists on.
	flag string
}

func abiOf(f inet.Family) abi {
	if f == inet.IPv4 {
		return abi{unix.AF_INET, unix.SOL_IP, 112, 88, "/proc/net/ip_tables_names", "iptables-legacy", "-4"}
	}
	return abi{unix.AF_INET6, unix.SOL_IPV6, 168, 140, "/proc/net/ip6_tables_names", "ip6tables-legacy", "-6"}
}

// tables lists the tables that exist. Naming any other would create it.
func (a abi) tables() ([]string, error) {
	text, err := os.ReadFile(a.names)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s: %w", a.program, source.ErrAbsent)
	}
	return strings.Fields(string(text)), err
}

func (a abi) getsockopt(option int, buf []byte) error {
	fd, err := unix.Socket(a.domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if errors.Is(err, unix.EPERM) {
		return errors.New("missing CAP_NET_RAW, which reading legacy iptables needs beside CAP_NET_ADMIN; " +
			"add NET_RAW and NET_ADMIN to the container's securityContext.capabilities")
	}
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer func() { _ = unix.Close(fd) }()
	size := uint32(len(buf))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(a.level), uintptr(option),
		uintptr(unsafe.Pointer(&buf[0])), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return os.NewSyscallError("getsockopt", errno)
	}
	return nil
}

// extent is a table's size, which costs microseconds to learn.
type extent struct{ entries, bytes int }

func (a abi) extent(table string) (extent, error) {
	buf := make([]byte, infoSize)
	copy(buf[:nameSize-1], table)
	err := a.getsockopt(optInfo, buf)
	return extent{int(binary.NativeEndian.Uint32(buf[infoSize-8:])), int(binary.NativeEndian.Uint32(buf[infoSize-4:]))}, err
}

// digest is what the kernel's own copy of a table says, without parsing its rules.
type digest struct {
	extent
	// sum covers everything but the counters.
	sum uint64
	// proxied is set when some name in the table could be kube-proxy's.
	proxied bool
	// dropped is the counter of the rules that feed [ruleset.InvalidDropObject].
	dropped ruleset.Count
}

func (a abi) digest(table string) (digest, error) {
	for attempt := 0; ; attempt++ {
		size, err := a.extent(table)
		if err != nil {
			return digest{}, err
		}
		// EAGAIN means that the table was replaced between the two calls.
		if d, err := a.digestOfSize(table, size); !errors.Is(err, unix.EAGAIN) || attempt == 10 {
			return d, err
		}
	}
}

func (a abi) digestOfSize(table string, size extent) (digest, error) {
	// Tens of megabytes, mapped so that they go back to the kernel at once.
	buf, err := unix.Mmap(-1, 0, entriesHeader+size.bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_POPULATE)
	if err != nil {
		return digest{}, os.NewSyscallError("mmap", err)
	}
	defer func() { _ = unix.Munmap(buf) }()
	copy(buf[:nameSize-1], table)
	binary.NativeEndian.PutUint32(buf[nameSize:], uint32(size.bytes))
	if err := a.getsockopt(optEntries, buf); err != nil {
		return digest{}, err
	}
	return a.digestBlob(buf[entriesHeader:])
}

// digestBlob zeroes the blob's counters.
func (a abi) digestBlob(blob []byte) (digest, error) {
	d := digest{extent: extent{bytes: len(blob)}}
	for rest := blob; len(rest) > 0; d.entries++ {
		if len(rest) < a.entry {
			return digest{}, errMalformedBlob
		}
		target, next := int(binary.NativeEndian.Uint16(rest[a.offsets:])), int(binary.NativeEndian.Uint16(rest[a.offsets+2:]))
		if target < a.entry || next < target || next > len(rest) {
			return digest{}, errMalformedBlob
		}
		counters := rest[a.entry-countersSize : a.entry]
		if feedsDropObject(rest[a.entry:target]) {
			d.dropped = d.dropped.Plus(ruleset.Count{Packets: binary.NativeEndian.Uint64(counters), Bytes: binary.NativeEndian.Uint64(counters[8:])})
		}
		clear(counters)
		rest = rest[next:]
	}
	d.sum, d.proxied = xxhash.Sum64(blob), bytes.Contains(blob, []byte("KUBE-"))
	return d, nil
}

func feedsDropObject(matches []byte) bool {
	for len(matches) >= matchHeader {
		size := int(binary.NativeEndian.Uint16(matches))
		if size < matchHeader || size > len(matches) {
			return false
		}
		if bytes.HasPrefix(matches[2:], []byte("nfacct\x00")) && bytes.HasPrefix(matches[matchHeader:size], []byte(ruleset.InvalidDropObject+"\x00")) {
			return true
		}
		matches = matches[size:]
	}
	return false
}
