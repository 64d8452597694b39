// Package ipset reads ipsets over netlink.
//
// It asks for sets by name and never lists them all: while the kernel lists a
// set it refuses to swap or destroy it, which policy engines do all the time.
package ipset

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// From linux/netfilter/ipset/ip_set.h.
const (
	cmdList = 7

	// Linux 5.0 brought version 7, which adds each set's index.
	version, oldVersion = 7, 6
	errVersion          = unix.Errno(4097)

	attrVersion, attrName, attrType, attrMembers, attrIndex = 1, 2, 3, 8, 11 // in a message

	attrIP, attrPort, attrProtocol, attrFlags, attrIP2, attrBits2 = 1, 4, 7, 8, 20, 21 // in a member

	flagNoMatch = 1 << 2
)

// Set is an ipset of one of the types that kube-proxy uses.
type Set struct {
	Name string `json:"name"`
	// Index is how a rule in the kernel names the set. An old kernel doesn't tell.
	Index   *uint16  `json:"index,omitempty"`
	Type    Type     `json:"type"`
	Members []Member `json:"members,omitempty"`
}

// Member is an entry of a set. The parts that its type lacks are zero.
type Member struct {
	Addr     netip.Addr    `json:"address,omitzero"`
	Protocol inet.Protocol `json:"protocol,omitempty"`
	Port     uint16        `json:"port,omitempty"`
	// Second is the address or network that follows the port.
	Second netip.Prefix `json:"second,omitzero"`
}

// Read returns those of the named sets that exist, and that a [Set] can express.
func Read(ctx context.Context, names []string) ([]Set, error) {
	// Asking would load the module. It has a parameter, so it is listed here even when built in.
	if _, err := os.Stat("/sys/module/ip_set"); err != nil {
		return nil, nil
	}
	conn, err := nfnl.Dial(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	var sets []Set
	for _, name := range names {
		s, err := list(conn, name, version)
		if errors.Is(err, errVersion) {
			s, err = list(conn, name, oldVersion)
		}
		switch {
		case errors.Is(err, unix.ENOENT):
		case err != nil:
			return nil, fmt.Errorf("list ipset %s: %w", name, err)
		case s.Type.fields() != nil:
			sets = append(sets, s)
		}
	}
	return sets, nil
}

// list gives no Type to a set with exceptions.
func list(conn *nfnl.Conn, name string, version byte) (s Set, err error) {
	request := nfnl.Request{
		Subsystem: unix.NFNL_SUBSYS_IPSET, Type: cmdList,
		Attrs: nfnl.Attrs{}.Append(attrVersion, []byte{version}).AppendString(attrName, name),
	}
	err = nlsock.Retry(func() error {
		s = Set{Name: name}
		return conn.Dump(request, func(m nfnl.Message) error {
			s.add(m.Attrs)
			return nil
		})
	})
	return s, err
}

// add takes in one message. Only the first of a set has its type and index.
func (s *Set) add(message nfnl.Attrs) {
	if typ := message.Find(attrType); typ != nil {
		s.Type = Type(typ.Text())
	}
	if index := message.Find(attrIndex); index != nil {
		s.Index = new(uint16(index.Uint()))
	}
	for _, a := range message.Find(attrMembers).All() {
		m := Member{
			Addr: address(a.Find(attrIP)), Protocol: inet.Protocol(a.Find(attrProtocol).Uint()),
			Port: uint16(a.Find(attrPort).Uint()),
		}
		if second := address(a.Find(attrIP2)); second.IsValid() {
			m.Second = netip.PrefixFrom(second, second.BitLen())
			if bits := a.Find(attrBits2); bits != nil {
				m.Second = netip.PrefixFrom(second, int(bits.Uint()))
			}
		}
		if a.Find(attrFlags).Uint()&flagNoMatch != 0 {
			s.Type = ""
		}
		s.Members = append(s.Members, m)
	}
}

// address unwraps an attribute that holds one address of either family.
func address(a nfnl.Attrs) netip.Addr {
	for _, payload := range a.All() {
		return payload.Addr()
	}
	return netip.Addr{}
}
