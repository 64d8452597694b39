package nfnl

import (
	"errors"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func datagram(t testing.TB, typ netlink.HeaderType, data ...byte) []byte {
	b, err := netlink.Message{Header: netlink.Header{Length: uint32(unix.NLMSG_HDRLEN + len(data)), Type: typ, Flags: netlink.Multi}, Data: data}.MarshalBinary()
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestADumpThatEndsInAnErrorFails(t *testing.T) {
	if more, err := deliver(datagram(t, netlink.Done, 0xff, 0xff, 0xff, 0xff), nil); more || !errors.Is(err, unix.EPERM) {
		t.Errorf("got %v, %v; want the end, with EPERM", more, err)
	}
}

func FuzzDeliver(f *testing.F) {
	f.Add(datagram(f, 0x0a06, append([]byte{2, 0, 0, 0}, Attrs{}.AppendString(1, "nat")...)...))
	f.Fuzz(func(t *testing.T, b []byte) {
		total := 0
		_, _ = deliver(b, func(m Message) error {
			for _, payload := range m.Attrs.All() {
				total += attrHeader + len(payload)
			}
			return nil
		})
		if total > len(b) {
			t.Errorf("%d bytes of attributes from a datagram of %d", total, len(b))
		}
	})
}
