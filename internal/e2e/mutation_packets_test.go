package e2e

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/lab"
)

// wireTable hands the test each of its packets after every other rule has seen
// it, and each ICMP refusal before any has. It drops them, so no connection is made.
const wireTable = `table %[1]s wire {
	chain report { log group %[2]d queue-threshold 1 drop; }
	chain delivered { type filter hook input priority 1000; %[1]s dscp 42 goto report; }
	chain leaving { type filter hook postrouting priority 1000; oif != lo %[1]s dscp 42 goto report; }
	chain refused { type filter hook output priority -1000; %[3]s type destination-unreachable goto report; }
}`

// The fates of a packet, besides an endpoint's address.
const (
	wireRejected  = "reject"
	wireDropped   = "drop"
	wireUntouched = "nothing"
	// wireRoaming stands beside the others when a client that should stick did not.
	wireRoaming = "roaming"
)

// A wireClient is a range of sources that the rules treat alike. Each sample
// takes a new address from it, so that no affinity is left from the last.
type wireClient struct {
	from  *lab.Namespace
	block netip.Prefix
}

// A wireFlow is one kind of client calling one frontend.
type wireFlow struct {
	client   wireClient
	protocol inet.Protocol
	to       netip.AddrPort
	sticky   bool
}

func (f wireFlow) String() string {
	return fmt.Sprintf("%v to %v/%v", f.client.block, f.to, f.protocol)
}

// wireOutcomes holds the distinct fates of each flow's packets, sorted and joined.
type wireOutcomes map[wireFlow]string

// A wire learns where a node sends the first packet of a connection, in one family.
type wire struct {
	t       *testing.T
	sockets map[*lab.Namespace]int
	log     int
	buffer  []byte
	// Each packet ends in its serial number, which a refusal quotes.
	serial, clients uint32
	seen            map[uint32]netip.AddrPort // the zero value is a refusal
}

func newWire(t *testing.T, c *lab.Cluster, f inet.Family) *wire {
	t.Helper()
	w := &wire{t: t, sockets: map[*lab.Namespace]int{}, buffer: make([]byte, 1<<16), serial: 1 << 30}
	open := func(n *lab.Namespace, domain, protocol int) (fd int) {
		rigMust(t, n.Do(func() (err error) {
			fd, err = unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC, protocol)
			return err
		}))
		t.Cleanup(func() { unix.Close(fd) })
		return fd
	}
	for _, n := range []*lab.Namespace{c.Namespace, c.Outside, c.Pod} {
		w.sockets[n] = open(n, rigPick(f, unix.AF_INET, unix.AF_INET6), unix.IPPROTO_RAW)
	}
	group := byte(f) + 1
	w.log = open(c.Namespace, unix.AF_NETLINK, unix.NETLINK_NETFILTER)
	rigMust(t, unix.Sendto(w.log, wireBindMessage(group), 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}))
	c.Pipe(t, fmt.Sprintf(wireTable, lab.NFTFamily(f), group, rigPick(f, "icmp", "icmpv6")), "nft", "-f", "-")

	// Refusals must not be rate-limited, nor unusual sources filtered.
	c.Sysctl(t, "net/ipv4/icmp_ratemask", "0")
	c.Sysctl(t, "net/ipv6/icmp/ratemask", "255")
	for _, device := range []string{"all", "eth0", "pod0"} {
		c.Sysctl(t, "net/ipv4/conf/"+device+"/rp_filter", "0")
	}
	// The first packets wait for neighbour discovery.
	for from, source := range map[*lab.Namespace]netip.Addr{c.Outside: lab.OutsideIP(f), c.Pod: lab.PodIP(f)} {
		flow := wireFlow{client: wireClient{from, netip.PrefixFrom(source, source.BitLen())}, protocol: inet.UDP, to: netip.AddrPortFrom(lab.NodeIP(f), 9)}
		lab.Eventually(t, func() error {
			if got := w.survey([]wireFlow{flow}, 1)[flow]; got != wireUntouched {
				return fmt.Errorf("%v: %s", flow, got)
			}
			return nil
		})
	}
	return w
}

// survey sends each flow's packets from so many clients.
func (w *wire) survey(flows []wireFlow, samples int) wireOutcomes {
	w.seen = map[uint32]netip.AddrPort{}
	serial := w.serial
	shape := func(flow wireFlow) (clients, repeats int) {
		if flow.sticky {
			return 2 * samples, 3
		}
		return samples, 1
	}
	for _, flow := range flows {
		clients, repeats := shape(flow)
		for range clients {
			source := w.nextSource(flow.client.block)
			for range repeats {
				w.send(flow, source)
				w.receive()
			}
		}
	}
	// The kernel nearly always carries a packet to its end within the call that sends it.
	time.Sleep(time.Duration(samples) * 100 * time.Microsecond)
	w.receive()

	outcomes := wireOutcomes{}
	for _, flow := range flows {
		fates := map[string]bool{}
		clients, repeats := shape(flow)
		for range clients {
			first := w.fate(flow, serial+1)
			for range repeats {
				serial++
				fate := w.fate(flow, serial)
				fates[fate] = true
				if fate != first {
					fates[wireRoaming] = true
				}
			}
		}
		outcomes[flow] = strings.Join(slices.Sorted(maps.Keys(fates)), " ")
	}
	return outcomes
}

func (w *wire) fate(flow wireFlow, serial uint32) string {
	switch to, ok := w.seen[serial]; {
	case !ok:
		return wireDropped
	case !to.IsValid():
		return wireRejected
	case to == flow.to:
		return wireUntouched
	default:
		return to.String()
	}
}

// nextSource returns an address in the upper half of a block's first /16 or /112, or its only one.
func (w *wire) nextSource(block netip.Prefix) netip.Addr {
	if block.IsSingleIP() {
		return block.Addr()
	}
	w.clients++
	b := block.Addr().AsSlice()
	binary.BigEndian.PutUint16(b[len(b)-2:], uint16(0x8000+w.clients%0x7f00))
	source, _ := netip.AddrFromSlice(b)
	return source
}

func (w *wire) send(flow wireFlow, source netip.Addr) {
	w.serial++
	var to unix.Sockaddr = &unix.SockaddrInet6{Addr: flow.to.Addr().As16()}
	if source.Is4() {
		to = &unix.SockaddrInet4{Addr: flow.to.Addr().As4()}
	}
	packet := wirePacket(flow.protocol, netip.AddrPortFrom(source, uint16(1024+w.serial%60000)), flow.to, w.serial)
	// The node's own sockets hear of a drop as EPERM, or as EINVAL if a DNAT left the packet unroutable.
	err := unix.Sendto(w.sockets[flow.client.from], packet, 0, to)
	if err != nil && !errors.Is(err, unix.EPERM) && !errors.Is(err, unix.EINVAL) {
		w.t.Fatalf("send %v: %v", flow, err)
	}
}

func (w *wire) receive() {
	const payloadAttribute, headers = 9, unix.NLMSG_HDRLEN + 4
	for {
		n, _, err := unix.Recvfrom(w.log, w.buffer, unix.MSG_DONTWAIT)
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		if err != nil || binary.NativeEndian.Uint16(w.buffer[4:]) == unix.NLMSG_ERROR {
			w.t.Fatalf("read the packet log: %v: %x", err, w.buffer[:max(n, 0)])
		}
		for attributes := w.buffer[headers:n]; len(attributes) > 0; {
			length := int(binary.NativeEndian.Uint16(attributes))
			if binary.NativeEndian.Uint16(attributes[2:]) == payloadAttribute {
				w.record(attributes[4:length])
			}
			attributes = attributes[min((length+3)&^3, len(attributes)):]
		}
	}
}

func (w *wire) record(packet []byte) {
	protocol, address, transport := packet[9], packet[16:20], packet[20:]
	if packet[0]>>4 == 6 {
		protocol, address, transport = packet[6], packet[24:40], packet[40:]
	}
	var to netip.AddrPort
	if protocol != unix.IPPROTO_ICMP && protocol != unix.IPPROTO_ICMPV6 {
		addr, _ := netip.AddrFromSlice(address)
		to = netip.AddrPortFrom(addr, binary.BigEndian.Uint16(transport[2:]))
	}
	w.seen[binary.BigEndian.Uint32(packet[len(packet)-4:])] = to
}

// wireBindMessage subscribes to whole packets of an nfnetlink_log group.
func wireBindMessage(group byte) []byte {
	const config, command, mode, bind, copyPacket = unix.NFNL_SUBSYS_ULOG<<8 | 1, 1, 2, 1, 2
	put := binary.NativeEndian.AppendUint16
	m := put(put(make([]byte, 4), config), unix.NLM_F_REQUEST)
	m = append(append(m, make([]byte, 8)...), unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, group)
	m = append(put(put(m, 5), command), bind, 0, 0, 0)
	m = append(put(put(m, 10), mode), 0, 0, 1, 0, copyPacket, 0, 0, 0)
	binary.NativeEndian.PutUint32(m, uint32(len(m)))
	return m
}

// wirePacket returns the packet that opens a connection, with DSCP 42.
func wirePacket(protocol inet.Protocol, from, to netip.AddrPort, serial uint32) []byte {
	be := binary.BigEndian
	body := be.AppendUint16(be.AppendUint16(nil, from.Port()), to.Port())
	addresses := append(from.Addr().AsSlice(), to.Addr().AsSlice()...)
	checksum := func() uint16 {
		sum := uint32(protocol) + uint32(len(body))
		for pair := range slices.Chunk(slices.Concat(addresses, body), 2) {
			sum += uint32(be.Uint16(pair))
		}
		return ^uint16(sum % 0xffff)
	}
	switch protocol {
	case inet.TCP: // SYN
		body = be.AppendUint32(append(body, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x02, 0xff, 0xff, 0, 0, 0, 0), serial)
		be.PutUint16(body[16:], checksum())
	case inet.UDP:
		body = be.AppendUint32(append(body, 0, 12, 0, 0), serial)
		be.PutUint16(body[6:], checksum())
	case inet.SCTP: // INIT
		body = be.AppendUint32(append(body, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 20, 0, 0, 0, 1, 0, 0, 0xff, 0xff, 0, 1, 0, 1), serial)
		binary.LittleEndian.PutUint32(body[8:], crc32.Checksum(body, crc32.MakeTable(crc32.Castagnoli)))
	}
	const class = 42 << 2
	header := []byte{0x60 | class>>4, class << 4 & 0xff, 0, 0, 0, byte(len(body)), byte(protocol), 64}
	if from.Addr().Is4() { // The kernel fills in the length and checksum.
		header = []byte{0x45, class, 0, 0, 0, 0, 0, 0, 64, byte(protocol), 0, 0}
	}
	return slices.Concat(header, addresses, body)
}
